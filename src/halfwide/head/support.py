"""A softmax over each token's own few ids: its `support`, such as what a truncated sampler could have drawn.

The passes give the logits at those ids, with their gradient. The softmax of so few is plain torch, in float64: autograd
then has every statistic's gradient, and neither the batch nor a compiler changes the bits that are left in FP32.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.head import arguments, calls, losses
from halfwide.head.autograd import evaluate
from halfwide.head.problem import PADDING, SUPPORT
from halfwide.head.statistics import TokenStatistics


def _distinct(support: Tensor, is_live: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in order, and the same with padding in place of repeats. An ignored token's is all padding."""
    in_order = support.masked_fill(~is_live[:, None], PADDING).long().sort(1).values
    is_repeat = F.pad(in_order[:, 1:] == in_order[:, :-1], (1, 0))
    return in_order, in_order.masked_fill(is_repeat, PADDING)


def _tempered(logits: Tensor, temperatures: Tensor, is_live: Tensor) -> Tensor:
    """An ignored token gets zeros, so that nothing of it is NaN."""
    return torch.where(is_live[:, None], logits, 0).double() / torch.where(is_live, temperatures, 1)[:, None]


def _statistics(z: Tensor, ids: Tensor, targets: Tensor, is_live: Tensor, names: list[str]) -> TokenStatistics:
    is_target, is_listed = ids == targets[:, None], ids != PADDING
    log_p = z.log_softmax(1)
    found = {"logprob": torch.where(is_target, log_p, 0).sum(1), "logsumexp": z.logsumexp(1)}
    if "entropy" in names:
        found["entropy"] = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(1)
    if "mean_logprob" in names:
        found["mean_logprob"] = torch.where(is_listed, log_p, 0).sum(1) / is_listed.sum(1).clamp(min=1)
    if "log_collision" in names:
        found["log_collision"] = (2 * log_p).logsumexp(1)
    is_top = is_live & (is_target & (z == z.amax(1, keepdim=True))).any(1)
    return TokenStatistics(is_top=is_top, **{name: torch.where(is_live, own, 0).float() for name, own in found.items()})


def over_support(
    head: calls.Head, targets: Tensor, ignore_index: int, support: Tensor, names: list[str], loss: calls.Loss
) -> Sequence[Tensor]:
    """As `calls.statistics`."""
    temperatures, is_live = arguments.as_temperatures(head.keywords.temperature, head.hidden), targets != ignore_index
    _, ids = _distinct(support, is_live)
    operands, request, shards = calls.prepare(head, targets, ignore_index, task=SUPPORT)
    (logits,) = evaluate(operands, request, temperatures, ids, shards, head.into)
    found = _statistics(_tempered(logits, temperatures, is_live), ids, targets, is_live, names)
    return losses.results(found, targets, request._replace(**loss._asdict()))


def logprobs_at(head: calls.Head, ids: Tensor, support: Tensor) -> Tensor:
    """[tokens, K]. An id that is not in its token's support has no probability."""
    temperatures, is_live = arguments.as_temperatures(head.keywords.temperature, head.hidden), (ids != PADDING).any(1)
    in_order, distinct = _distinct(support, is_live)
    ids = ids.long().contiguous()
    targets = ids.amax(1)  # any listed id will do, and a token with none is ignored
    operands, request, shards = calls.prepare(head, targets, PADDING, task=SUPPORT)
    (logits,) = evaluate(operands, request, temperatures, torch.cat([distinct, ids], 1), shards, head.into)
    z = _tempered(logits, temperatures, is_live)
    log_p = z[:, support.shape[1] :] - z[:, : support.shape[1]].logsumexp(1, keepdim=True)
    places = torch.searchsorted(in_order, ids).clamp(max=support.shape[1] - 1)
    log_p = torch.where(in_order.gather(1, places) == ids, log_p, -math.inf)
    return torch.where(ids == PADDING, 0, log_p).float()
