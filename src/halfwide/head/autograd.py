"""A head's per-token statistics, with their gradients."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.backward import asked, never_compiled, worth_computing
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.library import outside_graph
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.head import ops
from halfwide.head.arguments import check_writable
from halfwide.head.ops import Shards
from halfwide.head.problem import Operands, Request
from halfwide.head.schedule import Wanted
from halfwide.head.steps import Saved
from halfwide.tiling import main_grad as protocol


class MainGrad(NamedTuple):
    """Where the weight's gradient goes in place of `weight.grad`."""

    weight: Any  # the parameter itself: a saved tensor may come back without its attributes
    buffer: Tensor | None  # None is `weight.main_grad`, which is fetched in the backward pass


def _backward(ctx: Any, tensors: Sequence[Any], upstream: list[Tensor]) -> list[Tensor | None]:
    """A gradient for each field of Wanted, as far as the running pass asks for them."""
    count = len(Operands._fields)
    operands, saved = Operands(*tensors[:count]), Saved(*tensors[count:])
    is_eager = not torch.compiler.is_compiling()
    # Under `autograd.grad`, finding which gradients are wanted takes as long as a GEMM of 2^35 terms.
    must_ask = ctx.main_grad is not None or (is_eager and operands.hidden.numel() * operands.weight.shape[0] > 2**35)
    ask = worth_computing if ctx.main_grad is None else asked
    wanted = Wanted(*(ask(ctx) if must_ask else ctx.needs_input_grad)[: len(Wanted._fields)])
    if is_eager and any(map(_compat.is_legacy_batched, upstream)):
        raise NotImplementedError(
            "halfwide's logprobs takes no batch of gradients; leave out is_grads_batched=True or vectorize=True"
        )
    gradients: Sequence[Tensor | None]
    if ctx.main_grad is None or not wanted.weight:
        gradients = ops.backward(operands, ctx.request, saved, upstream, wanted)
    else:
        weight, buffer = ctx.main_grad
        write: Any = contextlib.nullcontext([False])  # a buffer that the caller gave is always added to
        if buffer is None:
            if (buffer := protocol.buffer_of(weight)) is None:
                raise protocol.missing_buffer("main_grad=True", "weight")
            protocol.check_main_grad(buffer, weight.shape, weight.device)
            check_writable(buffer, weight, operands, saved.temperatures)
            write = protocol.writing([weight], [buffer])
        with protocol.adding_to([weight], large=True) as (dummy,), write as (overwrite,):
            others = wanted._replace(weight=False)
            grad_hidden, _, *rest = ops.backward(operands, ctx.request, saved, upstream, others, buffer, overwrite)
        gradients = [grad_hidden, dummy, *rest]
    return [gradient if wants else None for gradient, wants in zip(gradients, wanted, strict=True)]


_backward_with_main_grad = never_compiled(_backward)


class Statistics(ReverseOnly):
    op = "logprobs"

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        """`cast` is autocast's copy of the weight, which is multiplied in its place: see `_with_main_grad`."""
        *tensors, request, temperatures, shards, main_grad, cast = inputs
        operands = Operands(*tensors) if cast is None else Operands(*tensors)._replace(weight=cast)
        if main_grad is not None and main_grad.buffer is not None:
            check_writable(main_grad.buffer, main_grad.weight, operands, temperatures)
        (logprob, logsumexp, is_top, *optional), saved = ops.forward(operands, request, temperatures, shards)
        ctx.save_for_backward(*operands, *saved)
        ctx.request, ctx.main_grad = request, main_grad
        ctx.mark_non_differentiable(is_top)
        return logprob, logsumexp, is_top, *optional

    @staticmethod
    @first_order("halfwide's logprobs")
    def backward(ctx: Any, logprob: Tensor, logsumexp: Tensor, _: Tensor, *optional: Tensor) -> tuple[Any, ...]:
        run = _backward if ctx.main_grad is None else _backward_with_main_grad
        return *run(ctx, ctx.saved_tensors, [logprob, logsumexp, *optional]), None, None, None, None, None, None


def _with_main_grad(operands: Operands, request: Request, temperatures: Tensor, shards: Shards, into: MainGrad) -> Any:
    """The parameter itself is the Function's input, since the dummy gradient can't go back through autocast's cast."""
    protocol.check_outside_ddp("main_grad", [into.weight])
    if into.buffer is None:
        protocol.begin_use([into.weight])
    cast = None if operands.weight.dtype == into.weight.dtype else operands.weight
    return Statistics.apply(*operands._replace(weight=into.weight), request, temperatures, shards, into, cast)


def evaluate(operands: Operands, request: Request, temperatures: Tensor, shards: Shards, into: MainGrad | None) -> Any:
    """logprob, logsumexp, is_top and the request's optional outputs, recorded for autograd if an operand needs that."""
    tensors = operands if into is None else (*operands, into.weight)
    if not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)):
        request = request._replace(saves_exp=False) if request.saves_exp else request
        outputs, _ = ops.forward(operands, request, temperatures, shards)
        return outputs
    if into is not None:  # a compiled graph can't fetch a buffer during backward
        return outside_graph(_with_main_grad, operands, request, temperatures, shards, into)
    return Statistics.apply(*operands, request, temperatures, shards, None, None)
