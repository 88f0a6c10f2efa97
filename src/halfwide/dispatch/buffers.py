"""Getting device memory for a launch, cheaply and without waiting for the device."""

import array
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # (shape, dense strides, dtype)

_ALIGNMENT = 512  # as torch's own allocator gives


class Part(int):
    """The address of a buffer within a larger tensor, which it keeps alive. A launcher takes it for a tensor."""

    whole: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def numel(self) -> int:
        return math.prod(self.shape)

    def as_tensor(self) -> torch.Tensor:
        first = (self - self.whole.data_ptr()) // self.dtype.itemsize
        return self.whole.view(self.dtype)[first : first + self.numel()].view(self.shape)


def make_allocator(device: torch.device) -> Allocator:
    """`torch.empty`. On the current GPU it takes Inductor's way past the dispatcher, at half the cost."""
    index = device.index if device.type == "cuda" else None
    empty_on_gpu: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if index is not None and torch._C._cuda_getDevice() == index:
            return empty_on_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def in_one_tensor(new: Allocator, size: int, buffers: int) -> Allocator:
    """An allocator of Parts, with room for this many buffers of `size` bytes in all. Past that it gives tensors."""
    words = (size // _ALIGNMENT + buffers) * (_ALIGNMENT // 4)
    whole = new((words,), (1,), torch.float32)
    free = whole.data_ptr()
    end = free + 4 * words

    def cut(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
        nonlocal free
        after = free + (math.prod(shape) * dtype.itemsize + _ALIGNMENT - 1 & -_ALIGNMENT)
        if after > end:
            return new(shape, strides, dtype)
        part, free = Part(free), after
        part.whole, part.shape, part.dtype = whole, shape, dtype
        return part

    return cut


def shares_scratch(device: torch.device) -> bool:
    """Not on AMD, whose binaries depend on a tensor's size, nor where torch's cache is off for memcheck."""
    return device.type == "cuda" and not (torch.version.hip or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"))


def make_scratch(device: torch.device) -> Callable[[int, int], Allocator]:
    """For buffers that only kernels touch. Each tensor costs the host, so they go `in_one_tensor` where they can."""
    new = make_allocator(device)
    return functools.partial(in_one_tensor, new) if shares_scratch(device) else lambda size, buffers: new


def upload(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """Copy integers to a device, in its current stream. Only a copy from pinned memory leaves the host free.

    Nothing is cached: a CUDA graph would keep the address of a table that a later call had dropped.
    """
    table = torch.frombuffer(array.array("q", values), dtype=torch.int64)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device, copy=True)
