"""A GPU with one stream, in simulated time, in place of the parts of `torch.cuda` that the timers use."""

import itertools
from types import SimpleNamespace

import torch

from halfwide import _compat
from halfwide.bench import timing

GPU = torch.device("cuda", 0)
FLUSH_MICROSECONDS = 90
WAIT_MICROSECONDS = 20  # for the host to learn that the device is idle

# What a runtime makes of the true milliseconds between two events, given the number of the reading.
FALSE_EVENTS = {
    "zero": lambda true, reading: 0.0,
    "negative": lambda true, reading: true - 1.78,
    "not a number": lambda true, reading: float("nan"),
    "mostly positive": lambda true, reading: -0.003 if reading % 100 == 99 else 1e-3 / true,
}


class FakeGpu:
    def __init__(self, monkeypatch, rocm=False, hertz=1.98e9, events=lambda true, reading: true):
        self.hertz = hertz
        self.now = 0.0  # the host's clock, in microseconds
        self.idle_at = 0.0
        self.queued = []  # what the stream was given, and the host's waits
        self.holds = []  # in seconds
        readings = itertools.count()
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                self.reached_at = None

            def record(self):
                gpu.run("event", 0, launch=0)
                self.reached_at = gpu.idle_at

            def query(self):
                return self.reached_at <= gpu.now

            def elapsed_time(self, end):
                assert end.query()
                return events((end.reached_at - self.reached_at) / 1e3, next(readings))

        cuda = SimpleNamespace(Event=Event, synchronize=self.synchronize)
        fake_torch = SimpleNamespace(
            cuda=cuda,
            get_device_module=lambda device: cuda,
            version=SimpleNamespace(hip="7.2" if rocm else None),
            int32=torch.int32,
            empty=lambda *args, **kwargs: SimpleNamespace(zero_=self.kernel("flush", FLUSH_MICROSECONDS)),
            zeros=lambda *args, **kwargs: SimpleNamespace(zero_=self.kernel("fill", 2)),
        )
        monkeypatch.setattr(timing, "torch", fake_torch)
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now / 1e6))
        monkeypatch.setattr(_compat, "spin_gpu", self.spin)
        monkeypatch.setattr(timing, "_false_events", set())
        timing._probe_events.cache_clear()
        timing._first_hold_cycles.cache_clear()

    def run(self, name, microseconds, launch=5):
        self.queued.append(name)
        self.now += launch
        self.idle_at = max(self.idle_at, self.now) + microseconds

    def kernel(self, name, microseconds, launch=5):
        """A call that keeps the host for `launch` microseconds, and the device for `microseconds`."""
        return lambda: self.run(name, microseconds, launch)

    def spin(self, cycles):
        self.holds.append(cycles / self.hertz)
        self.run(f"hold {cycles}", cycles / self.hertz * 1e6)

    def synchronize(self, device):
        self.queued.append("wait")
        self.now = max(self.now, self.idle_at) + WAIT_MICROSECONDS
