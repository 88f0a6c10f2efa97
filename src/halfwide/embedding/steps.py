"""The forward pass of fused device tables in eager code, with its update made ready. The host often paces such a step.

A step that keeps coming back is replayed from tapes (`dispatch/tape.py`), with the same kernels and the same bits. The
count of lookups differs from batch to batch, so a tape has *room* for a few percent more, and the kernels pad the lists
with `no_key`. Its stages are the listing, the sort, the pooling and the update; the first three are one unless the sort
has a stream of its own. On a tape it is the update that waits for that one, so the sort runs beside the dense layers.
"""

import bisect
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import streams
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.numbering import Number
from halfwide.dispatch.recording import Recorder
from halfwide.dispatch.tape import Tape
from halfwide.dispatch.toolchain import emulation
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.embedding import calls, layout, optimizers
from halfwide.embedding.batch import LENGTHS, MAX_LOOKUPS, measure
from halfwide.embedding.bounds import Faults
from halfwide.embedding.calls import Request
from halfwide.embedding.configs.common import MOST_SMALL
from halfwide.embedding.problem import Inputs, Lookups, State

UPDATES_BEFORE_RECORDING = 2  # these compile the kernels, and a step that is rare would not earn a recording back
REPLAYED = "replayed from a tape"
_ROOM_BITS = 5  # room is a multiple of the power of two that is this many bits shorter than the count of lookups
_FINEST_ROOM = 256
_MAX_STEPS = 512  # past this many, all are dropped
_TABLE_INPUTS = 2  # the weights and their metadata


class Prepared(Protocol):
    """What a forward pass leaves for its backward."""

    def update(self, values: Tensor) -> None: ...

    def lookups(self) -> Lookups: ...


class _Step:
    """All calls that have one key."""

    calls: list[Call]  # of the forward pass and of the update, once they are recorded
    plan: weakref.ref[Any]

    def __init__(self, request: Request) -> None:
        self.is_unpooled = layout.decode(request.layout).pooling == "none"
        self.updates = 0
        self.is_recorded = False
        self.tapes: list[Tape] | None = None


_steps: dict[Hashable, _Step] = {}


class _Launched:
    """Of a call that is not replayed."""

    def __init__(self, step: _Step | None, inputs: Inputs, state: State, result: Any, request: Request) -> None:
        self.step, self.listed = step, result.lookups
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


class _Replayed:
    __slots__ = ("buffers", "call", "sorting", "state", "tape")

    def __init__(
        self, tape: Tape, call: Call, buffers: list[Any], state: list[Tensor], sorting: streams.Running | None
    ) -> None:
        self.tape, self.call, self.buffers, self.state, self.sorting = tape, call, buffers, state, sorting

    def _wait_for_sort(self, sorting: streams.Running) -> None:
        # A capture can't wait for what came before it, and begins with the device idle.
        if not torch.cuda.is_current_stream_capturing():
            streams.wait_for(sorting)
        self.sorting = None

    def update(self, values: Tensor) -> None:
        if not values.is_contiguous() or values.data_ptr() % 16:
            values = calls.aligned(values)
        if self.sorting:
            self._wait_for_sort(self.sorting)
        self.tape.play([*self.buffers, *self.state, values])
        if open_traces:
            record(self.call)

    def lookups(self) -> Lookups:
        if self.sorting:
            self._wait_for_sort(self.sorting)
        _, *views = self.tape.results
        return Lookups._make(view and view.of(self.buffers) for view in views).as_tensors()

    def __del__(self) -> None:
        """No backward pass came, so the sort may still be using memory that is about to be freed."""
        if self.sorting:
            for buffer in self.buffers[_TABLE_INPUTS:]:
                if isinstance(buffer, Tensor) and buffer.is_cuda:
                    buffer.record_stream(self.sorting.stream)


def _room(lookups: int) -> int:
    grain = max(_FINEST_ROOM, 1 << (lookups - 1).bit_length() >> _ROOM_BITS)
    return (lookups + grain - 1) & -grain


def _forward_inputs(inputs: Inputs, reports: Faults, lookups: int) -> list[Any]:
    """Of the first tape. The update reads only the first `_TABLE_INPUTS`."""
    weights, metadata, indices, offsets, sample_weights, learning_rate, _, _, _ = inputs
    given = weights, metadata, lookups, indices, offsets, sample_weights, learning_rate, reports.total, reports.alarm
    return [value for value in given if value is not None]


def _update_inputs(state: State) -> list[Tensor]:
    """Of the last tape, but for the gradient."""
    return [value for value in (state.first_moment, state.second_moment, state.steps, state.seed) if value is not None]


