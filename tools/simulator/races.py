"""Finding bytes that one wave writes and another touches, with no barrier between the two."""

import functools
from typing import NamedTuple

import numpy as np


class Access(NamedTuple):
    wave: int
    addresses: np.ndarray
    size: int
    stored: np.ndarray | None  # [lanes, bytes], or None for a load


def _stores_agree(accesses: list[Access]) -> bool:
    """Whether each byte is only ever given one value, as when several waves set a flag."""
    stores = [access for access in accesses if access.stored is not None]
    pairs = [(own.addresses[:, None] + np.arange(own.size) << 8 | own.stored).ravel() for own in stores]
    return bool(np.diff(np.unique(np.concatenate(pairs)) >> 8).all())


class AccessLog:
    """The plain loads and stores to one memory since the last barrier. Atomics can't race, so they are not here."""

    def __init__(self, memory: str) -> None:
        self._memory = memory
        self._accesses: list[Access] = []

    def record(self, wave: int, addresses: np.ndarray, size: int, stored: np.ndarray | None = None) -> None:
        if len(addresses):
            self._accesses.append(Access(wave, addresses, size, stored))

    def end_interval(self) -> str | None:
        """Forget the accesses, and describe a conflict among them if there is one."""
        accesses, self._accesses = self._accesses, []
        writers = {access.wave for access in accesses if access.stored is not None}
        if not writers:
            return None
        owners, addresses, sizes, data = zip(*accesses, strict=True)
        stores, agree = [stored is not None for stored in data], functools.cache(lambda: _stores_agree(accesses))
        starts = np.concatenate(addresses)
        order, counts = np.argsort(starts), [len(lanes) for lanes in addresses]
        waves, lengths, writes = (np.repeat(column, counts)[order] for column in (owners, sizes, stores))
        starts = starts[order]
        ends = starts + lengths
        for writer in sorted(writers):
            own = writes & (waves == writer)
            # An access overlaps a store if, of the stores that start before it ends, one ends after it starts.
            reach = np.concatenate([[0], np.maximum.accumulate(ends[own])])
            clashes = (reach[np.searchsorted(starts[own], ends)] > starts) & (waves != writer)
            if (clashes & ~writes).any() or (clashes.any() and not agree()):
                first = clashes.argmax()
                return (
                    f"wave {waves[first]} {'writes' if writes[first] else 'reads'} {self._memory} at {starts[first]:#x}"
                    f" and wave {writer} writes it, with no barrier between"
                )
        return None
