"""Getting device memory for a launch, cheaply and without waiting for the device."""

import array
import functools
import os
from collections.abc import Callable, Sequence

import torch

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # (shape, dense strides, dtype)
Room = tuple[int, torch.dtype] | None  # a count of elements, and their type

_ALIGNMENT = 512  # as torch's own allocator gives


class Part(int):
    """The address of scratch within a larger tensor, which it keeps alive. Only a launcher can use it."""

    whole: torch.Tensor
    dtype: torch.dtype

    def as_tensor(self) -> torch.Tensor:
        return self.whole.view(self.dtype)[(self - self.whole.data_ptr()) // self.dtype.itemsize :]


def make_allocator(device: torch.device) -> Allocator:
    """`torch.empty`. On the current GPU it takes Inductor's way past the dispatcher, at half the cost."""
    index = device.index if device.type == "cuda" else None
    empty_on_gpu: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if index is not None and torch._C._cuda_getDevice() == index:
            return empty_on_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def in_one_tensor(new: Allocator, *rooms: Room) -> list[Part | None]:
    parts: list[Part | None] = []
    sizes = [-(-room[0] * room[1].itemsize // _ALIGNMENT) * _ALIGNMENT if room else 0 for room in rooms]
    whole = new((sum(sizes) // 4,), (1,), torch.float32)
    address = whole.data_ptr()
    for room, size in zip(rooms, sizes, strict=True):
        part = None
        if room:
            part = Part(address)
            part.whole, part.dtype = whole, room[1]
        parts.append(part)
        address += size
    return parts


def make_scratch(device: torch.device) -> Callable[..., Sequence[torch.Tensor | Part | None]]:
    """Buffers that only kernels touch, one for each `Room`. They share a tensor, as each one costs the host.

    They stay apart for AMD, whose binaries depend on a tensor's size, and where torch's cache is off for memcheck.
    """
    new = make_allocator(device)
    if device.type == "cuda" and not (torch.version.hip or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")):
        return functools.partial(in_one_tensor, new)
    return lambda *rooms: [room and new((room[0],), (1,), room[1]) for room in rooms]


def upload(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """Copy integers to a device, in its current stream. Only a copy from pinned memory leaves the host free.

    Nothing is cached: a CUDA graph would keep the address of a table that a later call had dropped.
    """
    table = torch.frombuffer(array.array("q", values), dtype=torch.int64)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device, copy=True)
