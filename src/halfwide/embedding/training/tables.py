"""When a fused module updates its tables. Each call's gradient comes to `_receive`, and goes one of three ways:

- At once, if no other lookup or checkpoint in the running backward pass can need the old rows: `_updates_at_once`.
- At the end of that pass, merged with the other lookups' gradients into one update: `_gather`, then `_finish_pass`.
- At `step()`, under `accumulate=True` or a `TableOptimizer`: `_finish_pass`, then `_keep`, and later `_prepare_step`.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import backward
from halfwide.dispatch.arguments import check_tensor
from halfwide.dispatch.library import outside_graph
from halfwide.embedding import calls, gradients, ops, optimizers
from halfwide.embedding.calls import Request
from halfwide.embedding.interrupts import may_be_interrupted, uninterrupted
from halfwide.embedding.optimizers import Optimizer
from halfwide.embedding.problem import Gradient, Lookups
from halfwide.embedding.saving import SavedStorage
from halfwide.embedding.training import kept, other_optimizers, passes, replicas, scalers
from halfwide.embedding.training.kept import Kept, TableGradient
from halfwide.embedding.training.passes import Arrival, Ticket

MAX_ACCUMULATED = 256  # backward passes
MAX_DROPPED = 3  # gradients in a row that outlived another optimizer's step, and were then dropped unused

_STEP_LATER = "let the update wait for hw.optim.TableOptimizer(model).step()"


@dataclass(slots=True)
class ForwardCall:
    """What the backward of an eager call needs to know of its forward pass."""

    ticket: Ticket
    weights: Tensor
    anchor: Tensor
    request: Request
    may_be_recomputed: bool


def _check_learning_rate(rate: Tensor, own: Tensor) -> None:
    """Its value is not looked at, which would wait for its GPU."""
    check_tensor("learning_rate", rate)
    if rate.is_complex() or rate.dtype == torch.bool:
        raise TypeError(f"learning_rate must be a real number, got {rate.dtype}")
    if rate.numel() != 1 or (rate.is_meta and not own.is_meta):
        raise ValueError(f"learning_rate must hold one value, got shape {tuple(rate.shape)} on {rate.device}")


def _write_rate(target: Tensor, rate: float | Tensor) -> Tensor:
    if not isinstance(rate, Tensor):
        return target.fill_(optimizers.check_number("learning_rate", rate))
    _check_learning_rate(rate, target)
    return target.copy_(rate.detach().reshape(()), non_blocking=rate.is_cuda)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _after_all_of(streams: list[torch.cuda.Stream]) -> Iterator[None]:
    """The block runs in the first stream. For the others and for the current one, it is as if it ran in them too."""
    others = {*streams, torch.cuda.current_stream(streams[0].device)} - {streams[0]} if streams else set()
    if not others:
        yield
        return
    for stream in others.intersection(streams):
        streams[0].wait_stream(stream)
    with torch.cuda.stream(streams[0]):
        yield
    for stream in others:
        stream.wait_stream(streams[0])


class TrainedTables(SavedStorage):
    """The part of `EmbeddingBags` that receives gradients and steps. `autograd.py` and `TableOptimizer` call it."""

    _updates_each_call: ClassVar[bool] = False  # as FBGEMM does, and not once for each backward pass
    _accumulates: bool = False
    _max_accumulated: int = MAX_ACCUMULATED
    _stepped_by: weakref.ref[Any] | None = None  # a `TableOptimizer`

    @property
    def _stepper(self) -> Any:
        """That optimizer, or None if there is none or it is gone."""
        return None if self._stepped_by is None else self._stepped_by()

    # Settings

    def _settings(self) -> Optimizer | None:
        stepper = self._stepper
        rate = float(stepper._group_of(self)["lr"]) if stepper else self._current_rate()
        return self._optimizer and replace(self._optimizer, lr=rate)

    @property
    def optimizer(self) -> Optimizer | None:
        """The settings, with the present learning rate. Setting one of another kind raises `ValueError`."""
        return self._settings()

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self._change_settings(optimizer)
        if optimizer is not None:
            self.set_learning_rate(optimizer.lr)

    def _change_settings(self, optimizer: Optimizer | None) -> None:
        old, new = optimizers.decode(self._rule), optimizers.rule_of(optimizer)
        if new.name != old.name:
            raise ValueError(f"the state is that of {self._optimizer!r}, so the optimizer can't become {optimizer!r}")
        self._optimizer = optimizer
        self._rule = optimizers.encode(new._replace(max_gradient=old.max_gradient, stochastic=old.stochastic))

    def set_learning_rate(self, learning_rate: float | Tensor) -> None:
        """Set the rate from the next forward pass on, compiled or captured too, or for the next `step()`.

        Args:
            learning_rate: A number, or a tensor of one element, which is copied with no wait for its device.

        Raises:
            TypeError, ValueError: It is not one real number, or it is a Python number below 0.
        """
        _write_rate(self.learning_rate, learning_rate)
        is_unknown = isinstance(learning_rate, Tensor) and (not learning_rate.is_cpu or torch.compiler.is_compiling())
        self._known_rate = None if is_unknown else float(learning_rate)
        if stepper := self._stepper:
            stepper._follow_rate(self)

    # A call's gradient

    @property
    def _keeps_gradient(self) -> bool:
        return self._accumulates or self._stepped_by is not None

    def _check_may_train(self, anchor: Tensor | None) -> None:
        if anchor is None or anchor.requires_grad:
            replicas.check_not_replicated(self, anchor, self._keeps_gradient)

    def _has_live_views(self) -> bool:
        """A later node of the pass may have saved one."""
        return _compat.has_live_views(self._weights)

    def _is_frozen(self) -> bool:
        """As for any parameter, freezing after the forward pass counts too."""
        return not (self._updates_each_call or self._anchor.requires_grad)

    def _updates_at_once(self, forward_call: ForwardCall) -> bool:
        """Written with few calls: on autograd's thread, which has just woken, each takes a microsecond."""
        ledger = self._ledger
        if self._accumulates or self._stepped_by is not None or (scalers.in_use and scalers.is_scaled(ledger)):
            return False
        if (
            forward_call.ticket.moves != ledger.moves
            or forward_call.weights is not self._buffers[self.storage_names.weights]
        ):
            return False
        return self._updates_each_call or (
            forward_call.anchor.requires_grad
            and ledger.has_one_reader()
            and not (ledger.has_lent_views and self._has_live_views())
        )

    def _check_rows_unchanged(self, forward_call: ForwardCall, wants_samples: bool) -> None:
        if forward_call.ticket.writes == self._ledger.writes or self._updates_each_call:
            return
        if wants_samples or (forward_call.may_be_recomputed and self._ledger.recomputing()):
            reader = "the gradient of per_sample_weights" if wants_samples else "a checkpoint"
            raise RuntimeError(
                f"{reader} needs the rows as the forward pass read them, and the tables have changed since; "
                f"add up the losses for one backward pass, or {_STEP_LATER}"
            )

    def _check_may_receive(self) -> None:
        if scalers.is_scaled(self._ledger) and self._stepped_by is None:
            raise RuntimeError(
                "a GradScaler has scaled the gradient of tables that it can't unscale or skip; "
                "make optimizer = hw.optim.TableOptimizer(model), and call scaler.step(optimizer)"
            )
        if not self._updates_each_call and backward.may_be_returned(self._anchor):
            raise RuntimeError(
                "torch.autograd.grad can't return the gradient of tables with a fused optimizer; "
                "call backward(), leave the module's anchor out of the inputs, or build it with optimizer=None"
            )

    def _receive(self, gradient: Gradient, forward_call: ForwardCall) -> None:
        if self._is_frozen():
            return
        self._check_may_receive()
        if self._updates_at_once(forward_call):
            self._update(gradient, forward_call.request)
            return
        if (
            forward_call.ticket.moves == self._ledger.moves
            and forward_call.weights.data_ptr() != self._weights.data_ptr()
        ):
            raise RuntimeError(
                "the forward pass read other tables than the module now holds, as under torch.func.functional_call, "
                "so its update has no place to go; call the module with its own buffers, or use optimizer=None"
            )
        # Later nodes may write to the tensor that autograd gave this one.
        values = gradient.values.clone(memory_format=torch.contiguous_format)
        self._gather(gradient._replace(values=values), forward_call.request)

    @torch.no_grad()
    def _receive_traced(self, gradient: Gradient, is_used: Tensor, request: Request) -> None:
        """A compiled backward makes every gradient, whatever was asked for, and reuses its buffers."""
        if self._cache is not None:
            self._cache.untie(gradient.lookups.sorted_keys)
        if self._is_frozen() or not backward.wants(self._anchor):
            return
        self._check_may_train(self._anchor)
        self._check_may_receive()
        values = gradient.values.clone(memory_format=torch.contiguous_format)
        lookups = Lookups._make(None if field is None else field.clone() for field in gradient.lookups)
        self._gather(Gradient(values, gradients.halted_if(lookups, ~is_used)), request)

    def _gather(self, gradient: Gradient, request: Request) -> None:
        values = gradient.values
        stream = torch.cuda.current_stream(values.device) if values.is_cuda else None
        arrival = Arrival(gradient, request, stream, _is_capturing(values), scalers.is_scaled(self._ledger))
        if passes.can_gather():
            self._ledger.gather(arrival)
        elif self._updates_each_call and not self._keeps_gradient:
            self._finish_pass([arrival])
        else:
            raise NotImplementedError(
                "this update must wait for the end of the backward pass, which compiled autograd doesn't report; "
                "turn that off, or build the tables with optimizer=None"
            )

    @torch.no_grad()
    def _finish_pass(self, arrivals: list[Arrival]) -> None:
        """The first to arrive is of the latest forward pass, whose settings count."""
        device = self._weights.device
        if any(arrival.captured for arrival in arrivals) and not _is_capturing(self._weights):
            raise RuntimeError(
                "a CUDA graph holds a call's backward without the end of its pass, so replays would train nothing; "
                "capture the whole of backward(), or compile with mode='reduce-overhead'"
            )
        streams = [own.stream for own in arrivals if own.stream is not None and own.stream.device == device]
        with _after_all_of(streams):
            parts = [gradients.moved(arrival.gradient, device) for arrival in arrivals]
            requests = [arrival.request._replace(layout=self._layout) for arrival in arrivals]
            if self._keeps_gradient:
                self._keep(parts, any(arrival.scaled for arrival in arrivals))
            elif self._updates_each_call:
                for part, request in zip(parts, requests, strict=True):
                    self._update(part, request)
            else:
                self._update(*gradients.merge(parts, requests[0]))

    def _update(self, gradient: Gradient, request: Request) -> None:
        host = self._host
        with self._cache.update(host, self._directory, request) if self._cache else contextlib.nullcontext():
            state, metadata = self._state(host), self._directory
            self._run_update(lambda _: ops.update(state, metadata, gradient, request), gradient.values, state.weights)

    def _run_update(self, update: calls.Update, values: Tensor, weights: Tensor) -> None:
        if may_be_interrupted():
            with uninterrupted():
                return self._run_update(update, values, weights)
        if values.is_cuda:
            update(values)
        else:
            with self._ledger.writing:
                update(values)
        self._ledger.note_write()
        if not self._updates_each_call:  # so that autograd refuses any graph that saved the old rows
            _compat.increment_versions((weights,))

    # Gradients that wait for a step

    def _kept(self) -> Kept | None:
        other_optimizers.reveal(self._anchor)
        gradient = None if self._optimizer is None else self._anchor.grad
        return gradient.kept if isinstance(gradient, TableGradient) else None

    def _show(self, own: Kept) -> None:
        if self._anchor.device != self._weights.device:  # `init_empty_weights` leaves buffers where they are
            self._settle()
        other_optimizers.watch()
        kept.show(self._anchor, own)
        if stepper := self._stepper:
            stepper._follow_anchors()

    def _note_dropped(self) -> None:
        """A loop such as transformers' Trainer steps only its own optimizer, and then drops every gradient."""
        self._ledger.dropped += self._stepper is None
        if self._ledger.dropped >= MAX_DROPPED:
            self._ledger.dropped = 0
            missing = "nothing calls their step()" if self._stepped_by is None else "their TableOptimizer is gone"
            raise RuntimeError(
                f"these tables never train: another optimizer steps and their gradient is dropped, and {missing}. "
                "Step them before zero_grad(), or freeze them with requires_grad_(False)"
            )

    def _keep(self, parts: list[Gradient], is_scaled: bool) -> None:
        own = self._kept()
        if not own and self._ledger.outlived_a_step:
            self._note_dropped()
        if own is None:
            self._show(own := Kept(self._directory, self._request(), self._ledger))
        if own.passes >= self._max_accumulated:
            raise RuntimeError(
                f"the gradients of {own.passes} backward passes already wait for step(), and each holds memory; "
                "call step() or zero_grad(), or raise max_accumulated"
            )
        own.parts += parts
        own.passes += 1
        own.outlived.clear()
        own.request = self._request()
        own.is_scaled |= is_scaled
        self._ledger.outlived_a_step = False

    def _drop_gradient(self) -> None:
        self._ledger.outlived_a_step = False
        if (own := self._kept()) is not None:
            own.clear()
            self._anchor.grad = None

    def _prepare_step(
        self, rate: float | Tensor, grad_scale: Tensor | None = None, found_inf: Tensor | None = None
    ) -> Callable[[], None]:
        """Do all that may be refused. The result makes the update, unless `found_inf` is not zero."""
        if backward.current_pass() != backward.NO_PASS:
            raise RuntimeError("the tables' gradient is whole only when the backward pass has ended; step them then")
        own, device = self._kept(), self._weights.device
        if rate is not self.learning_rate:
            rate = _write_rate(torch.empty_like(self.learning_rate), rate)
        self._ledger.dropped = 0
        if not own:
            return self._drop_gradient
        if own.is_scaled:
            raise RuntimeError("the tables' gradient is still scaled; step them with scaler.step(optimizer)")
        (values, lookups), request = own.merged(self._request(), None if grad_scale is None else grad_scale.to(device))
        lookups = lookups._replace(learning_rate=rate)
        if found_inf is not None:
            lookups = gradients.halted_if(lookups, found_inf.to(device) != 0)

        def step() -> None:
            with uninterrupted():
                self._update(Gradient(values, lookups), request)
                self._drop_gradient()

        return step

    @torch.no_grad()
    def step(self) -> None:
        """With `accumulate`: update each row once, from all the backward passes since the last step.

        Raises:
            RuntimeError: The module doesn't accumulate, a `TableOptimizer` steps it, or its gradient is incomplete,
                still scaled, or was dropped after another optimizer's step.
        """
        if self._stepped_by is not None:
            raise RuntimeError("a TableOptimizer has taken over these tables; call its step()")
        if not self._accumulates:
            raise RuntimeError("step() is for accumulate=True; without it, the backward pass has done the update")
        if self._ledger.outlived_a_step and not self._kept():
            self._drop_gradient()
            raise RuntimeError(
                "the model's zero_grad() dropped the tables' gradient after the other optimizer's step; "
                "call this step() first"
            )
        outside_graph(lambda: self._prepare_step(self.learning_rate)())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradient that waits for `step()`, and then do as `nn.Module.zero_grad` does."""
        self._drop_gradient()
        super().zero_grad(set_to_none)

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[None]:
        self._drop_gradient()  # it belongs to the old tables
        with super()._rewriting():
            yield

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = self._kept()
        if own is not None:
            self._anchor.grad = None
        try:
            return super()._apply(fn, recurse)
        finally:
            if own is not None and not self._weights.is_meta:
                own.move(self._directory, self._request())
                self._show(own)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no `TableOptimizer`, unless that is copied with it."""
        own = self._kept() if self._accumulates else None
        pending = (list(own.parts) if own else []) if self._accumulates else None
        state = super().__getstate__() | {"_pending": pending, "_pending_sums": own.by_row if own else None}
        return {name: value for name, value in state.items() if name != "_stepped_by"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pending, by_row = state.pop("_pending"), state.pop("_pending_sums", None)
        super().__setstate__(state | {"_accumulates": pending is not None})
        if pending or by_row:
            self._show(own := Kept(self._directory, self._request(), self._ledger))
            own.parts, own.by_row, own.passes = pending, by_row, len(pending)
