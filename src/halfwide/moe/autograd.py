"""The backward pass of an expert layer. It keeps the operands, the pre-activation and the routing, and no more."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch import backward
from halfwide.dispatch.derivatives import first_order, shared_gradient_dtype
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.grouped.autograd import save, saved
from halfwide.grouped.problem import Matrices
from halfwide.moe import ops
from halfwide.moe.arguments import Asked, Request, members_of
from halfwide.moe.problem import Kept, Operands


class Listing(NamedTuple):
    """A Function takes the members of both weights in one run. These count a list's, and are None for a stack."""

    gate_up: int | None
    down: int | None


def listing_of(operands: Operands) -> Listing:
    gate_up, down = operands.gate_up, operands.down
    return Listing(
        None if isinstance(gate_up, Tensor) else len(gate_up), None if isinstance(down, Tensor) else len(down)
    )


def halves(listing: Listing, run: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The part of `run`, which has an entry for each member, that is gate_up's, and the part that is down's."""
    middle = listing.gate_up or 1
    return run[:middle], run[middle:]


def _operands(listing: Listing, members: Sequence[Tensor], x: Tensor, *others: Any) -> Operands:
    gate_up, down = halves(listing, members)
    return Operands(x, gate_up if listing.gate_up else gate_up[0], down if listing.down else down[0], *others)


def run_and_save(ctx: Any, operands: Operands, request: Request) -> Tensor:
    out, kept = ops.forward(operands, request, keeps=True)
    assert kept is not None
    x, gate_up, down, choices, *small = operands
    save(ctx, choices, x, *small, *kept, *members_of(gate_up), *members_of(down))
    ctx.request = request
    ctx.listing = listing_of(operands)
    return out


def restored(ctx: Any) -> tuple[Operands, Kept]:
    choices, x, weights, gate_up_bias, down_bias, pre, routing, *members = saved(ctx)
    return _operands(ctx.listing, members, x, choices, weights, gate_up_bias, down_bias), Kept(pre, routing)


def new_gradient(weight: Matrices, dtype: torch.dtype) -> Tensor:
    """Stacked, and laid out as the weight was given."""
    if isinstance(weight, Tensor):
        return torch.empty(weight.shape, dtype=dtype, device=weight.device)
    return torch.empty(len(weight), *weight[0].shape, dtype=dtype, device=weight[0].device)


def by_member(weight: Matrices, gradient: Tensor | None) -> Sequence[Tensor | None]:
    if isinstance(weight, Tensor):
        return [gradient]
    return [None] * len(weight) if gradient is None else gradient.unbind()


class _Layer(ReverseOnly):
    op = "moe"

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        choices: Any,
        request: Request,
        listing: Listing,
        *members: Tensor,
    ) -> Tensor:
        gate_up, down = halves(listing, members)
        ctx.gate_up_dtype = shared_gradient_dtype(gate_up)
        ctx.down_dtype = shared_gradient_dtype(down)
        return run_and_save(ctx, _operands(listing, members, x, choices, weights, gate_up_bias, down_bias), request)

    @staticmethod
    @first_order("moe or grouped_mlp with a fused activation")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, kept = restored(ctx)
        wants_x, wants_weights, wants_gate_up_bias, wants_down_bias, _, _, _, *trained = backward.worth_computing(ctx)
        trains_gate_up, trains_down = halves(ctx.listing, trained)
        grad_gate_up = new_gradient(operands.gate_up, ctx.gate_up_dtype) if any(trains_gate_up) else None
        grad_down = new_gradient(operands.down, ctx.down_dtype) if any(trains_down) else None
        asked = Asked(
            gate_up=grad_gate_up,
            down=grad_down,
            adds_to_gate_up=False,
            adds_to_down=False,
            x=wants_x,
            weights=wants_weights,
            gate_up_bias=wants_gate_up_bias,
            down_bias=wants_down_bias,
        )
        gradients = ops.backward(grad, operands, kept, ctx.request, asked)
        of_members = *by_member(operands.gate_up, grad_gate_up), *by_member(operands.down, grad_down)
        return *gradients, None, None, None, *of_members


def layer(operands: Operands, request: Request) -> Tensor:
    """The forward pass, recorded for autograd only where a gradient is wanted."""
    if torch.is_grad_enabled():
        x, gate_up, down, choices, weights, gate_up_bias, down_bias = operands
        small = x, weights, gate_up_bias, down_bias
        members = members_of(gate_up) + members_of(down)
        for tensor in (*small, *members):
            if tensor is not None and tensor.requires_grad:
                result: Tensor = _Layer.apply(*small, choices, request, listing_of(operands), *members)
                return result
    out, _ = ops.forward(operands, request, keeps=False)
    return out
