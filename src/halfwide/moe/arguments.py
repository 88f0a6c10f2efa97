"""The checks that a pass's arguments must meet, and the `Problem` that they make."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.plans import planned_hardware
from halfwide.grouped.problem import MAX_EXPERTS, Matrices, experts_of, stacked_shape
from halfwide.grouped.sizes import check_device
from halfwide.moe.activations import Activation
from halfwide.moe.problem import Operands, Problem, Target, Wanted
from halfwide.tiling.operands import OUTPUT_TYPES, Matrix, check_half, is_aligned, rounded_rows


class Request(NamedTuple):
    """A call's arguments besides its tensors and sizes. The activation's fields are apart, as a schema needs them."""

    options_key: str
    activation: str | None  # None for the caller's own function
    interleaved: bool
    alpha: float
    limit: float
    transposed: bool  # the weights are given as [in, out]
    batch_invariant: bool
    partly_frozen: bool = False  # a list goes to `main_grad`, and only some of its experts are trained


class Asked(NamedTuple):
    """What a backward pass is to make. A weight's gradient is laid out as the weight was given."""

    gate_up: Matrices | None  # where the gradient goes
    down: Matrices | None
    adds_to_gate_up: bool
    adds_to_down: bool
    x: bool
    weights: bool
    gate_up_bias: bool
    down_bias: bool


class Shape(NamedTuple):
    """Any of these may be symbolic."""

    experts: int
    slots: int  # tokens times k, or the rows of `grouped_mlp`
    pre: int  # the features of the pre-activation
    inner: int
    out: int


def members_of(matrices: Matrices) -> list[Tensor]:
    return [matrices] if isinstance(matrices, Tensor) else list(matrices)


def first_of(matrices: Matrices) -> Tensor:
    return matrices if isinstance(matrices, Tensor) else matrices[0]


def ids_of(operands: Operands) -> Tensor | None:
    """None for `grouped_mlp`, whose choices are sizes. Listed ones stay a tuple until the `triton` route has them."""
    choices = operands.choices
    return choices if isinstance(choices, Tensor) and choices.dim() == 2 else None


def activation_of(request: Request) -> Activation | None:
    if request.activation is None:
        return None
    return Activation(request.activation, request.interleaved, request.alpha, request.limit)


def check_types(operands: Operands) -> None:
    x = operands.x
    check_half("x", x)
    for name, matrices in (("gate_up", operands.gate_up), ("down", operands.down)):
        if (dtype := first_of(matrices).dtype) != x.dtype:
            raise TypeError(f"x and {name} must have the same dtype, got {x.dtype} and {dtype}")


def _check_widths(x: Tensor, gate_up: tuple[int, ...], down: tuple[int, ...], request: Request) -> tuple[int, int, int]:
    """Returns the features of the pre-activation, of the activation, and of the output."""
    order = -1 if request.transposed else 1
    pre, hidden = gate_up[1:][::order]
    out, inner = down[1:][::order]
    layout = "[experts, in, out]" if request.transposed else "[experts, out, in]"
    if x.shape[1] != hidden:
        raise ValueError(f"x has {x.shape[1]} features, but gate_up of shape {gate_up}, as {layout}, takes {hidden}")
    activation = activation_of(request)
    if activation is not None and pre != (wanted := inner * (2 if activation.gated else 1)):
        raise ValueError(
            f"down of shape {down}, as {layout}, takes {inner} features, which {activation.name} makes of {wanted}; "
            f"but gate_up of shape {gate_up} gives {pre}"
        )
    return pre, inner, out


def _check_choices(operands: Operands, experts: int) -> int:
    """Returns the count of slots."""
    x, choices, weights = operands.x, operands.choices, operands.weights
    if (ids := ids_of(operands)) is None:
        check_device(choices, x)
        if (counts := choices.shape[0] if isinstance(choices, Tensor) else len(choices)) != experts:
            raise ValueError(f"sizes has {counts} counts, but gate_up has {experts} experts")
        if weights is not None and weights.shape != (x.shape[0],):
            raise ValueError(f"weights must have shape {(x.shape[0],)}, one for each row, got {tuple(weights.shape)}")
        return x.shape[0]
    if ids.shape[0] != x.shape[0]:
        raise ValueError(f"ids has {ids.shape[0]} tokens, but x has {x.shape[0]}")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"weights must have the shape of ids, {tuple(ids.shape)}, got {tuple(weights.shape)}")
    return ids.numel()


