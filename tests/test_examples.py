"""The scripts in examples/, at a small size."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import halfwide as hw
from examples import distillation, logprob_gap
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("stock_torch")

SAVED = Path(__file__).parent.parent / "docs" / "results" / "gap.json"


def outline(report):
    return {name: outline(part) for name, part in report.items()} if isinstance(report, dict) else type(report)


@pytest.mark.usefixtures("one_thread")
def test_the_student_learns(monkeypatch):
    monkeypatch.setattr(distillation, "STEPS", 20)
    with hw.trace() as calls:
        first, *_, last = distillation.train("cpu")
    assert 0 < last < first / 2
    assert {(call.op, call.route) for call in calls} == {("logprobs", "torch")}
    assert {call.schedule for call in calls} == {"stored logits", "scanned logits"}


@pytest.mark.usefixtures("one_thread")
def test_the_gap_is_measured_and_plotted(tmp_path):
    arguments = ["--sequences", "2", "--length", "3", "--device", "cpu", "--out", str(tmp_path / "gap")]
    with hw.trace() as calls:
        result = CliRunner().invoke(logprob_gap.app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert ("logprobs", "torch") in {(call.op, call.route) for call in calls}
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")

    report = json.loads((tmp_path / "gap.json").read_text(encoding="utf-8"))
    assert outline(report) == outline(json.loads(SAVED.read_text(encoding="utf-8")))
    head, model, error = (report["figures"][name] for name in ("head", "model", "error"))
    assert head["hw.logprobs, batch_invariant"] == {"mean": 0, "max": 0, "equal": 1}
    assert 100 * error["hw.logprobs"]["mean"] < error["BF16 logits"]["mean"]
    # Our head adds nothing to the layers' gap. Hidden states one token out of step would be whole nats apart.
    assert model["hw.logprobs"]["mean"] == pytest.approx(model["float64 head"]["mean"], rel=0.01, abs=1e-4)
    assert model["float64 head"]["max"] < 0.5


@torch.no_grad()
def test_in_fp32_the_sampler_and_the_trainer_see_the_same_states(monkeypatch):
    """So the gap that the script finds is rounding, and no fault in its cache or its padding."""
    monkeypatch.setattr(hw, "logits", torch.nn.functional.linear)
    model, prompts = tiny_model(dtype=torch.float32), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    mask = (prompts != 0).long()
    tokens, sampled = logprob_gap.sample(model, prompts, mask, range(6))
    torch.testing.assert_close(logprob_gap.score(model, prompts, mask, tokens), sampled, atol=1e-4, rtol=0)
    unpadded = logprob_gap.score(model, prompts[:1, 2:], mask[:1, 2:], tokens[:1])
    torch.testing.assert_close(unpadded, sampled[:1], atol=1e-4, rtol=0)


def test_help_and_a_missing_folder(tmp_path):
    assert "KV cache" in CliRunner().invoke(logprob_gap.app, ["--help"]).output
    result = CliRunner().invoke(logprob_gap.app, ["--out", str(tmp_path / "absent" / "gap")])
    assert result.exit_code == 2
    assert "there is no folder" in result.output
