"""Telling when a backward pass has no more use for a module's old rows, so that its one update can be made.

Nearly always a step has one call, and that call's backward updates at once. Where the pass may hold another call,
or a checkpoint may read the rows again, the gradients are gathered until the pass ends.

A module's `Ledger` tells the two cases apart. It has a `Ticket` out for each call whose backward is yet to run, and
holds each gathered gradient as an `Arrival`.
"""

import functools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from halfwide import _compat
from halfwide.dispatch import backward
from halfwide.embedding.calls import Request
from halfwide.embedding.problem import Gradient


class Arrival(NamedTuple):
    """One call's gradient, in tensors that nothing else will write to."""

    gradient: Gradient
    request: Request
    stream: torch.cuda.Stream | None  # in which they were made
    captured: bool  # by a CUDA graph
    scaled: bool  # by a GradScaler


@dataclass(eq=False, slots=True, weakref_slot=True)
class Ticket:
    """Stands for an eager call, from its forward pass to its backward. It has the ledger's counts of that time."""

    writes: int
    moves: int
    reference: Any = None  # the ledger's weak one


@dataclass(eq=False)
class _Pass:
    number: int
    recomputes: bool = False
    arrivals: list[Arrival] = field(default_factory=list)


def can_gather() -> bool:
    """Not under compiled autograd, which never tells of a pass's end, nor in a backward graph that is run by itself."""
    return backward.current_pass() != backward.NO_PASS and not _compat.in_compiled_autograd()


class Ledger:
    """What one module knows of its calls. The module's `_finish_pass` gets the gradients of each pass that ends."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.has_lent_views = False  # of the tables, since the last write
        self.outlived_a_step = False  # another optimizer has stepped while the kept gradient waited
        self.dropped = 0  # such gradients in a row that nothing ever stepped
        self.thread = 0  # that made the latest call outside a backward pass
        self.writes = 0  # updates and loads
        self.moves = 0  # times that the module's tensors may have been replaced
        self.steps: dict[Hashable, Any] = {}  # each a `steps.Step`
        # These two serve as WeakSets, but run no Python on a step's path.
        self._tickets: set[weakref.ref[Ticket]] = set()
        self._passes: set[weakref.ref[_Pass]] = set()  # autograd owns them, so a failed one goes away
        self._read_without_ticket = False  # since the last write
        self._always_gathers = False
        self._lock = threading.RLock()  # over `_passes`. It is taken within a cache's turn, so no update runs under it.
        self.writing = threading.Lock()  # on a CPU, an update reads rows and then writes them
        self._finishing = threading.RLock()  # one pass at a time updates the tables or adds to their gradient

    def note_read(self, repeats: bool = False) -> None:
        """The rows were read, and no ticket stands for it. With `repeats`, that may happen again unannounced.

        It may be a reentrant checkpoint's first run, which the backward pass will repeat and train on.
        """
        self._read_without_ticket = True
        self._always_gathers |= repeats
        self._note_call()

    def _note_call(self) -> None:
        if backward.current_pass() == backward.NO_PASS:
            self.thread = threading.get_ident()
            return
        # A checkpoint is running its forward again. If it starts a pass of its own, that belongs to this one.
        self._always_gathers = True
        with self._lock:
            self._running_pass().recomputes = True

    def note_write(self) -> None:
        self.writes += 1
        self._read_without_ticket = self.has_lent_views = False

    def new_ticket(self) -> Ticket:
        self._note_call()
        ticket = Ticket(self.writes, self.moves)
        ticket.reference = weakref.ref(ticket, self._tickets.discard)
        self._tickets.add(ticket.reference)
        return ticket

    def return_ticket(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket.reference)

    def has_one_reader(self) -> bool:
        """Whether the call whose backward is running is the only one that this pass can hold."""
        return len(self._tickets) == 1 and not (self._read_without_ticket or self._always_gathers or self._passes)

    def recomputing(self) -> list[int]:
        """The numbers of the running passes in which a checkpoint has looked the rows up again."""
        return [own.number for own in self._live_passes() if own.recomputes and backward.is_running(own.number)]

    def _live_passes(self) -> list[_Pass]:
        return [own for reference in list(self._passes) if (own := reference())]

    def gather(self, arrival: Arrival) -> None:
        with self._lock:
            self._running_pass().arrivals.append(arrival)

    def _running_pass(self) -> _Pass:
        number = backward.watch_pass()
        for own in self._live_passes():
            if own.number == number or (own.recomputes and backward.is_running(own.number)):
                return own
        new = _Pass(number)
        self._passes.add(weakref.ref(new, self._passes.discard))
        _compat.queue_callback(functools.partial(self._end, new))
        return new

    def _end(self, ended: _Pass) -> None:
        with self._lock:
            self._passes.discard(weakref.ref(ended))
        if ended.arrivals and (module := self.module()) is not None:
            with self._finishing:
                if module._has_host:
                    _finish_uncompiled(module, ended.arrivals)
                else:
                    module._finish_pass(ended.arrivals)


@backward.never_compiled
def _finish_uncompiled(module: Any, arrivals: list[Arrival]) -> None:
    """A compiled function may have called `backward()`, and tables in host memory must enter no graph."""
    module._finish_pass(arrivals)


ledgers: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()  # by the module's handle
