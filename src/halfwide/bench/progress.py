"""How a long run tells its caller what it is doing.

A `Track` function sees each step, `rows_to` each row as it is measured, and `log` what was left out.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeVar

import torch

from halfwide.bench.reports import Row

T = TypeVar("T")

log = logging.getLogger("halfwide.bench")

_listeners: list[Callable[[Row], None]] = []


class Track(Protocol):
    """Gives the items back one by one, and may show a progress bar as it does."""

    def __call__(self, items: Collection[T], title: str) -> Iterable[T]: ...


def untracked(items: Collection[T], title: str) -> Iterable[T]:
    return items


@contextlib.contextmanager
def rows_to(listener: Callable[[Row], None]) -> Iterator[None]:
    """Give `listener` each row that is measured in the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def measured(row: Row) -> Row:
    """Announce a finished row, so that it is saved even if its suite never ends. Return it."""
    for listener in _listeners:
        listener(row)
    return row


def skip(what: str, reason: str, skipped: list[str]) -> None:
    skipped.append(what)
    log.warning("Skipped %s: %s", what, reason)


def is_out_of_memory(error: Exception) -> bool:
    """On the device or on the host, whose allocator raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@contextlib.contextmanager
def unless_out_of_memory(what: str, skipped: list[str]) -> Iterator[None]:
    """If the block runs out of memory, add `what` to `skipped` and go on after it."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        skip(what, "not enough device memory", skipped)
