"""Telling the user of bad indices and offsets, without waiting for the device.

Kernels add to a count on the device. It is copied to pinned memory behind the host's back, and a later call looks.
"""

import ctypes
import itertools
import warnings
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

MODES = ("warn", "fatal", "ignore")
CALLS_PER_WARNING_COPY = 64  # a copy between two kernels costs several microseconds, and a warning can wait


class BoundsWarning(UserWarning):
    """An index was outside its table, or offsets were out of order."""


@dataclass
class _Watch:
    reported: int = 0
    calls: int = 0
    copy: Tensor | None = None


_watches: dict[int, _Watch] = {}  # an operator can take a number, but no object
_numbers = itertools.count()


def watch(owner: object, reported: int = 0) -> int:
    """Start watching a count of faults, for as long as its owner lives."""
    number = next(_numbers)
    _watches[number] = _Watch(reported)
    weakref.finalize(owner, _watches.pop, number, None)
    return number


def reported(number: int) -> int:
    return _watches[number].reported


def restart(number: int, count: int) -> None:
    """The count was set to this value, which is no news."""
    known = _watches[number]
    known.reported = count
    if known.copy is not None:
        known.copy.zero_()


def report(number: int, mode: str, count: int) -> None:
    known = _watches.get(number) or _watches.setdefault(number, _Watch())
    if count <= known.reported:
        return
    found = f"{count - known.reported} of the indices and offsets were out of bounds"
    known.reported = count
    if mode == "fatal":
        raise IndexError(f"{found}; no batch that holds one is trained on")
    warnings.warn(f"{found}; row 0 stood in for such indices, and offsets were clamped", BoundsWarning, stacklevel=2)


def before_call(number: int, mode: str) -> None:
    """Report what has reached the host by now."""
    known = _watches.get(number)
    if known and known.copy is not None:
        report(number, mode, ctypes.c_int64.from_address(known.copy.data_ptr()).value)  # `int` takes microseconds


def after_call(number: int, mode: str, faults: Tensor) -> None:
    if not faults.is_cuda:
        report(number, mode, int(faults))
        return
    known = _watches.get(number) or _watches.setdefault(number, _Watch())
    if known.copy is None:
        with torch.inference_mode(False):
            known.copy = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=True)
    if mode == "fatal" or known.calls % CALLS_PER_WARNING_COPY == 0:
        known.copy.copy_(faults, non_blocking=True)
    known.calls += 1
