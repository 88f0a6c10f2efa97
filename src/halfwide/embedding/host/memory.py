"""Pinned host memory, seen as a tensor of the GPU that reads it.

torch's pinned allocator rounds a size up to a power of two and keeps what is freed, which suits no table of 100 GB. So
the memory comes from the driver. As a GPU's tensor it takes part in streams, and in any op of that GPU.
"""

import contextlib
import ctypes
import re
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.descriptors import bind_context

_PORTABLE_AND_MAPPED = 0x1 | 0x2  # the same flags for both vendors
_COPIED_ELEMENTS = 2**24
_POOLED_STREAMS = 32  # that torch has for each device and priority


def _driver() -> tuple[Any, Any]:
    """Its functions to allocate and to free."""
    library = _compat.gpu_runtime_library()
    if torch.version.hip:
        return library.hipHostMalloc, library.hipHostFree
    return library.cuMemHostAlloc, library.cuMemFreeHost


def _available_bytes() -> int | None:
    """Pinning more than this wakes Linux's out-of-memory killer, which gives no message."""
    limits = []
    with contextlib.suppress(OSError):
        found = re.findall(r"(?:MemAvailable|SwapFree): *(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [1024 * sum(map(int, found))] if found else []
    with contextlib.suppress(OSError, ValueError):  # the limit of a container, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def _too_much(size: int, what: str, cause: str) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"host tables asked for {size} bytes ({size / 2**30:.1f} GiB) of {what}, but {cause}; "
        "use fewer rows, a narrower type, or an optimizer with row-wise state"
    )


def _any_stream_captures() -> bool:
    """In any thread. torch deals out its streams in turn, so a whole round meets each one and moves nothing on."""
    lowest, highest = torch.cuda.Stream.priority_range()  # type: ignore[call-arg]  # it is static
    for device in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
        streams = {torch.cuda.current_stream(device)}
        for priority in range(highest, lowest + 1):
            streams |= {torch.cuda.Stream(device, priority) for _ in range(_POOLED_STREAMS)}
        for stream in streams:
            with torch.cuda.stream(stream):
                if torch.cuda.is_current_stream_capturing():
                    return True
    return False


_unused: list[tuple[int, torch.device]] = []  # addresses that are yet to be freed


def _free_unused() -> None:
    """Freeing waits for the device, which would end any CUDA graph's capture. It is then left for the next time."""
    if not _unused or _any_stream_captures():
        return
    while _unused:
        address, device = _unused.pop()
        with torch.cuda.device(device):
            bind_context(device)
            torch.cuda.synchronize()  # kernels may still be reading
            _, free = _driver()
            free(ctypes.c_void_p(address))


def _free(address: int, device: torch.device) -> None:
    _unused.append((address, device))
    _free_unused()


class _Block:
    """Lives as long as a tensor over it does."""

    def __init__(self, size: int, device: torch.device) -> None:
        if (available := _available_bytes()) is not None and size > available:
            raise _too_much(size, "pinned memory", f"only {available / 2**30:.1f} GiB are available")
        pointer = ctypes.c_void_p()
        bind_context(device)
        allocate_pinned, _ = _driver()
        error = allocate_pinned(ctypes.byref(pointer), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
        if error or not pointer.value:
            if torch.version.hip:  # or torch's next launch would report it
                _compat.gpu_runtime_library().hipGetLastError()
            raise _too_much(size, "pinned memory", f"the driver refused with error {error}")
        self.address, self.size = pointer.value, size
        data = self.address, False  # not read-only
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}
        weakref.finalize(self, _free, self.address, device).atexit = False


_blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()


def allocate(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor of `device` that takes none of a GPU's memory."""
    size = elements * dtype.itemsize
    if device.type != "cuda" or not size:
        try:
            return torch.empty(elements, dtype=dtype, device=device)
        except RuntimeError as error:
            raise _too_much(size, "memory", "the allocator refused") from error
    _free_unused()
    with torch.cuda.device(device):
        block = _Block(size, device)
        tensor = torch.as_tensor(block, device=device)
    _blocks[block.address] = block
    return tensor.view(dtype)


def on_cpu(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor, once the GPU is done with it. Saved as a GPU's, it would be loaded into one."""
    block = _blocks.get(tensor.data_ptr()) if tensor.is_cuda else None
    if block is None:
        return tensor
    torch.cuda.synchronize(tensor.device)
    buffer: Any = (ctypes.c_char * block.size).from_address(block.address)
    buffer.block = block
    return torch.frombuffer(buffer, dtype=tensor.dtype, count=tensor.numel())


def copy(target: Tensor, source: Tensor) -> None:
    """In parts, since a copy that changes both type and device makes a temporary."""
    if not (source.is_meta or target.is_meta):
        parts = (tensor.detach().reshape(-1).split(_COPIED_ELEMENTS) for tensor in (target, source))
        for new, old in zip(*parts, strict=True):
            new.copy_(old)


def moved(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy in the host memory of another device, or of another type."""
    new = allocate(tensor.numel(), dtype, device)
    copy(new, tensor)
    return new
