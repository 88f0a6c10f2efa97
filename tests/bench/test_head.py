"""`halfwide bench schedules sampling`: every way is checked and timed, and each check can fail."""

import json

import pytest
import torch

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.head import measure, sampling, schedules
from tests.bench.test_layers import CPU, LIMITS
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(autouse=True)
def few_workloads(monkeypatch):
    for module in (sampling, schedules):
        monkeypatch.setattr(module, "WORKLOADS", {"Qwen3-8B": measure.WORKLOADS["Qwen3-8B"]})
    monkeypatch.setattr(schedules, "_SHORT_TOKENS", (256,))
    monkeypatch.setattr(sampling, "TOKENS", (16,))
    for timer in ("host_microseconds", "device_microseconds"):
        monkeypatch.setattr(timing, timer, lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))


def test_every_way_is_checked_and_reported(tmp_path):
    printed = run("bench", "schedules", "sampling", "--save", tmp_path / "run.json").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    losses, draws = report["schedules"]["rows"], report["sampling"]["rows"]
    assert {(row["right"], row["route"]) for row in losses + draws} == {(True, "torch")}
    assert list(losses[-1]["microseconds"]) == ["halfwide", schedules.RECOMPUTING, measure.EAGER]
    assert list(draws[0]["microseconds"]) == ["logits", *sampling.FILTERS, *sampling.BY_TORCH]
    assert "Time over that of logprobs alone" in printed


@pytest.mark.parametrize(
    ("suite", "function", "spoil"),
    [
        (
            schedules,
            "cross_entropy",
            lambda call, *args, **own: call(*args, **own) * (1 if "recompute" in own else 1.02),
        ),
        (sampling, "sample", lambda call, *args, **own: call(*args, **own | {"top_k": 49})),
        (sampling, "top_logprobs", lambda call, *args: [found[:, 1:] for found in call(*args[:2], args[2] + 1)]),
    ],
    ids=["gradient", "filter", "top"],
)
def test_a_wrong_result_shows(suite, function, spoil, monkeypatch):
    call = getattr(hw, function)
    monkeypatch.setattr(hw, function, lambda *args, **keywords: spoil(call, *args, **keywords))
    assert not all(row["right"] for row in suite.run(CPU, True, LIMITS, [])["rows"])


@pytest.mark.parametrize("limit", [{"top_k": 2}, {"top_p": 0.6}])
@pytest.mark.parametrize(("gap", "is_right"), [(1e-7, True), (1e-3, False)])
def test_a_class_past_the_filter_may_be_kept_only_if_it_ties_in_fp32(gap, is_right, limit):
    logits = torch.tensor([[9.0, 8.0, 8.0 - gap, 1.0]], dtype=torch.float64)
    log_p, three = logits.log_softmax(1), logits[:, :3].log_softmax(1)
    found = hw.Sample(token=torch.tensor([0]), logprob=log_p[:, 0], truncated_logprob=three[:, 0])
    assert (sampling._sample_error(found, log_p, **limit) < sampling._BOUND) == is_right
