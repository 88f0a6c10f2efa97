"""The head's formulas: what is kept of a token's logits, and the outputs and the gradient that follow from it.

With u a logit before the temperature, its exponent is t = (u - row_max) * exp2_scale, where exp2_scale is
log2(e) / temperature. Its probability is p = 2^t / sum_exp. Subtracting before scaling is what keeps logits that are
far from zero exact. The kernels have the same formulas, and build the same two records.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LN2 = math.log(2)
FP32_MAX = torch.finfo(torch.float32).max
MIN_ROW_MAX = -FP32_MAX  # the maximum of no logits, or of masked ones: with -inf there, their t would be NaN
MIN_EXPONENT = -200.0  # 2^t is zero by now, and zero times -inf would be NaN
OPTIONAL = ("entropy", "mean_logprob", "log_collision")
DIFFERENTIABLE = ("logprob", "logsumexp", *OPTIONAL)


class Sums(NamedTuple):
    """Over some of the vocabulary, for each token. As a tensor they are its last dimension, in this order."""

    row_max: Tensor  # the largest u
    sum_exp: Tensor  # of 2^t
    sum_t_exp: Tensor  # of t * 2^t, for the entropy
    sum_t: Tensor  # for the mean log-prob
    sum_exp_squared: Tensor  # of 2^2t, for the collision probability
    target_logit: Tensor  # the target's u, or -inf if it is elsewhere


class Coefficients(NamedTuple):
    """All that a token's row of dlogits needs, besides its logits. As a tensor they are its last dimension.

        log2(p) = (u - row_max) * exp2_scale - log2_sum_exp
        dlogits = p * (per_p + per_p_log_p * log2(p) + per_p_squared * p) + constant + at_target * is_target

    Under a soft cap that is multiplied by its derivative, 1 - (u / softcap)^2. The five terms from `per_p` to
    `at_target` include scale / temperature, so dlogits is the gradient of `hidden @ weight.T + bias`.
    """

    exp2_scale: Tensor
    row_max: Tensor
    log2_sum_exp: Tensor
    per_p: Tensor
    per_p_log_p: Tensor
    per_p_squared: Tensor
    constant: Tensor
    at_target: Tensor
    target_logit: Tensor


class TokenStatistics(NamedTuple):
    """What `token_statistics` returns. Each is FP32 in the shape of the targets, and 0 for an ignored token.

    Attributes:
        logprob: The log-probability of the target.
        logsumexp: Of the logits, after the scale, the cap and the temperature.
        is_top: A bool, which is true where no logit is larger than the target's. It has no gradient.
        entropy: Of the distribution. This and the next two are None unless `outputs` names them.
        mean_logprob: The mean of the log-probabilities over the vocabulary.
        log_collision: The log of the sum of squared probabilities.
    """

    logprob: Tensor
    logsumexp: Tensor
    is_top: Tensor
    entropy: Tensor | None = None
    mean_logprob: Tensor | None = None
    log_collision: Tensor | None = None


def named(outputs: Sequence[Tensor], optional_names: list[str]) -> TokenStatistics:
    """From a list as `outputs` gives it."""
    logprob, log_sum, is_top, *optional = outputs
    return TokenStatistics(logprob, log_sum, is_top, **dict(zip(optional_names, optional, strict=True)))


def exp2_scales(temperatures: Tensor) -> Tensor:
    return (1 / LN2) / temperatures


def sums_of_nothing(tokens: int, device: torch.device) -> Tensor:
    table = torch.zeros(tokens, len(Sums._fields), dtype=torch.float32, device=device)
    sums = Sums(*table.unbind(1))
    sums.row_max.fill_(MIN_ROW_MAX)
    sums.target_logit.fill_(-math.inf)
    return table


def merge(parts: Tensor, counts: list[int], exp2_scale: Tensor) -> Tensor:
    """[parts, tokens, Sums] to [tokens, Sums], where a part had `counts` logits. In order, whatever the batch."""
    largest = Sums(*parts.amax(0).unbind(1))
    sum_exp = sum_t_exp = sum_t = sum_exp_squared = torch.zeros_like(largest.row_max)
    for table, count in zip(parts, counts, strict=True):
        if count:
            part = Sums(*table.unbind(1))
            shift = (part.row_max - largest.row_max) * exp2_scale
            factor = shift.double().exp2().float()  # in FP32, a CPU's vector and scalar code differ in the last bit
            sum_exp = sum_exp + factor * part.sum_exp
            sum_t_exp = sum_t_exp + factor * (part.sum_t_exp + part.sum_exp * shift.clamp(min=MIN_EXPONENT))
            sum_t = sum_t + (part.sum_t + count * shift)
            sum_exp_squared = sum_exp_squared + factor * factor * part.sum_exp_squared
    return torch.stack(Sums(largest.row_max, sum_exp, sum_t_exp, sum_t, sum_exp_squared, largest.target_logit), 1)


def log(values: Tensor) -> Tensor:
    return values.double().log().float() if values.is_cpu else values.log()


def _entropy(sums: Sums) -> Tensor:
    return log(sums.sum_exp) - LN2 * sums.sum_t_exp / sums.sum_exp


def logsumexp(sums: Sums, temperatures: Tensor) -> Tensor:
    return sums.row_max / temperatures + log(sums.sum_exp)


def outputs(
    table: Tensor, temperatures: Tensor, is_live: Tensor, vocab_size: int, names: Collection[str]
) -> list[Tensor]:
    """From [tokens, Sums]: logprob, logsumexp, is_top, and the optional `names`. They are zero where not `is_live`."""
    sums = Sums(*table.unbind(1))
    log_sum = log(sums.sum_exp)
    found = [(sums.target_logit - sums.row_max) / temperatures - log_sum, logsumexp(sums, temperatures)]
    if "entropy" in names:
        found.append(_entropy(sums))
    if "mean_logprob" in names:
        found.append(sums.sum_t * (LN2 / vocab_size) - log_sum)
    if "log_collision" in names:
        found.append(log(sums.sum_exp_squared) - 2 * log_sum)
    found = [torch.where(is_live, values, 0) for values in found]
    return [*found[:2], is_live & (sums.target_logit >= sums.row_max), *found[2:]]


def merge_ranks(parts: Tensor, counts: list[int], temperatures: Tensor, is_live: Tensor, names: str) -> list[Tensor]:
    """From each rank's sums over its `counts` classes, [ranks, tokens, Sums]: the merged sums, and then the outputs."""
    sums = merge(parts, counts, exp2_scales(temperatures)) if len(counts) > 1 else parts[0].clone()
    return [sums, *outputs(sums, temperatures, is_live, sum(counts), names.split())]


