"""Running a pass of an expert layer through its cached plan, directly or as a `torch.library` operator."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library, plans
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode
from halfwide.dispatch.routes import choose
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.grouped.ops import matrices_key
from halfwide.grouped.problem import Matrices
from halfwide.grouped.sizes import checked, tensor_of
from halfwide.moe import sorting
from halfwide.moe.arguments import (
    Asked,
    Request,
    check_targets,
    describe,
    describe_wanted,
    ids_of,
    members_of,
    validate,
)
from halfwide.moe.problem import Gradients, Kept, Operands, Problem, routing_length
from halfwide.moe.routes import MOE
from halfwide.tiling.operands import is_aligned, rounded_rows

# Plans


def _dense(operands: Operands) -> Operands:
    """As a route takes them. Sizes on the host become a list, which is checked."""
    x, gate_up, down, choices, weights, gate_up_bias, down_bias = operands
    given: Any = choices if isinstance(choices, Tensor) and choices.dim() == 2 else checked(choices, x)
    return Operands(
        x.contiguous(),
        gate_up,
        down,
        given.contiguous() if isinstance(given, Tensor) else given,
        None if weights is None else weights.contiguous(),
        None if gate_up_bias is None else gate_up_bias.contiguous(),
        None if down_bias is None else down_bias.contiguous(),
    )


def _rows_key(rows: Tensor, count: int) -> Hashable:
    """`tensor_key` of a contiguous tensor, which says only whether it has `count` rows."""
    _, _, *placement = tensor_key(rows)
    length, *widths = rows.shape
    return length == count, *widths, *placement


def _key(operands: Operands, request: Request) -> Hashable:
    x, gate_up, down, choices, weights, gate_up_bias, down_bias = operands
    tokens = x.shape[0]
    if not isinstance(choices, Tensor):
        choices_key: Hashable = len(choices)
    else:
        choices_key = _rows_key(choices, tokens) if choices.dim() == 2 else tensor_key(choices)
    return (
        rounded_rows(tokens),
        _rows_key(x, tokens),
        matrices_key(gate_up),
        matrices_key(down),
        choices_key,
        None if weights is None else _rows_key(weights, tokens),
        None if gate_up_bias is None else tensor_key(gate_up_bias),
        None if down_bias is None else tensor_key(down_bias),
        request,
    )


def _forward_plan(operands: Operands, request: Request, keeps: bool) -> plans.Plan:
    key = _key(operands, request), keeps
    plan = plans.lookup(MOE, key, request.options_key, operands.x, describe, operands, request, keeps)
    if open_traces:
        record(plan.call)  # ahead of the grouped GEMMs that the `composed` route goes on to call
    return plan


def _describe_backward(grad: Tensor, operands: Operands, request: Request, asked: Asked) -> Problem:
    """A compiled graph can't carry a route's name from one pass to the other, so the forward's is chosen again."""
    forward = describe(operands, request, keeps=True)
    check_targets(operands, asked)
    call, _ = choose(MOE, forward, decode(request.options_key))
    return replace(
        forward, keeps=False, wanted=describe_wanted(grad, asked, request.transposed), forward_route=call.route
    )


# The bodies


def _run_forward(operands: Operands, request: Request, keeps: bool) -> tuple[Tensor, Kept | None]:
    operands = _dense(operands)
    result: tuple[Tensor, Kept | None] = _forward_plan(operands, request, keeps).launch(operands)
    return result


def _as_kept(tensor: Tensor) -> Tensor:
    """As its route allocated it. A saved-tensor hook may give it back with any strides, and at any address."""
    return (
        tensor if tensor.is_contiguous() and is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    )


def _check_targets_apart(grad: Tensor, operands: Operands, asked: Asked, problem: Problem) -> None:
    """For buffers that are not ours. Addresses change, so each call checks."""
    assert problem.wanted is not None
    inputs: dict[str, Any] = {"the output's gradient": grad, **operands._asdict(), "choices": None}
    for name, matrices, target in (
        ("gate_up's main_grad", asked.gate_up, problem.wanted.gate_up),
        ("down's main_grad", asked.down, problem.wanted.down),
    ):
        if matrices is not None and target is not None:
            check_no_alias(name, matrices, inputs, uniform=not target.experts.mixed)
            inputs[name] = matrices


