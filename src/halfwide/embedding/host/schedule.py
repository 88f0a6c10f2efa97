"""The order of a cache's work: prefetches that wait, lines that are held, and turns between streams.

No two calls use the cache at once, and each probes the tags itself. So no order of calls can lose an update, and
holding lines is only a matter of speed. What a prefetch overlaps is the rest of the model.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from halfwide.dispatch import options
from halfwide.embedding import calls
from halfwide.embedding.calls import Request
from halfwide.embedding.host.settings import CacheTensors, forget
from halfwide.embedding.interrupts import uninterrupted
from halfwide.embedding.problem import HostTables, Inputs

T = TypeVar("T")

MAX_WAITING = 100
MAX_HELD = 16  # batches; without a limit, one graph that is kept and never run would freeze the cache


@dataclass(eq=False)
class Hold:
    """While it lives, the lines of this batch and of all later ones stay."""

    batch: int


class Visit(NamedTuple):
    """A forward pass through the cache."""

    held: int | None  # as in `Inputs`
    backward: Callable[[], contextlib.AbstractContextManager[None]]  # its turn; this also keeps the hold alive
    hold: Hold


@dataclass(eq=False)
class _Prefetch:
    given: Tensor  # the caller's indices, kept so that no others get their address
    span: tuple[int, int]  # their address and count, by which a forward pass knows its prefetch
    inputs: Inputs  # with copies, since a loader may refill its buffers before the side stream has read them
    request: Request
    stream: torch.cuda.Stream | None
    ready: torch.cuda.Event | None
    hold: Hold | None = None  # once it is launched


def _span(indices: Tensor) -> tuple[int, int]:
    """Taken at once: an output of the compiler's CUDA graphs refuses to give its address after the next step."""
    return indices.data_ptr(), indices.numel()


