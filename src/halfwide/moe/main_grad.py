"""An expert layer whose weights' gradients go around autograd, into `main_grad`.

Each weight is a `Job` of `grouped.main_grad`, which finds its buffers and follows Megatron's protocol. Whatever a pass
returns is allocated before a buffer is written, so running out of memory can't make a repeated pass count twice.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide._compat import autocast_off
from halfwide.dispatch import backward
from halfwide.dispatch.arguments import check_kind
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.transforms import ReverseOnly, check_no_func_transform
from halfwide.grouped.main_grad import Job, check_buffer, check_gradients_arrive, with_dummies, writing_to_main_grad
from halfwide.grouped.problem import Matrices
from halfwide.moe import ops
from halfwide.moe.arguments import Asked, Request, members_of
from halfwide.moe.autograd import by_member, halves, new_gradient, restored, run_and_save
from halfwide.moe.problem import Operands
from halfwide.tiling import main_grad as protocol

Buffer = Tensor | bool | None  # the caller's own; True for each weight's `.main_grad`; or neither, for `.grad`
MainGrad = bool | Sequence[Buffer] | None


class Buffers(NamedTuple):
    """`main_grad`, as `grouped_mm` takes it for each weight. None for one that is frozen, or keeps its `.grad`."""

    gate_up: Buffer
    down: Buffer


def as_buffers(main_grad: MainGrad) -> Buffers:
    pair: Any = (True, True) if main_grad is True else main_grad
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        given = f"{len(pair)} entries" if isinstance(pair, list | tuple) else type(pair).__name__
        raise TypeError(f"main_grad must be True, or a pair with a buffer for gate_up and one for down, got {given}")
    for buffer in pair:
        check_kind("each of main_grad", buffer, (Tensor, bool, type(None)), "a tensor, True or None")
    return Buffers(*[None if buffer is False else buffer for buffer in pair])


def of_trained(buffers: Buffers, operands: Operands) -> Buffers:
    """Leave out the buffer of a weight that is frozen."""
    trains_gate_up = any(member.requires_grad for member in members_of(operands.gate_up))
    trains_down = any(member.requires_grad for member in members_of(operands.down))
    if not (trains_gate_up or trains_down):
        raise ValueError("main_grad is given, but neither gate_up nor down requires a gradient")
    return Buffers(buffers.gate_up if trains_gate_up else None, buffers.down if trains_down else None)


def is_partly_frozen(weight: Matrices, buffer: Buffer) -> bool:
    return buffer is not None and not all(member.requires_grad for member in members_of(weight))


class _Destination(NamedTuple):
    """Where one backward pass puts one weight's gradient."""

    target: Matrices | None
    accumulate: bool
    returned: Sequence[Tensor | None]  # to autograd, for each member


def _open(
    stack: contextlib.ExitStack, job: Job, trained: Sequence[bool], use: int, weight: Matrices, x: Tensor
) -> _Destination:
    """`weight` is as the GEMMs had it, after autocast. The write counts once `stack` closes with no error."""
    if not any(trained):
        return _Destination(None, False, [None] * len(trained))
    if not job.fused:
        is_wider = any(protocol.grad_dtype_of(member) != x.dtype for member in job.weights)
        gradient = new_gradient(weight, torch.float32 if is_wider else x.dtype)
        return _Destination(gradient, False, by_member(weight, gradient))
    dummies = stack.enter_context(with_dummies(job, trained))
    origin = protocol.Origin(use, protocol.outermost_pass(job.weights[0]))
    buffers, accumulate = stack.enter_context(writing_to_main_grad(job, trained, origin, x))
    if job.stacked:
        return _Destination(buffers[0], accumulate, dummies)
    # `backward(inputs=...)` may leave some experts out. The kernels write them all, so those get a buffer to drop.
    own = iter(buffers)
    new_like = functools.partial(buffers[0].new_empty_strided, buffers[0].shape, buffers[0].stride())
    return _Destination([next(own) if wanted else new_like() for wanted in trained], accumulate, dummies)