def _run_backward(
    grad: Tensor, operands: Operands, kept: Kept, request: Request, asked: Asked, in_main_grad: bool
) -> Gradients:
    grad = grad.contiguous()  # that of `sum()` has strides of zero
    operands = _dense(operands)
    kept = Kept(_as_kept(kept.pre), None if kept.routing is None else _as_kept(kept.routing))
    gate_up, down, *flags = asked
    key = (
        _key(operands, request),
        *[None if rows is None else _rows_key(rows, rows.shape[0]) for rows in (grad, *kept)],
        *[matrices is not None and matrices_key(matrices) for matrices in (gate_up, down)],
        *flags,
    )
    call, launch = plans.lookup(MOE, key, request.options_key, grad, _describe_backward, grad, operands, request, asked)
    if in_main_grad:
        _check_targets_apart(grad, operands, asked, call.problem)
        for matrices in (gate_up, down):
            if matrices is not None:
                torch.autograd.graph.increment_version(matrices)  # autograd can't see a kernel's writes
    if open_traces:
        record(call)
    gradients: Gradients = launch(grad, operands, kept, gate_up, down)
    return gradients


def _run_owners(operands: Operands, request: Request) -> Tensor:
    operands = _dense(operands)
    problem = _forward_plan(operands, request, keeps=False).call.problem
    return sorting.slot_experts(operands, problem.gate_up.count)


# The operators. A schema has no unions and no optional results. So matrices are a list and a flag, sizes are the
# tensor or else the list `counts`, and a result that is not made is an empty tensor.

_OPERANDS = (
    "Tensor x, Tensor[] gate_up, bool gate_up_stacked, Tensor[] down, bool down_stacked, Tensor? choices, "
    "SymInt[] counts, Tensor? weights, Tensor? gate_up_bias, Tensor? down_bias"
)
_REQUEST = (
    "str options, str? activation, bool interleaved, float alpha, float limit, bool transposed, bool batch_invariant, "
    "bool partly_frozen"
)
_ASKED = (
    "Tensor(a!)[] gate_up_target, bool gate_up_target_stacked, Tensor(b!)[] down_target, bool down_target_stacked, "
    "bool adds_to_gate_up, bool adds_to_down, bool wants_x, bool wants_weights, bool wants_gate_up_bias, "
    "bool wants_down_bias"
)


def _listed(matrices: Matrices | None) -> tuple[list[Tensor], bool]:
    return [] if matrices is None else members_of(matrices), isinstance(matrices, Tensor)


def _unlisted(members: Sequence[Tensor], stacked: bool) -> Any:
    return members[0] if stacked else members or None


def _flattened(operands: Operands, request: Request) -> tuple[Any, ...]:
    x, gate_up, down, choices, *small = operands
    given: tuple[Any, Any] = (choices, []) if isinstance(choices, Tensor) else (None, list(choices))
    return x, *_listed(gate_up), *_listed(down), *given, *small, *request


def _taking_records(body: Callable[..., Any]) -> Callable[..., Any]:
    """Make `body(operands, request, *rest)` take what `_flattened` gives, and then the rest."""

    def adapted(*arguments: Any) -> Any:
        x, gate_up, gate_up_stacked, down, down_stacked, choices, counts, weights, gate_up_bias, down_bias, *rest = (
            arguments
        )
        operands = Operands(
            x,
            _unlisted(gate_up, gate_up_stacked),
            _unlisted(down, down_stacked),
            tuple(counts) if choices is None else choices,  # type: ignore[arg-type]
            weights,
            gate_up_bias,
            down_bias,
        )
        fields = len(Request._fields)
        return body(operands, Request(*rest[:fields]), *rest[fields:])

    return adapted


