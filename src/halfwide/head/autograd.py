"""A head's per-token statistics, with their gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.library import computes
from halfwide.gemm.main_grad import adding_to, buffer_of, missing_buffer
from halfwide.head import ops, sharding
from halfwide.head.problem import MainGrad, Operands, Request, Saved, Wanted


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


def _check_apart(buffer: Tensor, weight: Tensor, operands: Operands, temperatures: Tensor) -> None:
    """Under autocast the parameter `weight` is not the operand."""
    if computes(buffer, operands.hidden):
        inputs = {"hidden": operands.hidden, "weight": weight, "bias": operands.bias, "lora.b": operands.up}
        check_no_alias("main_grad", buffer, inputs | {"targets": operands.targets, "temperature": temperatures})


def _main_grad(destination: Destination, operands: Operands, temperatures: Tensor) -> MainGrad:
    weight, buffer = destination
    if buffer is not None:
        return MainGrad(buffer, overwritten=False)
    buffer = buffer_of(weight)
    if buffer is None:
        raise missing_buffer("main_grad=True", "weight")
    check_main_grad(buffer, weight)
    _check_apart(buffer, weight, operands, temperatures)
    return MainGrad(buffer, getattr(weight, "overwrite_main_grad", False))


def evaluate(operands: Operands, temperatures: Tensor, job: Job) -> tuple[list[Tensor], Saved]:
    outputs, saved = ops.forward_of(operands, temperatures, job.request)
    if job.group is None:
        return outputs, saved
    parts, counted = sharding.from_all(saved.sums, job.group), operands.targets != job.request.ignore_index
    sums, *outputs = ops.outputs_of(parts, job.counts, temperatures, counted, job.request.asked)
    return outputs, saved._replace(sums=sums)


class Statistics(torch.autograd.Function):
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
    ) -> tuple[Tensor, ...]:
        operands = Operands(hidden, weight, bias, low, up, targets)
        if destination is not None and destination.buffer is not None:
            _check_apart(destination.buffer, destination.weight, operands, temperatures)
        outputs, saved = evaluate(operands, temperatures, job)
        ctx.save_for_backward(*operands, *saved)
        ctx.request, ctx.destination = job.request, destination
        ctx.mark_non_differentiable(outputs[2])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob: Tensor, logsumexp: Tensor, _: Tensor, *optional: Tensor) -> tuple[Any, ...]:
        tensors, count = ctx.saved_tensors, len(Operands._fields)
        operands, saved = Operands(*tensors[:count]), Saved(*tensors[count:])
        request, wanted = ctx.request, Wanted(*ctx.needs_input_grad[:5])
        main_grad = weight = None
        if ctx.destination is not None and wanted.weight:
            main_grad, weight = _main_grad(ctx.destination, operands, saved.temperatures), ctx.destination.weight
            wanted = wanted._replace(weight=False)
        with adding_to([weight], large=True) as (dummy,):
            found = ops.gradients_of(operands, saved, [logprob, logsumexp, *optional], main_grad, wanted, request)
        gradients = [gradient if wants else None for gradient, wants in zip(found, wanted, strict=True)]
        if main_grad is not None:
            gradients[1] = dummy
        return *gradients, None, None, None, None
