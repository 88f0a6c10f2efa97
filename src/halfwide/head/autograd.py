"""The gradients of all that the head makes from logits that it does not keep."""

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
from halfwide.head.problem import STATISTICS, Operands, Request, Wanted
from halfwide.head.sharding import Shards
from halfwide.head.steps import Saved
from halfwide.tiling import main_grad as protocol


class MainGrad(NamedTuple):
    """Where the weight's gradient goes in place of `weight.grad`."""

    weight: Any  # the parameter itself: a saved tensor may come back without its attributes
    buffer: Tensor | None  # None is `weight.main_grad`, which is fetched in the backward pass


def wanted_by(ctx: Any, hidden: Tensor, weight: Tensor) -> Wanted:
    """The gradients that the running pass asks for."""
    # Under `autograd.grad`, finding which are wanted takes as long as a GEMM of 2^35 terms.
    is_long = not torch.compiler.is_compiling() and hidden.numel() * weight.shape[0] > 2**35
    ask = worth_computing if ctx.main_grad is None else asked
    return Wanted(*(ask(ctx) if is_long or ctx.main_grad is not None else ctx.needs_input_grad)[: len(Wanted._fields)])


def gradients_of(
    operands: Operands,
    request: Request,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Wanted,
    *main_grad: Any,
) -> list[Tensor | None]:
    """From the flat `Saved` and the results' `grads`, a gradient or None for each field of Wanted."""
    upstream = list(grads)
    if request.task != STATISTICS:
        upstream = upstream[:1]  # any other result is ids
    elif not request.reduction:
        upstream = upstream[:2] + upstream[3:]  # without `is_top`
    gradients = ops.backward(operands, request, Saved.of(saved), upstream, wanted, *main_grad)
    return [gradient if wants else None for gradient, wants in zip(gradients, wanted, strict=True)]


def backward(ctx: Any, tensors: Sequence[Any], grads: tuple[Tensor, ...]) -> list[Tensor | None]:
    """A gradient for each field of Wanted, as far as the running pass asks for them."""
    operands, saved = Operands(*tensors[: len(Operands._fields)]), tensors[len(Operands._fields) :]
    wanted = wanted_by(ctx, operands.hidden, operands.weight)
    if not torch.compiler.is_compiling() and any(map(_compat.is_legacy_batched, grads)):
        raise NotImplementedError(
            "halfwide's logprobs takes no batch of gradients; leave out is_grads_batched=True or vectorize=True"
        )
    if ctx.main_grad is None or not wanted.weight:
        return gradients_of(operands, ctx.request, saved, grads, wanted)
    weight, buffer = ctx.main_grad
    write: Any = contextlib.nullcontext([False])  # a buffer that the caller gave is always added to
    if buffer is None:
        if (buffer := protocol.buffer_of(weight)) is None:
            raise protocol.missing_buffer("main_grad=True", "weight")
        protocol.check_main_grad(buffer, weight.shape, weight.device)
        check_writable(buffer, weight, operands, Saved.of(saved).temperatures)
        write = protocol.writing([weight], [buffer])
    with protocol.adding_to([weight], large=True) as (dummy,), write as (overwrite,):
        others = wanted._replace(weight=False)
        grad_hidden, _, *rest = gradients_of(operands, ctx.request, saved, grads, others, buffer, overwrite)
    return [grad_hidden, dummy, *rest]


_backward_with_main_grad = never_compiled(backward)


def _results(
    operands: Operands, request: Request, temperatures: Tensor, ids: Tensor | None, shards: Shards | None
) -> tuple[list[Tensor], Saved]:
    """What `evaluate` returns, and what the pass saved."""
    if request.task != STATISTICS:
        return ops.forward_listed(operands, request, temperatures, ids, shards)
    return ops.forward(operands, request, temperatures, shards)


class Head(ReverseOnly):
    op = "logprobs"

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        """`cast` is autocast's copy of the weight, which is multiplied in its place: see `_with_main_grad`."""
        *tensors, request, temperatures, ids, shards, main_grad, cast = inputs
        operands = Operands(*tensors) if cast is None else Operands(*tensors)._replace(weight=cast)
        if main_grad is not None and main_grad.buffer is not None:
            check_writable(main_grad.buffer, main_grad.weight, operands, temperatures)
        results, saved = _results(operands, request, temperatures, ids, shards)
        ctx.save_for_backward(*operands, *saved.flat())
        ctx.request, ctx.main_grad = request, main_grad
        if not request.reduction:
            ctx.mark_non_differentiable(*[result for result in results if not result.is_floating_point()])
        return tuple(results)

    @staticmethod
    @first_order("halfwide's logprobs")
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        run = backward if ctx.main_grad is None else _backward_with_main_grad
        return *run(ctx, ctx.saved_tensors, grads), None, None, None, None, None, None, None


def _with_main_grad(operands: Operands, arguments: tuple[Any, ...], into: MainGrad) -> Any:
    """The parameter itself is the Function's input, since the dummy gradient can't go back through autocast's cast."""
    protocol.check_outside_ddp("main_grad", [into.weight])
    if into.buffer is None:
        protocol.begin_use([into.weight])
    cast = None if operands.weight.dtype == into.weight.dtype else operands.weight
    return Head.apply(*operands._replace(weight=into.weight), *arguments, into, cast)


def evaluate(
    operands: Operands,
    request: Request,
    temperatures: Tensor,
    ids: Tensor | None,
    shards: Shards | None,
    into: MainGrad | None,
) -> Sequence[Tensor]:
    """A call's results, recorded for autograd if it trains anything.

    Those of STATISTICS are logprob, logsumexp, is_top and the optional outputs; or under a reduction, its value and
    any entropy. Those of the other tasks are [tokens, K] values, and for TOP their ids.
    """
    results: Sequence[Tensor]
    if not request.trained:
        results, _ = _results(operands, request, temperatures, ids, shards)
    elif into is not None:  # a compiled graph can't fetch a buffer during backward
        results = outside_graph(_with_main_grad, operands, (request, temperatures, ids, shards), into)
    else:
        results = Head.apply(*operands, request, temperatures, ids, shards, None, None)
    return results
