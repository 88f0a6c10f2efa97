"""What torch's modules do and the embedding ops don't: padding, `max`, `scale_grad_by_freq` and `max_norm`.

Each is plain torch around one lookup, with no shape that depends on a value, so nothing waits for the device. A padding
index reaches the lookup as `NO_ROW`. So its row is no part of the update, and not even decay moves it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halfwide import _compat
from halfwide.dispatch.library import unobserved, with_static_floats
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


def _safe_offsets(offsets: Tensor, lookups: int) -> Tensor:
    """A lookup reports bad offsets, but on a GPU only later. Until then torch's kernels must stay in bounds."""
    safe = offsets.clamp(0, lookups).cummax(0).values.long()
    safe[:1].zero_()
    return safe


def by_frequency(
    look_up: LookUp, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, pooling: str, dtype: torch.dtype
) -> Tensor:
    """`look_up`, with each row's gradient divided by its count in `indices`. The rows are gathered, then pooled."""
    if _compat.in_export():  # an exported program has no gradient to divide
        return look_up(indices, offsets, sample_weights, pooling, dtype)
    rows = look_up(indices, offsets, None, "none", torch.float32)
    if rows.requires_grad:
        ordered = indices.sort().values
        counts = torch.searchsorted(ordered, indices, right=True) - torch.searchsorted(ordered, indices)
        rows = _DivideGradient.apply(rows, counts)
    if pooling == "none":
        return rows.to(dtype)
    places = torch.arange(indices.shape[0], device=indices.device)
    starts = _safe_offsets(offsets, indices.shape[0])[:-1]
    return functional.embedding_bag(places, rows, starts, mode=pooling, per_sample_weights=sample_weights).to(dtype)


def rows_with_padding(look_up: LookUp, bags: Bags, weight: Tensor, padding_idx: int) -> Tensor:
    """[lookups, width]. The padding row shows as it is, which need not be zeros."""
    is_padding = bags.indices == padding_idx
    rows = look_up(bags.indices.masked_fill(is_padding, NO_ROW), bags.offsets, None, "none", weight.dtype)
    padding_row = weight.detach()[padding_idx]
    if not unobserved(rows):
        return torch.where(is_padding[:, None], padding_row, rows)
    values = rows.detach()  # the update skips these lookups anyway, so autograd is spared a pass over the gradient
    torch.where(is_padding[:, None], padding_row, values, out=values)
    return rows


def _counts_before(is_counted: Tensor) -> Tensor:
    """[lookups + 1]: how many of the lookups before each place are counted."""
    return functional.pad(is_counted.cumsum(0), (1, 0))


def _bag_sizes(is_counted: Tensor, bags: Bags) -> Tensor:
    if bags.length is not None:
        return is_counted.view(bags.offsets.shape[0] - 1, bags.length).sum(1)
    return _counts_before(is_counted)[bags.offsets.clamp(0, is_counted.shape[0])].diff()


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


def _without_padding(places: Tensor, is_padding: Tensor, offsets: Tensor) -> Tensor:
    """Point each padding lookup at the first other one of its bag, which changes neither a maximum nor who has it.

    A bag of padding alone keeps its places, whose rows are zeros. torch's own `padding_idx` would need a spare row, and
    would make a compiler specialize on the count of lookups.
    """
    counts = _counts_before(~is_padding)
    # Inductor can't search a slice on a GPU.
    firsts = torch.searchsorted(counts, counts[offsets[:-1]] + 1) - 1
    bag = (torch.searchsorted(offsets, places, right=True) - 1).clamp(max=offsets.shape[0] - 2)
    has_others = firsts < offsets[1:]
    return torch.where(is_padding & has_others[bag], firsts[bag], places)


def _exported_maximum(places: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """`run_decompositions` may pick torch's forward-only operator, which raises if it is given rows with a gradient.

    Subtracting an empty sum still leads a backward pass to the lookup, which refuses it.
    """
    detached = rows.view(torch.uint8).view(rows.dtype)  # `detach` would be decomposed into an alias, gradient and all
    return functional.embedding_bag(places, detached, starts, mode="max") - rows[:0].sum()


def maximum(look_up: LookUp, bags: Bags, dtype: torch.dtype, padding_idx: int | None) -> Tensor:
    """Gather a row for each lookup, and let torch pool those. So ties, NaNs and empty bags come out as in its module.

    Each gathered row is in one bag, so torch's backward pass adds nothing up. The update does, in its fixed order.
    """
    indices = bags.indices
    places = torch.arange(indices.shape[0], device=indices.device)
    offsets = bags.offsets if bags.length is not None else _safe_offsets(bags.offsets, indices.shape[0])
    if padding_idx is not None:
        is_padding = indices == padding_idx
        indices = indices.masked_fill(is_padding, NO_ROW)
        places = _without_padding(places, is_padding, offsets)
    # On a GPU, torch's backward pass of "max" takes no BF16.
    rows = look_up(indices, bags.offsets, None, "none", torch.float32 if dtype == torch.bfloat16 else dtype)
    if _compat.in_export():
        return _exported_maximum(places, rows, offsets[:-1]).to(dtype)
    return functional.embedding_bag(places, rows, offsets[:-1], mode="max").to(dtype)


def renormalize(weight: Tensor, bags: Bags, max_norm: float, norm_type: float) -> None:
    """Scale the looked-up rows that are longer than `max_norm` down to it, unless the batch is out of bounds."""
    if not (weight.shape[0] and bags.indices.shape[0]):
        return
    eps = _NORM_EPS
    if torch.compiler.is_compiling():
        max_norm, norm_type, eps = with_static_floats([max_norm, norm_type, eps])
    table, offsets = weight.detach(), bags.offsets
    indices = bags.indices.clamp(0, table.shape[0] - 1)
    are_offsets_sound = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] == indices.shape[0])
    is_sound = are_offsets_sound & (indices == bags.indices).all()
    rows = table[indices].float()
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    scales = torch.where(is_sound & (norms > max_norm), max_norm / (norms + eps), 1.0)
    table[indices] = (rows * scales).to(table.dtype)  # a repeated index writes the same row again
