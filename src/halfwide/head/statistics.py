"""What is known of a token's logits without keeping them, and what follows from it.

With u the logits before temperature, a token's `rate` is log2(e) / temperature, and each logit has the exponent
t = (u - top) * rate. Subtracting before scaling is what keeps logits that are far from zero exact.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LN2 = math.log(2)
NO_TOP = -3e38  # the top of no logits, or of masked ones: with -inf there, their exponents would be NaN
LEAST_EXPONENT = -200.0  # 2^t is zero by now, and zero times -inf would be NaN
OPTIONAL = ("entropy", "mean_logprob", "log_collision")


class Sums(NamedTuple):
    """Over some of the vocabulary, for each token. As a tensor they are its last dimension, in this order."""

    top: Tensor  # the largest u
    total: Tensor  # of 2^t
    weighted: Tensor  # of t * 2^t, for the entropy
    exponents: Tensor  # of t, for the mean log-prob
    squares: Tensor  # of 2^2t, for the collision probability
    chosen: Tensor  # the target's u, or -inf if it is elsewhere


class Slopes(NamedTuple):
    """For each token, what its logits' gradient is made of. With p a probability and t = log2(p), that gradient is

    p * (per_p + per_p_log_p * t + per_p_squared * p) + constant + (at_target, if this is the target)

    times the soft cap's slope.
    """

    rate: Tensor
    top: Tensor
    log2_total: Tensor
    per_p: Tensor
    per_p_log_p: Tensor
    per_p_squared: Tensor
    constant: Tensor
    at_target: Tensor
    chosen: Tensor


class TokenStatistics(NamedTuple):
    """Each is FP32 in the shape of the targets, and 0 for an ignored token. The last three must be asked for."""

    logprob: Tensor
    logsumexp: Tensor
    is_top: Tensor  # bool: no logit is larger than the target's
    entropy: Tensor | None = None
    mean_logprob: Tensor | None = None  # over the vocabulary
    log_collision: Tensor | None = None  # the log of the sum of squared probabilities


def new_sums(hidden: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], len(Sums._fields), dtype=torch.float32)


def of_nothing(tokens: int, device: torch.device) -> Tensor:
    sums = torch.zeros(tokens, len(Sums._fields), dtype=torch.float32, device=device)
    sums[:, 0], sums[:, -1] = NO_TOP, -math.inf
    return sums


def merged(parts: Tensor, counts: list[int], rates: Tensor) -> Tensor:
    """Join [parts, tokens, sums], where a part had `counts` logits. One by one, so that no batch changes the order."""
    top, chosen = parts[:, :, 0].amax(0), parts[:, :, -1].amax(0)
    total = weighted = exponents = squares = torch.zeros_like(top)
    for part, count in zip(parts, counts, strict=True):
        if count:
            own = Sums(*part.unbind(1))
            shift = (own.top - top) * rates
            factor = shift.double().exp2().float()  # in FP32, a CPU's vector and scalar code differ in the last bit
            total = total + factor * own.total
            weighted = weighted + factor * (own.weighted + own.total * shift.clamp(min=LEAST_EXPONENT))
            exponents = exponents + (own.exponents + count * shift)
            squares = squares + factor * factor * own.squares
    return torch.stack(Sums(top, total, weighted, exponents, squares, chosen), 1)


def _log(values: Tensor) -> Tensor:
    return values.double().log().float() if values.is_cpu else values.log()


def _entropy(sums: Sums) -> Tensor:
    return _log(sums.total) - LN2 * sums.weighted / sums.total


def outputs(table: Tensor, temperatures: Tensor, kept: Tensor, vocabulary: int, asked: tuple[str, ...]) -> list[Tensor]:
    """The log-prob, the logsumexp, whether the target is on top, and those of OPTIONAL that are asked for."""
    sums = Sums(*table.unbind(1))
    log_total = _log(sums.total)
    found = [(sums.chosen - sums.top) / temperatures - log_total, sums.top / temperatures + log_total]
    if "entropy" in asked:
        found.append(_entropy(sums))
    if "mean_logprob" in asked:
        found.append(sums.exponents * (LN2 / vocabulary) - log_total)
    if "log_collision" in asked:
        found.append(_log(sums.squares) - 2 * log_total)
    logprob, logsumexp, *optional = [torch.where(kept, values, 0) for values in found]
    return [logprob, logsumexp, kept & (sums.chosen >= sums.top), *optional]


def rates_of(temperatures: Tensor) -> Tensor:
    return (1 / LN2) / temperatures


def slopes(table: Tensor, temperatures: Tensor, vocabulary: int, scale: float, upstream: dict[str, Tensor]) -> Tensor:
    """[tokens, Slopes], from the upstream gradient of each output by its name."""
    sums, at_target = Sums(*table.unbind(1)), upstream["logprob"]
    per_p = upstream["logsumexp"] - at_target
    per_p_log_p = per_p_squared = constant = torch.zeros_like(at_target)
    if "entropy" in upstream:
        per_p, per_p_log_p = per_p - upstream["entropy"] * _entropy(sums), upstream["entropy"] * -LN2
    if "mean_logprob" in upstream:
        per_p, constant = per_p - upstream["mean_logprob"], upstream["mean_logprob"] / vocabulary
    if "log_collision" in upstream:
        twice = 2 * upstream["log_collision"]
        per_p, per_p_squared = per_p - twice, twice * sums.total.square() / sums.squares
    factors = torch.stack([per_p, per_p_log_p, per_p_squared, constant, at_target], 1) * (scale / temperatures)[:, None]
    place = torch.stack([rates_of(temperatures), sums.top, sums.total.log2()], 1)
    return torch.cat([place, factors, sums.chosen[:, None]], 1)
