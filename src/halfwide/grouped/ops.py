"""Running a grouped GEMM through its cached plan, directly or as a `torch.library` operator."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library, plans
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.grouped.problem import Matrices, Operands, Request, describe, validate
from halfwide.grouped.routes import GROUPED_MM, GROUPED_WGRAD
from halfwide.grouped.sizes import checked, tensor_of
from halfwide.tiling import vendor
from halfwide.tiling.operands import rounded_rows

COMPILES_LISTS = torch.__version__ >= "2.13"  # whether Inductor can write to a list of views of one buffer
_shape = operator.attrgetter("shape")
_dtype = operator.attrgetter("dtype")


def _rows_key(rows: Tensor) -> Hashable:
    """`tensor_key`, less the count of rows."""
    _, *layout = tensor_key(rows)
    return rows.shape[1], *layout


def matrices_key(matrices: Matrices) -> Hashable:
    if isinstance(matrices, Tensor):
        return tensor_key(matrices)
    try:
        addresses = list(map(Tensor.data_ptr, matrices))
    except RuntimeError:  # a sparse member: no plan has this key, and making one names the member
        return None
    # `is_contiguous` and `get_device` take half the time of `stride` and `device`. To `get_device` the CPU and meta
    # are both -1, but on meta every address is 0.
    strides = all(map(Tensor.is_contiguous, matrices)) or frozenset(map(Tensor.stride, matrices))
    kinds = [frozenset(map(read, matrices)) for read in (_shape, _dtype, Tensor.get_device)]
    return len(matrices), strides, *kinds, all(addresses), math.gcd(16, *addresses) == 16


def _run(operands: Operands, request: Request, wgrad: bool) -> Tensor:
    """The body of every operator here. Returns y."""
    x, y, matrices, sizes, bias = operands
    tokens = x.shape[0]
    key = (
        rounded_rows(tokens),
        _rows_key(x),
        None if y is None else (y.shape[0] == tokens, _rows_key(y)),
        matrices_key(matrices),
        tensor_key(sizes) if isinstance(sizes, Tensor) else len(sizes),
        None if bias is None else tensor_key(bias),
        request,
        vendor.switches(),
    )
    op = GROUPED_WGRAD if wgrad else GROUPED_MM
    call, launch = plans.lookup(op, key, request.options_key, x, describe, operands, request, wgrad)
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
    op = GROUPED_WGRAD if wgrad else GROUPED_MM
    return plans.explain(op, describe(operands, request, wgrad), request.options_key)


def _fake(operands: Operands, request: Request, wgrad: bool) -> Tensor:
    n = validate(operands, request, wgrad)
    return operands.x.new_empty(operands.x.shape[0], n, dtype=request.out_dtype)


def _define(name: str, y_type: str, matrices_type: str, returns: str) -> Any:
    """A schema has no unions. So matrices are a list and a flag, and sizes are the tensor or else the list `counts`."""
    wgrad = name == "grouped_wgrad"

    def adapt(body: Any, has_result: bool = returns != "()") -> Any:
        def adapted(x: Any, y: Any, members: Any, stacked: bool, sizes: Any, counts: Any, bias: Any, *rest: Any) -> Any:
            operands = Operands(x, y, members[0] if stacked else members, counts if sizes is None else sizes, bias)
            result = body(operands, Request(*rest), wgrad)
            return result if has_result else None

        return adapted

    schema = (
        f"{name}(Tensor x, {y_type} y, {matrices_type} matrices, bool stacked, Tensor? sizes, SymInt[] counts, "
        "Tensor? bias, str options, ScalarType? out_dtype, bool transposed, bool accumulate, bool precise, "
        "bool batch_invariant=False)"
    )
    return library.define(f"{schema} -> {returns}", adapt(_run), adapt(_fake), adapt(_explain, has_result=True))


_grouped_mm = _define("grouped_mm", "Tensor?", "Tensor[]", "Tensor")
_grouped_mm_out = _define("grouped_mm_out", "Tensor(a!)", "Tensor[]", "()")
_grouped_wgrad = _define("grouped_wgrad", "Tensor", "Tensor(a!)[]", "()")


def _flattened(operands: Operands) -> tuple[Any, ...]:
    """The operands as the schema has them."""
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
        return _run(operands, request, wgrad=False)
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
        _run(operands, request, wgrad=True)
    elif not (COMPILES_LISTS or isinstance(operands.matrices, Tensor)) and torch.compiler.is_dynamo_compiling():
        _outside_graph(operands, request)
    else:
        _grouped_wgrad(*_flattened(operands), *request)
