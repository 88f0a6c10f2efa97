"""The backward pass of a lookup."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfwide.dispatch import library
from halfwide.embedding import calls, gradients, ops
from halfwide.embedding.configs import MOST_SMALL
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.problem import Gradient, Inputs, Lookups, SampleInputs, State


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


def _backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    call: Context = ctx.call
    trained, keys, offsets, *saved = ctx.saved_tensors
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
        inputs = Inputs(weights, *given, host, None if call.visit is None else call.visit.held)
        result: Any = ops.look_up_for_training(inputs, call.faults, call.request, call.mean)
        weighted = sample_weights is not None and sample_weights.requires_grad
        by_position = (result.keys, result.offsets) if weighted else (None, None)
        ctx.save_for_backward(trained if call.state is None else None, *by_position, *result.lookups)
        ctx.call, ctx.update = call, None
        # Python runs several times slower on autograd's thread, which has just woken. The host paces a small batch,
        # so its update is made ready here.
        only_updates = call.pending is None and not weighted and library.unobserved(weights, call.indices)
        if call.state is not None and host is None and only_updates and call.indices.numel() <= MOST_SMALL:
            ctx.update = calls.prepare_update(call.state, call.directory, result.lookups, call.request)
        out: Tensor = result.out
        return out

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> Any:
        if ctx.update is not None and not torch.is_grad_enabled() and library.unobserved(values, values):
            update, ctx.update = ctx.update, None
            update(values)
            return None, None, None
        backward = _backward_once if torch.is_grad_enabled() else _backward
        if ctx.call.visit is None:
            return backward(ctx, values)
        with ctx.call.visit.backward():
            return backward(ctx, values)
