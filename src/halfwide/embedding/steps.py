"""Recording the eager step of fused device tables, and replaying it. The host often paces such a step.

A step that keeps coming back is replayed from tapes (`dispatch/tape.py`), with the same kernels and the same bits. The
count of lookups differs from batch to batch, so a tape has *room* for a few percent more, and the kernels pad the lists
with `no_key`. Its stages are the listing, the sort, the pooling and the update; the first three are one unless the sort
has a stream of its own. On a tape it is the update that waits for that one, so the sort runs beside the dense layers.

A replay skips every check of the ordinary call. One guard on all its tensors stands for them.
"""

import bisect
import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import options, streams
from halfwide.dispatch.numbering import Number
from halfwide.dispatch.recording import Recorder
from halfwide.dispatch.tape import Tape
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.embedding import bounds, calls, layout, optimizers
from halfwide.embedding.batch import LENGTHS, MAX_LOOKUPS, measure
from halfwide.embedding.calls import Request
from halfwide.embedding.configs.common import MOST_SMALL
from halfwide.embedding.problem import Inputs, Lookups
from halfwide.embedding.training.tables import TrainedTables

UPDATES_BEFORE_RECORDING = 2  # these compile the kernels, and a step that is rare would not earn a recording back
REPLAYED = "replayed from a tape"
_ROOM_BITS = 5  # room is a multiple of the power of two that is this many bits shorter than the count of lookups
_FINEST_ROOM = 256
MAX_RECORDED = 128  # steps of one module. None makes way for another, or many sizes in turn would keep it recording.

Given = tuple[Tensor, ...]  # a batch: its indices, its offsets, and its per-sample weights if it has any

_address = Tensor.data_ptr


class Step:
    """All of a module's calls that have one key, and whose tensors pass one guard."""

    # These come with the tapes.
    forward_call: Call
    update_call: Call
    out_place: int  # among a replay's buffers
    batch_places: range  # of the count of lookups, and of the batch's tensors

    def __init__(self, tables: TrainedTables, given: Given, request: Request, launch: Callable[..., Any]) -> None:
        """It lasts no longer than the `launch` of its forward plan, which goes when a tuning table changes."""
        storage = tables.storage_names
        names = storage.weights, storage.first_moment, storage.second_moment, "learning_rate", "faults", "steps", "seed"
        self.own_buffers = operator.itemgetter(*[name for name in names if tables._buffers[name] is not None])
        own = self.own_buffers(tables._buffers)
        indices, _, *sample_weights = given
        guarded = *own, tables._directory, tables._anchor, *given
        self.fits = _compat.guard_like(guarded, of_any_length=[indices, *sample_weights])
        self.request, self.launch = request, weakref.ref(launch)
        self.gpu = indices.get_device() if indices.is_cuda else None
        self.alarm = bounds.alarm_of(request.handle)
        self.alarm_word = () if request.bounds == "ignore" else (self.alarm.word_for(indices),)
        self.is_unpooled = layout.decode(request.layout).pooling == "none"
        self.updates = 0
        self.was_due = False  # for its one try at a recording
        self.tapes: list[Tape] = []

    def record(self, tables: TrainedTables, given: Given) -> None:
        """Go through a step on a batch that fills the room, without launching it."""
        request, state, own = self.request, tables._state(None), self.own_buffers(tables._buffers)
        if not all(tensor.stride() == (1,) for tensor in given) or any(_address(tensor) % 16 for tensor in own):
            return
        given = tuple(map(torch.empty_like, given))  # the real ones may share a storage
        indices, offsets, sample_weights = given[0], given[1], given[2] if len(given) > 2 else None
        rate = tables.learning_rate
        inputs = Inputs(state.weights, tables._directory, indices, offsets, sample_weights, rate, private=True)
        forward, batch = calls.plan_forward(inputs, request, training=True)
        if forward.call.route != "triton" or (room := Number(room_for(batch.lookups))) > MAX_LOOKUPS:
            return
        batch = measure(layout.decode(request.layout), room, batch.bags + 1, None)
        halts = request.bounds == "fatal"
        reports = bounds.Faults(tables.faults, self.alarm_word[0], halts) if self.alarm_word else bounds.Faults()
        lasting = *own, inputs.metadata, *self.alarm_word
        recorder = Recorder([*lasting, room, *given], max_bytes=math.inf, is_dry=True)
        with recorder.watching():
            result = forward.launch(inputs, batch, reports, None)
        update = calls.plan_update(state, result.lookups, request)
        if update.call.route != "triton":
            return
        prepare = functools.partial(
            update.launch, state, inputs.metadata, result.lookups, optimizers.decode(request.rule), None
        )
        with recorder.watching():  # a small update's scratch shares the forward pass's allocation
            ready = prepare() if room <= MOST_SMALL else None
        values = torch.empty_like(result.out)
        recorder.next_stage(values)
        with recorder.watching():
            (ready or prepare())(values)
        self.forward_call, self.update_call = (
            replace(plan.call, why=f"{plan.call.why}; {REPLAYED}") for plan in (forward, update)
        )
        if (tapes := recorder.tapes([result.out], spare=result.lookups)) and (out := tapes[-1].results[0]):
            self.out_place, self.batch_places = out.buffer, range(len(lasting), len(lasting) + 1 + len(given))
            self.tapes = tapes