def _record(step: _Step, inputs: Inputs, state: State, reports: Faults, request: Request) -> None:
    """Go through a step on a batch that fills the room, without launching it."""
    forward, batch = calls.plan_forward(inputs, request, training=True)
    if forward.call.route != "triton" or (room := Number(_room(batch.lookups))) > MAX_LOOKUPS:
        return
    shape = layout.decode(request.layout)
    batch = measure(shape, room, batch.bags + 1, None)
    given = {
        name: own for name in ("indices", "offsets", "sample_weights") if (own := getattr(inputs, name)) is not None
    }
    if not all(own.stride() == (1,) for own in given.values()):
        return
    inputs = inputs._replace(**{name: torch.empty_like(own) for name, own in given.items()})  # they may share a storage
    recorder = Recorder(_forward_inputs(inputs, reports, room), max_bytes=math.inf, is_dry=True)
    with recorder.watching():
        result = forward.launch(inputs, batch, reports, None)
    update = calls.plan_update(state, result.lookups, request)
    if update.call.route != "triton":
        return
    values = torch.empty_like(result.out)
    recorder.next_stage(*_update_inputs(state), values)
    with recorder.watching():
        update.launch(state, inputs.metadata, result.lookups, optimizers.decode(request.rule), None)(values)
    step.calls = [replace(plan.call, why=f"{plan.call.why}; {REPLAYED}") for plan in (forward, update)]
    step.tapes = recorder.tapes([result.out], spare=result.lookups)


def _replay(step: _Step, inputs: Inputs, state: State, reports: Faults) -> tuple[Tensor, Prepared]:
    tapes: Any = step.tapes
    lookups, sorting = inputs.indices.numel(), None
    buffers = _forward_inputs(inputs, reports, lookups)
    given = len(buffers)
    if len(tapes) == 2:
        whole, update = tapes
        whole.play(buffers)
    else:
        listing, sort, pooling, update = tapes
        listing.play(buffers)
        sorts: Callable[[], None] = functools.partial(sort.play, buffers)
        device = inputs.weights.device
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():  # the capture may end with this pass
            streams.overlap(device, sorts, functools.partial(pooling.play, buffers))
        else:
            sorting = streams.start_beside(device, sorts)
    forward_call, update_call = step.calls
    prepared = _Replayed(update, update_call, buffers, _update_inputs(state), sorting)
    if sorting:
        pooling.play(buffers)
    # The update keeps neither the batch nor the output alive. The latter would be a cycle through autograd's node.
    place = update.results[0].buffer
    out, buffers[place] = buffers[place], 0
    buffers[_TABLE_INPUTS:given] = [0] * (given - _TABLE_INPUTS)
    if step.is_unpooled and len(out) != lookups:
        out.resize_(lookups, out.shape[1])
    if open_traces:
        record(forward_call)
    return out, prepared


def _new_step(key: Hashable, inputs: Inputs, request: Request) -> _Step:
    """It lasts no longer than its forward plan, which goes when a tuning table changes."""
    plan, _ = calls.plan_forward(inputs, request, training=True)
    if len(_steps) >= _MAX_STEPS:
        _steps.clear()
    step = _steps[key] = _Step(request)
    step.plan = weakref.ref(plan.launch, lambda _: _steps.pop(key, None))
    return step


def _step_of(inputs: Inputs, state: State, request: Request) -> _Step | None:
    """The key holds all that the two plans' keys do, and all that their checks look at."""
    weights, metadata, indices, offsets, sample_weights, _, _, _, _ = inputs
    device, lookups, bags = weights.get_device(), indices.numel(), offsets.numel() - 1
    if request.batch_sizes is not None or bags < 1 or (device >= 0 and device != _compat.current_gpu()):
        return None
    first, second = state.first_moment, state.second_moment
    key = (
        request.layout,
        request.rule,
        request.bounds,
        request.options,
        device < 0 and emulation(),
        tensor_key(weights),
        first is not None and tensor_key(first),
        second is not None and tensor_key(second),
        metadata.get_device(),
        (_room(lookups), bisect.bisect_left(LENGTHS, lookups / bags), indices.stride(), indices.dtype, indices.device),
        (bags, offsets.stride(), offsets.dtype, offsets.device),
        sample_weights is not None
        and (sample_weights.numel() - lookups, sample_weights.stride(), sample_weights.device),
    )
    return _steps.get(key) or _new_step(key, inputs, request)


def look_up(inputs: Inputs, state: State, faults: Tensor, request: Request) -> tuple[Tensor, Prepared]:
    """`inputs` are `private`."""
    step = _step_of(inputs, state, request)
    if step is not None and step.updates >= UPDATES_BEFORE_RECORDING:
        weights = inputs.weights
        reports = calls.fault_reports(weights, faults, request, training=True)
        if not (step.is_recorded or (weights.is_cuda and torch.cuda.is_current_stream_capturing())):
            _record(step, inputs, state, reports, request)
            step.is_recorded = True
        if step.tapes:
            found = _replay(step, inputs, state, reports)
            if not weights.is_cuda:  # this call's own faults are known at once
                calls.fault_reports(weights, faults, request, training=True)
            return found
    result = calls.forward(inputs, faults, request, training=True)
    return result.out, _Launched(step, inputs, state, result, request)
