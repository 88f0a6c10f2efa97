"""What a call of the head's fused ops must give: values from float64 autograd, each element with a bound of its own.

The bounds follow the documented arithmetic. All is FP32, but for the logits' gradient, saved exponentials and results.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.head.problem import MIN_CAP_TO_SAVE, PADDING
from halfwide.testing.estimates import ULP, Estimate, last_place
from halfwide.testing.head.operands import IGNORE, LORA_SCALING, LogprobCase, Operands

SPLIT = 2.0**-15  # a LoRA's delta has three factors that are each held as two 16-bit terms
# Half of FP16's least step, as a share of a token's largest possible dlogit, which is scaled to over 2^8.
FP16_FLOOR = 2.0**-33


def _summing_error(a: Tensor, b: Tensor, result: Tensor) -> Tensor:
    """Of `a @ b` in FP32. Roundings add up as a random walk, and a matrix core truncates once in 16 steps."""
    partial_sums = 2 * (a.square() @ b.square()).sqrt() + result.abs()
    return (2 * math.sqrt(len(b)) + len(b) / 16 + 2) * ULP * partial_sums


def _inner_error(source: Tensor, a: Tensor) -> Tensor:
    """Of `source @ a`, a LoRA's input through its first factor."""
    return _summing_error(source, a, source @ a) + SPLIT * (source.square() @ a.square()).sqrt()


class _Noisy(NamedTuple):
    """A matrix on its way through backward. Adding up the worst of every 16-bit rounding would hide a lost token."""

    value: Tensor
    drift: Tensor  # errors that may all point one way
    worst: Tensor  # the sum of the roundings' bounds
    squares: Tensor  # and of their squares

    def rounded(self, unit: float, times: int = 1) -> "_Noisy":
        bound = unit * (self.value.abs() + self.drift)
        return self._replace(worst=self.worst + times * bound, squares=self.squares + times * bound.square())

    def t(self) -> "_Noisy":
        return _Noisy(*(part.t() for part in self))

    def times(self, b: Tensor, unit: float = 0.0) -> "_Noisy":
        """`unit` is the rounding that `b` may get first."""
        a, size = self.rounded(unit) if unit else self, b.abs()
        value = a.value @ b
        return _Noisy(value, a.drift @ size + _summing_error(a.value, b, value), a.worst @ size, a.squares @ b.square())

    def error(self) -> Tensor:
        """Roundings are uniform within their bounds, so this is seven standard deviations."""
        return self.drift + torch.minimum(self.worst, 4 * self.squares.sqrt())


class _Logits(NamedTuple):
    raw: Tensor  # before scale, cap and temperature
    z: Tensor
    error: Tensor  # of z
    derivative: Tensor  # of z by raw
    derivative_error: Tensor


def _unit(case: LogprobCase) -> float:
    return torch.finfo(case.dtype).eps / 2


