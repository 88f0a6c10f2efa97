"""Running a grouped product through its cached plan, directly or as a `torch.library` operator."""

import functools
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from halfwide import hardware
from halfwide.dispatch import library, plans, toolchain
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.gemm.problem import rounded_rows
from halfwide.grouped.problem import Matrices, Operands, Problem, Request, any_member, describe, validate
from halfwide.grouped.routes import GROUPED_MM, GROUPED_WGRAD
from halfwide.grouped.sizes import checked, tensor_of

_OPS = {False: GROUPED_MM, True: GROUPED_WGRAD}
COMPILES_LISTS = torch.__version__ >= "2.13"  # of outputs
_kind = operator.attrgetter("shape", "dtype", "device")


def _problem(operands: Operands, request: Request, wgrad: bool) -> Problem:
    planned = hardware.to_plan_for(operands.x.device, decode(request.options).target)
    return describe(operands, request, wgrad, planned)


def _rows_key(rows: Tensor) -> Hashable:
    return rows.shape[1], tensor_key(rows)[1:]


def _matrices_key(matrices: Matrices) -> Hashable:
    if isinstance(matrices, Tensor):
        return tensor_key(matrices)
    aligned = functools.reduce(operator.or_, map(Tensor.data_ptr, matrices)) % 16 == 0
    return len(matrices), frozenset(map(_kind, matrices)), frozenset(map(Tensor.stride, matrices)), aligned


def _plan(operands: Operands, request: Request, wgrad: bool) -> plans.Plan:
    x, y, matrices, sizes, bias = operands
    tokens = x.shape[0]
    key = (
        "grouped",
        wgrad,
        rounded_rows(tokens),
        _rows_key(x),
        None if y is None else (y.shape[0] == tokens, _rows_key(y)),
        _matrices_key(matrices),
        tensor_key(sizes) if isinstance(sizes, Tensor) else len(sizes),
        None if bias is None else tensor_key(bias),
        request,
        x.is_cpu and (toolchain.interpreting(), toolchain.driver_arch()),
    )
    return plans.cache.get(key) or plans.remember(
        key, plans.make(_OPS[wgrad], _problem(operands, request, wgrad), request.options)
    )


def _run(operands: Operands, request: Request, wgrad: bool) -> Tensor:
    """The body of every operator here. Returns y."""
    x, y, matrices, sizes, bias = operands
    call, launch = _plan(operands, request, wgrad)
    sizes, problem = checked(sizes, x), call.problem
    if y is None:
        y = torch.empty(x.shape[0], problem.y.columns, dtype=problem.y.dtype, device=problem.device)
    else:
        out, name, factor = (matrices, "grad_output", y) if wgrad else (y, "weight", matrices)
        inputs = {"x": x, name: factor, "bias": bias, "sizes": tensor_of(sizes)}
        check_no_alias("out", out, inputs, uniform=not problem.experts.mixed)
        torch.autograd.graph.increment_version(out)  # autograd can't see a kernel's writes
    launch(x, y, matrices, sizes, bias)
    if open_traces:
        record(call)
    return y


def _explain(operands: Operands, request: Request, wgrad: bool) -> Call:
    return plans.explain(_OPS[wgrad], _problem(operands, request, wgrad), request.options)


def _fake(operands: Operands, request: Request, wgrad: bool) -> Tensor:
    _, width = validate(operands, request, wgrad)
    return operands.x.new_empty(operands.x.shape[0], width, dtype=request.out_dtype)


def _define(name: str, writes: str | None) -> Any:
    """A schema has no unions, so matrices are a list with a flag, and sizes a tensor and a list of which one counts."""

    def adapt(body: Any, returns: bool) -> Any:
        def adapted(
            x: Tensor, y: Any, members: Any, stacked: bool, sizes: Any, counts: Any, bias: Any, *fields: Any
        ) -> Any:
            operands = Operands(x, y, members[0] if stacked else members, counts if sizes is None else sizes, bias)
            result = body(operands, Request(*fields), writes == "matrices")
            return result if returns else None

        return adapted

    y = {None: "Tensor?", "y": "Tensor(a!)", "matrices": "Tensor"}[writes]
    schema = (
        f"{name}(Tensor x, {y} y, Tensor{'(a!)' if writes == 'matrices' else ''}[] matrices, bool stacked, "
        "Tensor? sizes, SymInt[] counts, Tensor? bias, str options, ScalarType? out_dtype, bool transposed, "
        f"bool accumulate, bool precise) -> {'()' if writes else 'Tensor'}"
    )
    return library.define(schema, adapt(_run, not writes), adapt(_fake, not writes), adapt(_explain, True))


_grouped_mm = _define("grouped_mm", None)
_grouped_mm_out = _define("grouped_mm_out", "y")
_grouped_wgrad = _define("grouped_wgrad", "matrices")


def _flattened(operands: Operands) -> tuple[Any, ...]:
    x, y, matrices, sizes, bias = operands
    members = ([matrices], True) if isinstance(matrices, Tensor) else (list(matrices), False)
    return x, y, *members, *((sizes, []) if isinstance(sizes, Tensor) else (None, list(sizes))), bias


def multiply(operands: Operands, request: Request) -> Tensor:
    """Each expert's rows of x times its matrix, without autograd."""
    if library.unobserved(operands.x, any_member(operands.matrices)):
        return _run(operands, request, False)
    if operands.y is None:
        result: Tensor = _grouped_mm(*_flattened(operands), *request)
        return result
    _grouped_mm_out(*_flattened(operands), *request)
    return operands.y


def _outside_graph(operands: Operands, request: Request) -> None:
    reason = "before torch 2.13, Inductor writes views of one buffer back to the wrong place; pass out stacked"
    torch.compiler.disable(write_wgrad, reason=reason)(operands, request)


def write_wgrad(operands: Operands, request: Request) -> None:
    """Write or add `y.T @ x`, over each expert's rows, to its matrix."""
    if library.unobserved(operands.x, any_member(operands.matrices)):
        _run(operands, request, True)
    elif not (COMPILES_LISTS or isinstance(operands.matrices, Tensor)) and torch.compiler.is_dynamo_compiling():
        _outside_graph(operands, request)
    else:
        _grouped_wgrad(*_flattened(operands), *request)
