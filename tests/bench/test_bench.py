import json

import pytest

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.grouped import workloads
from halfwide.bench.shapes import measure as shapes
from tests.support.commands import run


@pytest.fixture(autouse=True)
def one_workload(monkeypatch):
    for table in ("TRAINING", "DECODING"):
        monkeypatch.setattr(workloads, table, dict([next(iter(getattr(workloads, table).items()))]))
    monkeypatch.setattr(timing, "device_microseconds", lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))


def test_every_gemm_of_the_experts_is_checked_and_reported(tmp_path):
    printed = run("bench", "experts", "--small", "--save", tmp_path / "run.json").stdout
    parts = json.loads((tmp_path / "run.json").read_text())["experts"]["parts"]
    assert list(parts) == ["accumulate", "forward", "dgrad", "wgrad", "decode"]
    assert all(row["right"] for part in parts.values() for row in part["rows"])
    assert "added into FP32" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_gradient_that_is_not_added_fails_the_run(tmp_path, monkeypatch):
    wgrad = hw.grouped_wgrad
    monkeypatch.setattr(hw, "grouped_wgrad", lambda *args, **kwargs: wgrad(*args, **kwargs | {"accumulate": False}))
    assert "WRONG" in run("bench", "experts", "--small", "--save", tmp_path / "run.json", status=1).stdout


def test_the_loss_is_checked_and_reported(tmp_path, monkeypatch):
    printed = run("bench", "logprobs", "--small", "--save", tmp_path / "run.json").stdout
    first, second = json.loads((tmp_path / "run.json").read_text())["logprobs"]["rows"]
    assert first["right"]
    assert second["right"]
    assert "halfwide, ten times the tokens" in first["ways"]
    assert "half the tokens ignored" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    logprobs = hw.logprobs
    monkeypatch.setattr(hw, "logprobs", lambda *args, **kwargs: logprobs(*args, **kwargs).bfloat16().float())
    assert "WRONG" in run("bench", "logprobs", "--small", "--save", tmp_path / "run.json", status=1).stdout


@pytest.mark.parametrize(
    ("family", "function"),
    [("mm", "logits"), ("logprobs", "logprobs"), ("grouped", "grouped_mm"), ("bags", None)],
)
def test_other_shapes_are_checked_and_set_beside_their_baselines(tmp_path, monkeypatch, family, function):
    whole = shapes.FAMILIES[family]
    monkeypatch.setattr(shapes, "FAMILIES", {family: whole._replace(shapes=dict([next(iter(whole.shapes.items()))]))})
    run("bench", "shapes", "--save", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["shapes"]["rows"]
    assert all(row["right"] and row["floor_microseconds"] > 0 for row in rows)
    assert family != "grouped" or "blas route" in rows[0]["microseconds"]

    owner, name = (hw, function) if function else (hw.nn.EmbeddingBags, "forward")
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: sound(*args, **kwargs) * 1.02)
    assert "WRONG" in run("bench", "shapes", "--save", tmp_path / "run.json", status=1).stdout


def test_the_loads_are_uneven():
    sizes = workloads.uneven_sizes(workloads.Workload(32, 32768, 64, 64))
    assert [expert for expert, size in enumerate(sizes) if not size] == [15, 31]
    assert max(sizes) > 5 * min(filter(None, sizes))
    assert sum(sizes) == pytest.approx(32768, rel=0.01)
