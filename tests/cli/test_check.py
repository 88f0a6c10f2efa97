"""`halfwide check` passes a sound library, and catches each kind of fault."""

import pytest
import torch

import halfwide as hw
from halfwide.embedding.reference import bags as reference
from halfwide.gemm import widen
from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.gemm import cases
from halfwide.testing.grouped import cases as expert_cases
from halfwide.testing.head import cases as logprob_cases
from halfwide.testing.moe import cases as layer_cases
from tests.support.commands import forcing_backend, run, run_json


@pytest.fixture(autouse=True)
def _small_cases_only(monkeypatch):
    monkeypatch.setattr(cases, "GPU_CASES", ())
    monkeypatch.setattr(bag_cases, "GPU_CASES", ())
    monkeypatch.setattr(expert_cases, "GPU_CASES", ())
    monkeypatch.setattr(expert_cases, "CASES", expert_cases.CASES[:13])  # tests/grouped runs them all
    monkeypatch.setattr(logprob_cases, "GPU_CASES", ())
    monkeypatch.setattr(logprob_cases, "CASES", logprob_cases.CASES[:2])  # and tests/head these
    monkeypatch.setattr(layer_cases, "GPU_CASES", ())
    monkeypatch.setattr(layer_cases, "CASES", ())


@pytest.fixture
def _gemms_only(monkeypatch):
    monkeypatch.setattr(bag_cases, "CASES", ())
    monkeypatch.setattr(expert_cases, "CASES", ())
    monkeypatch.setattr(logprob_cases, "CASES", ())


def test_a_sound_library_passes(tmp_path):
    report = run_json("check", "--report", tmp_path / "report.md")
    assert report["passed"]
    assert [row["status"] for row in report["outcomes"] if row["route"] == "widen"] == ["right"] * len(cases.CASES)
    bags = [row for row in report["outcomes"] if (row["op"], row["route"]) == ("embedding", "torch")]
    assert [(row["status"], row["error"] <= 1) for row in bags] == [("right", True)] * len(bag_cases.CASES)
    experts = [row for row in report["outcomes"] if row["op"] in expert_cases.OPS and row["route"] == "torch"]
    assert [row["status"] for row in experts] == ["right"] * len(expert_cases.CASES)
    assert {row["op"] for row in experts} == set(expert_cases.OPS)
    heads = [row["status"] for row in report["outcomes"] if (row["op"], row["route"]) == ("logprobs", "torch")]
    assert heads == ["right"] * len(logprob_cases.CASES)
    assert all(row["detail"] for row in report["outcomes"] if row["status"] == "refused")
    text = (tmp_path / "report.md").read_text()
    assert text.startswith("# halfwide check: passed")
    assert torch.__version__ in text
    assert f"| embedding | torch | {len(bag_cases.CASES)} | 0 | 0 | 0 | 0 |" in text


@pytest.mark.interpreter
@pytest.mark.usefixtures("_gemms_only")
@pytest.mark.parametrize(("backend", "status"), [("portable", "right"), ("sm90", "refused")])
def test_a_forced_backend_is_the_one_checked_and_the_report_says_so(backend, status, tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CASES", cases.CASES[:1])
    with forcing_backend(backend), hw.options(target="gfx1100"):
        report = run_json("check", "--report", tmp_path / "report.md")
    by_route = {row["route"]: row for row in report["outcomes"]}
    assert (by_route["triton"]["status"], by_route["widen"]["status"]) == (status, "right")
    assert by_route["triton"]["config"].startswith("portable") if status == "right" else by_route["triton"]["detail"]
    assert f"HALFWIDE_BACKEND: {backend}" in (tmp_path / "report.md").read_text()


def test_no_operand_is_a_denormal_that_a_sound_mi200_would_flush():
    b = cases.make(cases.Case(1, 64, 20000, torch.float16), "cpu").b
    assert b[b != 0].abs().min() >= torch.finfo(torch.float16).smallest_normal


def rounds(wide):
    wide.copy_(wide.bfloat16())


def writes_past_the_row(wide):
    if wide.stride(0) > wide.shape[1]:
        wide.as_strided((1,), (1,), wide.storage_offset() + wide.shape[1]).zero_()


def crashes(wide):
    raise RuntimeError("hipErrorIllegalAddress")


@pytest.mark.usefixtures("_gemms_only")
@pytest.mark.parametrize(
    ("fault", "finding"),
    [(rounds, "relative error"), (writes_past_the_row, "other than its output"), (crashes, "hipErrorIllegalAddress")],
)
def test_a_planted_fault_fails_it(fault, finding, tmp_path, monkeypatch):
    finish = widen.finish
    monkeypatch.setattr(widen, "finish", lambda wide, *rest: (finish(wide, *rest), fault(wide)))
    run("check", "--report", tmp_path / "report.md", status=1)
    text = (tmp_path / "report.md").read_text()
    assert text.startswith("# halfwide check: FAILED")
    assert finding in text


@pytest.mark.usefixtures("_gemms_only")
def test_bits_that_follow_the_batch_fail_it(tmp_path, monkeypatch):
    stock_run = cases.run
    monkeypatch.setattr(
        cases, "run", lambda case, operands: stock_run(case, operands).mul_(1 + 2e-7 * (len(operands.a) == 1))
    )
    run("check", "--report", tmp_path / "report.md", status=1)
    assert "other bits when it is run alone" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("update", "status", "finding"),
    [(lambda *args: None, "wrong", "where float64 gives"), (lambda *args: crashes(None), "crashed", "hipError")],
)
def test_a_fault_in_an_embedding_update_fails_it(update, status, finding, tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CASES", ())
    monkeypatch.setattr(bag_cases, "CASES", bag_cases.CASES[:1])
    monkeypatch.setattr(expert_cases, "CASES", ())
    monkeypatch.setattr(reference, "update", update)
    run("check", "--report", tmp_path / "report.md", status=1)
    text = (tmp_path / "report.md").read_text()
    assert f"## {status}: embedding on torch, {bag_cases.CASES[0]}" in text
    assert finding in text


def test_a_weight_gradient_that_is_not_added_fails_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CASES", ())
    monkeypatch.setattr(bag_cases, "CASES", ())
    monkeypatch.setattr(hw, "grouped_wgrad", lambda *args, out, **kwargs: out)
    run("check", "--report", tmp_path / "report.md", status=1)
    text = (tmp_path / "report.md").read_text()
    assert "## wrong: grouped_wgrad on torch, wgrad" in text
    assert "## wrong: grouped_mm" not in text


@pytest.mark.usefixtures("_gemms_only")
def test_an_expert_layer_is_checked_on_each_route(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CASES", ())
    monkeypatch.setattr(layer_cases, "CASES", [layer_cases.LayerCase(9, 24, 16)])
    statuses = {row["route"]: row["status"] for row in run_json("check", "--report", tmp_path / "r.md")["outcomes"]}
    assert statuses == {"triton": "right" if torch.cuda.is_available() else "refused", "composed": "right"}


def test_logprobs_rounded_to_16_bits_fail_it(tmp_path, monkeypatch):
    for family in (cases, bag_cases, expert_cases):
        monkeypatch.setattr(family, "CASES", ())
    monkeypatch.setattr(logprob_cases, "CASES", logprob_cases.CASES[:1])
    stock = hw.logprobs
    monkeypatch.setattr(hw, "logprobs", lambda *args, **kwargs: stock(*args, **kwargs).bfloat16().float())
    run("check", "--report", tmp_path / "report.md", status=1)
    assert f"## wrong: logprobs on torch, {logprob_cases.CASES[0]}" in (tmp_path / "report.md").read_text()
