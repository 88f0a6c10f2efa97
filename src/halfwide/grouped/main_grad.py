"""Weight gradients that go around autograd: into each weight's `main_grad`, at once or when they are asked for.

Whatever a pass returns is allocated before `main_grad` is written or work is queued, so running out of memory can't
make a repeated pass count twice.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.library import computes
from halfwide.gemm.api import autocast
from halfwide.gemm.main_grad import adding_to, buffer_of, missing_buffer
from halfwide.gemm.problem import HALF_TYPES
from halfwide.grouped import full_precision, ops
from halfwide.grouped.autograd import bias_gradient
from halfwide.grouped.problem import Matrices, Operands, Request
from halfwide.grouped.sizes import Sizes, row_ranges, tensor_of


class Job(NamedTuple):
    """What a forward pass decides for its backward pass."""

    weights: Sequence[Any]  # the parameters themselves: saved tensors may come back without their attributes
    stacked: bool
    fused: bool
    first_microbatch: bool
    options: str
    queue: "deque[Delayed] | None"
    out: Tensor | None
    dgrad_out: Tensor | None


class Work(NamedTuple):
    """One backward pass's weight gradient."""

    job: Job
    trained: Sequence[bool]  # for each of the job's weights
    x: Tensor
    grad: Tensor
    sizes: Sizes


class Delayed(NamedTuple):
    work: Work | None  # None where only the biases are trained, whose hooks are still due
    versions: tuple[int, ...] = ()


def _products(x: Tensor) -> Any:
    return ops if x.dtype in HALF_TYPES else full_precision


def _without_frozen_experts(work: Work) -> tuple[Tensor, Tensor, Sizes]:
    """A frozen expert has no buffer to write to. Closing up the others' rows keeps it to one launch, with no wait."""
    _, trained, x, grad, sizes = work
    if not isinstance(sizes, Tensor) or sizes.is_cpu:
        kept = list(itertools.compress(row_ranges(sizes, len(x)), trained))
        x, grad = (torch.cat([tensor[rows] for rows in kept]) for tensor in (x, grad))
        return x, grad, [rows.stop - rows.start for rows in kept]
    tokens = len(x)
    ends = sizes.clamp(0, tokens).cumsum(0).clamp_(max=tokens)
    bounds = torch.stack([ends, ends.diff(prepend=ends.new_zeros(1))], 1)
    old_ends, counts = torch.stack(list(itertools.compress(bounds, trained)), 1)  # a mask would be copied from the host
    new_ends, rows = counts.cumsum(0), torch.arange(tokens, device=x.device)
    expert = torch.searchsorted(new_ends, rows, right=True).clamp_(max=len(counts) - 1)
    rows = (rows + (old_ends - new_ends)[expert]).clamp_(max=tokens - 1)
    return x[rows], grad[rows], counts


def _main_grad(weight: Any, job: Job) -> Tensor:
    buffer = buffer_of(weight)
    if buffer is None:
        name = "weight" if job.stacked else f"weight{[other is weight for other in job.weights].index(True)}"
        raise missing_buffer("fuse_wgrad_accumulation", name)
    return buffer


def _add_to_main_grad(work: Work) -> None:
    job, trained, x, grad, sizes = work
    weights = list(itertools.compress(job.weights, trained))
    buffers = [_main_grad(weight, job) for weight in weights]
    if not all(trained):
        x, grad, sizes = _without_frozen_experts(work)
    overwritten = [job.first_microbatch or getattr(weight, "overwrite_main_grad", False) for weight in weights]
    accumulate = not all(overwritten)
    if accumulate:
        for buffer in itertools.compress(buffers, overwritten):
            buffer.zero_()
    operands = Operands(x, grad, buffers[0] if job.stacked else buffers, sizes)
    try:
        _products(x).write_wgrad(operands, Request(job.options, accumulate=accumulate))
    except (TypeError, ValueError) as error:
        error.add_note("`out` here is the main_grad of a GroupedLinear's weights")
        raise


def _fresh_gradients(work: Work) -> Sequence[Tensor | None]:
    job, trained, x, grad, sizes = work
    out = torch.empty(len(sizes), grad.shape[1], x.shape[1], dtype=job.weights[0].dtype, device=x.device)
    _products(x).write_wgrad(Operands(x, grad, out, sizes), Request(job.options))
    return [out] if job.stacked else [one if wanted else None for one, wanted in zip(out, trained, strict=True)]