def _logits(case: LogprobCase, given: dict[str, Tensor], temperature: Tensor, support: Tensor | None) -> _Logits:
    x, w = given["hidden"], given["weight"].t()
    raw = x @ w
    error = _summing_error(x.detach(), w.detach(), raw.detach())
    if case.rank:
        source, a, b = given.get("input", x), given["a"].t(), LORA_SCALING * given["b"].t()
        inner = source @ a
        with torch.no_grad():
            error += (_inner_error(source, a) + SPLIT * inner.abs()) @ b.abs() + case.rank * ULP * raw.abs()
        raw = raw + inner @ b
    masked = given["bias"].isneginf() if case.bias else raw.new_zeros((), dtype=torch.bool)
    if case.bias:
        raw = raw + given["bias"].masked_fill(masked, 0)
        error += ULP * given["bias"].detach().nan_to_num(neginf=0).abs()
    if support is not None:  # padding goes to a last column
        outside = torch.ones(len(x), w.shape[1] + 1, dtype=torch.bool, device=x.device)
        masked = masked | outside.scatter_(1, support % outside.shape[1], False)[:, :-1]
    cap = case.softcap or 0.0
    capped = torch.tanh(case.scale * raw / cap) if cap else None
    z = (case.scale * raw if capped is None else capped * cap).masked_fill(masked, -math.inf) / temperature

    with torch.no_grad():
        chain = case.scale / temperature
        derivative = chain.expand_as(z) if capped is None else chain * (1 - capped.square())
        error = derivative.abs() * error + 8 * ULP * z.nan_to_num(neginf=0).abs()
        derivative_error = 4 * ULP * chain.abs()
        if cap:
            error = error + 4 * ULP * cap / temperature  # a tanh from one exponential errs by places of 1
            saved = (cap / temperature / MIN_CAP_TO_SAVE).clamp(max=1) * _unit(case)  # a low cap saves nothing
            read_back = error if case.recompute else error + saved  # z, from its saved exponential
            derivative_error = derivative_error + 2 * abs(case.scale) / cap * read_back
    return _Logits(raw, z, error, derivative, derivative_error)


class _Softmax(NamedTuple):
    statistics: dict[str, Estimate]  # with autograd's graph on the values. Only "logprob" may have several columns.
    p: Tensor
    log_p: Tensor  # zero where p is
    error: Tensor  # of log p, and so of p as a share of itself


def _softmax(logits: _Logits, targets: Tensor, has_support: bool) -> _Softmax:
    """`targets` are [tokens, K], and may be padding."""

    def total(terms: Tensor) -> Tensor:
        return terms.sum(1, keepdim=True)

    logsumexp = logits.z.logsumexp(1, keepdim=True)
    unbounded = logits.z - logsumexp
    p, log_p = unbounded.exp(), unbounded.masked_fill(unbounded.isinf(), 0)
    entropy, collision = -total(p * log_p), total(p.square())
    counted = unbounded.isfinite() if has_support else torch.ones_like(p, dtype=torch.bool)

    def mean(terms: Tensor) -> Tensor:
        return total(torch.where(counted, terms, 0)) / total(counted)

    def at_targets(terms: Tensor) -> Tensor:
        return torch.where(targets == PADDING, 0, terms.gather(1, targets.clamp(min=0)))

    values = {
        "logprob": at_targets(unbounded),
        "logsumexp": logsumexp.clone(),  # a node of its own, whose gradient leaves out the other statistics'
        "entropy": entropy,
        "mean_logprob": mean(unbounded),
        "log_collision": collision.log(),
    }
    with torch.no_grad():
        summing, own = (8 + math.sqrt(p.shape[1]) / 4) * ULP, logits.error + 2 * ULP * (1 + log_p.abs())
        shared = total(p * own) + summing + 2 * ULP * logsumexp.abs()
        error = own + shared
        errors = {
            "logprob": at_targets(error),
            "logsumexp": shared,
            "entropy": total(p * (1 + (log_p + entropy).abs()) * error) + summing * entropy,
            "mean_logprob": mean(error + summing * logits.z.abs()),
            "log_collision": 2 * total(p.square() * error) / collision + summing,
        }
    return _Softmax({name: Estimate(values[name], errors[name]) for name in values}, p.detach(), log_p.detach(), error)


def _loss(case: LogprobCase, statistics: dict[str, Estimate]) -> Estimate:
    loss = statistics["logprob"] * (case.label_smoothing - 1)
    if case.label_smoothing:
        loss = loss - statistics["mean_logprob"] * case.label_smoothing
    loss = loss + statistics["logsumexp"] * statistics["logsumexp"] * case.z_loss
    if case.reduction == "none":
        return loss
    total = Estimate(loss.value.t(), loss.error.t()).row_sums()
    return total * (1 / max(len(loss.value), 1)) if case.reduction == "mean" else total


