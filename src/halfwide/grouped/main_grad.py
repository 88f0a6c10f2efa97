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

from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.backward import asked, may_be_returned, never_compiled
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.library import computes
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.grouped import full_precision, ops
from halfwide.grouped.autocast import autocast, without_autocast
from halfwide.grouped.autograd import bias_gradient
from halfwide.grouped.problem import Matrices, Operands, Request
from halfwide.grouped.sizes import Sizes, row_ranges, tensor_of
from halfwide.tiling import main_grad as protocol
from halfwide.tiling.operands import HALF_TYPES


class Job(NamedTuple):
    """What a forward pass decides for its backward pass."""

    weights: Sequence[Any]  # the parameters themselves: saved tensors may come back without their attributes
    stacked: bool
    fused: bool
    starts_step: bool
    options: str
    queue: "deque[Delayed] | None"
    out: Tensor | None
    dgrad_out: Tensor | None


class Work(NamedTuple):
    """One backward pass's weight gradient."""

    job: Job
    trained: Sequence[bool]  # for each of the job's weights, whether this pass wants its gradient
    x: Tensor
    grad: Tensor
    sizes: Sizes
    origin: protocol.Origin


class Delayed(NamedTuple):
    work: Work | None  # None where only the biases are trained, whose hooks are still due
    versions: tuple[int, ...] = ()


def _products(x: Tensor) -> Any:
    return ops if x.dtype in HALF_TYPES else full_precision


def _without_frozen_experts(work: Work) -> tuple[Tensor, Tensor, Sizes]:
    """A frozen expert has no buffer to write to. Closing up the others' rows keeps it to one launch, with no wait."""
    _, trained, x, grad, sizes, _ = work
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
    buffer = protocol.buffer_of(weight)
    if buffer is None:
        name = "weight" if job.stacked else f"weight{[other is weight for other in job.weights].index(True)}"
        raise protocol.missing_buffer("fuse_wgrad_accumulation", name)
    return buffer


def _add_to_main_grad(work: Work) -> None:
    job, trained, x, grad, sizes, origin = work
    weights = list(itertools.compress(job.weights, trained))
    buffers = [_main_grad(weight, job) for weight in weights]
    if not all(trained):
        x, grad, sizes = _without_frozen_experts(work)
    operands = Operands(x, grad, buffers[0] if job.stacked else buffers, sizes)
    with protocol.writing(weights, buffers, origin) as overwritten:
        accumulate = not all(overwritten)
        if accumulate:
            for buffer in itertools.compress(buffers, overwritten):
                buffer.zero_()
        try:
            _products(x).write_wgrad(operands, Request(job.options, accumulate=accumulate))
        except (TypeError, ValueError) as error:
            error.add_note("`out` here is the main_grad of a GroupedLinear's weights")
            raise


def _fresh_gradients(work: Work) -> list[Tensor | None]:
    """Each in its weight's `grad_dtype`, and rounded once."""
    job, trained, x, grad, sizes, _ = work
    dtypes = [protocol.gradient_dtype(weight) for weight in job.weights]
    is_wider = x.dtype in HALF_TYPES and any(dtype != x.dtype for dtype in dtypes)
    out = x.new_empty(len(sizes), grad.shape[1], x.shape[1], dtype=torch.float32 if is_wider else x.dtype)
    _products(x).write_wgrad(Operands(x, grad, out, sizes), Request(job.options))
    each = zip([out] if job.stacked else out.unbind(), dtypes, trained, strict=True)
    return [gradient.to(dtype) if wanted else None for gradient, dtype, wanted in each]


def _adding(work: Work) -> AbstractContextManager[list[Tensor | None]]:
    job = work.job
    pairs = zip(job.weights, work.trained, strict=True)
    return protocol.adding_to([weight if trained and job.fused else None for weight, trained in pairs], job.stacked)


