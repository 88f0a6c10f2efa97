"""`demo`, `tune` and `bench` on a GPU whose events give false times. The work is done on the CPU, in simulated time."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from halfwide import hardware
from halfwide.bench import search, timing
from halfwide.dispatch import tables
from halfwide.gemm.routes import MM
from halfwide.testing.gemm import cases
from tests.bench.fake_gpu import FALSE_EVENTS, GPU, FakeGpu
from tests.support.commands import run, run_json

CPU = torch.device("cpu")
SAVED_HEAD = Path(__file__).parents[1] / "data" / "head-v1.pt"
NARROW = cases.Case(5, 24, 32, out_dtype=torch.bfloat16)  # the rule gives it to widen, and blas takes it too


@pytest.fixture(params=FALSE_EVENTS)
def gpu(request, monkeypatch):
    monkeypatch.setattr(hardware, "default_device", lambda: CPU)

    def on_the_gpu(timer, *arguments, **keywords):
        return timer(*[GPU if argument == CPU else argument for argument in arguments], **keywords)

    for name in ("device_microseconds", "wall_microseconds", "has_false_events"):
        monkeypatch.setattr(timing, name, functools.partial(on_the_gpu, getattr(timing, name)))
    return FakeGpu(monkeypatch, rocm=True, events=FALSE_EVENTS[request.param])


@pytest.fixture
def _every_call_takes_500_us(gpu, monkeypatch):
    timer = timing.device_microseconds

    def time_stand_ins(variants, *arguments, **keywords):
        return timer({name: gpu.kernel(name, 500) for name in variants}, *arguments, **keywords)

    monkeypatch.setattr(timing, "device_microseconds", time_stand_ins)


@pytest.mark.usefixtures("_every_call_takes_500_us")
def test_demo_shows_true_times():
    for row in run_json("demo", "--load", SAVED_HEAD)["ways"]:
        assert row["microseconds"] == pytest.approx(500, rel=0.01)


@pytest.mark.usefixtures("_every_call_takes_500_us")
def test_bench_shows_true_times_and_names_its_clock(tmp_path, monkeypatch):
    monkeypatch.setattr("halfwide.bench.plot.draw", mock.Mock())
    assert "Timed by the host's clock" in run("bench", "gemms", "--save", tmp_path / "run.json").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["host_clock"] == ["gemms"]
    assert [row["microseconds"]["halfwide"] for row in report["suites"]["gemms"]["rows"]] == pytest.approx(
        [500] * 4, rel=0.01
    )


def tune(gpu, monkeypatch, path, **kernels):
    """Each route's call takes (microseconds on the device, microseconds to launch)."""
    for name, times in kernels.items():
        route = MM.routes[name]

        def build(problem, config, route=route, kernel=gpu.kernel(name, *times)):  # noqa: B008
            launch = route.build(problem, config)
            return lambda *arguments: kernel() or launch(*arguments)

        monkeypatch.setitem(MM.routes, name, replace(route, build=build))
    return search.tune(search.distinct([("mm", cases.problem(NARROW, hardware.CPU, CPU))]), path)


@pytest.mark.parametrize(("blas", "winner"), [(450, "blas"), (550, None)])
def test_tune_saves_the_true_winner(blas, winner, gpu, tmp_path, monkeypatch):
    (row,) = tune(gpu, monkeypatch, tmp_path / "table.json", widen=(500, 20), blas=(blas, 20))["problems"]
    assert row["host_clock"]
    assert tables.read(tmp_path / "table.json", hardware.CPU)["mm"][row["key"]]["route"] == winner


def test_tune_saves_nothing_for_a_route_that_is_only_quicker_to_launch(gpu, tmp_path, monkeypatch):
    report = tune(gpu, monkeypatch, tmp_path / "table.json", widen=(100, 800), blas=(300, 400))
    assert (len(report["untimed"]), report["problems"]) == (1, [])
    assert not (tmp_path / "table.json").exists()
