"""The backward pass of a call, for ordinary tables and for fused ones in a compiled graph. `eager.py` has the rest.

Tables are *fused* if their optimizer runs in the backward pass. Autograd then sees only their *anchor*, an empty
parameter. For ordinary tables the update kernels make the gradient: their optimizer stores the sum in place of the row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch import backward as running
from halfwide.dispatch.derivatives import first_order, gradient_dtype
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.embedding import calls, gradients, ops
from halfwide.embedding.host import ops as host_ops
from halfwide.embedding.problem import Gradient, Inputs, Lookups, SampleInputs


class Call(NamedTuple):
    """A lookup's arguments, but for the per-sample weights, which autograd must see."""

    inputs: Inputs
    faults: Tensor
    request: calls.Request
    mean: bool
    host_token: Tensor | None = None  # under a compiler, if there are tables in host memory


class _Saved(NamedTuple):
    weights: Tensor | None  # this and the next three serve the gradient of the per-sample weights
    keys: Tensor
    offsets: Tensor
    sample_weights: Tensor | None  # only so that a second derivative raises
    metadata: Tensor  # of a compiled graph's tensors, compiled autograd finds only those that are saved
    lookups: Lookups


def forward_and_save(
    ctx: Any, weights: Tensor, sample_weights: Tensor | None, call: Call, saves_weights: bool
) -> Tensor:
    inputs = call.inputs._replace(weights=weights, sample_weights=sample_weights)
    if call.host_token is None:
        result: Any = ops.look_up_for_training(inputs, call.faults, call.request, call.mean)
    else:
        result = host_ops.look_up_for_training(call.host_token, inputs, call.faults, call.request, call.mean)
    is_weighted = sample_weights is not None and sample_weights.requires_grad
    by_position = (result.keys, result.offsets) if is_weighted else (None, None)
    linked = sample_weights if is_weighted and weights.requires_grad else None
    ctx.save_for_backward(weights if saves_weights else None, *by_position, linked, inputs.metadata, *result.lookups)
    ctx.call = call
    out: Tensor = result.out
    return out


def saved_by(ctx: Any) -> _Saved:
    weights, keys, offsets, sample_weights, metadata, *lookups = ctx.saved_tensors
    return _Saved(weights, keys, offsets, sample_weights, metadata, Lookups(*lookups))


def sample_weights_grad(call: Call, saved: _Saved, values: Tensor) -> Tensor:
    weights = call.inputs.weights if saved.weights is None else saved.weights
    inputs = SampleInputs(weights, call.inputs.host, saved.metadata, values, saved.keys, saved.offsets)
    if call.host_token is not None:
        return host_ops.sample_grad(inputs, call.request)
    return ops.sample_grad(inputs, call.request)


def look_up_for_export(trained: Tensor, sample_weights: Tensor | None, call: Call) -> Tensor:
    """An exported program keeps only the operator, which refuses a backward pass if an input has a gradient.

    `trained` is the weights or the anchor. The anchor reaches the operator through the learning rate.
    """
    inputs = call.inputs._replace(sample_weights=sample_weights)
    if inputs.learning_rate is not None:
        inputs = inputs._replace(learning_rate=trained.sum() + inputs.learning_rate)
    return ops.look_up(inputs, call.faults, call.request)


class LookUp(ReverseOnly):
    """The weights are a parameter. Their gradient is sparse if there is a `compact_metadata`."""

    op = "EmbeddingBags"

    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        sample_weights: Tensor | None,
        call: Call,
        compact_metadata: Tensor | None,
        unique_rows: int | None,
        guards: bool,
    ) -> Tensor:
        """With `guards`, autograd refuses a backward pass after a write to the rows. Per-sample weights need that."""
        ctx.compact_metadata, ctx.unique_rows = compact_metadata, unique_rows
        ctx.grad_dtype = gradient_dtype(weights)
        return forward_and_save(ctx, weights, sample_weights, call, saves_weights=guards)

    @staticmethod
    @first_order(op)
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, saved_by(ctx)
        wants_tables, wants_samples, *_ = running.worth_computing(ctx)
        sample_grad = sample_weights_grad(call, saved, values) if wants_samples else None
        weights_grad = None
        weights = call.inputs.weights  # only its shape and device are read
        gradient = Gradient(values, saved.lookups)
        if wants_tables and ctx.compact_metadata is not None:
            weights_grad = gradients.sparse(
                weights, ctx.grad_dtype, ctx.compact_metadata, gradient, call.request, ctx.unique_rows
            )
        elif wants_tables:
            weights_grad = gradients.dense(weights.shape, ctx.grad_dtype, saved.metadata, gradient, call.request)
        return weights_grad, sample_grad, None, None, None, None


class TracedLookUp(ReverseOnly):
    """Fused tables, under a compiler or with tensors that hold no values. The update is made outside the graph."""

    op = LookUp.op

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, sample_weights: Tensor | None, call: Call, token: Tensor, guards: bool
    ) -> Tensor:
        """With `guards`, autograd refuses the per-sample weights a gradient from rows that were updated since."""
        ctx.token = token
        _, wants_samples, *_ = ctx.needs_input_grad
        return forward_and_save(ctx, call.inputs.weights, sample_weights, call, saves_weights=guards and wants_samples)

    @staticmethod
    @first_order(op)
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        saved = saved_by(ctx)
        wants_tables, wants_samples, *_ = ctx.needs_input_grad
        sample_grad = sample_weights_grad(ctx.call, saved, values) if wants_samples else None
        if wants_tables:
            ops.hand_over(ctx.token, Gradient(values, saved.lookups), ctx.call.request)
        return None, sample_grad, None, None, None


def _split(weights: Tensor, tables: Sequence[tuple[int, int]]) -> list[Tensor]:
    parts = weights.view(-1).split([rows * width for rows, width in tables])
    return [part.view(table) for part, table in zip(parts, tables, strict=True)]


class _Views(ReverseOnly):
    """Autograd refuses a write to a view of a parameter, so it is not told that these are views."""

    op = "table_weights"

    @staticmethod
    def forward(ctx: Any, weights: Tensor, tables: Sequence[tuple[int, int]]) -> tuple[Tensor, ...]:
        ctx.shape = weights.shape
        return tuple([view.detach() for view in _split(weights.detach(), tables)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        flat = [gradient.to_dense().reshape(-1) for gradient in gradients]
        return torch.cat(flat).view(ctx.shape), None


def table_views(weights: Tensor, tables: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Views of the tables in a parameter, which carry gradients and can be written to."""
    return _split(weights, tables) if torch.compiler.is_compiling() else list(_Views.apply(weights, tables))
