"""The autograd function of fused tables in eager code, where every microsecond of the host counts."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import backward as running
from halfwide.dispatch import library
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.embedding import batch, steps
from halfwide.embedding.autograd import Call, LookUp, forward_and_save, sample_weights_grad, saved_by
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.problem import Gradient, Inputs
from halfwide.embedding.training.tables import ForwardCall, TrainedTables


class FusedLookUp(ReverseOnly):
    """Fused tables in eager code. They are not saved, since another backward pass may update them before this one."""

    op = LookUp.op
    is_traced = False

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, sample_weights: Tensor | None, call: Call, tables: TrainedTables, visit: Visit | None
    ) -> Tensor:
        weights, metadata, indices, offsets, _, learning_rate, host, _, _ = call.inputs
        is_hooked = _compat.has_saved_tensor_hooks()
        state = tables._state(host)
        ctx.forward_call = ForwardCall(tables._ledger.new_ticket(), state, anchor, call.request, is_hooked)
        ctx.tables, ctx.visit, ctx.prepared = tables, visit, None
        _, wants_samples, _, _, _ = ctx.needs_input_grad
        if (
            host is None
            and not (is_hooked or wants_samples or tables._keeps_gradient)  # hooks must be given the lookups
            and library.unobserved(weights, indices, offsets, sample_weights)
        ):
            private = Inputs(weights, metadata, indices, offsets, sample_weights, learning_rate, None, None, True)
            out, ctx.prepared = steps.look_up(private, state, call.faults, call.request)
            return out
        return forward_and_save(ctx, weights, sample_weights, call, saves_weights=False)

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd
            return library.outside_graph(FusedLookUp.backward, ctx, values)
        tables, forward_call, prepared = ctx.tables, ctx.forward_call, ctx.prepared
        is_last = not _compat.keeps_graph()
        if is_last:  # a further pass then asks for the saved tensors, and gets torch's error
            ctx.prepared = None
        if (
            prepared
            and running.wants_everything()
            and library.still_unobserved(values)
            and tables._updates_at_once(forward_call)
        ):
            tables._run_update(prepared.update, values, forward_call.state.weights)
            found = None, None, None, None, None
        else:
            found = _fused_backward(ctx, values, prepared)
        if is_last:
            tables._ledger.return_ticket(forward_call.ticket)
        return found


@first_order(LookUp.op)
def _fused_backward(ctx: Any, values: Tensor, prepared: steps.Prepared | None) -> tuple[Tensor | None, ...]:
    tables: TrainedTables = ctx.tables
    forward_call: ForwardCall = ctx.forward_call
    saved = None if prepared else saved_by(ctx)  # a checkpoint runs its forward again here
    wants_tables, wants_samples, *_ = running.asked(ctx)
    tables._check_rows_unchanged(forward_call, wants_samples)
    if library.computes(forward_call.state.weights, values):
        values = batch.plain("the output's gradient", values)
    sample_grad = None
    with contextlib.nullcontext() if ctx.visit is None else ctx.visit.backward():
        if saved and wants_samples:
            sample_grad = sample_weights_grad(ctx.call, saved, values)
        if wants_tables:
            lookups: Any = saved.lookups if saved else prepared and prepared.lookups()
            tables._receive(Gradient(values, lookups), forward_call)
    return None, sample_grad, None, None, None
