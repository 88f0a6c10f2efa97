"""Running a grouped GEMM, and judging each expert's result against float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.estimates import ULP, Estimate, last_place
from halfwide.testing.gemm import cases
from halfwide.testing.grouped.operands import ExpertCase, Operands, run
from halfwide.testing.judging import Finding, Verdict, bits, combined, compared


def _compare(name: str, result: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, precise: bool) -> Finding:
    """Judge `result` as `a @ b + addend`, by two bounds.

    Each element has one that no right result can pass: an addition loses at most one place of the terms' total size,
    even on matrix cores, which truncate. That grows too lax for long sums, so the whole also has a dense GEMM's.
    """
    a, b = a.double(), b.double()
    offset = a.new_zeros(()) if addend is None else addend.double()
    value = a @ b + offset
    finite = value.isfinite()
    if result[~finite].isfinite().any():
        return Finding(torch.inf, f"{name} is finite where its inputs are not")
    if not finite.any():
        return Finding(0.0, None)

    wanted = Estimate(value, (len(b) + 1) * ULP * (a.abs() @ b.abs() + offset.abs())).stored(result.dtype)
    each = compared(name, result.where(finite, 0), Estimate(value.where(finite, 0), wanted.error))
    if each.fault:
        return each

    # Relative to the size that such terms usually add up to: a few elements may all happen to cancel.
    usual = (a.square() @ b.square() + offset.square()).sqrt()
    allowed = cases.tolerance(cases.Case(0, 0, len(b), precise=precise), "triton") * usual
    rounding = last_place(value.abs(), result.dtype) / 2
    share = float((result - value)[finite].norm() / (allowed + rounding)[finite].norm())
    return Finding(max(each.error, share), None if share <= 1 else f"{name} has {share:.3g} times the L2 error allowed")


def _judge_matmul(case: ExpertCase, operands: Operands, result: Tensor) -> Iterator[Finding]:
    for expert, rows in enumerate(case.groups):
        if rows.start < rows.stop:
            weight = operands.matrices[expert] if case.op == "dgrad" else operands.matrices[expert].t()
            bias = None if operands.bias is None else operands.bias[expert]
            yield _compare(
                f"the output of expert {expert}", result[rows], operands.x[rows], weight, bias, precise=False
            )
    if (result[case.groups[-1].stop :] != 0).any():
        yield Finding(torch.inf, "rows past the last group are not zero")


def _judge_wgrad(case: ExpertCase, operands: Operands, old: list[Tensor]) -> Iterator[Finding]:
    assert operands.y is not None
    for expert, (rows, result, was) in enumerate(zip(case.groups, operands.matrices, old, strict=True)):
        if rows.start < rows.stop:
            terms = operands.y[rows].t(), operands.x[rows], was if case.accumulate else None
            yield _compare(f"the gradient of expert {expert}", result, *terms, case.precise)
        elif case.accumulate and not torch.equal(bits(result), bits(was)):
            yield Finding(torch.inf, f"the gradient of idle expert {expert} changed")
        elif not case.accumulate and (result != 0).any():
            yield Finding(torch.inf, f"the gradient of idle expert {expert} is not zero")


def _swap(tensors: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    """Put `values` into `tensors` bit for bit, and return what was there."""
    held = [tensor.clone() for tensor in tensors]
    for tensor, value in zip(tensors, values, strict=True):
        bits(tensor).copy_(bits(value))
    return held


def judge(case: ExpertCase, operands: Operands) -> Verdict:
    """Run a case on whichever route the options give, and say what is wrong with the result, if anything."""
    out = operands.matrices if case.op == "wgrad" else operands.y
    written = list(operands.matrices) if case.op == "wgrad" else [] if operands.y is None else [operands.y]
    old = [tensor.clone() for tensor in written]
    before = [bits(buffer).clone() for buffer in operands.buffers]
    with hw.trace() as calls:
        result = run(case, operands)

    if out is not None and result is not out:
        return Verdict(calls, torch.nan, "it did not return its output")
    if out is None and (result.shape, result.dtype) != ((case.rows, case.n), case.out_dtype):
        return Verdict(calls, torch.nan, f"the result is {tuple(result.shape)} {result.dtype}")
    new = _swap(written, old)
    intact = all(map(torch.equal, before, map(bits, operands.buffers)))
    _swap(written, new)
    if not intact:
        return Verdict(calls, torch.nan, "it wrote somewhere other than its output")
    findings = list(_judge_wgrad(case, operands, old) if case.op == "wgrad" else _judge_matmul(case, operands, result))
    return Verdict(calls, *combined(findings))
