"""The one value that `logprobs` or `cross_entropy` makes of a token's statistics, and the chain rule back through it.

Left to autograd, each step of this arithmetic would be a node, and a short loss would wait for the host to walk them.
"""

from collections.abc import Sequence

from torch import Tensor

from halfwide.head.problem import Request
from halfwide.head.statistics import TokenStatistics

LOGPROB = "logprob"  # a `Request.reduction`, beside "none", "sum" and "mean": the result is the log-prob, and no loss


def value(found: TokenStatistics, live_count: Tensor, request: Request) -> tuple[Tensor, list[Tensor]]:
    """The result, and what `upstream` needs: the logsumexp under a z-loss, and last the divisor of a mean."""
    if request.reduction == LOGPROB:
        return found.logprob, []
    loss, kept = -found.logprob, []
    if found.mean_logprob is not None:
        loss = (1 - request.label_smoothing) * loss - request.label_smoothing * found.mean_logprob
    if request.z_loss:
        loss = loss + request.z_loss * found.logsumexp.square()
        kept.append(found.logsumexp)
    if request.reduction != "none":
        loss = loss.sum()
    if request.reduction == "mean":
        kept.append(divisor := live_count.clamp(min=1).view(()))
        loss = loss / divisor
    return loss, kept


def statistics_gradients(factor: Tensor, logsumexp: Tensor | None, tokens: int, request: Request) -> dict[str, Tensor]:
    """Given `factor`, the gradient of each token's own value, that of each statistic in it."""
    factor = factor.expand(tokens)  # first, so that the products are dense, and need no copy for a kernel
    if request.reduction == LOGPROB:
        return {"logprob": factor}
    grads = {"logprob": factor * (request.label_smoothing - 1)}
    if request.z_loss and logsumexp is not None:
        grads["logsumexp"] = factor * request.z_loss * (2 * logsumexp)
    if request.mean_logprob:
        grads["mean_logprob"] = factor * -request.label_smoothing
    return grads


def upstream(grads: Sequence[Tensor], kept: Sequence[Tensor], tokens: int, request: Request) -> list[Tensor]:
    """From the gradients of the result and of any entropy, those of `request.differentiable`.

    An early schedule has applied the chain rule already, and gets only each token's factor.
    """
    grad, *grad_entropy = grads
    factor = grad / kept[-1] if request.reduction == "mean" else grad
    if request.early:
        return [factor.expand(tokens)]
    found = statistics_gradients(factor, kept[0] if request.z_loss else None, tokens, request)
    return [grad_entropy[0] if name == "entropy" else found[name] for name in request.differentiable]
