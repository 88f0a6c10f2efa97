"""The autograd functions of fused tables in eager code, where every microsecond of the host counts."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import backward as running
from halfwide.dispatch import library
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.embedding import batch, calls, steps
from halfwide.embedding.autograd import Call, LookUp, forward_and_save, sample_weights_grad, saved_by
from halfwide.embedding.calls import Request
from halfwide.embedding.configs.common import MOST_SMALL
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.problem import Gradient, Inputs, Lookups
from halfwide.embedding.training import replicas
from halfwide.embedding.training.tables import ForwardCall, TrainedTables


class _Launched:
    """What an ordinary forward pass leaves for its backward. `steps.Replay` has the same methods."""

    def __init__(self, tables: TrainedTables, inputs: Inputs, result: Any, request: Request) -> None:
        self.step, self.listed = steps.note_call(tables, inputs, request), result.lookups
        state = tables._state(None)
        self.prepare = functools.partial(calls.prepare_update, state, inputs.metadata, result.lookups, request)
        # Python runs several times slower on autograd's thread, which has just woken. A large batch's scratch waits.
        self.ready = self.prepare(result.scratch) if inputs.indices.numel() <= MOST_SMALL else None

    def update(self, values: Tensor) -> None:
        (self.ready or self.prepare())(values)
        if self.step is not None:
            self.step.updates += 1

    def lookups(self) -> Lookups:
        lookups: Lookups = self.listed.as_tensors()
        return lookups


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
        ctx.forward_call = ForwardCall(tables._ledger.new_ticket(), weights, anchor, call.request, is_hooked)
        ctx.tables, ctx.visit, ctx.prepared = tables, visit, None
        _, wants_samples, _, _, _ = ctx.needs_input_grad
        if (
            host is None
            and not (is_hooked or wants_samples or tables._keeps_gradient)  # hooks must be given the lookups
            and library.unobserved(weights, indices, offsets, sample_weights)
        ):
            private = Inputs(weights, metadata, indices, offsets, sample_weights, learning_rate, None, None, True)
            result = calls.forward(private, call.faults, call.request, training=True)
            ctx.prepared = _Launched(tables, private, result, call.request)
            return result.out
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
            tables._run_update(prepared.update, values, forward_call.weights)
            found = None, None, None, None, None
        else:
            found = _fused_backward(ctx, values, prepared)
        if is_last:
            tables._ledger.return_ticket(forward_call.ticket)
        return found


class _ReplayedLookUp(FusedLookUp):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, replay: steps.Replay, tables: TrainedTables) -> Tensor:  # type: ignore[override]
        ticket = tables._ledger.new_ticket()
        ctx.forward_call = ForwardCall(ticket, replay.buffers[0], anchor, replay.step.request, False)
        ctx.tables, ctx.visit, ctx.prepared = tables, None, replay
        return replay.start()


# The guard has seen to what `ReverseOnly.apply` checks.
_apply_replay = super(torch.autograd.Function, _ReplayedLookUp).apply


def replayed(
    tables: TrainedTables, encoded_layout: str, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None
) -> Tensor | None:
    """The output of a training call that has tapes. None leaves the call, and all its errors, to the ordinary way."""
    if (
        torch.compiler.is_dynamo_compiling()
        or _compat.in_jit_trace()  # whose sizes are tensors. Every other tracer fails the guard.
        or not (tables._ledger.steps and torch.is_grad_enabled())
        or _compat.has_saved_tensor_hooks()
        or _compat.dual_level() >= 0
        or tables._keeps_gradient
    ):
        return None
    given = (indices, offsets) if sample_weights is None else (indices, offsets, sample_weights)
    anchor = tables._anchor
    if (replay := steps.find_replay(tables, encoded_layout, anchor, given)) is None:
        return None
    replicas.check_not_replicated(tables, anchor, False)
    out: Tensor = _apply_replay(anchor, replay, tables)
    if replay.step.gpu is None:  # this call's own faults are known at once
        calls.fault_reports(out, tables.faults, replay.step.request, training=True)
    return out


@first_order(LookUp.op)
def _fused_backward(ctx: Any, values: Tensor, prepared: _Launched | steps.Replay | None) -> tuple[Tensor | None, ...]:
    tables: TrainedTables = ctx.tables
    forward_call: ForwardCall = ctx.forward_call
    saved = None if prepared else saved_by(ctx)  # a checkpoint runs its forward again here
    wants_tables, wants_samples, *_ = running.asked(ctx)
    tables._check_rows_unchanged(forward_call, wants_samples)
    if library.computes(forward_call.weights, values):
        values = batch.plain("the output's gradient", values)
    sample_grad = None
    with contextlib.nullcontext() if ctx.visit is None else ctx.visit.backward():
        if saved and wants_samples:
            sample_grad = sample_weights_grad(ctx.call, saved, values)
        if wants_tables:
            lookups: Any = saved.lookups if saved else prepared and prepared.lookups()
            tables._receive(Gradient(values, lookups), forward_call)
    return None, sample_grad, None, None, None
