"""What torch's modules do and the embedding ops don't: padding, `max`, `scale_grad_by_freq` and `max_norm`.

Each is plain torch around one lookup, with no shape that depends on a value, so nothing waits for the device. A padding
index reaches the lookup as `NO_ROW`. So its row is no part of the update, and not even decay moves it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halfwide.dispatch.library import unobserved
from halfwide.embedding.drop_ins.inputs import NO_ROW, Bags

# One call of the ops. It takes indices, offsets, per-sample weights, the pooling and the output's type.
LookUp = Callable[[Tensor, Tensor, Tensor | None, str, torch.dtype], Tensor]

_NORM_EPS = 1e-7  # torch's


class _DivideGradient(torch.autograd.Function):
    """A copy of `rows`, through which each row's gradient is divided by its count."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (counts,) = ctx.saved_tensors
        return gradient / counts[:, None], None


def _gather(look_up: LookUp, indices: Tensor, offsets: Tensor, dtype: torch.dtype, by_frequency: bool) -> Tensor:
    """[lookups, width]. With `by_frequency` it is FP32, so that no gradient is rounded after its division."""
    if not by_frequency:
        return look_up(indices, offsets, None, "none", dtype)
    rows = look_up(indices, offsets, None, "none", torch.float32)
    if not rows.requires_grad:
        return rows
    ordered = indices.sort().values
    counts = torch.searchsorted(ordered, indices, right=True) - torch.searchsorted(ordered, indices)
    divided: Tensor = _DivideGradient.apply(rows, counts)
    return divided


def unpooled(look_up: LookUp, bags: Bags, weight: Tensor, padding_idx: int | None, by_frequency: bool) -> Tensor:
    """[lookups, width]. The padding row shows as it is, which need not be zeros."""
    if padding_idx is None:
        return _gather(look_up, bags.indices, bags.offsets, weight.dtype, by_frequency).to(weight.dtype)
    is_padding = bags.indices == padding_idx
    indices = bags.indices.masked_fill(is_padding, NO_ROW)
    rows = _gather(look_up, indices, bags.offsets, weight.dtype, by_frequency).to(weight.dtype)
    padding_row = weight.detach()[padding_idx]
    if not unobserved(rows):
        return torch.where(is_padding[:, None], padding_row, rows)
    values = rows.detach()  # the update skips these lookups anyway, so autograd is spared a pass over the gradient
    torch.where(is_padding[:, None], padding_row, values, out=values)
    return rows


def _bag_sizes(is_counted: Tensor, bags: Bags) -> Tensor:
    if bags.length is not None:
        return is_counted.view(bags.offsets.shape[0] - 1, bags.length).sum(1)
    counted_before = functional.pad(is_counted.cumsum(0), (1, 0))
    return counted_before[bags.offsets.clamp(0, is_counted.shape[0])].diff()


def pooled_with_padding(look_up: LookUp, bags: Bags, dtype: torch.dtype, mode: str, padding_idx: int) -> Tensor:
    """The sum or the mean of each bag's other rows."""
    is_padding = bags.indices == padding_idx
    indices = bags.indices.masked_fill(is_padding, NO_ROW)
    if mode == "sum":
        # The weight of a padding index may be anything, even NaN.
        sample_weights = None if bags.sample_weights is None else bags.sample_weights.masked_fill(is_padding, 0)
        return look_up(indices, bags.offsets, sample_weights, "sum", dtype)
    sums = look_up(indices, bags.offsets, None, "sum", torch.float32)  # the ops' own mean would count the padding
    return (sums / _bag_sizes(~is_padding, bags).clamp(min=1)[:, None]).to(dtype)


def pooled_by_torch(
    look_up: LookUp, bags: Bags, dtype: torch.dtype, mode: str, padding_idx: int | None, by_frequency: bool
) -> Tensor:
    """Gather a row for each lookup, and let torch pool those. So ties, NaNs and empty bags under `max` are its own.

    torch reads each gathered row once, so its backward pass adds nothing up. The update does, in its fixed order.
    """
    indices, offsets = bags.indices, bags.offsets
    lookups = indices.shape[0]
    places = torch.arange(lookups, device=indices.device)
    # The lookup reports bad offsets, but on a GPU only later. Until then torch's kernel must stay in bounds.
    starts = offsets[:-1].clamp(0, lookups).cummax(0).values.long()
    starts[:1].zero_()
    padding_place = None
    if padding_idx is not None:  # torch skips one row, so all padding points at a spare one, in a last bag of its own
        is_padding, padding_place = indices == padding_idx, lookups
        places = places.masked_fill(is_padding, padding_place)
        indices = functional.pad(indices.masked_fill(is_padding, NO_ROW), (0, 1), value=NO_ROW)
        offsets = torch.cat([offsets, offsets[-1:] + 1])
    rows = _gather(look_up, indices, offsets, dtype, by_frequency)
    pooled = functional.embedding_bag(
        places, rows, starts, mode=mode, per_sample_weights=bags.sample_weights, padding_idx=padding_place
    )
    return pooled.to(dtype)


def renormalize(weight: Tensor, bags: Bags, max_norm: float, norm_type: float) -> None:
    """Scale the looked-up rows that are longer than `max_norm` down to it, unless the batch is out of bounds."""
    if not (weight.shape[0] and bags.indices.shape[0]):
        return
    table, offsets = weight.detach(), bags.offsets
    indices = bags.indices.clamp(0, table.shape[0] - 1)
    are_offsets_sound = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] == indices.shape[0])
    is_sound = are_offsets_sound & (indices == bags.indices).all()
    rows = table[indices].float()
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    scales = torch.where(is_sound & (norms > max_norm), max_norm / (norms + _NORM_EPS), 1.0)
    table[indices] = (rows * scales).to(table.dtype)  # a repeated index writes the same row again