class Schedule:
    """One module's cache. Every use of it is a *turn*, and turns follow each other whatever their streams."""

    def __init__(self, tensors: CacheTensors) -> None:
        self.tensors = tensors
        self.lent = False  # views of the tables were handed out, so clean lines may be out of date
        self._device = tensors.tags.device
        self._waiting: collections.deque[_Prefetch] = collections.deque()
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._tied: weakref.WeakKeyDictionary[torch.UntypedStorage, Hold] = weakref.WeakKeyDictionary()
        self._batches = 0
        self._lock = threading.RLock()
        self._last_stream: torch.cuda.Stream | None = None  # of the latest turn
        self._last_was_captured = False
        if tensors.tags.is_cuda:
            self._done = torch.cuda.Event()
            self._side = torch.cuda.Stream(self._device, priority=-1)  # its few programs shouldn't queue behind GEMMs
        self.forget()

    def _wait_for_last_turn(self, stream: torch.cuda.Stream, capturing: bool) -> None:
        """A CUDA graph can't wait for an event from outside it, nor the other way round."""
        if self._last_stream is None or self._last_stream == stream or self._last_was_captured != capturing:
            return
        if capturing:
            with torch.cuda.stream(self._last_stream):
                if not torch.cuda.is_current_stream_capturing():
                    return
        if self.lent:  # also for what was written through the views
            stream.wait_stream(self._last_stream)
        else:
            stream.wait_event(self._done)

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Work in this block, in the current stream, comes after all earlier turns and before all later ones.

        No signal is handled within it: between two launches a line's tag may not yet match its row.
        """
        with uninterrupted(), self._lock:
            if self._device.type != "cuda":
                yield
                return
            stream, capturing = torch.cuda.current_stream(self._device), self._capturing()
            self._wait_for_last_turn(stream, capturing)
            try:
                yield
            finally:
                self._done.record(stream)
                self._last_stream, self._last_was_captured = stream, capturing

    @contextlib.contextmanager
    def _turn_to_read(self, host: HostTables | None, metadata: Tensor, request: Request) -> Iterator[None]:
        with self.turn():
            if self.lent and not self._capturing():  # every replay would reread the whole cache
                calls.flush(host, metadata, request, reread=True)
                self.lent = False
            yield

    def _next_batch(self) -> tuple[int, Hold]:
        """How many earlier batches keep their lines from the next one, and its own hold."""
        self._batches += 1
        ages = [self._batches - hold.batch for hold in self._holds]
        self._holds.add(hold := Hold(self._batches))
        return max((age for age in ages if age <= MAX_HELD), default=0), hold

    def _launch(self, prefetch: _Prefetch) -> None:
        if prefetch.hold is not None:
            return
        inputs, stream = prefetch.inputs, prefetch.stream
        if stream is not None and prefetch.ready is not None:
            stream.wait_event(prefetch.ready)
            seed = inputs.host and inputs.host.seed
            for tensor in (inputs.indices, inputs.offsets, inputs.metadata, seed, *self.tensors):
                if tensor is not None:
                    tensor.record_stream(stream)
        in_stream = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
        with in_stream, self._turn_to_read(inputs.host, inputs.metadata, prefetch.request):
            held, prefetch.hold = self._next_batch()
            calls.prefetch(inputs._replace(held=held), prefetch.request)

    def prefetch(self, inputs: Inputs, request: Request, stream: torch.cuda.Stream | None) -> None:
        """Only the next batch is fetched at once. A forward pass would have to queue behind any later one."""
        with self._lock:
            if len(self._waiting) >= MAX_WAITING:
                raise RuntimeError(f"{MAX_WAITING} prefetched batches already wait for their forward pass")
            copies = inputs._replace(indices=inputs.indices.clone(), offsets=inputs.offsets.clone())
            prefetch = _Prefetch(inputs.indices, _span(inputs.indices), copies, request, None, None)
            if self._device.type == "cuda":
                prefetch.stream = stream or self._side
                prefetch.ready = torch.cuda.current_stream(self._device).record_event()
            if not self._waiting:
                self._launch(prefetch)
            self._waiting.append(prefetch)

    def launch_waiting(self) -> None:
        with self._lock:
            for prefetch in self._waiting:
                self._launch(prefetch)

    def _take(self, indices: Tensor) -> Hold | None:
        """The prefetch of these very indices, or else the oldest. Those that it passes will never be asked for."""
        known = [own.span for own in self._waiting]
        wanted = _span(indices)
        for _ in range(known.index(wanted) if wanted in known else 0):
            self._waiting.popleft()
        return self._waiting.popleft().hold if self._waiting else None

    def forward(self, inputs: Inputs, request: Request, look_up: Callable[[Visit], T]) -> T:
        with self._lock:
            with self._turn_to_read(inputs.host, inputs.metadata, request):
                hold = self._take(inputs.indices)
                held, hold = self._next_batch() if hold is None else (None, hold)
                update = functools.partial(self.update, inputs.host, inputs.metadata, request)
                out = look_up(Visit(held, functools.partial(update, hold), hold))
            del hold  # it now lives as long as the output's graph, if there is one
            if self._waiting:
                self._launch(self._waiting[0])
        return out

    @contextlib.contextmanager
    def update(
        self, host: HostTables | None, metadata: Tensor, request: Request, hold: Hold | None = None
    ) -> Iterator[None]:
        with self._turn_to_read(host, metadata, request):
            yield
            if hold is not None:
                self._holds.discard(hold)

    def tie(self, hold: Hold, saved: Tensor) -> None:
        """A compiled graph can keep only tensors. So a hold lives as long as the memory of one that it has saved."""
        with self._lock:
            self._tied[saved.untyped_storage()] = hold

    def untie(self, saved: Tensor) -> None:
        """That graph's backward pass has come."""
        with self._lock:
            if (hold := self._tied.pop(saved.untyped_storage(), None)) is not None:
                self._holds.discard(hold)

    def flush(self, host: HostTables | None, metadata: Tensor, request: Request, lending: bool) -> None:
        """With `lending`, the caller may go on to write to the tables."""
        with self.turn():
            calls.flush(host, metadata, request._replace(options=options.active.key), reread=False)
            self.lent |= lending

    def forget(self) -> None:
        with self.turn():
            forget(self.tensors)
            self._waiting.clear()
            self._holds.clear()
            self.lent = False