def _weight_gradients(work: Work) -> Sequence[Tensor | None]:
    """Do or queue the work, and return what autograd is to see of it."""
    job = work.job
    if job.queue is None:
        if not job.fused:
            return _fresh_gradients(work)
        with _adding(work) as dummies:
            _add_to_main_grad(work)
        return dummies
    returned = any(map(may_be_returned, itertools.compress(job.weights, work.trained)))
    if returned and not job.fused:  # the caller of `autograd.grad` is waiting for it
        return _fresh_gradients(work)
    with _adding(work) as dummies:
        sizes = work.sizes.clone() if isinstance(work.sizes, Tensor) else work.sizes
        job.queue.append(Delayed(work._replace(sizes=sizes), (work.x._version, work.grad._version)))
    # An earlier microbatch's dummy may still be waiting for its hook, and autograd would add this one to it.
    return [dummy if returned or w.grad is None else None for w, dummy in zip(job.weights, dummies, strict=True)]


def finish(delayed: Delayed) -> None:
    """Compute a weight gradient that a backward pass queued."""
    work = delayed.work
    if work is None:
        return
    if (work.x._version, work.grad._version) != delayed.versions:
        raise RuntimeError("a GroupedLinear's input or its output's gradient was changed in place before backward_dw")
    if work.job.fused:
        # An earlier microbatch's hook may have taken the flag and the dummy.
        with without_autocast(work.x), _adding(work) as dummies:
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
            old = weight.grad
            weight.grad = gradient if old is None else gradient.add_(old) if old.is_sparse else old.add_(gradient)


@first_order("a GroupedLinear with fused or delayed gradients, out or dgrad_out")
def _gradients(ctx: Any, grad: Tensor, *weights: Tensor) -> tuple[Tensor | None, ...]:
    """`weights` are given for `first_order`: under autocast, the saved ones are copies."""
    sizes, x, *members = ctx.saved_tensors
    sizes, job = ctx.counts if sizes is None else sizes, ctx.job
    wants_x, wants_bias, _, _, *trained = asked(ctx)
    grad = grad.contiguous()  # that of `sum()` has strides of zero, which no fast kernel takes
    grad_x = grad_bias = None
    if wants_x:
        matrices: Matrices = members[0] if job.stacked else members
        request = Request(job.options, transposed=True)
        grad_x = _products(grad).multiply(Operands(grad, job.dgrad_out, matrices, sizes), request).detach()
    if wants_bias and grad.dtype in HALF_TYPES:
        grad_bias = bias_gradient(grad, sizes, grad.dtype, job.options)
    elif wants_bias:
        grad_bias = full_precision.bias_gradient(grad, sizes)
    # Autograd would cast these, but only once `main_grad` is written.
    grad_x, grad_bias = (g if g is None else g.to(t) for g, t in zip((grad_x, grad_bias), ctx.dtypes, strict=True))
    if any(trained):
        origin = protocol.Origin(ctx.use, protocol.outermost_pass(weights[0]))
        return grad_x, grad_bias, None, None, *_weight_gradients(Work(job, trained, x, grad, sizes, origin))
    if job.queue is not None and x is None and wants_bias == ctx.needs_input_grad[1]:
        job.queue.append(Delayed(None))
    return grad_x, grad_bias, None, None, *[None] * len(trained)


class Product(ReverseOnly):
    """`apply(x, bias, sizes, job, *job.weights)`."""

    op = "GroupedLinear"

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, sizes: Sizes, job: Job, *weights: Tensor) -> Tensor:
        if job.dgrad_out is not None and computes(job.dgrad_out, x):
            check_no_alias(
                "dgrad_out", job.dgrad_out, {"inp": x, "weight": weights, "bias": bias, "m_splits": tensor_of(sizes)}
            )
        ctx.dtypes = [None if tensor is None else protocol.gradient_dtype(tensor) for tensor in (x, bias)]
        # Cast in here, so that an FP32 weight's gradient is never rounded on its way back.
        x, matrices = autocast(x, weights[0] if job.stacked else weights)
        out: Tensor = _products(x).multiply(Operands(x, job.out, matrices, sizes, bias), Request(job.options))
        needs = ctx.needs_input_grad
        members = ([matrices] if isinstance(matrices, Tensor) else matrices) if needs[0] else ()
        ctx.save_for_backward(tensor_of(sizes), x if any(needs[4:]) else None, *members)
        ctx.job, ctx.counts = job._replace(out=None), None if isinstance(sizes, Tensor) else sizes
        ctx.use = protocol.begin_use(weights if job.fused else (), job.starts_step)
        return out if job.out is None else out.detach()  # the caller's buffer stays free of this pass's graph

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor) -> Any:
        with without_autocast(grad):
            return _gradients(ctx, grad, *ctx.job.weights)
