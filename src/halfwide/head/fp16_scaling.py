"""Scaling dlogits into FP16's range, by a power of two for each token. BF16 needs none of this.

With one grad_scale for the whole call, a token at a tiny temperature or with a huge upstream gradient would flush all
the others to zero. A token's row of dgrad is simply multiplied by its inv_scale. wgrad sums over tokens, so there the
token's row of the other operand takes the inv_scale, up to one factor for the whole call that the FP32 sums take.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.head.statistics import Coefficients
from halfwide.tiling.gradients import fp16_grad_scale

_column = Coefficients._fields.index
_TERMS = slice(_column("per_p"), _column("at_target") + 1)
_TERMS_IN_P = slice(_column("per_p"), _column("per_p_squared") + 1)


class InvScales(NamedTuple):
    """What undoes the scaling. In BF16 all are None."""

    by_row: Tensor | None = None  # [rows]: 1 / grad_scale, or 0 for a row with no gradient
    largest: Tensor | None = None  # [1]
    relative: Tensor | None = None  # [rows]: by_row / largest


def _cancel_greedy_tokens(table: Tensor) -> None:
    """A greedy token's terms are huge and cancel, so add them up here, or they would set the scale of wgrad.

    Its target has all the probability, and so low a temperature that a logit's last bit would halve any other's.
    """
    coeffs = Coefficients(*table.unbind(1))
    is_certain = (coeffs.log2_sum_exp == 0) & (coeffs.target_logit >= coeffs.row_max)
    greedy = is_certain & (coeffs.row_max.abs() * coeffs.exp2_scale > 2**24)  # FP32 has 24 bits
    coeffs.at_target.add_(torch.where(greedy, coeffs.per_p + coeffs.per_p_squared, 0))
    table[:, _TERMS_IN_P].masked_fill_(greedy[:, None], 0)
    coeffs.log2_sum_exp.masked_fill_(greedy, math.inf)  # every p is then 0, even if a recomputed logit has other bits


def scale_coefficients(table: Tensor, listed: Tensor | None) -> InvScales:
    """Scale each row of [rows, Coefficients] in place, so that its largest possible dlogit is near 2^14.

    `listed` is [rows, K]: the dlogits at listed ids, which take the place of a target's. They are scaled too.
    """
    _cancel_greedy_tokens(table)
    if listed is not None:
        table[:, _column("at_target")] = listed.abs().amax(1)
    terms = table[:, _TERMS]
    bounds = terms.abs().sum(1, keepdim=True).nan_to_num_(0, 0, 0)
    grad_scales = fp16_grad_scale(bounds, 1)
    terms.mul_(grad_scales)
    if listed is not None:
        listed.mul_(grad_scales)
    by_row = torch.where(bounds > 0, grad_scales.reciprocal(), 0).view(-1)
    largest = by_row.amax(0, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    return InvScales(by_row, largest, by_row / largest)


def for_hidden(inv_scales: InvScales, hidden: Tensor, order: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """For the weight's gradient: a scale for each packed hidden state, which fills FP16's range, and the inv_scale."""
    if inv_scales.relative is None or inv_scales.largest is None or not hidden.shape[1]:
        return inv_scales.relative, inv_scales.largest
    magnitudes = torch.linalg.vector_norm(hidden, math.inf, 1).nan_to_num_(0, 0, 0)
    range_scale = fp16_grad_scale(magnitudes[order] * inv_scales.relative, 0)
    # dW = (largest / range_scale) * dlogits.T @ (relative * range_scale * hidden), as largest * relative = inv_scale.
    return inv_scales.relative * range_scale, inv_scales.largest / range_scale


def for_ones(inv_scales: InvScales, ones: Tensor) -> Tensor | None:
    """For the bias's gradient, dlogits.T @ ones: scale the ones in place, and return the inv_scale."""
    if inv_scales.relative is None or inv_scales.largest is None:
        return None
    ones.copy_(inv_scales.relative[:, None] * 2**15)
    return inv_scales.largest / 2**15
