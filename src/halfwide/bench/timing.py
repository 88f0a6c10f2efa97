"""Timing the variants of one call fairly. Times are in microseconds."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from halfwide import _compat

Name = TypeVar("Name")
Run = Callable[[], object]
Variants = Mapping[Name, Run]

_FLUSH_BYTES = 256 * 2**20  # more than any card's last-level cache
_QUEUED_CALLS = 8
_HELD_CYCLES = 16_000_000  # for which the device first sleeps while the host queues calls


def _warm_up(variants: Variants[Name]) -> None:
    """A first call compiles."""
    for call in variants.values():
        call()


def _turns(variants: Variants[Name], rounds: int) -> list[Name]:
    """Cards throttle, so variants take turns, in both orders."""
    names = list(variants)
    return [name for index in range(rounds) for name in (names[::-1] if index % 2 else names)]


def _medians(order: list[Name], times: list[float]) -> dict[Name, float]:
    return {
        name: statistics.median(spent for turn, spent in zip(order, times, strict=True) if turn == name)
        for name in dict.fromkeys(order)
    }


def _on_host(call: Run, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats * 1e6


def _time_each(calls: list[Run], device: torch.device) -> list[float]:
    """On a GPU, by events, with L2 flushed before each call."""
    if device.type != "cuda":
        return [_on_host(call) for call in calls]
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


def device_microseconds(variants: Variants[Name], device: torch.device, seconds: float = 0.2) -> dict[Name, float]:
    """Each variant's median time, over about `seconds` in all. On a GPU each call starts with a cold L2."""
    _warm_up(variants)
    one_round = sum(_time_each(list(variants.values()), device))
    order = _turns(variants, 2 * max(3, min(25, int(seconds * 5e5 / one_round))))
    return _medians(order, _time_each([variants[name] for name in order], device))


def once_microseconds(call: Run, device: torch.device) -> float:
    """For a call that is warm already, and so long that one run will do."""
    return _time_each([call], device)[0]


def sustained_microseconds(variants: Variants[Name], device: torch.device) -> dict[Name, float]:
    """For calls so long that the card's power limit sets their pace.

    A variant that draws less power would give the next a head start, so each turn is three calls in a row, of which
    the first doesn't count.
    """
    if device.type != "cuda":
        return device_microseconds(variants, device)
    _warm_up(variants)
    order = _turns(variants, 4)
    times = _time_each([variants[name] for name in order for _ in range(3)], device)
    return _medians(order * 2, times[1::3] + times[2::3])


def _queued(call: Run, device: torch.device, repeats: int) -> float:
    """Hold the device until the host has queued every call, however slow the host is."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for doublings in range(5):  # a call that waits for the device can never be queued ahead
        _compat.spin_gpu(_HELD_CYCLES << doublings)
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        was_ahead = not start.query()
        torch.cuda.synchronize(device)
        if was_ahead:
            break
    return float(start.elapsed_time(end)) * 1e3 / repeats


def queued_microseconds(
    variants: Variants[Name], device: torch.device, repeats: int = _QUEUED_CALLS
) -> dict[Name, float]:
    """Each variant's median device time, for calls of many kernels. The gaps between its kernels count."""
    _warm_up(variants)
    order = _turns(variants, 6 if device.type == "cuda" else 2)
    measure = functools.partial(_queued, device=device, repeats=repeats) if device.type == "cuda" else _on_host
    return _medians(order, [measure(variants[name]) for name in order])


def kernel_microseconds(call: Run, device: torch.device) -> float:
    """The time of a call's kernels added up, without the gaps between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(_QUEUED_CALLS):
            call()
        torch.cuda.synchronize(device)
    total: float = sum(event.device_time_total for event in profile.key_averages())
    return total / _QUEUED_CALLS or math.inf  # where profiling is not allowed, it sees no kernel


def wall_microseconds(call: Run, device: torch.device, repeats: int, waits: bool = True) -> float:
    """One call's share of a run of `repeats` from an idle device. With `waits` the run lasts until it is idle again."""
    wait = functools.partial(torch.get_device_module(device).synchronize, device)
    wait()
    return _on_host(call, repeats) + (_on_host(wait) / repeats if waits else 0)


def host_microseconds(
    variants: Variants[Name], device: torch.device, waits: bool = False, repeats: int = 100
) -> dict[Name, float]:
    """The median time that each variant keeps the host for. Runs are short, so that the launch queue never fills.

    With `waits` a run lasts until the device is done too.
    """
    _warm_up(variants)
    order = _turns(variants, 20)
    return _medians(order, [wall_microseconds(variants[name], device, repeats, waits) for name in order])
