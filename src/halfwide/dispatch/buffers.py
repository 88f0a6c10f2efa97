"""Getting device memory for a launch, cheaply and without waiting for the device."""

import array
from collections.abc import Callable, Sequence

import torch

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # (shape, dense strides, dtype)


def make_allocator(device: torch.device) -> Allocator:
    """`torch.empty`. On the current GPU it takes Inductor's way past the dispatcher, at half the cost."""
    index = device.index if device.type == "cuda" else None
    empty_on_gpu: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if index is not None and torch._C._cuda_getDevice() == index:
            return empty_on_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def upload(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """Copy integers to a device, in its current stream. Only a copy from pinned memory leaves the host free.

    Nothing is cached: a CUDA graph would keep the address of a table that a later call had dropped.
    """
    table = torch.frombuffer(array.array("q", values), dtype=torch.int64)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device, copy=True)