def validate(operands: Operands, request: Request) -> Shape:
    """Raise on arguments that no route could take."""
    x, gate_up, down, _, weights, gate_up_bias, down_bias = operands
    gate_up_shape = stacked_shape("gate_up", gate_up)
    down_shape = stacked_shape("down", down)
    # Where autograd follows the two grouped GEMMs, each applies autocast itself, so they see the types first.
    if request.activation is not None and not request.partly_frozen:
        check_types(operands)
    small = {"weights": weights, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
    for name, tensor in small.items():
        if tensor is not None and tensor.dtype not in OUTPUT_TYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, got {tensor.dtype}")
    others = {"gate_up": first_of(gate_up), "down": first_of(down), "ids": ids_of(operands), **small}
    for name, tensor in others.items():
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")

    experts = gate_up_shape[0]
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"gate_up must hold 1 to {MAX_EXPERTS} experts, got {experts}")
    if down_shape[0] != experts:
        raise ValueError(f"down has {down_shape[0]} experts, but gate_up has {experts}")
    pre, inner, out = _check_widths(x, gate_up_shape, down_shape, request)
    for name, bias, features in (("gate_up_bias", gate_up_bias, pre), ("down_bias", down_bias, out)):
        if bias is not None and bias.shape != (experts, features):
            raise ValueError(f"{name} must have shape {(experts, features)}, got {tuple(bias.shape)}")
    return Shape(experts=experts, slots=_check_choices(operands, experts), pre=pre, inner=inner, out=out)


def check_targets(operands: Operands, asked: Asked) -> None:
    """Only a weight's own `main_grad` can fail here. Other buffers are ours, or were checked in the forward pass."""
    x = operands.x
    for name, weight, target in (("gate_up", operands.gate_up, asked.gate_up), ("down", operands.down, asked.down)):
        if target is None:
            continue
        buffer = f"{name}'s main_grad"
        shape, wanted = stacked_shape(buffer, target), stacked_shape(name, weight)
        first = first_of(target)
        if first.dtype not in (torch.float32, x.dtype):
            raise TypeError(f"{buffer} must be float32 or {x.dtype} as x is, got {first.dtype}")
        if shape != wanted or first.device != x.device:
            raise ValueError(f"{buffer} must have shape {wanted} on {x.device}, got {shape} on {first.device}")


def describe_wanted(grad: Tensor, asked: Asked, transposed: bool) -> Wanted:
    def target(matrices: Matrices | None, accumulate: bool) -> Target | None:
        return None if matrices is None else Target(experts_of(matrices, transposed), accumulate)

    return Wanted(
        x=asked.x,
        weights=asked.weights,
        gate_up=target(asked.gate_up, asked.adds_to_gate_up),
        down=target(asked.down, asked.adds_to_down),
        gate_up_bias=asked.gate_up_bias,
        down_bias=asked.down_bias,
        grad_aligned=is_aligned(grad),
    )


def describe(operands: Operands, request: Request, keeps: bool) -> Problem:
    """The forward pass, for operands that are contiguous."""
    validate(operands, request)
    x, ids = operands.x, ids_of(operands)
    tokens, hidden = x.shape
    return Problem(
        x=Matrix(rounded_rows(tokens), hidden, hidden, 1, x.dtype, is_aligned(x)),
        gate_up=experts_of(operands.gate_up, request.transposed),
        down=experts_of(operands.down, request.transposed),
        top_k=None if ids is None else ids.shape[1],
        activation=activation_of(request),
        weighted=operands.weights is not None,
        has_gate_up_bias=operands.gate_up_bias is not None,
        has_down_bias=operands.down_bias is not None,
        keeps=keeps,
        wanted=None,
        batch_invariant=request.batch_invariant,
        hardware=planned_hardware(x.device, request.options_key),
        device=x.device,
        options_key=request.options_key,
        partly_frozen=request.partly_frozen,
        transposed=request.transposed,
    )
