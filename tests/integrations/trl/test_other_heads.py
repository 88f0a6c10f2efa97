"""Heads that are not a 16-bit LM head: cast to FP32, FP32 throughout, quantised, and reward models'."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

import halfwide as hw
from halfwide.integrations.transformers import check_fp32_head
from halfwide.integrations.trl import use_fp32_logprobs
from halfwide.testing.judging import relative_error
from tests.integrations.transformers.exact import tasks_of
from tests.integrations.trl.trainers import build, quantised, reward, tokenizer, train
from tests.support.fp32_head import assert_close_as_vectors, batch, small_model

pytestmark = pytest.mark.trl


@pytest.mark.parametrize(
    ("dtype", "settings"), [(torch.bfloat16, {"cast_lm_head_to_fp32": True}), (torch.float32, {"bf16": False})]
)
def test_a_head_that_runs_in_fp32_trains_as_without_halfwide(dtype, settings, tmp_path):
    def trainer():
        return build("GRPO", small_model(dtype=dtype, tie_word_embeddings=True), tmp_path, max_steps=2, **settings)

    _, wanted, samples = train(trainer())
    use_fp32_logprobs()
    ours = trainer()
    _, got, _ = train(ours, samples)
    assert_close_as_vectors(got, wanted, 1e-6)
    head, hidden = ours.model.lm_head, torch.randn(3, 32).to(dtype)
    with torch.no_grad(), ours.accelerator.autocast():  # as in generation
        logits = head(hidden)
    assert relative_error(logits, hidden.double() @ head.weight.detach().double().T) < 1e-6


def test_a_model_with_a_quantised_head_trains_and_generates(tmp_path):
    use_fp32_logprobs()
    _, updates, drawn = train(build("RLOO", quantised(small_model()), tmp_path, max_steps=1, beta=0.0))
    assert len(drawn) == 1
    assert updates["model.layers.0.mlp.down_proj.weight"].any()
    use_fp32_logprobs(batch_invariant=True)
    with pytest.raises(TypeError, match=r"Int8Head .* can't keep batch_invariant"):
        build("SFT", quantised(small_model()), tmp_path)


def reward_model():
    return AutoModelForSequenceClassification.from_config(small_model(num_labels=1).config, dtype=torch.bfloat16)


def scores_in_fp32(calls):
    return any(call.op == "mm" and (call.problem.n, call.problem.out.dtype) == (1, torch.float32) for call in calls)


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=4, task_type="SEQ_CLS")], ids=["full", "lora"])
def test_a_reward_trainer_has_fp32_scores(adapter, tmp_path):
    use_fp32_logprobs()
    trainer = build("Reward", reward_model(), tmp_path, adapter, max_steps=1)
    before = trainer.model.score.weight.detach().clone()
    with hw.trace() as calls:
        trainer.train()
    assert scores_in_fp32(calls)
    assert not torch.equal(trainer.model.score.weight, before)
    check_fp32_head(trainer.model)


def test_grpos_reward_models_have_fp32_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *args, **kwargs: tokenizer())
    use_fp32_logprobs(fused_sampling=False)
    judge = reward_model()
    trainer = build("GRPO", small_model(), tmp_path, rewards=[reward, judge], max_steps=1, beta=0.0)
    with hw.trace() as calls:
        trainer.train()
    assert scores_in_fp32(calls)
    assert set(tasks_of(calls)) == {"statistics"}
    scores = judge(batch()["input_ids"]).logits
    assert not torch.equal(scores, scores.bfloat16().float())
