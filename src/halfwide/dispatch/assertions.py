"""Assertions about values on an AMD GPU, reported without waiting for it.

On ROCm a failed device assertion is a bare `abort()`: the process ends, and the message is lost. So there a condition
is copied to a word of pinned host memory, in stream order, and later calls look at the words that have arrived. Until
one raises, the failed call's results are not finite, so nothing goes on with a plausible number.
"""

import atexit
import contextlib
import ctypes
import sys
import threading
from typing import NamedTuple

import torch
from torch import Tensor

DEFERRED = torch.version.hip is not None  # elsewhere callers use `_compat.assert_async`, which prints its message

_FAILED, _HELD, _ON_ITS_WAY = 0, 1, -1
_WORDS_PER_PAGE = 256


class _Word(NamedTuple):
    tensor: Tensor  # [1], int32
    on_host: ctypes.c_int32  # the same memory; `int(tensor)` takes microseconds


class _Assertion(NamedTuple):
    word: _Word
    message: str
    device: torch.device
    is_captured: bool  # each replay of a CUDA graph writes the word again, so it is never reused


pending: list[_Assertion] = []
_free_words: list[_Word] = []
_lock = threading.Lock()


def _take_word(is_pinned: bool) -> _Word:
    with _lock, torch.inference_mode(False):
        if not _free_words:
            page = torch.zeros(_WORDS_PER_PAGE, 1, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
            _free_words.extend(_Word(row, ctypes.c_int32.from_address(row.data_ptr())) for row in page.unbind())
        return _free_words.pop()


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def defer(holds: Tensor, message: str, spoiled: Tensor) -> None:
    """Assert a condition on the device. If it fails, a later `report` raises.

    Args:
        holds: One element, which is 1 or True if the condition holds, and otherwise 0 or False.
        message: What must hold.
        spoiled: A float tensor that the call's results follow from. If the condition fails, it turns infinite or NaN.

    Raises:
        ValueError: An earlier assertion has failed.
    """
    report()
    spoiled.div_(holds)
    is_captured = _is_capturing(holds)
    word = _take_word(is_pinned=holds.is_cuda)
    word.on_host.value = _HELD if is_captured else _ON_ITS_WAY
    if is_captured:  # a sound replay must not hide an earlier one that failed
        holds = holds * word.tensor.to(holds.device, non_blocking=True)
    word.tensor.copy_(holds.int(), non_blocking=True)
    with _lock:
        pending.append(_Assertion(word, message, holds.device, is_captured))


def report() -> None:
    """Raise a `ValueError` for the assertions whose failure has reached the host. Each is reported once."""
    messages = []
    with _lock:
        kept = []
        for assertion in pending:
            state = assertion.word.on_host.value
            if state == _FAILED:
                messages.append(assertion.message)
                assertion.word.on_host.value = _HELD
            if assertion.is_captured or state not in (_FAILED, _HELD):
                kept.append(assertion)
            else:
                _free_words.append(assertion.word)
        pending[:] = kept
    if messages:
        found = "; ".join(dict.fromkeys(messages))
        raise ValueError(f"{found}. The GPU found this in a recent call, whose results and gradients are not finite")


@atexit.register
def _report_at_exit() -> None:
    """A program's last call has no later one to report for it."""
    for device in {assertion.device for assertion in pending if assertion.device.type == "cuda"}:
        with contextlib.suppress(RuntimeError):  # the device may have been lost
            torch.cuda.synchronize(device)
    try:
        report()
    except ValueError as error:
        print(f"halfwide: {error}", file=sys.stderr)
