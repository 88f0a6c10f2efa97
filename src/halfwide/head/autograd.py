"""A head's per-token statistics, with their gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfwide.gemm.main_grad import buffer_of, dummy_gradient, missing_buffer
from halfwide.gemm.problem import overlaps_itself
from halfwide.head import ops, sharding, statistics
from halfwide.head.problem import Kept, Operands, Request, Wanted


class Job(NamedTuple):
    request: Request
    asked: tuple[str, ...]  # of statistics.OPTIONAL, in that order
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
    if overlaps_itself(buffer.shape, buffer.stride()):
        raise ValueError(f"main_grad's rows overlap each other: it has strides {buffer.stride()}")


def _main_grad(destination: Destination) -> Tensor:
    weight, buffer = destination
    if buffer is None:
        buffer = buffer_of(weight)
        if buffer is None:
            raise missing_buffer("main_grad=True", "weight")
        check_main_grad(buffer, weight)
        if getattr(weight, "overwrite_main_grad", False):
            buffer.zero_()
    torch.autograd.graph.increment_version(buffer)  # autograd can't see a kernel's writes
    return buffer


def evaluate(operands: Operands, temperatures: Tensor, job: Job) -> tuple[list[Tensor], Tensor, Kept]:
    """The outputs, and what a backward pass needs: the sums over all ranks, and the kept exponentials."""
    request = job.request
    sums, kept = ops.sums_of(operands, temperatures, request)
    if job.group is not None:
        sums = statistics.merged(
            sharding.from_all(sums, job.group), list(job.counts), statistics.rates_of(temperatures)
        )
    counted = operands.targets != request.ignore_index
    return statistics.outputs(sums, temperatures, counted, request.vocabulary, job.asked), sums, kept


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
        outputs, sums, kept = evaluate(operands, temperatures, job)
        ctx.save_for_backward(*operands, temperatures, sums, *kept)
        ctx.job, ctx.destination = job, destination
        ctx.mark_non_differentiable(outputs[2])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob: Tensor, logsumexp: Tensor, _: Tensor, *optional: Tensor) -> tuple[Any, ...]:
        *tensors, temperatures, sums, exponentials, tops = ctx.saved_tensors
        operands, request, wanted = Operands(*tensors), ctx.job.request, Wanted(*ctx.needs_input_grad[:5])
        upstream = dict(zip(("logprob", "logsumexp", *ctx.job.asked), (logprob, logsumexp, *optional), strict=True))
        counted = operands.targets != request.ignore_index
        slopes = statistics.slopes(sums, temperatures, counted, request.vocabulary, request.scale, upstream)
        main_grad = None if ctx.destination is None or not wanted.weight else _main_grad(ctx.destination)
        if main_grad is not None:
            wanted = wanted._replace(weight=False)
        if request.keeps and not torch.compiler.is_compiling():  # a second pass finds them spent, and recomputes
            ctx.job = ctx.job._replace(request=request._replace(keeps=False))
        found = ops.gradients_of(operands, slopes, Kept(exponentials, tops), main_grad, wanted, request)
        gradients = [gradient if wants else None for gradient, wants in zip(found, wanted, strict=True)]
        if main_grad is not None:
            gradients[1] = dummy_gradient(ctx.destination.weight, large=True)
        return *gradients, None, None, None, None
