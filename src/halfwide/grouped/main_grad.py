"""Weight gradients that go around autograd: into each weight's `main_grad`, at once or when they are asked for.

`grouped_mm(main_grad=)` and `GroupedLinear` both come here. The forward pass describes its call as a `Job`. Each
backward pass makes a `Wgrad` of it, and either computes that or queues it for `finish`. `tiling.main_grad` decides
whether a write adds or overwrites, and what autograd gets in the gradient's place.

Whatever a pass returns is allocated before `main_grad` is written or a `Wgrad` is queued, so running out of memory
can't make a repeated pass count twice.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide._compat import autocast_off
from halfwide.dispatch import backward
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.arguments import check_tensor
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.library import computes
from halfwide.dispatch.transforms import ReverseOnly, check_no_func_transform
from halfwide.grouped import full_precision, ops
from halfwide.grouped.autograd import bias_gradient, save, saved
from halfwide.grouped.problem import Matrices, Operands, Request
from halfwide.grouped.sizes import Sizes, row_ranges, tensor_of
from halfwide.tiling import main_grad as protocol
from halfwide.tiling.autocast import autocast, autocast_dtype
from halfwide.tiling.operands import HALF_TYPES, check_half

_SETTING = "fuse_wgrad_accumulation (or main_grad=)"  # as errors name it


class Job(NamedTuple):
    """What a forward pass decides for its backward passes."""

    weights: Sequence[Any]  # the parameters themselves: saved tensors may come back without their attributes
    stacked: bool  # `weights` is one tensor that holds all experts
    options_key: str
    fused: bool = True  # the gradients go to `main_grad`, and not to `.grad`
    starts_step: bool = False
    queue: "deque[Delayed] | None" = None  # None computes the gradients at once
    out: Tensor | None = None
    dgrad_out: Tensor | None = None
    buffer: Tensor | None = None  # the caller's, for all experts; None is each weight's `.main_grad`
    transposed: bool = False  # only when fused
    batch_invariant: bool = False
    name: str = "weight"  # as errors name it


class Wgrad(NamedTuple):
    """One backward pass's weight gradient, which is yet to be computed."""

    job: Job
    trained: Sequence[bool]  # for each of the job's weights, whether this pass wants its gradient
    x: Tensor
    grad: Tensor
    sizes: Sizes
    origin: protocol.Origin


class Delayed(NamedTuple):
    wgrad: Wgrad | None  # None where only the biases are trained, whose hooks are still due
    versions: tuple[int, ...] = ()  # of its `x` and `grad`, when it was queued


def _gemms_for(x: Tensor) -> Any:
    """The module whose `multiply` and `write_wgrad` take this type."""
    return ops if x.dtype in HALF_TYPES else full_precision


def _without_frozen_experts(wgrad: Wgrad) -> tuple[Tensor, Tensor, Sizes]:
    """A frozen expert has no buffer to write to. Closing up the others' rows keeps it to one launch, with no wait."""
    _, trained, x, grad, sizes, _ = wgrad
    tokens = len(x)
    if not isinstance(sizes, Tensor) or sizes.is_cpu:
        kept = list(itertools.compress(row_ranges(sizes, tokens), trained))
        x, grad = (torch.cat([tensor[rows] for rows in kept]) for tensor in (x, grad))
        return x, grad, [rows.stop - rows.start for rows in kept]
    ends = sizes.clamp(0, tokens).cumsum(0).clamp_(max=tokens)
    bounds = torch.stack([ends, ends.diff(prepend=ends.new_zeros(1))], 1)
    old_ends, counts = torch.stack(list(itertools.compress(bounds, trained)), 1)  # a mask would be copied from the host
    new_ends = counts.cumsum(0)
    rows = torch.arange(tokens, device=x.device)
    expert = torch.searchsorted(new_ends, rows, right=True).clamp_(max=len(counts) - 1)
    rows = (rows + (old_ends - new_ends)[expert]).clamp_(max=tokens - 1)
    return x[rows], grad[rows], counts


