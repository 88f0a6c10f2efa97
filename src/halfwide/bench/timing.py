"""Timing rivals fairly."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Name = TypeVar("Name")
Rivals = Mapping[Name, Callable[[], object]]

_FLUSH_BYTES = 256 * 2**20  # more than any card's last-level cache
_QUEUED_CALLS = 8
_HELD_CYCLES = 16_000_000


def _turns(rivals: Rivals[Name], rounds: int) -> list[Name]:
    """Cards throttle, so rivals take turns, in both orders."""
    names = list(rivals)
    return [name for index in range(rounds) for name in (names[::-1] if index % 2 else names)]


def _medians(turns: list[Name], times: list[float]) -> dict[Name, float]:
    return {
        name: statistics.median(spent for turn, spent in zip(turns, times, strict=True) if turn == name)
        for name in dict.fromkeys(turns)
    }


def _on_host(call: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats * 1e6


def _on_gpu(calls: list[Callable[[], object]], device: torch.device) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
    for _ in range(50):  # let the host get ahead, so that its time stays out of the events
        flush.zero_()
    for call, (start, end) in zip(calls, events, strict=True):
        flush.zero_()
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def device_microseconds(rivals: Rivals[Name], device: torch.device, seconds: float = 0.2) -> dict[Name, float]:
    """Each rival's median time, over about `seconds` in all. On a GPU each call starts with a cold L2."""

    def measure(turns: list[Name]) -> list[float]:
        calls = [rivals[name] for name in turns]
        return _on_gpu(calls, device) if device.type == "cuda" else [_on_host(call) for call in calls]

    for call in rivals.values():
        call()  # compiles
    one_round = sum(measure(list(rivals)))
    turns = _turns(rivals, 2 * max(3, min(25, int(seconds * 5e5 / one_round))))
    return _medians(turns, measure(turns))


def once_microseconds(call: Callable[[], object], device: torch.device) -> float:
    """For a call that is warm already, and so long that one run will do."""
    return _on_gpu([call], device)[0] if device.type == "cuda" else _on_host(call)


def sustained_microseconds(rivals: Rivals[Name], device: torch.device) -> dict[Name, float]:
    """For calls so long that the card's power limit sets their pace. A lighter rival would leave the next a head
    start, so each turn is three calls in a row, of which the first doesn't count.
    """
    if device.type != "cuda":
        return device_microseconds(rivals, device)
    for call in rivals.values():
        call()
    turns = _turns(rivals, 4)
    times = _on_gpu([rivals[name] for name in turns for _ in range(3)], device)
    return _medians(turns * 2, times[1::3] + times[2::3])


def _queued(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Hold the device until the host has queued every call, however slow the host is."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for doublings in range(5):  # a call that waits for the device can never be queued ahead
        torch.cuda._sleep(_HELD_CYCLES << doublings)
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        was_ahead = not start.query()
        torch.cuda.synchronize(device)
        if was_ahead:
            break
    return float(start.elapsed_time(end)) * 1e3 / repeats


def queued_microseconds(rivals: Rivals[Name], device: torch.device, repeats: int = _QUEUED_CALLS) -> dict[Name, float]:
    """Each rival's median device time, for calls of many kernels. The gaps between its kernels count."""
    for call in rivals.values():
        call()
    turns = _turns(rivals, 6 if device.type == "cuda" else 2)
    measure = functools.partial(_queued, device=device, repeats=repeats) if device.type == "cuda" else _on_host
    return _medians(turns, [measure(rivals[name]) for name in turns])


def kernel_microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The time of a call's kernels added up, without the gaps between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(_QUEUED_CALLS):
            call()
        torch.cuda.synchronize(device)
    total: float = sum(event.device_time_total for event in profile.key_averages())
    return total / _QUEUED_CALLS or math.inf  # where profiling is not allowed, it sees no kernel


def host_microseconds(
    rivals: Rivals[Name], device: torch.device, waits: bool = False, repeats: int = 100
) -> dict[Name, float]:
    """The median time that each rival keeps the host for. Runs are short, so that the launch queue never fills.

    With `waits` a run lasts until the device is done too.
    """
    for call in rivals.values():
        call()
    turns, times = _turns(rivals, 20), []
    for name in turns:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        spent = _on_host(rivals[name], repeats)
        times.append(spent + (_on_host(lambda: torch.cuda.synchronize(device)) / repeats if waits else 0))
    return _medians(turns, times)
