"""Getting device memory for a launch, cheaply and without waiting for the device."""

import array
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from halfwide import _compat

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # (shape, dense strides, dtype)

ALIGNMENT = 512  # as torch's own allocator gives

recorders: dict[int, Any] = {}  # by thread: each `recording.Recorder` that is at work, and must see all allocations


class Part(int):
    """A device pointer to one scratch buffer inside a workspace tensor, `whole`, which it keeps alive.

    A launcher takes it in place of a tensor. Making a view for each buffer would add several microseconds to a step
    that the host paces.
    """

    whole: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def numel(self) -> int:
        return math.prod(self.shape)

    def as_tensor(self) -> torch.Tensor:
        first = (self - self.whole.data_ptr()) // self.dtype.itemsize
        return self.whole.view(self.dtype)[first : first + self.numel()].view(self.shape)


def make_allocator(device: torch.device) -> Allocator:
    """`torch.empty`. On the current GPU it is Inductor's allocator, which takes half the host time."""
    index = device.index if device.type == "cuda" else None

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if index is not None and _compat.current_gpu() == index and not recorders:
            return _compat.empty_on_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def in_one_tensor(new: Allocator, size: int, buffers: int) -> Allocator:
    """A bump allocator over one workspace, which fits this many buffers of `size` bytes in all.

    It returns pointers (`Part`) until the workspace is full, and then tensors from `new`.
    """
    words = (size // ALIGNMENT + buffers) * (ALIGNMENT // 4)
    whole = new((words,), (1,), torch.float32)
    free = whole.data_ptr()
    end = free + 4 * words

    def cut(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
        nonlocal free
        after = free + ((math.prod(shape) * dtype.itemsize + ALIGNMENT - 1) & -ALIGNMENT)
        if after > end:
            return new(shape, strides, dtype)
        part = Part(free)
        part.whole, part.shape, part.dtype = whole, shape, dtype
        free = after
        return part

    return cut


def shares_scratch(device: torch.device) -> bool:
    """Whether scratch buffers may share a workspace.

    Not on AMD, where Triton specialises a kernel on the size of each tensor's storage. Nor with torch's caching
    allocator off, as under compute-sanitizer, which must see each buffer's own bounds.
    """
    return device.type == "cuda" and not (torch.version.hip or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"))


def make_scratch(device: torch.device) -> Callable[[int, int], Allocator]:
    """For buffers that only kernels touch. Each tensor costs host time, so they go `in_one_tensor` where they can."""
    new = make_allocator(device)
    return functools.partial(in_one_tensor, new) if shares_scratch(device) else lambda size, buffers: new


def upload(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """Copy integers to a device, in its current stream. Only a copy from pinned memory does not block the host.

    Nothing is cached: a CUDA graph would keep the address of a tensor that a later call had dropped.
    """
    on_cpu = torch.frombuffer(array.array("q", values), dtype=torch.int64)
    return on_cpu.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_cpu.to(device, copy=True)
