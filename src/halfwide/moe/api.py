"""`moe` and `grouped_mlp`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide._compat import any_autocast
from halfwide.dispatch.arguments import check_tensor
from halfwide.dispatch.options import active
from halfwide.grouped.api import check_rows, checked_members, grouped_mm, stacked_bias
from halfwide.grouped.main_grad import note_unrecorded
from halfwide.grouped.problem import Matrices
from halfwide.grouped.sizes import Sizes, as_sizes
from halfwide.moe import autograd, composed, ops
from halfwide.moe.activations import NAMES, Activation, check_name
from halfwide.moe.arguments import Request, check_types, first_of, members_of
from halfwide.moe.main_grad import Buffers, MainGrad, as_buffers, is_partly_frozen, of_trained, record
from halfwide.moe.problem import Operands
from halfwide.tiling.autocast import autocast, autocasting
from halfwide.tiling.operands import OUTPUT_TYPES

AnyActivation = str | Activation | Callable[[Tensor], Tensor]

_BY_NAME = {name: Activation(name) for name in NAMES}
_NO_BUFFERS = Buffers(None, None)


def _autocast(operands: Operands) -> Operands:
    """The first GEMM's type is that of the whole layer."""
    if not (any_autocast() and autocasting(operands.x)):
        return operands
    x, gate_up = autocast(operands.x, operands.gate_up)
    cast = [member.to(x.dtype) if member.dtype in OUTPUT_TYPES else member for member in members_of(operands.down)]
    return operands._replace(x=x, gate_up=gate_up, down=cast[0] if isinstance(operands.down, Tensor) else cast)


def _followed_by_autograd(
    operands: Operands, function: Callable[[Tensor], Tensor], request: Request, buffers: Buffers
) -> Tensor:
    """The `composed` route, as two calls of `grouped_mm` that each record their own backward pass."""
    owners = ops.owners(operands, request)
    if not autocasting(operands.x):
        check_types(operands)
    down = operands.down
    experts = down.shape[0] if isinstance(down, Tensor) else len(down)
    inner = first_of(down).shape[-2 if request.transposed else -1]

    def activate(pre: Tensor) -> Tensor:
        activated = function(pre)
        check_tensor("the activation's result", activated)
        if activated.shape != (pre.shape[0], inner):
            given = f"{tuple(pre.shape)} into {tuple(activated.shape)}"
            raise ValueError(f"down takes {inner} features for each row, but the activation turned {given}")
        return activated

    project = functools.partial(grouped_mm, transposed=request.transposed, batch_invariant=request.batch_invariant)
    project_up = functools.partial(project, main_grad=buffers.gate_up)
    project_down = functools.partial(project, main_grad=buffers.down)
    out, _, _ = composed.compose(operands, owners, experts, project_up, activate, project_down)
    return out


def _operands(
    x: Tensor,
    gate_up: Matrices,
    down: Matrices,
    choices: Any,
    weights: Tensor | None,
    gate_up_bias: Matrices | None,
    down_bias: Matrices | None,
) -> Operands:
    """Check that each argument is of the right kind. Whether they fit each other is checked when a plan is made."""
    check_rows("x", x)
    checked_members("gate_up", gate_up)
    checked_members("down", down)
    return Operands(
        x,
        gate_up,
        down,
        choices,
        weights,
        None if gate_up_bias is None else stacked_bias("gate_up_bias", gate_up_bias, x),
        None if down_bias is None else stacked_bias("down_bias", down_bias, x),
    )


def _layer(
    operands: Operands, activation: AnyActivation, transposed: bool, batch_invariant: bool, main_grad: MainGrad
) -> Tensor:
    if isinstance(activation, str):
        check_name(activation)
        activation = _BY_NAME[activation]
    if isinstance(activation, Activation):
        settings: tuple[Any, ...] = activation.name, activation.interleaved, activation.alpha, activation.limit
    elif callable(activation) and not isinstance(activation, type):
        settings = None, False, 0.0, 0.0
    else:
        raise TypeError(f"activation must be a name, an Activation or a function of a tensor, got {activation!r}")
    request = Request._make((active.key, *settings, bool(transposed), bool(batch_invariant), False))

    buffers = _NO_BUFFERS if main_grad is None or main_grad is False else as_buffers(main_grad)
    has_buffers = buffers.gate_up is not None or buffers.down is not None
    if has_buffers and torch.is_grad_enabled():
        buffers = of_trained(buffers, operands)
    if not isinstance(activation, Activation):
        return _followed_by_autograd(operands, activation, request, buffers)
    if has_buffers and torch.is_grad_enabled():
        if is_partly_frozen(operands.gate_up, buffers.gate_up) or is_partly_frozen(operands.down, buffers.down):
            function = functools.partial(composed.activate, activation, request.batch_invariant)
            return _followed_by_autograd(operands, function, request._replace(partly_frozen=True), buffers)
        result: Tensor = record(operands, request, buffers, _autocast)
        return result
    if has_buffers and not torch.compiler.is_compiling():
        for weight, buffer in zip((operands.gate_up, operands.down), buffers, strict=True):
            note_unrecorded(members_of(weight), fused=buffer is not None)
    return autograd.layer(_autocast(operands), request)