def _logit_gradient(case: LogprobCase, logits: _Logits, softmax: _Softmax, grads: dict[str, Tensor]) -> _Noisy:
    """`grads` holds autograd's gradients of "raw", "z" and each statistic."""
    statistics, p, log_p, error = softmax
    size = {name: grads[name].abs().sum(1, keepdim=True) for name in statistics}
    entropy, collision = statistics["entropy"], statistics["log_collision"]
    # The terms that are multiples of p, before they cancel.
    linear = size["logprob"] + size["logsumexp"] + size["mean_logprob"] + 2 * size["log_collision"]
    factor = linear + size["entropy"] * (1 + (log_p + entropy.value).abs())
    squared = 2 * size["log_collision"] * p / collision.value.exp()
    drift = p * (error * (factor + 2 * squared) + size["entropy"] * entropy.error + squared * collision.error)
    drift += 2 * ULP * size["mean_logprob"] / p.shape[1]
    if case.z_loss:  # its gradient is a multiple of the logsumexp
        drift += p * size["logsumexp"] * statistics["logsumexp"].error / statistics["logsumexp"].value.abs()

    stored = torch.zeros_like(p)
    if not case.recompute:
        # The largest exponential is 1, and is saved exactly. Rounding it would swamp a confident token's 1 - p.
        stored = torch.where(p > 0.5, 0, _unit(case) * p * (factor + 2 * squared) * logits.derivative.abs())
        if case.dtype == torch.float16:
            drift += 2.0**-24 * p.amax(1, keepdim=True) * factor
    drift = drift * logits.derivative.abs() + (grads["z"].abs() + drift) * logits.derivative_error
    if case.dtype == torch.float16 and len(p):
        steepest = logits.derivative.abs().amax(1, keepdim=True)
        largest = (linear + size["entropy"] * (1 + math.log(p.shape[1]))) * steepest
        drift += FP16_FLOOR * largest
    return _Noisy(grads["raw"], drift, stored, stored.square()).rounded(_unit(case))


def _gradient_errors(case: LogprobCase, given: dict[str, Tensor], dy: _Noisy) -> dict[str, Tensor]:
    """Before each gradient is rounded to its own type."""
    x, unit = given["hidden"], _unit(case)
    dx = dy.times(given["weight"])
    errors = {"hidden": dx.error(), "weight": dy.t().times(x).error()}
    errors["bias"] = dy.t().times(x.new_ones(len(x), 1)).error()[:, 0]
    if case.rank:
        source = given.get("input", x)
        inner = dy.times(LORA_SCALING * given["b"], unit).rounded(unit)
        errors["a"] = inner.t().times(source).error()
        errors["b"] = dy.t().times(LORA_SCALING * source @ given["a"].t(), unit).error()
        errors["b"] += LORA_SCALING * dy.value.t().abs() @ _inner_error(source, given["a"].t())
        through = inner.times(given["a"], unit)
        errors["input"] = through.error()
        if not case.dropout:  # autograd adds the two parts of this gradient, each already rounded
            parts = (Estimate(part.value, part.error()).stored(case.dtype).error for part in (dx, through))
            errors["hidden"] = next(parts) + next(parts)
    return errors


def _is_top(logits: _Logits, targets: Tensor) -> Estimate:
    """Either answer will do where the target and its best competitor are within their errors of each other."""
    z, error = logits.z.detach(), logits.error
    own, own_error = z.gather(1, targets), error.gather(1, targets)
    surely = (z + error).scatter(1, targets, -math.inf).amax(1, keepdim=True) <= own - own_error
    perhaps = (z - error).amax(1, keepdim=True) <= own + own_error
    return Estimate(surely.double(), (surely != perhaps).double())


def _of_live(grad: Tensor, live: Tensor) -> Tensor:
    """An upstream gradient, as [live tokens, K] or a scalar. That of padding is NaN, and counts for nothing."""
    if grad.dim() == 2:
        return grad[live].nan_to_num(0)
    return grad[live, None] if grad.dim() else grad


