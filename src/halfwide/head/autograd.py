"""A head's per-token statistics, with their gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.backward import asked, never_compiled
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.library import computes
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.head import ops, sharding
from halfwide.head.problem import MainGrad, Operands, Request, Saved, Wanted
from halfwide.tiling.main_grad import adding_to, begin_use, buffer_of, check_outside_ddp, missing_buffer, writing


class Job(NamedTuple):
    request: Request
    group: Any
    counts: tuple[int, ...]  # each rank's rows that are no padding


class Destination(NamedTuple):
    """Where the weight's gradient goes in place of `weight.grad`."""

    weight: Any  # the parameter itself: a saved tensor may come back without its attributes
    buffer: Tensor | None  # None is `weight.main_grad`


def check_main_grad(buffer: Tensor, weight: Tensor) -> None:
    if buffer.dtype != torch.float32:
        raise TypeError(f"main_grad must be float32, got {buffer.dtype}")
    if (buffer.shape, buffer.device) != (weight.shape, weight.device):
        wanted, got = (f"shape {tuple(tensor.shape)} on {tensor.device}" for tensor in (weight, buffer))
        raise ValueError(f"main_grad must have the weight's {wanted}, got {got}")


def _check_writable(buffer: Tensor, weight: Tensor, operands: Operands, temperatures: Tensor) -> None:
    """Under autocast the parameter `weight` is not the operand."""
    if buffer.is_neg():
        raise ValueError("main_grad is a lazily negated view, which can't be added to; use main_grad.resolve_neg()")
    if computes(buffer, operands.hidden):
        inputs = {"hidden": operands.hidden, "weight": weight, "bias": operands.bias, "lora.b": operands.up}
        check_no_alias("main_grad", buffer, inputs | {"targets": operands.targets, "temperature": temperatures})


@contextlib.contextmanager
def _adding_to(
    destination: Destination, operands: Operands, temperatures: Tensor
) -> Iterator[tuple[MainGrad, Tensor | None]]:
    """Around a backward pass. Gives where the weight's gradient goes, and what autograd gets in its place."""
    weight, buffer = destination
    if buffer is not None:
        with adding_to([weight], large=True) as (dummy,):
            yield MainGrad(buffer, overwritten=False), dummy
        return
    buffer = buffer_of(weight)
    if buffer is None:
        raise missing_buffer("main_grad=True", "weight")
    check_main_grad(buffer, weight)
    _check_writable(buffer, weight, operands, temperatures)
    with adding_to([weight], large=True) as (dummy,), writing([weight], [buffer]) as (overwrite,):
        yield MainGrad(buffer, overwrite), dummy


def evaluate(operands: Operands, temperatures: Tensor, job: Job) -> tuple[list[Tensor], Saved]:
    outputs, saved = ops.forward_of(operands, temperatures, job.request)
    if job.group is None:
        return outputs, saved
    parts, counted = sharding.from_all(saved.sums, job.group), operands.targets != job.request.ignore_index
    sums, *outputs = ops.outputs_of(parts, job.counts, temperatures, counted, job.request.asked)
    return outputs, saved._replace(sums=sums)


def _is_worth_asking(operands: Operands) -> bool:
    """Under `autograd.grad`, finding which gradients are wanted takes as long as a product of 2^35 terms."""
    return not torch.compiler.is_compiling() and operands.hidden.numel() * operands.weight.shape[0] > 2**35


def _gradients(ctx: Any, tensors: Sequence[Any], upstream: list[Tensor]) -> list[Tensor | None]:
    """Of the first five operands, as far as the running pass asks for them."""
    count = len(Operands._fields)
    operands, saved = Operands(*tensors[:count]), Saved(*tensors[count:])
    must_ask = ctx.destination is not None or _is_worth_asking(operands)
    wanted = Wanted(*(asked(ctx) if must_ask else ctx.needs_input_grad)[:5])
    if not torch.compiler.is_compiling() and any(map(_compat.is_legacy_batched, upstream)):
        raise NotImplementedError(
            "halfwide's logprobs takes no batch of gradients; leave out is_grads_batched=True or vectorize=True"
        )
    found: Sequence[Tensor | None]
    if ctx.destination is None or not wanted.weight:
        found = ops.gradients_of(operands, saved, upstream, None, wanted, ctx.request)
    else:
        with _adding_to(ctx.destination, operands, saved.temperatures) as (main_grad, dummy):
            found = ops.gradients_of(operands, saved, upstream, main_grad, wanted._replace(weight=False), ctx.request)
        found = [found[0], dummy, *found[2:]]
    return [gradient if wants else None for gradient, wants in zip(found, wanted, strict=True)]


_gradients_with_main_grad = never_compiled(_gradients)


class Statistics(ReverseOnly):
    op = "logprobs"

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        targets: Tensor,
        temperatures: Tensor,
        job: Job,
        destination: Destination | None,
        cast: Tensor | None,  # multiplied in place of the weight: see `with_main_grad`
    ) -> tuple[Tensor, ...]:
        operands = Operands(hidden, weight if cast is None else cast, bias, low, up, targets)
        if destination is not None and destination.buffer is not None:
            _check_writable(destination.buffer, destination.weight, operands, temperatures)
        outputs, saved = evaluate(operands, temperatures, job)
        ctx.save_for_backward(*operands, *saved)
        ctx.request, ctx.destination = job.request, destination
        ctx.mark_non_differentiable(outputs[2])
        return tuple(outputs)

    @staticmethod
    @first_order("halfwide's logprobs")
    def backward(ctx: Any, logprob: Tensor, logsumexp: Tensor, _: Tensor, *optional: Tensor) -> tuple[Any, ...]:
        find = _gradients if ctx.destination is None else _gradients_with_main_grad
        return *find(ctx, ctx.saved_tensors, [logprob, logsumexp, *optional]), None, None, None, None, None


def with_main_grad(operands: Operands, temperatures: Tensor, job: Job, destination: Destination) -> Any:
    """The parameter itself is the Function's input, since the dummy gradient can't go back through autocast's cast."""
    parameter = destination.weight
    check_outside_ddp("main_grad", [parameter])
    if destination.buffer is None:
        begin_use([parameter])
    cast = None if operands.weight.dtype == parameter.dtype else operands.weight
    return Statistics.apply(*operands._replace(weight=parameter), temperatures, job, destination, cast)