def _main_grad_of(weight: Any, job: Job) -> Tensor:
    buffer = protocol.buffer_of(weight)
    if buffer is None:
        name = job.name if job.stacked else f"{job.name}{[other is weight for other in job.weights].index(True)}"
        raise protocol.missing_buffer(_SETTING, name)
    return buffer


@contextlib.contextmanager
def writing_to_main_grad(
    job: Job, trained: Sequence[bool], origin: protocol.Origin, x: Tensor
) -> Iterator[tuple[list[Tensor], bool]]:
    """Around one write for all experts. Gives each trained weight's buffer, and whether to add to them."""
    # The protocol governs only the weights' own buffers. The caller's are always added to.
    weights = list(itertools.compress(job.weights, trained)) if job.buffer is None else []
    buffers = own_buffers = [_main_grad_of(weight, job) for weight in weights]
    if job.buffer is not None:
        buffers = [job.buffer] if job.stacked else list(itertools.compress(job.buffer, trained))
    elif weights[0].dtype == buffers[0].dtype and computes(buffers[0], x):  # only then can one be the other
        check_no_alias("main_grad", buffers, {job.name: weights})
    with protocol.writing(weights, own_buffers, origin) as overwrites:
        accumulate = not (overwrites and all(overwrites))
        for buffer in itertools.compress(buffers, overwrites) if accumulate else ():
            buffer.zero_()  # one launch serves all experts, so it can't overwrite only some
        yield buffers, accumulate


def _add_to_main_grad(wgrad: Wgrad) -> None:
    job, trained, x, grad, sizes, origin = wgrad
    if not all(trained):
        x, grad, sizes = _without_frozen_experts(wgrad)
    rows = (grad, x) if job.transposed else (x, grad)
    with writing_to_main_grad(job, trained, origin, x) as (buffers, accumulate):
        operands = Operands(*rows, buffers[0] if job.stacked else buffers, sizes)
        try:
            _gemms_for(x).write_wgrad(operands, Request(job.options_key, accumulate=accumulate))
        except (TypeError, ValueError) as error:
            error.add_note("`out` here is the main_grad of the experts' weights")
            raise


def _fresh_gradients(wgrad: Wgrad) -> list[Tensor | None]:
    """Each in its weight's `grad_dtype`, and rounded once."""
    job, trained, x, grad, sizes, _ = wgrad
    dtypes = [protocol.grad_dtype_of(weight) for weight in job.weights]
    is_wider = x.dtype in HALF_TYPES and any(dtype != x.dtype for dtype in dtypes)
    out = x.new_empty(len(sizes), grad.shape[1], x.shape[1], dtype=torch.float32 if is_wider else x.dtype)
    _gemms_for(x).write_wgrad(Operands(x, grad, out, sizes), Request(job.options_key))
    each = zip([out] if job.stacked else out.unbind(), dtypes, trained, strict=True)
    return [gradient.to(dtype) if wanted else None for gradient, dtype, wanted in each]


def with_dummies(job: Job, trained: Sequence[bool]) -> AbstractContextManager[list[Tensor | None]]:
    pairs = zip(job.weights, trained, strict=True)
    return protocol.adding_to([weight if wanted and job.fused else None for weight, wanted in pairs], job.stacked)


def _weight_gradients(wgrad: Wgrad) -> Sequence[Tensor | None]:
    """Compute or queue them, and return what autograd is to see."""
    job, trained, x, grad, sizes, _ = wgrad
    # The caller of `autograd.grad` is waiting for an unfused gradient, so that can't be delayed.
    returned = job.queue is not None and any(map(backward.may_be_returned, itertools.compress(job.weights, trained)))
    if not job.fused and (job.queue is None or returned):
        return _fresh_gradients(wgrad)
    with with_dummies(job, trained) as dummies:
        if job.queue is None:
            _add_to_main_grad(wgrad)
            return dummies
        sizes = sizes.clone() if isinstance(sizes, Tensor) else sizes
        job.queue.append(Delayed(wgrad._replace(sizes=sizes), (_compat.version_of(x), _compat.version_of(grad))))
    # An earlier microbatch's dummy may still be waiting for its hook, and autograd would add this one to it.
    return [dummy if returned or w.grad is None else None for w, dummy in zip(job.weights, dummies, strict=True)]


