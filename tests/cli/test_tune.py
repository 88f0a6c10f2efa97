"""`halfwide tune`. Times are made up here, so that the tests are about its decisions."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide import hardware, saved_trace
from halfwide.bench import search
from halfwide.bench.gemm import tuning
from halfwide.dispatch import plans, tables
from halfwide.gemm import blas
from halfwide.gemm.records import tuning_key
from halfwide.gemm.routes import MM
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from tests.support.checks import check_case, rand, runs_on
from tests.support.commands import forcing_backend, run, run_json
from tests.support.tuning import pretend

SAMPLE = Path(__file__).parents[1] / "data" / "trace-v1.json"
CPU = torch.device("cpu")
NARROW = Case(5, 24, 32, out_dtype=torch.bfloat16)  # on a CPU both widen and blas take it


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "default_device", lambda: CPU)


@pytest.mark.parametrize(("blas_time", "route"), [(0.5, "blas"), (0.99, "widen"), (2.0, "widen")])
def test_a_version_1_trace_is_tuned_and_later_calls_follow(blas_time, route, monkeypatch):
    pretend(monkeypatch, lambda candidate: blas_time if candidate.route == "blas" else 1.0)
    report = run_json("tune", "--trace", SAMPLE)
    assert [row["key"] for row in report["problems"]] == [
        "8x24x32 bfloat16->bfloat16 rows,columns,rows",
        "8x24x32 float16->float32 rows,columns,rows bias=float32 capped precise",
    ]
    plans.cache.clear()
    check_case(NARROW, "cpu", route)
    assert "Beat the rule on" in run("tune", "--trace", SAMPLE).stdout


def test_a_fast_wrong_route_is_rejected(monkeypatch):
    pretend(monkeypatch, lambda candidate: 0.1 if candidate.route == "blas" else 1.0)
    monkeypatch.setattr(blas, "stays_narrow", lambda problem: True)
    stock_addmm = torch.addmm
    monkeypatch.setattr(
        torch, "addmm", lambda *args, **kwargs: stock_addmm(*args, **kwargs).mul_(1 + (args[1].dtype == torch.bfloat16))
    )
    finding = search.search("mm", cases.problem(NARROW, hardware.CPU, CPU))
    assert finding.best.route == "widen"
    assert "wrong result" in finding.rejected[search.Candidate("blas", None)]


@pytest.mark.interpreter
@pytest.mark.parametrize("bits_differ", [False, True])
def test_a_tile_is_chosen_only_if_it_keeps_a_rows_bits(bits_differ, monkeypatch):
    route = MM.routes["triton"]

    def build(problem, config):
        launch = route.build(problem, replace(config, block_m=16, block_n=64, block_k=64))
        return lambda *args: launch(*args).mul_(1 + 2e-7 * (bits_differ and config.block_n == 32))

    monkeypatch.setitem(MM.routes, "triton", replace(route, build=build))
    pretend(monkeypatch, lambda candidate: candidate.config.block_n if candidate.route == "triton" else 0.1)
    problem = cases.problem(Case(4, 64, 128, batch_invariant=True), hardware.from_target("gfx1100"), CPU)
    finding = search.search("mm", problem)
    assert (finding.best.route, finding.best.config.block_n) == ("triton", 64 if bits_differ else 32)
    assert any("batch_invariant" in reason for reason in finding.rejected.values()) == bits_differ


def test_a_forced_backend_does_not_change_the_table(tmp_path, monkeypatch):
    """An H100 whose launchers compute on the CPU, and on which the sm90 tiles of 64 rows are fastest."""
    card = hardware.from_target("sm_90")
    widen, triton = MM.routes["widen"], MM.routes["triton"]

    def build(problem, config):
        return widen.build(problem, widen.configure(problem))

    stand_in = replace(triton, refuse=lambda problem: None, probe=lambda problem: None, build=build)
    monkeypatch.setitem(MM.routes, "triton", stand_in)
    pretend(monkeypatch, lambda candidate: 1.0 if str(candidate).startswith("triton: sm90 64x") else 2.0)
    problems = search.distinct([("mm", cases.problem(Case(8, 64, 128, precise=True), card, CPU))])
    search.tune(problems, tmp_path / "free.json")
    with forcing_backend("portable"):
        (row,) = search.tune(problems, tmp_path / "forced.json")["problems"]
    assert row["best"].startswith("triton: sm90")
    assert tables.read(tmp_path / "forced.json", card) == tables.read(tmp_path / "free.json", card)


def test_tuning_the_workloads_with_real_times(tmp_path):
    report = run_json("tune", "gemms", "--save", tmp_path / "new" / "mine.json")
    entries = tables.read(tmp_path / "new" / "mine.json", hardware.CPU)["mm"]
    assert set(entries) == {row["key"] for row in report["problems"]}
    assert len(entries) == 4


def test_a_saved_trace_gives_back_its_problems(tmp_path):
    with runs_on("widen") as calls:
        for case in cases.CASES:
            cases.run(case, cases.make(case, "cpu"))
        for _ in range(2):
            hw.linear(rand(3, 8), rand(5, 8))
    hw.save_trace(calls, tmp_path / "trace.json")
    loaded = [problem for _, problem in saved_trace.load_problems(tmp_path / "trace.json", CPU)]
    assert list(map(tuning_key, loaded)) == [tuning_key(call.problem) for call in (calls[-1], *calls[:-2])]
    assert not any(search.search("mm", problem).rejected for problem in loaded[:20])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"calls"', '"call"', '"calls" must be a list'),
        ('"rows": 5', '"rows": "5"', "call 1: rows must be a whole number, got '5'"),
        ('"rows": 32', '"rows": 31', "call 1: the shapes of a, b and out do not make a GEMM"),
        ('"float16"', '"int8"', "call 2: dtype 'int8'"),
        ('"capped"', '"caped"', "call 1 lacks 'capped'"),
        ('"precise": true', '"precise": "no"', "call 2: precise must be true or false"),
        ('"mm"', '"conv"', "has no op 'conv'"),
    ],
)
def test_a_damaged_trace_is_refused(old, new, cause, tmp_path):
    (tmp_path / "trace.json").write_text(SAMPLE.read_text().replace(old, new))
    assert cause in run("tune", "--trace", tmp_path / "trace.json", status=2).stderr
    assert not tables.user_path(hardware.CPU).exists()


@pytest.mark.parametrize("text", ["{broken", json.dumps({"format": "halfwide-tuning", "version": 2})])
def test_a_table_that_cannot_be_read_is_never_overwritten(text, tmp_path):
    (tmp_path / "table.json").write_text(text)
    assert "left as it is" in run("tune", "--trace", SAMPLE, "--save", tmp_path / "table.json", status=2).stderr
    assert (tmp_path / "table.json").read_text() == text


@pytest.mark.parametrize("rows", [2**40, 2**62])
def test_a_shape_too_large_for_memory_is_skipped(rows, tmp_path, monkeypatch):
    pretend(monkeypatch, lambda candidate: 1.0)
    trace = json.loads(SAMPLE.read_text())
    for name in ("a", "out"):
        trace["calls"][0]["problem"][name]["rows"] = rows
    (tmp_path / "huge.json").write_text(json.dumps(trace))
    result = run("tune", "--trace", tmp_path / "huge.json")
    assert f"Skipped mm {rows}x24x32" in result.stderr
    assert "of 1 problems; 1 did not fit in memory" in result.stdout


def test_a_shape_that_the_host_fails_to_allocate_is_skipped(monkeypatch):
    monkeypatch.setattr(tuning, "random_matrix", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    assert len(run_json("tune", "--trace", SAMPLE)["skipped"]) == 2
