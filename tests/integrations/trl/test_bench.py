"""`halfwide bench trainers`: each row is right, and each check can fail."""

import json

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.bench.models import qwen, trainers
from tests.support.commands import run

pytestmark = pytest.mark.trl


def test_each_trainer_is_checked_and_timed_beside_stock(tmp_path):
    result = run("bench", "trainers", "--small", "--json", "--save", tmp_path / "run.json")
    found = json.loads(result.stdout)["trainers"]["rows"]
    assert [row["workload"] for row in found] == list(trainers.WORKLOADS)
    assert "stored logits" in found[0]["ways"]["halfwide"]["schedules"]  # so GRPO drew with hw.sample
    on_gpu = hardware.default_device().type == "cuda"
    for row in found:
        ours, stock = row["ways"].values()
        assert row["right"]
        assert "logprobs" in ours["routes"]
        assert not stock["routes"]
        assert 100 * ours["errors"]["log-probs"] < stock["errors"]["log-probs"] < 0.02
        assert all(variant["microseconds"] > 0 and bool(variant["peak_bytes"]) == on_gpu for variant in (ours, stock))


def test_wrong_logprobs_and_gradients_are_seen(monkeypatch):
    sound = hw.token_statistics

    def spoiled(*args, **kwargs):
        found = sound(*args, **kwargs)
        return found._replace(logprob=found.logprob * 1.02)

    monkeypatch.setattr(hw, "token_statistics", spoiled)
    row = trainers.measure("SFT with a LoRA", torch.device("cpu"), True)
    assert not row["right"]
    assert all(error > row["bounds"][of] for of, error in row["ways"]["halfwide"]["errors"].items())


def test_the_model_has_its_published_size():
    model = qwen.build(trainers.QWEN3_0_6B, False, torch.device("meta"))
    assert sum(weight.numel() for weight in model.parameters()) / 1e9 == pytest.approx(0.596, abs=0.001)
