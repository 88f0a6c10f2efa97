"""Running a grouped product through its cached plan, directly or as a `torch.library` operator."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from halfwide import hardware
from halfwide.dispatch import library, plans, toolchain
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.grouped.problem import Matrices, Operands, Problem, Request, describe, validate
from halfwide.grouped.routes import GROUPED_MM, GROUPED_WGRAD
from halfwide.grouped.sizes import Sizes, checked, tensor_of
from halfwide.tiling import vendor
from halfwide.tiling.operands import rounded_rows

_OPS = {False: GROUPED_MM, True: GROUPED_WGRAD}
COMPILES_LISTS = torch.__version__ >= "2.13"  # of outputs
_shape = operator.attrgetter("shape")
_dtype = operator.attrgetter("dtype")


def _problem(operands: Operands, request: Request, wgrad: bool) -> Problem:
    planned = hardware.to_plan_for(operands.x.device, decode(request.options).target)
    return describe(operands, request, wgrad, planned)


def _rows_key(rows: Tensor) -> Hashable:
    key: Any = tensor_key(rows)
    return key[0][1], key[1:]


def _matrices_key(matrices: Matrices) -> Hashable:
    if isinstance(matrices, Tensor):
        return tensor_key(matrices)
    try:
        addresses = list(map(Tensor.data_ptr, matrices))
    except RuntimeError:  # a sparse member: no plan has this key, and making one names the member
        return None
    # These take half the time of `stride` and `device`. The CPU and meta are both device -1, but meta has no addresses.
    strides = all(map(Tensor.is_contiguous, matrices)) or frozenset(map(Tensor.stride, matrices))
    kinds = [frozenset(map(read, matrices)) for read in (_shape, _dtype, Tensor.get_device)]
    return len(matrices), strides, *kinds, all(addresses), math.gcd(16, *addresses) == 16


def _make_plan(operands: Operands, request: Request, wgrad: bool) -> plans.Plan:
    """Where y is None, the launcher allocates it and returns it."""
    plan = plans.make(_OPS[wgrad], _problem(operands, request, wgrad), request.options)
    if operands.y is not None:
        return plan
    launch, problem = plan.launch, plan.call.problem
    new, columns, dtype = make_allocator(problem.device), problem.y.columns, problem.y.dtype

    def into_new(x: Tensor, _: None, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> Tensor:
        y = new((x.shape[0], columns), (columns or 1, 1), dtype)
        launch(x, y, matrices, sizes, bias)
        return y

    return plan._replace(launch=into_new)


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
        vendor.switches(),
        x.is_cpu and (toolchain.interpreting(), toolchain.driver_arch()),
    )
    return plans.cache.get(key) or plans.remember(key, _make_plan(operands, request, wgrad))


def _run(operands: Operands, request: Request, wgrad: bool) -> Tensor:
    """The body of every operator here. Returns y."""
    x, y, matrices, sizes, bias = operands
    call, launch = _plan(operands, request, wgrad)
    sizes = checked(sizes, x)
    if y is None:
        y = launch(x, y, matrices, sizes, bias)
    else:
        out, name, factor = (matrices, "grad_output", y) if wgrad else (y, "weight", matrices)
        inputs = {"x": x, name: factor, "bias": bias, "sizes": tensor_of(sizes)}
        check_no_alias("out", out, inputs, uniform=not call.problem.experts.mixed)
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


def _unobserved(operands: Operands) -> bool:
    x, y, matrices, sizes, bias = operands
    members = (matrices,) if isinstance(matrices, Tensor) else matrices
    return library.unobserved(x, y, bias, sizes if isinstance(sizes, Tensor) else None, *members)


def multiply(operands: Operands, request: Request) -> Tensor:
    """Each expert's rows of x times its matrix, without autograd."""
    if _unobserved(operands):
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
    if _unobserved(operands):
        _run(operands, request, True)
    elif not (COMPILES_LISTS or isinstance(operands.matrices, Tensor)) and torch.compiler.is_dynamo_compiling():
        _outside_graph(operands, request)
    else:
        _grouped_wgrad(*_flattened(operands), *request)