def _or_empty(x: Tensor, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple([x.new_empty(0) if tensor is None else tensor for tensor in tensors])


def _forward_body(operands: Operands, request: Request, keeps: bool) -> tuple[Tensor, ...]:
    out, kept = _run_forward(operands, request, keeps)
    return _or_empty(operands.x, [out, *(kept or (None, None))])


def _forward_fake(operands: Operands, request: Request, keeps: bool) -> tuple[Tensor, ...]:
    x, shape = operands.x, validate(operands, request)
    pre = x.new_empty(shape.slots, shape.pre) if keeps else None
    has_routing = keeps and ids_of(operands) is not None
    routing = x.new_empty(routing_length(shape.slots, shape.experts), dtype=torch.int32) if has_routing else None
    return _or_empty(x, [x.new_empty(x.shape[0], shape.out), pre, routing])


def _explain_forward(operands: Operands, request: Request, keeps: bool = False) -> Call:
    problem = describe(operands._replace(x=operands.x.contiguous()), request, keeps)
    return plans.explain(MOE, problem, request.options_key)


def _asked(gate_up: Any, gate_up_stacked: bool, down: Any, down_stacked: bool, *flags: bool) -> Asked:
    return Asked(_unlisted(gate_up, gate_up_stacked), _unlisted(down, down_stacked), *flags)


def _backward_body(
    operands: Operands,
    request: Request,
    grad: Tensor,
    pre: Tensor,
    routing: Tensor | None,
    in_main_grad: bool,
    *asked: Any,
) -> tuple[Tensor, ...]:
    return _or_empty(
        operands.x, _run_backward(grad, operands, Kept(pre, routing), request, _asked(*asked), in_main_grad)
    )


def _backward_fake(
    operands: Operands,
    request: Request,
    grad: Tensor,
    pre: Tensor,
    routing: Tensor | None,
    in_main_grad: bool,
    *rest: Any,
) -> tuple[Tensor, ...]:
    x, shape, asked = operands.x, validate(operands, request), _asked(*rest)
    check_targets(operands, asked)
    weights = operands.weights
    gradients = Gradients(
        x=x.new_empty(x.shape) if asked.x else None,
        weights=weights.new_empty(weights.shape) if asked.weights and weights is not None else None,
        gate_up_bias=x.new_empty(shape.experts, shape.pre, dtype=torch.float32) if asked.gate_up_bias else None,
        down_bias=x.new_empty(shape.experts, shape.out, dtype=torch.float32) if asked.down_bias else None,
    )
    return _or_empty(x, gradients)


def _explain_backward(
    operands: Operands,
    request: Request,
    grad: Tensor,
    pre: Tensor,
    routing: Tensor | None,
    in_main_grad: bool,
    *asked: Any,
) -> Call:
    operands = operands._replace(x=operands.x.contiguous())
    problem = _describe_backward(grad.contiguous(), operands, request, _asked(*asked))
    return plans.explain(MOE, problem, request.options_key)


def _owners_fake(operands: Operands, request: Request) -> Tensor:
    return operands.x.new_empty(validate(operands, request).slots, dtype=torch.int64)


def _define(schema: str, *bodies: Callable[..., Any]) -> Callable[..., Any]:
    run, fake, explain = map(_taking_records, bodies)
    return library.define(schema, run, fake, explain)


_moe = _define(
    f"moe({_OPERANDS}, {_REQUEST}, bool keeps) -> (Tensor, Tensor, Tensor)",
    _forward_body,
    _forward_fake,
    _explain_forward,
)
_moe_backward = _define(
    f"moe_backward({_OPERANDS}, {_REQUEST}, Tensor grad, Tensor pre, Tensor? routing, bool in_main_grad, {_ASKED})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward_body,
    _backward_fake,
    _explain_backward,
)
_moe_owners = _define(f"moe_owners({_OPERANDS}, {_REQUEST}) -> Tensor", _run_owners, _owners_fake, _explain_forward)


# What the rest of the op calls. None of these records a gradient.


def _unobserved(operands: Operands, *others: Tensor | None) -> bool:
    x, gate_up, down, choices, *small = operands
    return library.unobserved(x, tensor_of(choices), *small, *members_of(gate_up), *members_of(down), *others)


def forward(operands: Operands, request: Request, keeps: bool) -> tuple[Tensor, Kept | None]:
    """The output and, if `keeps`, what the backward pass needs."""
    if _unobserved(operands):
        return _run_forward(operands, request, keeps)
    out, pre, routing = _moe(*_flattened(operands, request), keeps)
    return out, Kept(pre, None if ids_of(operands) is None else routing) if keeps else None


def backward(
    grad: Tensor, operands: Operands, kept: Kept, request: Request, asked: Asked, in_main_grad: bool = False
) -> Gradients:
    """Write the weights' gradients, and return the others. `in_main_grad` says that a target may be the caller's."""
    gate_up, down, *flags = asked
    gate_up_members, gate_up_stacked = _listed(gate_up)
    down_members, down_stacked = _listed(down)
    if _unobserved(operands, grad, *kept, *gate_up_members, *down_members):
        return _run_backward(grad, operands, kept, request, asked, in_main_grad)
    targets = gate_up_members, gate_up_stacked, down_members, down_stacked
    made = _moe_backward(*_flattened(operands, request), grad, *kept, in_main_grad, *targets, *flags)
    wanted = asked.x, asked.weights, asked.gate_up_bias, asked.down_bias
    return Gradients(*[gradient if is_wanted else None for gradient, is_wanted in zip(made, wanted, strict=True)])


def owners(operands: Operands, request: Request) -> Tensor:
    """`sorting.slot_experts`, which starts a pass that autograd is to follow.

    As an operator it is where such a pass is checked, routed, traced and explained, in a compiled graph too.
    """
    with torch.no_grad():
        if _unobserved(operands):
            return _run_owners(operands, request)
        result: Tensor = _moe_owners(*_flattened(operands, request))
        return result