def coefficients(
    table: Tensor, temperatures: Tensor, vocab_size: int, scale: float, grads: dict[str, Tensor]
) -> Tensor:
    """[tokens, Coefficients], from [tokens, Sums] over the whole vocabulary, and each output's upstream gradient."""
    sums = Sums(*table.unbind(1))
    at_target = grads["logprob"]
    per_p = grads.get("logsumexp", 0.0) - at_target
    per_p_log_p = per_p_squared = constant = torch.zeros_like(at_target)
    if "entropy" in grads:
        per_p = per_p - grads["entropy"] * _entropy(sums)
        per_p_log_p = grads["entropy"] * -LN2
    if "mean_logprob" in grads:
        per_p = per_p - grads["mean_logprob"]
        constant = grads["mean_logprob"] / vocab_size
    if "log_collision" in grads:
        twice = 2 * grads["log_collision"]
        per_p = per_p - twice
        per_p_squared = twice * sums.sum_exp.square() / sums.sum_exp_squared
    terms = torch.stack([per_p, per_p_log_p, per_p_squared, constant, at_target]) * (scale / temperatures)
    fields = exp2_scales(temperatures), sums.row_max, sums.sum_exp.log2(), *terms, sums.target_logit
    return torch.stack(Coefficients(*fields), 1)
