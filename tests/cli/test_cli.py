import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.embedding import variations, workloads
from tests.support.commands import forcing_backend, run, run_json

SAVED_HEAD = Path(__file__).parents[1] / "data" / "head-v1.pt"


def assert_halfwide_is_100x_closer(report):
    variants = {row["way"]: row for row in report["ways"]}
    assert variants["halfwide"]["max_logprob_error"] * 100 < variants["16-bit logits"]["max_logprob_error"]
    assert variants["halfwide"]["greedy_tokens_changed"] == 0
    assert variants["halfwide"]["route"] in ("widen", "triton", "blas")


def test_demo():
    assert_halfwide_is_100x_closer(run_json("demo"))


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.stress
def test_demo_on_a_checkpoint_and_from_its_saved_head(tmp_path):
    first = run_json("demo", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--save", tmp_path / "head.pt")
    again = run_json("demo", "--load", tmp_path / "head.pt")
    assert_halfwide_is_100x_closer(first)
    assert first["shape"] == [49152, 576]
    assert again["ways"][-1]["max_logprob_error"] == first["ways"][-1]["max_logprob_error"]


def test_a_version_1_head_still_loads():
    report = run_json("demo", "--load", SAVED_HEAD)
    assert (report["tokens"], report["shape"]) == (4, [32, 16])
    assert_halfwide_is_100x_closer(report)
    assert "halfwide took the" in run("demo", "--load", SAVED_HEAD).stdout


def test_doctor():
    report = run_json("doctor")
    states = {(state["op"], state["route"], state["dtype"]): state["refusal"] for state in report["routes"]}
    assert report["versions"]["torch"] == torch.__version__
    assert (len(states), states["mm", "widen", "bfloat16"]) == (34, None)
    assert torch.cuda.is_available() or "GPU" in states["mm", "triton", "float16"]
    assert "Typical calls" in run("doctor").stdout


def test_doctor_on_embeddings():
    report, on_gpu = run_json("doctor"), torch.cuda.is_available()
    states = {(row["route"], row["dtype"]): row["refusal"] for row in report["routes"] if row["op"] == "embedding"}
    assert states["torch", "float8_e4m3fn"] is None
    assert "not torch.float8_e4m3fn" in states["triton", "float8_e4m3fn"]
    assert states["triton", "bfloat16"] is None if on_gpu else "GPU" in states["triton", "bfloat16"]
    routes = {call["call"]: call["route"] for call in report["typical_calls"]}
    assert routes["embedding bags"] == ("triton" if on_gpu else "torch")


@pytest.mark.parametrize("op", ["grouped_mm", "grouped_wgrad"])
def test_doctor_on_experts(op):
    report, on_gpu = run_json("doctor"), torch.cuda.is_available()
    states = {(row["route"], row["dtype"]): row["refusal"] for row in report["routes"] if row["op"] == op}
    assert states["torch", "float16"] is None
    assert states["triton", "bfloat16"] is None if on_gpu else "GPU" in states["triton", "bfloat16"]
    routes = [call["route"] for call in report["typical_calls"] if call["call"].startswith("experts")]
    assert routes == ["triton" if on_gpu else "torch"] * 2


def test_doctor_on_logprobs():
    report, on_gpu = run_json("doctor"), torch.cuda.is_available()
    states = {(row["route"], row["dtype"]): row["refusal"] for row in report["routes"] if row["op"] == "logprobs"}
    assert states["torch", "float16"] is None
    assert states["triton", "bfloat16"] is None if on_gpu else "GPU" in states["triton", "bfloat16"]
    routes = {call["call"]: call["route"] for call in report["typical_calls"]}
    assert routes["log-probs"] == ("triton" if on_gpu else "torch")


def test_explain():
    report = run_json("explain", 8192, 32, 2560, "--target", "gfx1030", "--dtype", "float16")
    assert report["route"] == "blas"
    assert "below 64" in report["refused"]["widen"]
    assert "route   widen" in run("explain", 8192, 320, 2560, "--target", "gfx1030").stdout
    assert (report["backend"], report["other_backends"]) == (None, {})


ON_AN_H100 = "explain", "4096", "4096", "4096", "--batch-invariant", "--target", "sm_90"


def test_explain_names_the_backend_and_says_why_not_the_others():
    report = run_json(*ON_AN_H100)
    assert (report["backend"], list(report["other_backends"])) == ("sm90", ["portable"])
    assert "backend sm90" in run(*ON_AN_H100).stdout
    with forcing_backend("sm90"):
        assert "forced to the sm90 backend" in run(*ON_AN_H100[:-1], "gfx942", status=2).stderr


@pytest.mark.stress
def test_explain_follows_the_backend_variable():
    command = [sys.executable, "-m", "halfwide", *ON_AN_H100, "--json"]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"HALFWIDE_BACKEND": "portable"}))
    assert report["backend"] == "portable"
    assert "HALFWIDE_BACKEND" in report["other_backends"]["sm90"]


