import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from halfwide import hardware
from halfwide.bench import meters, timing
from tests.bench.fake_gpu import FALSE_EVENTS, GPU, FakeGpu

TIMERS = timing.device_microseconds, timing.sustained_microseconds, timing.queued_microseconds


def test_variants_take_turns_in_both_orders():
    order = []
    timing.device_microseconds({name: lambda name=name: order.append(name) for name in "ab"}, torch.device("cpu"))
    assert "".join(order).endswith("abbaabba")


# The published figures rest on these sequences.


def cold(names):
    return ["flush"] * 50 + [step for name in names for step in ("flush", "flush", "event", name, "event")] + ["wait"]


def held(names, cycles=16_000_000):
    return [step for name in names for step in (f"hold {cycles}", "event", *[name] * 8, "event", "wait")]


@pytest.mark.parametrize(
    ("timer", "sequence"),
    [
        (timing.device_microseconds, cold("ab") + cold("abba" * 25)),
        (timing.sustained_microseconds, cold("ab") + cold([name for name in "abba" * 2 for _ in range(20)])),
        (timing.queued_microseconds, held("abba" * 3)),
    ],
)
def test_what_a_sound_nvidia_card_is_given(timer, sequence, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    times = timer({"a": gpu.kernel("a", 10, launch=40), "b": gpu.kernel("b", 300)}, GPU)
    assert times == pytest.approx({"a": 10, "b": 300})
    assert gpu.queued == ["a", "b", *sequence]


def test_an_nvidia_card_is_held_longer_until_a_slow_host_is_ahead(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    assert timing.queued_microseconds({"a": gpu.kernel("a", 10, launch=12_000)}, GPU) == pytest.approx({"a": 10})
    assert gpu.queued == ["a", *[step for doublings in range(5) for step in held("a", 16_000_000 << doublings)] * 6]


@pytest.mark.parametrize("timer", TIMERS)
def test_a_sound_amd_card_is_timed_by_its_events(timer, monkeypatch):
    gpu = FakeGpu(monkeypatch, rocm=True, hertz=1e8)
    assert timer({"a": gpu.kernel("a", 10, launch=40)}, GPU) == pytest.approx({"a": 10})


# Events that lie


@pytest.mark.parametrize("fault", FALSE_EVENTS)
@pytest.mark.parametrize("timer", TIMERS)
def test_false_events_give_way_to_the_hosts_clock(timer, fault, monkeypatch):
    gpu = FakeGpu(monkeypatch, rocm=True, events=FALSE_EVENTS[fault])
    with mock.patch.object(timing.log, "warning") as warning:
        times = timer({"a": gpu.kernel("a", 30), "b": gpu.kernel("b", 33)}, GPU)
        assert timing.once_microseconds(gpu.kernel("c", 500), GPU) == pytest.approx(500, rel=0.01)
    assert times == pytest.approx({"a": 30, "b": 33}, rel=0.01)
    assert timing.kernel_microseconds(gpu.kernel("c", 500), GPU) == math.inf
    warning.assert_called_once()


@pytest.mark.parametrize("rocm", [False, True])
@pytest.mark.parametrize("timer", TIMERS)
def test_one_false_reading_discards_those_beside_it(timer, rocm, monkeypatch):
    last_sound = 5 + rocm * timing._PROBED_KERNELS
    gpu = FakeGpu(monkeypatch, rocm, events=lambda true, reading: true / 10 if reading != last_sound + 1 else 0.0)
    times = timer({"a": gpu.kernel("a", 30), "b": gpu.kernel("b", 33)}, GPU)
    assert times == pytest.approx({"a": 30, "b": 33}, rel=0.01)


@pytest.mark.parametrize(("total", "expected"), [(80.0, 10.0), (0.0, math.inf), (-80.0, math.inf)])
def test_a_profile_with_no_positive_time_is_not_believed(total, expected, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    timing.torch.profiler = mock.MagicMock()
    profile = timing.torch.profiler.profile.return_value.__enter__.return_value
    profile.key_averages.return_value = [SimpleNamespace(device_time_total=total)]
    assert timing.kernel_microseconds(gpu.kernel("a", 10), GPU) == expected


# Windows resets a GPU that is held for 2 s.


@pytest.mark.parametrize(("rocm", "hertz"), [(True, 1e5), (True, 2.5e7), (True, 1e8), (True, 3e9), (False, 1e8)])
def test_no_hold_nears_the_watchdog(rocm, hertz, monkeypatch):
    gpu = FakeGpu(monkeypatch, rocm, hertz)
    timing.queued_microseconds({"waits for the device": lambda: gpu.synchronize(GPU)}, GPU)
    assert 0.05 < max(gpu.holds) < 0.5


def test_nor_does_one_after_the_clock_has_dropped(monkeypatch):
    gpu = FakeGpu(monkeypatch, rocm=True, hertz=3e9)
    timing.queued_microseconds({"a": gpu.kernel("a", 10)}, GPU)
    gpu.hertz = 1e8
    timing.queued_microseconds({"waits for the device": lambda: gpu.synchronize(GPU)}, GPU)
    assert max(gpu.holds) < 0.5


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *((target, torch.float16) for target in ("gfx906", "gfx1010", "gfx1030", "sm_75")),
        *((target, torch.bfloat16) for target in ("gfx90a", "gfx942", "gfx1100", "gfx1201", "sm_90")),
    ],
)
def test_the_ceiling_is_timed_in_a_type_that_the_card_multiplies_fast(target, dtype, monkeypatch):
    randn, types = torch.randn, []

    def timer(variants, device):
        types.append(variants["matrix"]().dtype)
        return dict.fromkeys(variants, 1.0)

    monkeypatch.setattr(torch, "randn", lambda *shape, device, dtype=None: randn(*shape, device="meta", dtype=dtype))
    monkeypatch.setattr(torch.version, "hip", "7.2" if target.startswith("gfx") else None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: target != "sm_75")
    monkeypatch.setattr(hardware, "from_device", lambda device: hardware.from_target(target))
    monkeypatch.setattr(timing, "device_microseconds", timer)
    meters.ceilings(GPU, small=True)
    assert types == [dtype]
