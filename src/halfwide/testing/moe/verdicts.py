"""Running a training step of an expert layer, and judging each result against the oracle."""

from collections.abc import Iterator

import torch
from torch import Tensor

import halfwide as hw
from halfwide.moe.arguments import members_of
from halfwide.testing.estimates import Estimate
from halfwide.testing.judging import Finding, Verdict, bits, combined, compared
from halfwide.testing.moe.operands import LayerCase, Operands, forward, step
from halfwide.testing.moe.oracle import Noisy, expected

# In units of the root of an element's `variance`. The most seen on the `composed` route, which rounds most often, is
# 2.1 and 0.46.
MOST_ERROR = 4.0  # of any element
MOST_RMS_ERROR = 0.6  # over a whole result
_FEWEST_FOR_RMS = 256  # elements


def compare(name: str, result: Tensor, wanted: Noisy) -> Finding:
    label = "the output" if name == "out" else f"the gradient of {name}"
    if result.shape != wanted.value.shape:
        return Finding(torch.inf, f"{label} has shape {tuple(result.shape)}")
    finite = wanted.value.isfinite() & wanted.variance.isfinite()
    if name == "out" and result[~finite].isfinite().any():
        return Finding(torch.inf, "the output is finite where its inputs are not")
    result = result.where(finite, 0)
    value, noise = wanted.value.where(finite, 0), wanted.variance.sqrt().where(finite, 0)
    each = compared(label, result, Estimate(value, MOST_ERROR * noise))
    ratios = ((result - value) / noise)[noise > 0]
    if each.fault or len(ratios) < _FEWEST_FOR_RMS:
        return each
    share = float(ratios.square().mean().sqrt()) / MOST_RMS_ERROR
    return Finding(
        max(each.error, share), None if share <= 1 else f"{label} has {share:.3g} times the RMS error allowed"
    )


def _judge_results(
    case: LayerCase, operands: Operands, results: dict[str, Tensor], old: dict[str, Tensor]
) -> Iterator[Finding]:
    """`old` has what each `main_grad` held."""
    wanted = expected(case, operands)
    for name, result in results.items():
        total = wanted[name]
        dtype = case.dtype if name == "out" else members_of(getattr(operands, name))[0].dtype
        if name in old:
            dtype = torch.float32
            total = Noisy(total.value + old[name], total.variance)
            idle = [expert for expert in range(case.count) if not (operands.owners == expert).any()]
            if not torch.equal(bits(result[idle]), bits(old[name][idle])):
                yield Finding(torch.inf, f"{name}'s main_grad changed for an idle expert")
        if result.dtype != dtype:
            yield Finding(torch.inf, f"the result for {name} is {result.dtype}")
        yield compare(name, result, total.rounded(dtype))


def _judge_invariance(case: LayerCase, operands: Operands, out: Tensor) -> Iterator[Finding]:
    """Run a few tokens again, each alone and with no gradient."""
    for token in sorted({0, case.tokens // 2, case.tokens - 1}):
        one = slice(token, token + 1)
        if case.sizes is None:
            choices: Tensor | list[int] = operands.choices[one]
        else:
            choices = [int(operands.owners[token] == expert) for expert in range(case.count)]
        weights = None if operands.weights is None else operands.weights[one].clone()
        with torch.no_grad():
            alone = forward(case, operands._replace(x=operands.x[one], choices=choices, weights=weights))
        if not torch.equal(bits(alone), bits(out[one])):
            yield Finding(torch.inf, f"token {token} has other bits when it is run alone")


def _stacked_main_grads(operands: Operands) -> dict[str, Tensor]:
    return {name: torch.stack(list(buffers)) for name, buffers in operands.main_grads.items()}


def _restore(operands: Operands, stacked: dict[str, Tensor]) -> None:
    for name, values in stacked.items():
        for buffer, value in zip(operands.main_grads[name], values, strict=True):
            buffer.copy_(value)


def judge(case: LayerCase, operands: Operands) -> Verdict:
    """Run a case on whichever route the options give, and say what is wrong with its results, if anything."""
    old = _stacked_main_grads(operands)
    before = [bits(buffer).clone() for buffer in operands.buffers]
    with hw.trace() as calls:
        results = step(case, operands) | _stacked_main_grads(operands)
    _restore(operands, old)
    if not all(map(torch.equal, before, map(bits, operands.buffers))):
        return Verdict(calls, torch.nan, "it wrote somewhere other than its outputs")
    findings = list(_judge_results(case, operands, results, old))
    if case.batch_invariant:
        findings += _judge_invariance(case, operands, results["out"])
    return Verdict(calls, *combined(findings))
