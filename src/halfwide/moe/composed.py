"""The `composed` route: two grouped GEMMs, with PyTorch in FP32 around them. It runs on any device.

`compose` is the forward pass. With the caller's own activation autograd follows it, so that whatever the function
closes over gets its gradient. With one of ours it runs inside the operator, and `_backward` needs only what is `Kept`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide._compat import autocast_off
from halfwide.grouped import ops as grouped
from halfwide.grouped import problem as gemm
from halfwide.grouped.autograd import bias_gradient
from halfwide.grouped.problem import Matrices
from halfwide.grouped.sizes import Sizes
from halfwide.moe import formulas, sorting
from halfwide.moe.activations import Activation
from halfwide.moe.arguments import members_of
from halfwide.moe.problem import Backward, Forward, Gradients, Kept, Operands, Problem, routing_length
from halfwide.moe.sorting import Sorted

# (rows, the experts' matrices, sizes, bias) -> rows, in 16 bits
Project = Callable[[Tensor, Matrices, Sizes, Tensor | None], Tensor]


def compose(
    operands: Operands,
    owners: Tensor,
    experts: int,
    project_up: Project,
    function: Callable[[Tensor], Tensor],
    project_down: Project,
) -> tuple[Tensor, Tensor, Sorted]:
    """The output, the pre-activation, and how its rows were sorted. `owners` come from `sorting.slot_experts`."""
    x, gate_up, down, _, _, gate_up_bias, down_bias = operands
    routing = sorting.sort_slots(operands, owners, experts)
    pre = project_up(sorting.rows_of_tokens(x, routing), gate_up, routing.sizes, gate_up_bias)
    rows = project_down(function(pre.float()).to(pre.dtype), down, routing.sizes, down_bias)
    out = sorting.sum_by_token(rows, sorting.live_weights(operands, owners, experts), routing, x.shape[0])
    return out, pre, routing


def _packed(routing: Sorted, experts: int) -> Tensor | None:
    sizes, order, places, _ = routing
    if not isinstance(sizes, Tensor) or order is None or places is None:
        return None
    spare = sizes.new_zeros(routing_length(len(order), experts) - 2 * len(order) - experts)
    return torch.cat([order, places, sizes, spare]).int()


def _unpacked(problem: Problem, operands: Operands, kept: Kept) -> Sorted:
    if kept.routing is None or problem.top_k is None:
        return Sorted(operands.choices)
    lengths = [len(kept.pre), len(kept.pre), problem.gate_up.count]
    order, places, sizes = kept.routing[: sum(lengths)].long().split(lengths)
    return Sorted(sizes, order, places, problem.top_k)


def activate(activation: Activation, batch_invariant: bool, pre: Tensor) -> Tensor:
    """On the CPU a tensor's last few elements take a scalar `exp`, whose bits differ from the vector one's."""
    if batch_invariant and pre.is_cpu:
        return torch.cat([formulas.activate(activation, row) for row in pre.split(1)])
    return formulas.activate(activation, pre)


def _forward(problem: Problem, activation: Activation) -> Forward:
    experts = problem.gate_up.count
    request = gemm.Request(problem.options_key, transposed=problem.transposed, batch_invariant=problem.batch_invariant)
    function = functools.partial(activate, activation, problem.batch_invariant)

    def project(rows: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> Tensor:
        return grouped.multiply(gemm.Operands(rows, None, matrices, sizes, bias), request)

    def forward(operands: Operands) -> tuple[Tensor, Kept | None]:
        with autocast_off():
            owners = sorting.slot_experts(operands, experts)
            out, pre, routing = compose(operands, owners, experts, project, function, project)
            return out, Kept(pre, _packed(routing, experts)) if problem.keeps else None

    return forward


def _write_weight_gradient(
    problem: Problem, grad: Tensor, rows: Tensor, sizes: Sizes, target: Matrices, accumulate: bool
) -> None:
    pair = (grad, rows) if problem.transposed else (rows, grad)
    grouped.write_wgrad(gemm.Operands(*pair, target, sizes), gemm.Request(problem.options_key, accumulate=accumulate))


def _backward(problem: Problem, activation: Activation) -> Backward:
    wanted = problem.wanted
    assert wanted is not None
    experts = problem.gate_up.count
    dtype = problem.x.dtype
    dgrad = gemm.Request(problem.options_key, transposed=not problem.transposed)
    needs_grad_pre = wanted.x or wanted.gate_up is not None or wanted.gate_up_bias

    def sum_by_expert(rows: Tensor, sizes: Sizes) -> Tensor:
        return bias_gradient(rows, sizes, dtype, problem.options_key).contiguous()

    def backward(
        grad: Tensor, operands: Operands, kept: Kept, gate_up_target: Matrices | None, down_target: Matrices | None
    ) -> Gradients:
        x, gate_up, down, _, weights, _, down_bias = operands
        routing = _unpacked(problem, operands, kept)
        sizes = routing.sizes
        owners = sorting.slot_experts(operands, experts)
        slot_weights = sorting.live_weights(operands, owners, experts)
        row_weights = 1.0 if slot_weights is None else sorting.rows_of_slots(slot_weights, routing)[:, None]
        grad_rows = sorting.rows_of_tokens(grad, routing)
        pre = kept.pre.float()
        activated = formulas.activate(activation, pre)

        grad_x = grad_weights = grad_gate_up_bias = grad_down_bias = None
        if needs_grad_pre or wanted.weights:
            unweighted = grouped.multiply(
                gemm.Operands(grad_rows, None, down, sizes), dgrad._replace(out_dtype=pre.dtype)
            )
        if wanted.weights and weights is not None:
            # The gradient's dot product with an expert's output, which is not made again.
            dots = (unweighted * activated).sum(1)
            if down_bias is not None:
                row_experts = sorting.rows_of_slots(owners, routing).clamp(max=experts - 1)
                dots += (grad_rows * down_bias.float()[row_experts]).sum(1)
            dots = sorting.slots_of_rows(dots, routing).masked_fill_(owners == experts, 0)
            grad_weights = dots.view(weights.shape).to(weights.dtype)
        if needs_grad_pre:
            grad_pre = formulas.pre_gradient(activation, pre, unweighted * row_weights).to(dtype)
        if wanted.x:
            grad_x_rows = grouped.multiply(gemm.Operands(grad_pre, None, gate_up, sizes), dgrad)
            grad_x = sorting.sum_by_token(grad_x_rows, None, routing, len(x))
        if wanted.gate_up_bias:
            grad_gate_up_bias = sum_by_expert(grad_pre, sizes)
        if wanted.down_bias:
            grad_down_bias = sum_by_expert((grad_rows * row_weights).to(dtype), sizes)

        # Each GEMM allocates, so the second could run out of memory after the first had added to `main_grad`. Where
        # there are two, the first therefore goes to a buffer of ours, and is added last.
        staged = None
        if wanted.down is not None and down_target is not None:
            if wanted.down.accumulate and wanted.gate_up is not None:
                staged = x.new_empty(experts, *down_target[0].shape, dtype=torch.float32)
            weighted = (activated * row_weights).to(dtype)
            target, adds = (down_target, wanted.down.accumulate) if staged is None else (staged, False)
            _write_weight_gradient(problem, grad_rows, weighted, sizes, target, adds)
        if wanted.gate_up is not None and gate_up_target is not None:
            x_rows = sorting.rows_of_tokens(x, routing)
            _write_weight_gradient(problem, grad_pre, x_rows, sizes, gate_up_target, wanted.gate_up.accumulate)
        if staged is not None and down_target is not None:
            parts = [staged] if isinstance(down_target, Tensor) else staged.unbind()
            for member, part in zip(members_of(down_target), parts, strict=True):
                member.add_(part)
        return Gradients(grad_x, grad_weights, grad_gate_up_bias, grad_down_bias)

    def without_autocast(*arguments: Any) -> Gradients:
        with autocast_off():
            return backward(*arguments)

    return without_autocast


def build(problem: Problem, config: None) -> Callable[..., Any]:
    if problem.activation is None:
        return compose
    return (_forward if problem.wanted is None else _backward)(problem, problem.activation)