def finish(wgrad: Wgrad, versions: tuple[int, ...]) -> None:
    """Compute a weight gradient that a backward pass queued."""
    job = wgrad.job
    if (_compat.version_of(wgrad.x), _compat.version_of(wgrad.grad)) != versions:
        raise RuntimeError("a GroupedLinear's input or its output's gradient was changed in place before backward_dw")
    if job.fused:
        # An earlier microbatch's hook may have taken the flag and the dummy, so both are given again.
        with autocast_off(), with_dummies(job, wgrad.trained) as dummies:
            due = [
                (weight, dummy.contiguous() if dummy.layout is torch.strided else dummy)
                for weight, dummy in zip(job.weights, dummies, strict=True)
                if dummy is not None and weight.grad is None
            ]
            _add_to_main_grad(wgrad)
        for weight, dummy in due:
            weight.grad = dummy
        return
    for weight, gradient in zip(job.weights, _fresh_gradients(wgrad), strict=True):
        if gradient is not None:
            old = weight.grad
            weight.grad = gradient if old is None else gradient.add_(old) if old.is_sparse else old.add_(gradient)


@first_order("grouped_mm with main_grad, or a GroupedLinear with fused or delayed gradients, out or dgrad_out,")
def _gradients(ctx: Any, grad: Tensor, *weights: Tensor) -> tuple[Tensor | None, ...]:
    """`weights` are given for `first_order`: under autocast, the saved ones are copies."""
    job: Job = ctx.job
    sizes, x, *members = saved(ctx)
    wants_x, wants_bias, _, _, *trained = backward.asked(ctx)
    grad = grad.contiguous()  # that of `sum()` has strides of zero, which no fast kernel takes
    grad_x = grad_bias = None
    if wants_x:
        operands = Operands(grad, job.dgrad_out, members[0] if job.stacked else members, sizes)
        request = Request(job.options_key, transposed=not job.transposed, batch_invariant=job.batch_invariant)
        grad_x = _gemms_for(grad).multiply(operands, request).detach()
    if wants_bias and grad.dtype in HALF_TYPES:
        grad_bias = bias_gradient(grad, sizes, grad.dtype, job.options_key)
    elif wants_bias:
        grad_bias = torch.stack([grad[rows].sum(0) for rows in row_ranges(sizes, len(grad))])
    # Autograd would cast these, but only once `main_grad` is written.
    grad_x, grad_bias = (g if g is None else g.to(t) for g, t in zip((grad_x, grad_bias), ctx.dtypes, strict=True))
    if any(trained):
        origin = protocol.Origin(ctx.use, protocol.outermost_pass(weights[0]))
        return grad_x, grad_bias, None, None, *_weight_gradients(Wgrad(job, trained, x, grad, sizes, origin))
    # With all weights frozen, `backward_dw` still owes its hooks to the pass that makes the biases' gradient.
    if job.queue is not None and x is None and wants_bias == ctx.needs_bias:
        job.queue.append(Delayed(None))
    return grad_x, grad_bias, None, None, *[None] * len(trained)


