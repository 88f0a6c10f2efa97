"""Running some of a call's launches in a second stream, beside the rest.

That work allocates nothing that outlives it, and touches only buffers of the call's own. They belong to the first
stream, so that one must wait for the work before they are freed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from halfwide.dispatch import recording
from halfwide.dispatch.buffers import recorders

PRIORITY = -1  # short kernels that follow each other should not each queue behind a long one's programs

# For each stream a second one, so that work beside one stream never waits for another, nor joins its graph's capture.
_second: dict[torch.Stream, torch.Stream] = {}


class Running(NamedTuple):
    stream: torch.Stream
    done: torch.Event


def start_beside(device: torch.device, work: Callable[[], object]) -> Running:
    """Launch `work` after all that is now in this GPU's current stream. The GPU must be the current one."""
    first = torch.accelerator.current_stream(device.index)
    second = _second.get(first) or _second.setdefault(first, torch.Stream(device, priority=PRIORITY))
    second.wait_stream(first)
    torch.accelerator.set_stream(second)
    try:
        work()
        return Running(second, second.record_event())
    except BaseException:
        first.wait_stream(second)
        raise
    finally:
        torch.accelerator.set_stream(first)


def wait_for(running: Running) -> None:
    """In the current stream."""
    torch.accelerator.current_stream(running.stream.device_index).wait_event(running.done)


def overlap(device: torch.device, beside: Callable[[], object], work: Callable[[], object]) -> None:
    """Launch both. What follows in the current stream waits for both. A recording gets a stage for each."""
    if recorders and (recorder := recording.current()):
        for own in (beside, work):
            recorder.next_stage()
            own()
    elif device.type != "cuda":
        beside()
        work()
    else:
        running = start_beside(device, beside)
        try:
            work()
        finally:
            wait_for(running)
