"""The steps that the operators share: making an index on the device, and gathering by it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfwide.adapters import HALF_TYPES
from halfwide.integrations.fbgemm.provided import checks


def index_type(*sizes: int) -> torch.dtype:
    """int32 if it is known to reach through all these sizes, since an index is most of a gather's traffic."""
    fits = all(isinstance(size, int) and size < 2**31 - 1 for size in sizes)
    return torch.int32 if fits else torch.int64


def shifted_positions(starts: Tensor, shifts: Tensor, total: int) -> Tensor:
    """Each position below `total`, plus the shift of the segment in which it lies.

    The result rises by one within a segment and jumps between two, so it is a prefix sum. That takes the same time
    for a few long segments as for many short ones, where `repeat_interleave` would give each segment one warp.

    Args:
        starts: [segments]: each one's first position, in order, from 0 to at most `total`.
        shifts: [segments], of the result's type.
        total: The end of the last segment.
    """
    steps = shifts.new_ones(total + 1)  # the spare one takes the jumps of empty segments at the end
    jumps = shifts.diff(prepend=steps[:1])
    return steps.index_add_(0, starts, jumps).narrow(0, 0, total).cumsum(0, dtype=shifts.dtype)


def inverse_of(order: Tensor, dtype: torch.dtype) -> Tensor:
    """The permutation that undoes `order`."""
    positions = torch.arange(order.numel(), dtype=dtype, device=order.device)
    return torch.empty_like(positions).scatter_(0, order.long(), positions)


def select(tensor: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """`index_select`, whose backward sums the gradients of a repeated index in FP32 even for a 16-bit tensor."""
    if tensor.dtype in HALF_TYPES and tensor.requires_grad and torch.is_grad_enabled():
        return tensor.float().index_select(dim, index).to(tensor.dtype)
    return tensor.index_select(dim, index)


def upload(numbers: Sequence[object], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """A tensor on the device of `beside`. It goes through pinned memory, since any other copy waits for the GPU."""
    if beside.is_cuda and checks.is_eager(beside):
        return torch.tensor(numbers, dtype=dtype, device="cpu").pin_memory().to(beside.device, non_blocking=True)
    return torch.tensor(numbers, dtype=dtype, device=beside.device)