def _top(softmax: _Softmax, k: int) -> Estimate:
    """The k largest log-probs in order, whichever of two near-equal classes comes first."""
    values = softmax.log_p.masked_fill(softmax.p == 0, -math.inf).topk(k, 1).values
    return Estimate(values, softmax.error.amax(1, keepdim=True).expand_as(values))


def expected(case: LogprobCase, operands: Operands, shards: Sequence[slice] = ()) -> dict[str, Estimate]:
    """All that `run` must return. Call this first, since `run` adds to main_grad. `shards` are the ranks' rows.

    For `top_logprobs`, the operands must hold the ids that it finds. "top" is then a second test of its log-probs.
    """
    live = (operands.targets != IGNORE).nonzero()[:, 0]
    real, ranks = (torch.arange(count, device=live.device) for count in (case.vocabulary, case.rank))
    # The oracle never sees ignored tokens and padding. Their results are zero, with no error allowed.
    rows = {"hidden": live, "input": live, "weight": real, "bias": real, "b": real, "a": ranks}
    given = {name: tensor.detach()[rows[name]].double().requires_grad_() for name, tensor in operands.inputs.items()}
    temperature = torch.as_tensor(operands.temperature, dtype=torch.float64, device=live.device)
    targets = (operands.targets[:, None] if operands.ids is None else operands.ids)[live].long()
    support = None if operands.support is None else operands.support[live].long()

    logits = _logits(case, given, temperature.expand(operands.targets.shape)[live, None], support)
    softmax = _softmax(logits, targets, has_support=support is not None)
    outputs = {n: _loss(case, softmax.statistics) if n == "loss" else softmax.statistics[n] for n in operands.upstream}
    objective = sum((outputs[name].value * _of_live(grad, live)).sum() for name, grad in operands.upstream.items())
    nodes = given | {"raw": logits.raw, "z": logits.z} | {name: s.value for name, s in softmax.statistics.items()}
    assert isinstance(objective, Tensor)
    found = torch.autograd.grad(objective, list(nodes.values()), materialize_grads=True)
    grads = {name: gradient.detach() for name, gradient in zip(nodes, found, strict=True)}
    if case.function == "token_statistics":
        outputs["is_top"] = _is_top(logits, targets)

    def placed(estimate: Estimate, shape: torch.Size, where: Tensor) -> Estimate:
        value, error = (estimate.value.new_zeros(shape) for _ in range(2))
        value[where], error[where] = estimate.value, estimate.error
        return Estimate(value, error)

    with torch.no_grad():
        wanted = {
            name: Estimate(output.value.sum(), output.error.sum())
            if name == "loss" and case.reduction != "none"
            else placed(output, operands.upstream[name].shape, live)
            if case.listed
            else placed(Estimate(output.value[:, 0], output.error[:, 0]), operands.targets.shape, live)
            for name, output in outputs.items()
        }
        if case.function == "top_logprobs":
            wanted["top"] = _top(softmax, case.listed)
        errors = _gradient_errors(case, given, _logit_gradient(case, logits, softmax, grads))
        for shard in shards:  # a rank rounds its part of this gradient before the group sums them
            part = grads["raw"][:, shard] @ given["weight"][shard]
            errors["hidden"] += last_place(part.abs() + errors["hidden"], case.dtype) / 2
        for name, tensor in operands.inputs.items():
            gradient = Estimate(grads[name], errors[name])
            if name == "weight" and operands.main_grad is not None:
                added, old = placed(gradient, tensor.shape, real), operands.main_grad.double()
                additions = 1 + case.tokens // 128  # one for each block of tokens, at most
                wanted["main_grad"] = Estimate(old, additions * ULP * old.abs()) + added
            elif tensor.requires_grad:
                wanted[f"grad_{name}"] = placed(gradient.stored(tensor.dtype), tensor.shape, rows[name])
    return wanted