class Replay:
    """One call from tapes. Its forward pass is `start`, and the rest serves its backward."""

    __slots__ = ("buffers", "step")

    def __init__(self, step: Step, buffers: list[Any]) -> None:
        """`buffers` are the first tape's inputs."""
        self.step, self.buffers = step, buffers

    def _play_forward(self) -> None:
        self.step.tapes[0].play(self.buffers)

    def start(self) -> Tensor:
        step, buffers = self.step, self.buffers
        lookups = buffers[step.batch_places[0]]
        self._play_forward()
        # The update keeps neither the batch nor the output alive. The latter would be a cycle through autograd's node.
        out: Tensor = buffers[step.out_place]
        buffers[step.out_place] = 0
        for place in step.batch_places:
            buffers[place] = 0
        if step.is_unpooled and out.shape[0] != lookups:
            out.resize_(lookups, out.shape[1])
        if open_traces:
            record(step.forward_call)
        return out

    def update(self, values: Tensor) -> None:
        if not values.is_contiguous() or values.data_ptr() % 16:
            values = calls.aligned(values)
        self.step.tapes[-1].play([*self.buffers, values])
        if open_traces:
            record(self.step.update_call)

    def lookups(self) -> Lookups:
        _, *views = self.step.tapes[-1].results
        return Lookups._make(view and view.of(self.buffers) for view in views).as_tensors()


class _ReplayInTwoStreams(Replay):
    sorting: streams.Running | None = None  # until something has waited for it

    def _play_forward(self) -> None:
        listing, sorting, pooling, _ = (functools.partial(tape.play, self.buffers) for tape in self.step.tapes)
        device = self.buffers[0].device
        listing()
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():  # the capture may end with this pass
            streams.overlap(device, sorting, pooling)
        else:
            self.sorting = streams.start_beside(device, sorting)
            pooling()

    def _wait_for_sort(self) -> None:
        # A capture can't wait for what came before it, and begins with the device idle.
        if self.sorting and not torch.cuda.is_current_stream_capturing():
            streams.wait_for(self.sorting)
        self.sorting = None

    def update(self, values: Tensor) -> None:
        self._wait_for_sort()
        super().update(values)

    def lookups(self) -> Lookups:
        self._wait_for_sort()
        return super().lookups()

    def __del__(self) -> None:
        """If no backward pass came, the sort may still be using memory that is about to be freed."""
        if self.sorting:
            for buffer in self.buffers:
                if isinstance(buffer, Tensor) and buffer.is_cuda:
                    buffer.record_stream(self.sorting.stream)


def room_for(lookups: int) -> int:
    """The most lookups that the tapes of a batch with this many serve."""
    grain = max(_FINEST_ROOM, 1 << (lookups - 1).bit_length() >> _ROOM_BITS)
    return (lookups + grain - 1) & -grain


@functools.lru_cache(maxsize=32)
def _size_class(lookups: int, offsets: int) -> Hashable:
    return room_for(lookups), offsets, offsets > 1 and bisect.bisect_left(LENGTHS, lookups / (offsets - 1))


def _key(tables: TrainedTables, encoded_layout: str, given: Given) -> Hashable:
    """With the guard, it holds all that the two plans' keys do, and all that their checks look at."""
    sizes = _size_class(given[0].numel(), given[1].numel())
    return encoded_layout, tables._rule, tables._bounds, options.active.key, sizes, len(given), _compat.any_autocast()


def find_replay(tables: TrainedTables, encoded_layout: str, anchor: Tensor, given: Given) -> Replay | None:
    """Any arguments may come here, since nothing has checked them yet."""
    if not (type(given[0]) is type(given[1]) is Tensor):
        return None
    step: Step | None = tables._ledger.steps.get(_key(tables, encoded_layout, given))
    if step is None or not step.tapes or step.alarm.code.value or step.launch() is None:
        return None
    own, metadata, lookups = step.own_buffers(tables._buffers), tables._directory, given[0].numel()
    if (
        step.fits(*own, metadata, anchor, *given)
        and math.gcd(16, *map(_address, own)) == 16  # as the kernels were compiled
        and (len(given) == 2 or given[2].numel() == lookups)
        and (step.gpu is None or step.gpu == _compat.current_gpu())
    ):
        kind = Replay if len(step.tapes) == 2 else _ReplayInTwoStreams
        return kind(step, [*own, metadata, *step.alarm_word, lookups, *given])
    return None


def _recorded(steps: dict[Hashable, Step]) -> dict[Hashable, Step]:
    return {key: step for key, step in steps.items() if step.tapes and step.launch()}


def note_call(tables: TrainedTables, inputs: Inputs, request: Request) -> Step | None:
    """For an ordinary call that has passed its checks: its step, which is recorded once it has come often enough."""
    given = tuple(own for own in (inputs.indices, inputs.offsets, inputs.sample_weights) if own is not None)
    if request.batch_sizes is not None or inputs.offsets.numel() < 2:
        return None
    steps, key = tables._ledger.steps, _key(tables, request.layout, given)
    step: Step | None = steps.get(key)
    if not (
        step
        and step.launch()
        and step.fits(*step.own_buffers(tables._buffers), inputs.metadata, tables._anchor, *given)
    ):
        if len(steps) >= 2 * MAX_RECORDED:
            tables._ledger.steps = steps = _recorded(steps)
        plan, _ = calls.plan_forward(inputs, request, training=True)
        step = steps[key] = Step(tables, given, request, plan.launch)
    is_due = step.updates >= UPDATES_BEFORE_RECORDING and not step.was_due
    if is_due and not (inputs.weights.is_cuda and torch.cuda.is_current_stream_capturing()):
        step.was_due = True
        if len(_recorded(steps)) < MAX_RECORDED:
            with contextlib.suppress(torch.OutOfMemoryError):  # a recording allocates a whole step beside the real one
                step.record(tables, given)
    return step