class GroupedGemm(ReverseOnly):
    """`apply(x, bias, sizes, job, *job.weights)`. A compiled graph can't fetch a buffer, set flags or queue work."""

    op = "grouped_mm"

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, sizes: Sizes, job: Job, *weights: Tensor) -> Tensor:
        if job.dgrad_out is not None and computes(job.dgrad_out, x):
            inputs: dict[str, Any] = {"inp": x, "weight": weights, "bias": bias, "m_splits": tensor_of(sizes)}
            check_no_alias("dgrad_out", job.dgrad_out, inputs)
        ctx.dtypes = [None if tensor is None else protocol.grad_dtype_of(tensor) for tensor in (x, bias)]
        # Cast in here, so that an FP32 weight's gradient is never rounded on its way back.
        x, matrices = autocast(x, weights[0] if job.stacked else weights)
        request = Request(job.options_key, transposed=job.transposed, batch_invariant=job.batch_invariant)
        out: Tensor = _gemms_for(x).multiply(Operands(x, job.out, matrices, sizes, bias), request)
        needs_x, ctx.needs_bias, _, _, *needs_weights = ctx.needs_input_grad
        members = [matrices] if isinstance(matrices, Tensor) else matrices
        save(ctx, sizes, x if any(needs_weights) else None, *(members if needs_x else ()))
        ctx.job = job._replace(out=None)
        ctx.use = protocol.begin_use(weights if job.fused else (), job.starts_step)
        return out if job.out is None else out.detach()  # the caller's buffer stays free of this pass's graph

    @staticmethod
    @backward.never_compiled
    def backward(ctx: Any, grad: Tensor) -> Any:
        with autocast_off():
            return _gradients(ctx, grad, *ctx.job.weights)


def check_gradients_arrive(weights: Sequence[Tensor], fused: bool, delayed: bool = False) -> None:
    """Call in the forward pass. Raises where a gradient that goes around autograd would be lost, or not averaged."""
    if fused or delayed:
        protocol.check_outside_ddp(_SETTING if fused else "delay_wgrad_compute", weights)
    if delayed and not fused and not all(weight.is_leaf for weight in weights):
        raise RuntimeError(
            "delay_wgrad_compute writes each weight's .grad, and these weights are computed from other "
            "tensors, which would get no gradient; turn it off, or remove the parametrization or wrapper"
        )


def note_unrecorded(weights: Sequence[Tensor], fused: bool, delayed: bool = False, starts_step: bool = False) -> None:
    """For an eager call without gradients. It may be a reentrant checkpoint's, which repeats it during backward."""
    if backward.in_function_forward():
        check_gradients_arrive(weights, fused, delayed)
        protocol.begin_use(weights if fused else (), starts_step and backward.current_pass() == backward.NO_PASS)


def check_buffer(name: str, buffer: Tensor, weights: Sequence[Tensor], stacked: bool) -> None:
    """For a buffer that the caller gives for all experts."""
    check_tensor(name, buffer)
    shape = weights[0].shape if stacked else (len(weights), *weights[0].shape)
    protocol.check_main_grad(buffer, shape, weights[0].device, name)


@backward.never_compiled
def record(x: Tensor, weight: Matrices, sizes: Sizes, bias: Tensor | None, main_grad: Any, request: Request) -> Any:
    """`grouped_mm` with gradients, where `main_grad` is True or a tensor."""
    stacked = isinstance(weight, Tensor)
    weights = [weight] if isinstance(weight, Tensor) else list(weight)
    if not any(member.requires_grad for member in weights):
        raise ValueError("main_grad is given, but weight does not require a gradient")
    if x.dtype not in HALF_TYPES and autocast_dtype(x, weights[0]) is None:
        check_half("x", x)
    buffer = None if main_grad is True else main_grad
    if buffer is not None:
        check_no_func_transform(GroupedGemm.op)
        check_buffer("main_grad", buffer, weights, stacked)
        if computes(buffer, x):
            check_no_alias("main_grad", buffer, {"x": x, "weight": weights, "bias": bias})
    check_gradients_arrive(weights, fused=True)
    job = Job(
        weights,
        stacked,
        request.options_key,
        buffer=buffer,
        transposed=request.transposed,
        batch_invariant=request.batch_invariant,
    )
    return GroupedGemm.apply(x, bias, sizes, job, *weights)
