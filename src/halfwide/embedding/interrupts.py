"""Holding back Ctrl-C while a write of several launches is half done."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# What stops a job, or tells it to save. A handler runs between any two lines of Python, and may raise or read a table.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_NOTHING_TO_HOLD = contextlib.nullcontext()

_holding = False
_main_thread = threading.main_thread().ident


def _follow_fork() -> None:
    """The thread that forked is the child's main one."""
    global _main_thread
    _main_thread = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_follow_fork)


@contextlib.contextmanager
def _handlers_held() -> Iterator[None]:
    global _holding
    handlers: dict[int, Any] = {number: own for number in _SIGNALS if callable(own := signal.getsignal(number))}
    arrived: dict[int, FrameType | None] = {}

    def note(number: int, frame: FrameType | None) -> None:
        if _holding:
            arrived[number] = frame
        else:  # a second signal cut the restoring short
            handlers[number](number, frame)

    try:
        _holding = True
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        _holding = False
        with contextlib.ExitStack() as deliveries:  # each handler runs, even if another raises
            for number, frame in reversed(arrived.items()):
                deliveries.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def may_be_interrupted() -> bool:
    """Only the main thread ever runs a handler. A GPU's backward pass has a thread of its own."""
    return not _holding and threading.get_ident() == _main_thread


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Python's signal handlers run when the block has ended."""
    return _handlers_held() if may_be_interrupted() else _NOTHING_TO_HOLD
