"""The backward pass of a lookup."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfwide.dispatch import library
from halfwide.embedding import calls, gradients, ops
from halfwide.embedding.configs import MOST_SMALL
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.problem import Gradient, Inputs, Lookups, SampleInputs, State

_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class Context(NamedTuple):
    """A call's arguments that take no gradient."""

    state: State | None  # None when the weights get an ordinary gradient
    directory: Tensor
    indices: Tensor
    offsets: Tensor
    learning_rate: Tensor | None
    faults: Tensor
    request: calls.Request
    mean: bool
    pending: list[Gradient] | None  # where the gradient waits, if it accumulates
    compact_directory: Tensor | None  # given if the gradient is sparse
    unique_rows: int | None
    visit: Visit | None  # to the cache


class _Prepared(NamedTuple):
    update: Callable[[Tensor], None]
    lookups: Lookups


def _can_prepare(call: Context, weights: Tensor) -> bool:
    """Hooks on saved tensors, such as a checkpoint's, must be given the lookups."""
    return (
        call.pending is None
        and library.unobserved(weights, call.indices)
        and call.indices.numel() <= MOST_SMALL
        and _saving_hooks(False) is None
    )


def _backward(ctx: Any, values: Tensor, prepared: _Prepared | None) -> tuple[Tensor | None, Tensor | None, None]:
    call: Context = ctx.call
    tensors: Any = (None, None, None, *prepared.lookups.as_tensors()) if prepared else ctx.saved_tensors
    trained, keys, offsets, *saved = tensors
    lookups, request = Lookups(*saved), call.request
    weights, host = (trained, None) if call.state is None else (call.state.weights, call.state.host)
    sample_grad = None
    if ctx.needs_input_grad[1]:  # from the rows as they are before the update
        sample_grad = ops.sample_grad(SampleInputs(weights, host, call.directory, values, keys, offsets), request)
    if not ctx.needs_input_grad[0]:
        return None, sample_grad, None

    gradient = Gradient(values, lookups)
    if call.compact_directory is not None:
        return gradients.sparse(weights, call.compact_directory, gradient, request, call.unique_rows), sample_grad, None
    if call.state is None:
        return gradients.dense(weights, call.directory, gradient, request), sample_grad, None
    if call.pending is None:
        ops.update(call.state, call.directory, gradient, request)
    else:  # autograd may reuse the buffer
        call.pending.append(gradient._replace(values=values.clone(memory_format=torch.contiguous_format)))
    return None, sample_grad, None


_backward_once = once_differentiable(_backward)  # only `create_graph` needs it, and it costs microseconds


class LookUp(torch.autograd.Function):
    """`trained` is the weights if they get a gradient. With a fused optimizer it is an empty anchor.

    Fused tables are held as attributes and not saved: another backward pass may update them before this one runs.
    """

    @staticmethod
    def forward(ctx: Any, trained: Tensor, sample_weights: Tensor | None, call: Context) -> Tensor:
        weights, host = (trained, None) if call.state is None else (call.state.weights, call.state.host)
        given = call.directory, call.indices, call.offsets, sample_weights, call.learning_rate
        weighted = sample_weights is not None and sample_weights.requires_grad
        ctx.call, ctx.prepared = call, None
        result: Any
        if call.state is not None and host is None and not weighted and _can_prepare(call, weights):
            # The host paces a small batch, and Python runs several times slower on autograd's thread, which has just
            # woken. So the update is made ready here.
            result = calls.forward(Inputs(weights, *given, private=True), call.faults, call.request, training=True)
            update = calls.prepare_update(call.state, call.directory, result.lookups, call.request)
            ctx.prepared = _Prepared(update, result.lookups)
        else:
            inputs = Inputs(weights, *given, host, None if call.visit is None else call.visit.held)
            result = ops.look_up_for_training(inputs, call.faults, call.request, call.mean)
            by_position = (result.keys, result.offsets) if weighted else (None, None)
            ctx.save_for_backward(trained if call.state is None else None, *by_position, *result.lookups)
        out: Tensor = result.out
        return out

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> Any:
        if prepared := ctx.prepared:
            if not _keeps_graph():  # a further pass then asks for the saved tensors, and gets torch's error
                ctx.prepared = None
            if not torch.is_grad_enabled() and library.unobserved(values, values):
                prepared.update(values)
                return None, None, None
        backward = _backward_once if torch.is_grad_enabled() else _backward
        if ctx.call.visit is None:
            return backward(ctx, values, prepared)
        with ctx.call.visit.backward():
            return backward(ctx, values, prepared)
