"""Running a GEMM through its cached plan, directly or as a `torch.library` operator."""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library, plans
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.gemm import race
from halfwide.gemm.problem import Problem, Request, describe, validate
from halfwide.gemm.routes import MM
from halfwide.tiling import vendor

REQUEST_SCHEMA = (
    "ScalarType out_dtype, bool transpose_b, bool precise, bool batch_invariant, str options, "
    "float alpha, float beta, float scale, float? softcap"
)


def _problem(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Problem:
    return describe(a, b, bias, out, request, plans.planned_hardware(a.device, request.options))


def _problem_to_run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Problem:
    problem = _problem(a, b, bias, out, request)
    race.run_if_due(problem, request.options)
    return problem


def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request, traced: bool = True) -> Tensor:
    """The body of both operators. On a plan's second use, this is all the Python that a call costs."""
    key = (
        tensor_key(a),
        tensor_key(b),
        None if bias is None else tensor_key(bias),
        None if out is None else tensor_key(out),
        request.out_dtype,
        request.transpose_b,
        request.precise,
        request.batch_invariant,
        request.beta == 0,
        request.softcap is None,
        vendor.switches(),
        torch.are_deterministic_algorithms_enabled(),  # it turns calibration off
    )
    call, launch = plans.lookup(MM, key, request.options, a, _problem_to_run, a, b, bias, out, request)
    if out is not None:
        check_no_alias("out", out, {"a": a, "b": b, "bias": bias})
    try:
        result: Tensor | None = launch(a, b, bias, out, request)
    except plans.OutOfScratch as error:
        call, launch = plans.after_out_of_scratch(MM, call, request.options, error)
        result = None
    if result is None:  # outside the handler, whose traceback holds the buffers that were allocated
        result = launch(a, b, bias, out, request)
    if open_traces and traced:
        record(call)
    return result


def _explain(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *fields: Any) -> Call:
    request = Request(*fields)
    return plans.explain(MM, _problem(a, b, bias, out, request), request.options)


def _fake(a: Tensor, b: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    request = Request(*fields)
    return a.new_empty(validate(a, b, bias, None, request), dtype=request.out_dtype)


def _run_out(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, *fields: Any) -> None:
    run(a, b, bias, out, Request(*fields))


def _fake_out(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, *fields: Any) -> None:
    validate(a, b, bias, out, Request(*fields))


_mm = library.define(
    f"mm(Tensor a, Tensor b, Tensor? bias, {REQUEST_SCHEMA}) -> Tensor",
    lambda a, b, bias, *fields: run(a, b, bias, None, Request(*fields)),
    _fake,
    lambda a, b, bias, *fields: _explain(a, b, bias, None, *fields),
)
_mm_out = library.define(
    f"mm_out(Tensor a, Tensor b, Tensor? bias, Tensor(a!) out, {REQUEST_SCHEMA}) -> ()", _run_out, _fake_out, _explain
)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
    """The GEMM, without autograd."""
    if library.unobserved(a, b, bias, out):
        return run(a, b, bias, out, request)
    if out is None:
        result: Tensor = _mm(a, b, bias, *request)
        return result
    _mm_out(a, b, bias, out, *request)
    return out
