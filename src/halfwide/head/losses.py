"""The one value that `logprobs` or `cross_entropy` makes of a token's statistics, and the chain rule back through it.

Left to autograd, each step of this arithmetic would be a node, and a short loss would wait for the host to walk them.
The `triton` route has the same formulas in `write_loss` and `write_coefficients`.
"""

from typing import NamedTuple

from torch import Tensor

from halfwide.head.problem import Request
from halfwide.head.statistics import Sums, TokenStatistics, logsumexp

LOGPROB = "logprob"  # a `Request.reduction`, beside those of a loss: the result is the log-prob itself
REDUCTIONS = "none", "sum", "mean"


class Terms(NamedTuple):
    """A token's value is logprob * its log-prob + mean_logprob * its mean log-prob + z_loss * its logsumexp^2."""

    logprob: float
    mean_logprob: float
    z_loss: float

    @classmethod
    def of(cls, request: Request) -> "Terms":
        if request.reduction not in REDUCTIONS:
            return cls(1.0, 0.0, 0.0)
        return cls(request.label_smoothing - 1, -request.label_smoothing, request.z_loss)


def divisor(targets: Tensor, request: Request) -> Tensor:
    """Of a mean."""
    return (targets != request.ignore_index).sum().clamp(min=1)


def results(found: TokenStatistics, targets: Tensor, request: Request) -> list[Tensor]:
    """The statistics that were found, or under a reduction its value and any entropy."""
    if not request.reduction:
        return [own for own in found if own is not None]
    value = found.logprob
    if request.reduction != LOGPROB:
        terms = Terms.of(request)
        value = terms.logprob * value
        if found.mean_logprob is not None:
            value = value + terms.mean_logprob * found.mean_logprob
        if terms.z_loss:
            value = value + terms.z_loss * found.logsumexp.square()
    if request.is_reduced:
        value = value.sum() / divisor(targets, request) if request.reduction == "mean" else value.sum()
    return [value] if found.entropy is None else [value, found.entropy]


def statistics_gradients(
    grads: dict[str, Tensor], sums: Tensor, temperatures: Tensor, live_count: Tensor, request: Request
) -> dict[str, Tensor]:
    """From the gradients of `request.differentiable`, that of each statistic, for each token."""
    if request.reduction not in REDUCTIONS:
        return grads
    terms, factor = Terms.of(request), grads["logprob"].expand_as(temperatures)
    if request.reduction == "mean":
        factor = factor / live_count.clamp(min=1)
    found = grads | {"logprob": factor * terms.logprob}
    if terms.z_loss:
        found["logsumexp"] = factor * terms.z_loss * (2 * logsumexp(Sums(*sums.unbind(1)), temperatures))
    if request.mean_logprob:
        found["mean_logprob"] = factor * terms.mean_logprob
    return found