def _room_to_cast(bias: Tensor | None, dtype: torch.dtype | None, wanted: bool) -> Tensor | None:
    """A bias's gradient comes in FP32. Autograd would cast it, but only once `main_grad` is written."""
    return bias.new_empty(bias.shape, dtype=dtype) if wanted and bias is not None and dtype != torch.float32 else None


@first_order("moe or grouped_mlp with main_grad")
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    operands, kept = restored(ctx)
    wants_x, wants_weights, wants_gate_up_bias, wants_down_bias, _, _, _, *trained = backward.asked(ctx)
    rooms = list(
        map(
            _room_to_cast,
            (operands.gate_up_bias, operands.down_bias),
            ctx.bias_dtypes,
            (wants_gate_up_bias, wants_down_bias),
        )
    )
    each = zip(ctx.jobs, halves(ctx.listing, trained), ctx.uses, (operands.gate_up, operands.down), strict=True)
    with contextlib.ExitStack() as stack:
        gate_up, down = [_open(stack, *of_weight, operands.x) for of_weight in each]
        asked = Asked(
            gate_up=gate_up.target,
            down=down.target,
            adds_to_gate_up=gate_up.accumulate,
            adds_to_down=down.accumulate,
            x=wants_x,
            weights=wants_weights,
            gate_up_bias=wants_gate_up_bias,
            down_bias=wants_down_bias,
        )
        grad_x, grad_weights, *wide = ops.backward(grad, operands, kept, ctx.request, asked, in_main_grad=True)
    of_biases = [
        sums if room is None or sums is None else room.copy_(sums) for room, sums in zip(rooms, wide, strict=True)
    ]
    return grad_x, grad_weights, *of_biases, None, None, None, *gate_up.returned, *down.returned


class _LayerIntoMainGrad(ReverseOnly):
    """Its last arguments are the parameters themselves, and `operands` has them after autocast. So an FP32 weight's
    gradient is never rounded on its way back.
    """

    op = "moe"
    is_traced = False

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        operands: Operands,
        request: Request,
        jobs: Sequence[Job],
        *parameters: Tensor,
    ) -> Tensor:
        out = run_and_save(ctx, operands, request)
        ctx.jobs = jobs
        ctx.bias_dtypes = [None if bias is None else protocol.grad_dtype_of(bias) for bias in (gate_up_bias, down_bias)]
        ctx.uses = [protocol.begin_use(job.weights if job.fused else ()) for job in jobs]
        return out

    @staticmethod
    @backward.never_compiled
    def backward(ctx: Any, grad: Tensor) -> Any:
        with autocast_off():
            return _gradients(ctx, grad)


def _job(name: str, weight: Matrices, buffer: Buffer, options_key: str) -> Job:
    members, stacked = members_of(weight), isinstance(weight, Tensor)
    own = buffer if isinstance(buffer, Tensor) else None
    if own is not None:
        check_buffer(f"{name}'s main_grad", own, members, stacked)
    check_gradients_arrive(members, fused=buffer is not None)
    return Job(members, stacked, options_key, fused=buffer is not None, buffer=own, name=name)


@backward.never_compiled
def record(operands: Operands, request: Request, buffers: Buffers, cast: Callable[[Operands], Operands]) -> Any:
    """The forward pass. A compiled graph can't fetch a buffer or set flags. `cast` applies autocast."""
    check_no_func_transform(_LayerIntoMainGrad.op)
    gate_up = _job("gate_up", operands.gate_up, buffers.gate_up, request.options_key)
    down = _job("down", operands.down, buffers.down, request.options_key)
    operands = cast(operands)
    small = operands.x, operands.weights, operands.gate_up_bias, operands.down_bias
    return _LayerIntoMainGrad.apply(*small, operands, request, (gate_up, down), *gate_up.weights, *down.weights)