@pytest.mark.usefixtures("instant_timing")
def test_reports_record_a_forced_backend(tmp_path):
    with forcing_backend("portable"):
        assert "HALFWIDE_BACKEND=portable" in run("doctor").stdout
        for arguments in (["doctor"], ["bench", "gemms", "--small", "--save", tmp_path / "run.json"]):
            assert run_json(*arguments)["environment"]["HALFWIDE_BACKEND"] == "portable"


@pytest.fixture
def instant_timing(monkeypatch):
    stock = timing.device_microseconds
    monkeypatch.setattr(timing, "device_microseconds", lambda variants, device, seconds=0: stock(variants, device, 0))


@pytest.mark.usefixtures("instant_timing")
def test_bench_saves_its_report_and_a_plot(tmp_path):
    printed = run("bench", "gemms", "invariant-gemms", "--small", "--save", tmp_path / "run.json").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    assert list(report["suites"]) == ["gemms", "invariant-gemms"]
    assert all(row["right"] for suite in report["suites"].values() for row in suite["rows"])
    assert "Large GEMMs" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("instant_timing")
def test_bench_fails_on_a_wrong_result(tmp_path, monkeypatch):
    linear = hw.linear
    monkeypatch.setattr(hw, "linear", lambda *args, **kwargs: linear(*args, **kwargs).bfloat16().float())
    assert "WRONG" in run("bench", "gemms", "--small", "--save", tmp_path / "run.json", status=1).stdout


def test_bench_checks_and_times_embedding_bags(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "WORKLOADS", {"small batch": workloads.WORKLOADS["small batch"]})
    printed = run("bench", "bags", "--small", "--save", tmp_path / "run.json").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    (row,) = report["bags"]["rows"]
    assert row["right"]
    assert [call["op"] for call in row["calls"]] == ["embedding_forward", "embedding_update"]
    assert len(report["bags"]["growth"]) == 4
    assert not report["suites"]
    assert "a training step" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr("halfwide.embedding.reference.bags.update", lambda *args: None)
    assert "WRONG" in run("bench", "bags", "--small", "--save", tmp_path / "run.json", status=1).stdout


def test_bench_checks_each_variation_of_a_step(tmp_path, monkeypatch):
    chosen = {name: variations.VARIATIONS[name] for name in ("per-sample weights, trained", "unpooled")}
    monkeypatch.setattr(variations, "VARIATIONS", chosen)
    monkeypatch.setattr("halfwide.bench.timing.queued_microseconds", lambda runs, device: dict.fromkeys(runs, 1.0))
    assert "WRONG" not in run("bench", "variations", "--small", "--save", tmp_path / "run.json").stdout
    monkeypatch.setattr("halfwide.embedding.reference.bags.update", lambda *args: None)
    assert run("bench", "variations", "--small", "--save", tmp_path / "run.json", status=1).stdout.count("WRONG") == 2


def test_bench_checks_and_times_tables_in_host_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "HOSTED", replace(workloads.HOSTED, widths=(8, 8)))
    printed = run("bench", "cache", "--small", "--save", tmp_path / "run.json").stdout
    lru, lfu, pipelined, direct = json.loads((tmp_path / "run.json").read_text())["cache"]["rows"]
    assert [row["right"] for row in (lru, lfu, pipelined, direct)] == [True] * 4
    assert "embedding_prefetch" in [call["op"] for call in lru["calls"]]
    assert 0.2 < lru["caches"]["halfwide"]["hit_rate"] < lfu["caches"]["halfwide"]["hit_rate"] < 0.9
    assert "hit rate" in printed

    monkeypatch.setattr("halfwide.embedding.host.reference._write_back", lambda *args: None)
    assert "WRONG" in run("bench", "cache", "--small", "--save", tmp_path / "run.json", status=1).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", 1, 1, 1, "--target", "h100"], "target must look like"),
        (["bench", "nonsense"], "no suite is named 'nonsense'"),
        (["bench", "--save", "missing/run.json"], "a folder that can be written"),
        (["check", "--report", "missing/report.md"], "a folder that can be written"),
        (["demo", "--load", "missing.pt"], "missing.pt"),
        (["demo", "--load", __file__], "is not a file that"),
        (["demo", "--save", __file__], "needs a new file"),
        (["demo", "--model", "a", "--load", "b"], "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in run(*arguments, status=2).stderr
