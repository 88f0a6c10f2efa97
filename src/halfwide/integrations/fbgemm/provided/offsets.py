"""Prefix sums of lengths, and what is computed for each segment between two offsets."""

import torch
from torch import Tensor

from halfwide.adapters import HALF_TYPES, jagged
from halfwide.integrations.fbgemm.provided import checks, indexing


def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """[n] or [rows, n] lengths, to [n + 1] or [rows, n + 1] offsets of the same type."""
    if (offsets := jagged.complete_cumsum(t_in)) is not None:
        return offsets
    if t_in.dim() not in (1, 2):
        raise ValueError(f"t_in must be 1-D or 2-D, got shape {list(t_in.shape)}")
    offsets = t_in.new_zeros(*t_in.shape[:-1], t_in.size(-1) + 1)
    if checks.is_eager(t_in) and not t_in.requires_grad:
        torch.cumsum(t_in, -1, dtype=t_in.dtype, out=offsets[..., 1:])  # which saves a copy, but has no derivative
    else:
        offsets[..., 1:] = t_in.cumsum(-1, dtype=t_in.dtype)
    return offsets


def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    """The sum of each element and all before it, through the whole tensor."""
    return t_in.flatten().cumsum(0, dtype=t_in.dtype).view(t_in.shape)


def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    """The sum of all before each element, through the whole tensor."""
    return asynchronous_complete_cumsum(t_in.flatten())[:-1].view(t_in.shape)


def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """[range_size]: each value's position within its segment. The last segment ends at `range_size`."""
    checks.check_offsets("offsets", offsets, range_size)
    return indexing.shifted_positions(offsets, -offsets, range_size)


def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """The sum of `values` between each two neighbours in `csr_seg * batch_size`."""
    checks.check_integers("csr_seg", csr_seg)
    offsets = csr_seg if batch_size == 1 else csr_seg.long() * batch_size
    checks.check_offsets("csr_seg * batch_size", offsets, values.numel())
    values = values.flatten()
    if not values.is_floating_point():
        return asynchronous_complete_cumsum(values).index_select(0, offsets).diff()
    # Differences of a prefix sum would lose the digits of floats.
    wide = values.float() if values.dtype in HALF_TYPES else values
    return torch.segment_reduce(wide, "sum", offsets=offsets, unsafe=True).to(values.dtype)
