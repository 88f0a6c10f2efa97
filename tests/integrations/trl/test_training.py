"""A few steps of each trainer, against the same steps on full FP32 logits."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfwide as hw
from halfwide.integrations.trl import restore_trl, use_fp32_logprobs
from tests.integrations.transformers.exact import tasks_of
from tests.integrations.trl.trainers import (
    COMPLETION_LENGTH,
    TRAINERS,
    build,
    dataset,
    reference_heads,
    tokenizer,
    train,
)
from tests.support.fp32_head import VOCABULARY, assert_close_as_vectors, small_model
from tests.support.manual import run_examples

pytestmark = pytest.mark.trl

# After one update the two runs round some weights to different BF16 values, and that noise is all that they share.
UPDATE_TOLERANCE = 2**-4
COMPARED = "loss", "entropy", "kl", "mean_token_accuracy", "logits/chosen", "logps/chosen", "rewards/chosen"


def compare(name, folder, make_model, make_adapter=lambda: None, **settings):
    restore_trl()
    with reference_heads(name):
        wanted, wanted_updates, samples = train(build(name, make_model(), folder, make_adapter(), **settings))
    use_fp32_logprobs()
    with hw.trace() as calls:
        got, updates, drawn = train(build(name, make_model(), folder, make_adapter(), **settings), samples)
    assert len(got) == 3
    for step, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        tolerance = 1e-5 if step == 0 else 2e-2  # TRL's own head is off by about 1e-3 in the first
        for metric in set(COMPARED) & set(theirs):
            assert ours[metric] == pytest.approx(theirs[metric], rel=tolerance, abs=tolerance), (step, metric)
    assert_close_as_vectors(updates, wanted_updates, UPDATE_TOLERANCE)
    passes = [call.problem.backward for call in calls if call.op == "logprobs" and call.problem.task != "sample"]
    assert passes.count(True) == 3 * settings.get("gradient_accumulation_steps", 1)
    assert passes.count(False) >= passes.count(True) * (1 if name == "SFT" else 2)  # the reference model's too
    if samples:
        first_draw = -COMPLETION_LENGTH  # transformers' sampler makes it
        assert torch.equal(drawn[0][:, first_draw], samples[0][:, first_draw])
        assert "sample" in tasks_of(calls)
        assert any(c.op == "mm" and (c.problem.n, c.problem.out.dtype) == (VOCABULARY, torch.float32) for c in calls)
    return updates


def masters(kind="llama", **settings):
    return lambda: small_model(kind, torch.float32, **settings)


@pytest.mark.parametrize(
    ("name", "make_model", "settings"),
    [
        ("SFT", masters("gemma2", final_logit_softcapping=3.0), {"gradient_accumulation_steps": 2}),
        ("SFT", masters("phi"), {"loss_type": "dft"}),
        ("DPO", masters("granite", logits_scaling=2.0), {"use_weighting": True}),
        ("KTO", masters("phi"), {}),
        ("GRPO", masters(tie_word_embeddings=True), {"entropy_coef": 0.1}),
        ("RLOO", masters("cohere", logit_scale=0.5), {}),
    ],
)
def test_three_steps(name, make_model, settings, tmp_path):
    compare(name, tmp_path, make_model, **settings)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_lora_on_the_head_of_a_bf16_model_is_trained(name, tmp_path):
    """trl#4612."""

    def adapter():
        return LoraConfig(r=4, lora_alpha=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)

    updates = compare(name, tmp_path, small_model, adapter)
    assert len([key for key in updates if "lm_head.lora_" in key]) == 2


def test_precomputed_reference_logprobs_are_ours_even_after_a_stock_run(tmp_path):
    from datasets import load_from_disk

    dataset("DPO").save_to_disk(tmp_path / "data")

    def precomputed():
        data = load_from_disk(tmp_path / "data")
        trainer = build("DPO", small_model(), tmp_path, data=data, precompute_ref_log_probs=True)
        return trainer.train_dataset["ref_chosen_logps"][:]

    rounded = precomputed()
    use_fp32_logprobs()
    with hw.trace() as calls:
        ours = precomputed()
    assert {call.op for call in calls} == {"logprobs"}
    assert ours != rounded
    assert ours == pytest.approx(rounded, rel=1e-2)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    model = small_model()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *args, **kwargs: model)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *args, **kwargs: tokenizer())
    with hw.trace() as calls:
        run_examples("docs/trl.md")
    assert set(tasks_of(calls)) == {"statistics", "sample"}
