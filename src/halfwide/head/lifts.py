"""Scaling the logits' gradient into FP16's range, by a power of two for each token.

With one scale for the whole call, a token at a tiny temperature or with a huge upstream gradient would flush all the
others to zero. A token's row of dgrad is simply scaled back. wgrad sums over tokens, so there the other operand's row
takes the inverse, up to one factor for the whole call that is undone on the FP32 sums.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.head.statistics import Slopes
from halfwide.tiling.gradients import fp16_grad_scale

_PER_P, _CONSTANT, _CHOSEN = (Slopes._fields.index(name) for name in ("per_p", "constant", "chosen"))
_TINY = torch.finfo(torch.float32).tiny


class Lifts(NamedTuple):
    gains: Tensor  # [rows]: what undoes each row's lift, or 0 if it has no gradient
    largest: Tensor  # [1]: the largest of them
    shares: Tensor  # [rows]: gains / largest


def _cancel_greedy_tokens(table: Tensor) -> None:
    """A greedy token's slopes are huge and cancel, so add them up here, or they would set the scale of wgrad.

    Its target has all the probability, and so low a temperature that a logit's last bit would halve any other's.
    """
    slopes = Slopes(*table.unbind(1))
    greedy = (slopes.log2_total == 0) & (slopes.chosen >= slopes.top) & (slopes.top.abs() * slopes.rate > 2**24)
    slopes.at_target.add_(torch.where(greedy, slopes.per_p + slopes.per_p_squared, 0))
    table[:, _PER_P:_CONSTANT].masked_fill_(greedy[:, None], 0)
    slopes.log2_total.masked_fill_(greedy, math.inf)  # every p is then 0, even if a logit is made again with other bits


def lift_slopes(table: Tensor) -> Lifts:
    """Scale each row of packed `Slopes` in place, so that its gradient's largest possible entry is near 2^14."""
    _cancel_greedy_tokens(table)
    factors = table[:, _PER_P:_CHOSEN]
    sizes = factors.abs().sum(1, keepdim=True).nan_to_num_(0, 0, 0)
    lifts = fp16_grad_scale(sizes, 1)
    factors.mul_(lifts)
    gains = torch.where(sizes > 0, lifts.reciprocal(), 0).view(-1)
    largest = gains.amax(0, keepdim=True).clamp_(min=_TINY)
    return Lifts(gains, largest, gains / largest)


def for_hidden(lifts: Lifts, hidden: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The scale of each packed hidden state in wgrad, and the gain on that product. The largest fills FP16's range."""
    if not hidden.shape[1]:
        return lifts.shares, lifts.largest
    heights = torch.linalg.vector_norm(hidden, math.inf, 1).nan_to_num_(0, 0, 0)
    lift = fp16_grad_scale(heights[order] * lifts.shares, 0)
    return lifts.shares * lift, lifts.largest / lift


def scale_ones(lifts: Lifts, ones: Tensor) -> Tensor:
    """Likewise, and in place, for the ones whose product is the bias's gradient. Return the gain."""
    ones.copy_(lifts.shares[:, None] * 2**15)
    return lifts.largest / 2**15
