"""Telling the user of bad indices and offsets, without waiting for the device.

Each module has an *alarm*: one word of pinned host memory. A kernel that meets a fault writes the feature's number
there, straight over the bus, and the module's next call looks. So a sound batch costs no launch and no copy.
"""

import ctypes
import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.embedding import layout

MODES = ("fatal", "warn", "ignore")
BAD_OFFSETS = -1  # in an alarm; a bad index leaves 1 + its feature, and 0 is no fault
_ALARMS_PER_PAGE = 256


class BoundsWarning(UserWarning):
    """An index was outside its table, or offsets were out of order."""


class Faults(NamedTuple):
    """Where a forward pass reports its faults."""

    total: Tensor | None = None  # the module's running count, on the device
    alarm: Tensor | None = None
    halts: bool = False  # a batch that has one must train nothing


def _pinned_words() -> Iterator[Tensor]:
    """No word is freed or used twice, since a queued kernel or a CUDA graph may outlive its module."""
    pages = []
    while True:
        pages.append(torch.zeros(_ALARMS_PER_PAGE, 2, dtype=torch.int64, device="cpu", pin_memory=True))
        yield from pages[-1][:, 0].unbind()  # each 16-byte aligned, as compiled kernels assume


_pinned = _pinned_words()


class Alarm:
    def __init__(self) -> None:
        self._word: Tensor | None = None
        self._is_pinned = False
        self.code = ctypes.c_int64()

    def word_for(self, tables: Tensor) -> Tensor:
        """The word, in memory that the tables' device can write."""
        if self._word is None or (tables.is_cuda and not self._is_pinned):
            with torch.inference_mode(False):
                self._word = next(_pinned) if tables.is_cuda else torch.zeros((), dtype=torch.int64, device="cpu")
            self._is_pinned = tables.is_cuda
            self.code = ctypes.c_int64.from_address(self._word.data_ptr())  # `int(word)` takes microseconds
        return self._word

    def report(self, mode: str, encoded_layout: str, tables: Tensor, wait: bool = False) -> None:
        """Raise or warn for a fault that has reached the alarm. With `wait`, every launched kernel ends first."""
        # Before an error, the rest of the bad batch must end, or it would set off a second one.
        waits = wait or (self.code.value and mode == "fatal")
        if waits and tables.is_cuda and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(tables.device)
        if not (code := self.code.value):
            return
        self.code.value = 0
        found = _describe(code, layout.decode(encoded_layout))
        if mode == "fatal":
            raise IndexError(f"{found}. That batch trains no row; bounds='warn' would repair it and go on")
        repair = "they were clamped" if code == BAD_OFFSETS else "row 0 stood in"
        warnings.warn(f"{found}; {repair}", BoundsWarning, stacklevel=2)


def _describe(code: int, shape: layout.Layout) -> str:
    if code == BAD_OFFSETS:
        return "offsets were out of bounds: they must never fall, and end at the count of indices"
    feature = code - 1
    table = shape.features[feature]
    rows, _ = shape.tables[table]
    return f"an index of feature {feature} was out of bounds for table {table}, which has {rows} rows"


_alarms: dict[int, Alarm] = {}  # by handle, since an operator can take a number but no object
_handles = itertools.count()


def new_handle(owner: object) -> int:
    """A module's number, which has an alarm for as long as the module lives."""
    handle = next(_handles)
    weakref.finalize(owner, _alarms.pop, handle, None)
    return handle


def alarm_of(handle: int) -> Alarm:
    """An exported program may bring a handle that no module of this process has."""
    return _alarms.get(handle) or _alarms.setdefault(handle, Alarm())