def _adding(work: Work) -> AbstractContextManager[list[Tensor | None]]:
    job = work.job
    pairs = zip(job.weights, work.trained, strict=True)
    return adding_to([weight if trained and job.fused else None for weight, trained in pairs], job.stacked)


def _weight_gradients(work: Work) -> Sequence[Tensor | None]:
    """Do or queue the work, and return what autograd is to see of it."""
    job = work.job
    if job.queue is None and not job.fused:
        return _fresh_gradients(work)
    with _adding(work) as dummies:
        if job.queue is None:
            _add_to_main_grad(work)
            return dummies
        sizes = work.sizes.clone() if isinstance(work.sizes, Tensor) else work.sizes
        job.queue.append(Delayed(work._replace(sizes=sizes), (work.x._version, work.grad._version)))
    # An earlier microbatch's dummy may still be waiting for its hook, and autograd would add this one to it.
    return [
        None if dummy is None or w.grad is not None else dummy for w, dummy in zip(job.weights, dummies, strict=True)
    ]


def finish(delayed: Delayed) -> None:
    """Compute a weight gradient that a backward pass queued."""
    work = delayed.work
    if work is None:
        return
    if (work.x._version, work.grad._version) != delayed.versions:
        raise RuntimeError("a GroupedLinear's input or its output's gradient was changed in place before backward_dw")
    if work.job.fused:
        with _adding(work) as dummies:  # an earlier microbatch's hook may have taken the flag and the dummy
            due = [
                (weight, dummy.contiguous() if dummy.layout is torch.strided else dummy)
                for weight, dummy in zip(work.job.weights, dummies, strict=True)
                if dummy is not None and weight.grad is None
            ]
            _add_to_main_grad(work)
        for weight, dummy in due:
            weight.grad = dummy
        return
    for weight, gradient in zip(work.job.weights, _fresh_gradients(work), strict=True):
        if gradient is not None:
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)


class Product(torch.autograd.Function):
    """`apply(x, bias, sizes, job, *job.weights)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, sizes: Sizes, job: Job, *weights: Tensor) -> Tensor:
        if job.dgrad_out is not None and computes(job.dgrad_out, x):
            check_no_alias(
                "dgrad_out", job.dgrad_out, {"inp": x, "weight": weights, "bias": bias, "m_splits": tensor_of(sizes)}
            )
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        # Cast in here, so that an FP32 weight's gradient is never rounded on its way back.
        x, matrices = autocast(x, weights[0] if job.stacked else weights)
        out: Tensor = _products(x).multiply(Operands(x, job.out, matrices, sizes, bias), Request(job.options))
        needs = ctx.needs_input_grad
        members = ([matrices] if isinstance(matrices, Tensor) else matrices) if needs[0] else ()
        ctx.save_for_backward(tensor_of(sizes), x if any(needs[4:]) else None, *members)
        ctx.job, ctx.counts = job._replace(out=None), None if isinstance(sizes, Tensor) else sizes
        return out if job.out is None else out.detach()  # the caller's buffer stays free of this pass's graph

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, x, *members = ctx.saved_tensors
        sizes, job, trained = ctx.counts if sizes is None else sizes, ctx.job, ctx.needs_input_grad[4:]
        grad = grad.contiguous()  # that of `sum()` has strides of zero, which no fast kernel takes
        grad_x = grad_bias = None
        if members:
            matrices: Matrices = members[0] if job.stacked else members
            request = Request(job.options, transposed=True)
            grad_x = _products(grad).multiply(Operands(grad, job.dgrad_out, matrices, sizes), request).detach()
        if ctx.needs_input_grad[1] and grad.dtype in HALF_TYPES:
            grad_bias = bias_gradient(grad, sizes, grad.dtype, job.options)
        elif ctx.needs_input_grad[1]:
            grad_bias = full_precision.bias_gradient(grad, sizes)
        # Autograd would cast these, but only once `main_grad` is written.
        grad_x, grad_bias = (g if g is None else g.to(t) for g, t in zip((grad_x, grad_bias), ctx.dtypes, strict=True))
        if x is not None:
            return grad_x, grad_bias, None, None, *_weight_gradients(Work(job, trained, x, grad, sizes))
        if job.queue is not None:
            job.queue.append(Delayed(None))
        return grad_x, grad_bias, None, None, *[None] * len(trained)
