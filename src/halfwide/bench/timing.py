"""Timing the variants of one call fairly. Times are in microseconds.

A GPU is timed by its events. Some HIP runtimes give zero or negative times for short kernels, and their positive times
are then no better. So after one such reading, this process times that GPU by the host's clock alone.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from halfwide import _compat
from halfwide.bench.progress import log

Name = TypeVar("Name")
Run = Callable[[], object]
Variants = Mapping[Name, Run]

_FLUSH_BYTES = 256 * 2**20  # more than any card's last-level cache
_QUEUED_CALLS = 8
_HELD_CYCLES = 16_000_000  # for which the device first sleeps while the host queues calls
_HELD_MICROSECONDS = 8000  # about how long that is on an H100
_LONG_HOLD_SECONDS = 0.25  # a hold that may have lasted this long is not doubled: Windows resets a GPU after 2 s
_PROBED_KERNELS = 128
_TURN_MICROSECONDS, _MOST_IN_HALF_A_TURN = 300_000, 10  # of `sustained_microseconds`
_HOST_RUN_MICROSECONDS = 10_000  # long enough to dwarf the cost of waiting for the device

_false_events: set[torch.device] = set()  # the GPUs whose events have given an impossible time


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


def _cold_by_events(calls: list[Run], device: torch.device) -> list[float]:
    """With L2 flushed before each call."""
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


def has_false_events(device: torch.device) -> bool:
    """Whether this GPU's events have given an impossible time, so that the host's clock has taken over."""
    return device in _false_events


def _are_possible(event_times: list[float], device: torch.device) -> bool:
    """If one is not, the device's events are never used again."""
    if all(0 < spent < math.inf for spent in event_times):
        return True
    _false_events.add(device)
    log.warning(
        "This GPU's events gave an impossible time, so the host's clock is used from here on. "
        "Calls run back to back with warm caches, and a short one shows the time that it takes to launch."
    )
    return False


@functools.cache
def _probe_events(device: torch.device) -> None:
    """Short kernels show the fault soonest. Find it before a false time that happens to be positive is believed."""
    word = torch.zeros(1, device=device)
    _are_possible(_cold_by_events([word.zero_] * _PROBED_KERNELS, device), device)


def _uses_events(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.version.hip:
        _probe_events(device)
    return not has_false_events(device)


def _back_to_back(call: Run, device: torch.device) -> float:
    """By the host's clock. That is the device's time or the host's, whichever is longer."""
    repeats = 1
    while (spent := wall_microseconds(call, device, repeats)) * repeats < _HOST_RUN_MICROSECONDS:
        repeats *= 4
    return spent


def _time_each(calls: list[Run], device: torch.device) -> list[float]:
    if device.type != "cuda":
        return [_on_host(call) for call in calls]
    if _uses_events(device) and _are_possible(times := _cold_by_events(calls, device), device):
        return times
    return [_back_to_back(call, device) for call in calls]


def device_microseconds(variants: Variants[Name], device: torch.device, seconds: float = 0.2) -> dict[Name, float]:
    """Each variant's median time, over about `seconds` in all. On a GPU each call starts with a cold L2."""
    _warm_up(variants)
    one_round = sum(_time_each(list(variants.values()), device))
    if has_false_events(device):
        one_round = max(one_round, len(variants) * _HOST_RUN_MICROSECONDS)
    order = _turns(variants, 2 * max(3, min(25, int(seconds * 5e5 / one_round))))
    return _medians(order, _time_each([variants[name] for name in order], device))


def once_microseconds(call: Run, device: torch.device) -> float:
    """For a call that is warm already, and so long that one run will do."""
    return _time_each([call], device)[0]


def sustained_microseconds(variants: Variants[Name], device: torch.device) -> dict[Name, float]:
    """For calls so long that the card's power limit sets their pace.

    A variant that draws less power would give the next a head start. So a turn is a long run of calls, whose first
    half doesn't count.
    """
    if device.type != "cuda":
        return device_microseconds(variants, device)
    _warm_up(variants)
    once = dict(zip(variants, _time_each(list(variants.values()), device), strict=True))
    halves = {name: max(2, min(_MOST_IN_HALF_A_TURN, round(_TURN_MICROSECONDS / 2 / once[name]))) for name in variants}
    calls = [(name, counts) for name in _turns(variants, 4) for counts in (False, True) for _ in range(halves[name])]
    times = _time_each([variants[name] for name, _ in calls], device)
    counted = [(name, spent) for (name, counts), spent in zip(calls, times, strict=True) if counts]
    return _medians([name for name, _ in counted], [spent for _, spent in counted])


@functools.cache
def _first_hold_cycles(device: torch.device) -> int:
    """What a cycle is differs among AMD's cards: on gfx11 it is a tick of a 100 MHz clock. So there it is measured."""
    if not torch.version.hip:
        return _HELD_CYCLES
    cycles = 1000
    while cycles < _HELD_CYCLES:
        hold = functools.partial(_compat.spin_gpu, cycles)
        if min(wall_microseconds(hold, device, 1) for _ in range(3)) >= _HELD_MICROSECONDS:
            break
        cycles *= 2
    return cycles


def _queued(call: Run, device: torch.device, repeats: int) -> float:
    """Hold the device until the host has queued every call, however slow the host is."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    cycles = _first_hold_cycles(device)
    for _ in range(5):  # a call that waits for the device can never be queued ahead
        began = time.perf_counter()
        _compat.spin_gpu(cycles)
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        was_ahead = not start.query()
        queueing_seconds = time.perf_counter() - began
        torch.cuda.synchronize(device)
        if was_ahead:
            break
        if queueing_seconds < _LONG_HOLD_SECONDS:  # the hold ended first, so it was shorter still
            cycles *= 2
    return float(start.elapsed_time(end)) * 1e3 / repeats


def queued_microseconds(
    variants: Variants[Name], device: torch.device, repeats: int = _QUEUED_CALLS
) -> dict[Name, float]:
    """Each variant's median device time, for calls of many kernels. The gaps between its kernels count."""
    _warm_up(variants)
    order = _turns(variants, 6 if device.type == "cuda" else 2)
    calls = [variants[name] for name in order]
    if _uses_events(device) and _are_possible(times := [_queued(call, device, repeats) for call in calls], device):
        return _medians(order, times)
    return _medians(order, _time_each(calls, device))


def kernel_microseconds(call: Run, device: torch.device) -> float:
    """The time of a call's kernels added up, without the gaps between them. It is infinite if it can't be had."""
    if has_false_events(device):  # the profiler reads the same timestamps
        return math.inf
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(_QUEUED_CALLS):
            call()
        torch.cuda.synchronize(device)
    total: float = sum(event.device_time_total for event in profile.key_averages())
    return total / _QUEUED_CALLS if total > 0 else math.inf  # where profiling is not allowed, it sees no kernel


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