def moe(
    x: Tensor,
    gate_up: Matrices,
    down: Matrices,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: AnyActivation = "swiglu",
    gate_up_bias: Matrices | None = None,
    down_bias: Matrices | None = None,
    transposed: bool = False,
    batch_invariant: bool = False,
    main_grad: MainGrad = None,
) -> Tensor:
    """Return each token's weighted sum of its chosen experts' outputs.

    Expert e computes `activation(x @ gate_up[e].T + gate_up_bias[e]) @ down[e].T + down_bias[e]`. The GEMMs accumulate
    in FP32, and the activation and the sum are computed in FP32. The host never reads `ids`.

    Args:
        x: [tokens, hidden], float16 or bfloat16.
        gate_up: [experts, 2 * inner, hidden] with the gate's rows first, or [experts, inner, hidden] for an ungated
            activation. It has the type of `x` and any strides, and may be a list with a matrix for each expert.
        down: [experts, hidden, inner], or a list.
        ids: [tokens, k], int32 or int64. One outside 0 to experts - 1 adds nothing. One may repeat within a token.
        weights: [tokens, k], the router's weight for each choice, in FP32 or a 16-bit type.
        activation: The name of an `Activation`, or the record itself. Any other function gets the pre-activation in
            FP32, [rows, features of gate_up], and returns [rows, inner]; it runs on the slower `composed` route.
        gate_up_bias, down_bias: [experts, features of that weight] or a list, in FP32 or a 16-bit type.
        transposed: Each expert's matrices are given as [in, out].
        batch_invariant: Give a token's output the same bits whatever the other tokens are.
        main_grad: True adds each weight's gradient to its `.main_grad` in place of `.grad`, by Megatron's protocol.
            Or a pair, for `gate_up` and `down`: each is an FP32 buffer shaped as the stacked weight, True, or None
            for `.grad`. A frozen weight's buffer is left alone.

    Returns:
        [tokens, hidden], of the type of `x`.

    Raises:
        TypeError: An argument is of the wrong kind or dtype.
        ValueError: Shapes or devices disagree, or the activation's name is unknown. `main_grad` is given, but neither
            weight needs a gradient.
        RouteError: A forced route or backend refuses the call, or `strict` forbids a fallback.
    """
    check_tensor("ids", ids)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    check_tensor("weights", weights)
    if ids.dim() != 2 or weights.dim() != 2:
        shapes = f"{tuple(ids.shape)} and {tuple(weights.shape)}"
        raise ValueError(f"ids and weights must have 2 dimensions, [tokens, k], got shapes {shapes}")
    operands = _operands(x, gate_up, down, ids, weights, gate_up_bias, down_bias)
    return _layer(operands, activation, transposed, batch_invariant, main_grad)


def grouped_mlp(
    x: Tensor,
    gate_up: Matrices,
    down: Matrices,
    sizes: Sizes,
    weights: Tensor | None = None,
    *,
    activation: AnyActivation = "swiglu",
    gate_up_bias: Matrices | None = None,
    down_bias: Matrices | None = None,
    transposed: bool = False,
    batch_invariant: bool = False,
    main_grad: MainGrad = None,
) -> Tensor:
    """Return each row's weight times its expert's output, for rows that are sorted by expert already.

    This is `moe` between an expert-parallel dispatch and its combine.

    Args:
        x: [rows, hidden], float16 or bfloat16, sorted by expert.
        gate_up, down: As for `moe`.
        sizes: Each expert's count of rows. A list is checked. A tensor on the device of `x` is never read by the host:
            there a negative count is 0, and the groups end at the last row.
        weights: [rows], in FP32 or a 16-bit type. None stands for ones.
        activation, gate_up_bias, down_bias, transposed, batch_invariant, main_grad: As for `moe`.

    Returns:
        [rows, hidden], of the type of `x`. Rows past the last group are zeros.

    Raises:
        TypeError: An argument is of the wrong kind or dtype.
        ValueError: As for `moe`, or listed sizes are negative or exceed the rows of `x`.
        RouteError: A forced route or backend refuses the call, or `strict` forbids a fallback.
    """
    if weights is not None:
        check_tensor("weights", weights)
        if weights.dim() != 1:
            raise ValueError(f"weights must have 1 dimension, one for each row, got shape {tuple(weights.shape)}")
    operands = _operands(x, gate_up, down, as_sizes(sizes), weights, gate_up_bias, down_bias)
    return _layer(operands, activation, transposed, batch_invariant, main_grad)
