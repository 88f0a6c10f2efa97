"""Truncated supports and scored ids, as GRPO and AsyncGRPO ask for them, against float64 and beside TRL's kernel."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model

import halfwide as hw
from halfwide.integrations.trl import own_logits, use_fp32_logprobs
from tests.integrations.transformers.exact import exact_head, tasks_of
from tests.integrations.trl.trainers import build, quantised
from tests.support.fp32_head import (
    GRADIENT_TOLERANCE,
    VOCABULARY,
    assert_close_as_vectors,
    batch,
    gradients,
    small_model,
)

pytestmark = pytest.mark.trl

OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
TEMPERATURE = 0.7
CAP = 4.0


@pytest.fixture(autouse=True)
def _has_supports(trl):
    if trl.__version__.startswith("1.16."):
        pytest.skip("TRL takes support_ids and score_ids from 1.17 on")


def listed_ids(inputs, supported, scored):
    """Supports have padding and repeats. Without scored ids, one is empty and one lacks its target."""
    tokens = inputs["input_ids"]
    support = torch.cat([torch.randint(-1, 12, (*tokens.shape, 6)).to(tokens), tokens[..., None]], -1)
    if not scored:
        support[1, 3] = -1
        support[1, 4, -1] = -1
    scores = support[..., 1:5] if supported else torch.randint(-1, 12, (*tokens.shape, 4)).to(tokens)
    return ({"support_ids": support} if supported else {}) | ({"score_ids": scores} if scored else {})


def in_float64(model, inputs, support_ids=None, score_ids=None):
    logits = model(inputs["input_ids"]).logits[:, :-1].double()
    z = CAP * (logits / CAP).tanh() / TEMPERATURE
    targets, kept = inputs["input_ids"][:, 1:], inputs["labels"][:, 1:] != -100
    whole = truncated = z.log_softmax(-1)
    if support_ids is not None:
        classes = torch.arange(VOCABULARY, device=z.device)
        allowed = (support_ids[:, 1:, :, None] == classes).any(2) | (targets[..., None] == classes)
        truncated = z.masked_fill(~allowed, -math.inf).log_softmax(-1)
    found = {
        "log_probs": truncated.gather(-1, targets[..., None])[..., 0] * kept,
        "entropy": -(whole.exp() * whole).sum(-1) * kept,
        "log_sum_sq_probs": (2 * whole).logsumexp(-1).detach() * kept,
        "mean_logits": z.mean(-1).detach() * kept,
        "is_top1": (z.argmax(-1) == targets) & kept,
    }
    if score_ids is not None:
        ids = score_ids[:, 1:]
        found["score_log_probs"] = truncated.gather(-1, ids.clamp(min=0)).where((ids >= 0) & kept[..., None], 0)
    return found


def capped(dtype=torch.bfloat16):
    model = small_model("phi", dtype)
    model.config.final_logit_softcapping = CAP  # which only TRL reads
    return model


def with_lora():
    model = capped()
    torch.manual_seed(1)
    get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    return model


def compare(utils, ours, reference, supported=True, scored=True):
    """Every output, and the gradient of all that have one. Gives the ops that ran."""
    utils.add_fused_lm_head(ours, temperature=TEMPERATURE, outputs=OUTPUTS)
    inputs = batch(ours.device)
    ids = listed_ids(inputs, supported, scored)
    with hw.trace() as calls:
        got = ours(**inputs, **ids, fused_lm_head=True)
    wanted = in_float64(reference, inputs, **ids)
    for name, value in wanted.items():
        torch.testing.assert_close(got[name], value, rtol=1e-5, atol=1e-5, check_dtype=False)
        assert got[name].requires_grad == value.requires_grad
    upstream = {name: torch.randn_like(got[name]) for name in wanted if got[name].requires_grad}
    for side in (got, wanted):
        sum((side[name] * grad).sum() for name, grad in upstream.items()).backward()
    assert_close_as_vectors(gradients(ours), gradients(reference), GRADIENT_TOLERANCE)
    return calls


LISTS = pytest.mark.parametrize(("supported", "scored"), [(True, False), (False, True), (True, True)])


@LISTS
@pytest.mark.parametrize("make_model", [capped, with_lora])
@pytest.mark.usefixtures("either_packing")
def test_against_float64(make_model, supported, scored, utils):
    use_fp32_logprobs()
    calls = compare(utils, make_model(), exact_head(make_model()), supported, scored)
    assert tasks_of(calls) == ["support" if supported else "at ids", "statistics"]


@pytest.mark.gpu
def test_on_the_kernels(utils):
    use_fp32_logprobs()
    calls = compare(utils, capped().cuda(), exact_head(capped().cuda()))
    assert [call.route for call in calls] == ["triton", "triton"]


@pytest.mark.parametrize("scored", [False, True])
def test_fp32_weights_are_left_to_trls_kernel_which_agrees_with_the_reference(scored, utils):
    """TRL's gradient is not that of its value where a support lacks its target, so there only values are compared."""
    use_fp32_logprobs()
    ours, reference = capped(torch.float32), capped(torch.float32)
    if scored:
        assert not compare(utils, ours, reference)
        return
    utils.add_fused_lm_head(ours, temperature=TEMPERATURE)
    ids = listed_ids(batch(), supported=True, scored=False)
    got = ours(**batch(), **ids, fused_lm_head=True).log_probs
    torch.testing.assert_close(got, in_float64(reference, batch(), **ids)["log_probs"].float(), rtol=1e-5, atol=1e-5)


@LISTS
def test_a_quantised_head_gives_its_own_logits(supported, scored, utils, monkeypatch, caplog):
    monkeypatch.setattr(own_logits, "_BLOCK_TOKENS", 5)
    use_fp32_logprobs()
    compare(utils, quantised(capped()), quantised(capped()), supported, scored)
    assert "only its own forward" in caplog.text


def test_a_scored_id_outside_its_support_has_no_probability_and_makes_no_nan(utils):
    use_fp32_logprobs()
    utils.add_fused_lm_head(model := small_model())
    inputs = batch()
    support = inputs["input_ids"][..., None]
    scores = model(**inputs, support_ids=support, score_ids=support - 1, fused_lm_head=True).score_log_probs[1]
    (scores.exp().detach() * scores).sum().backward()  # as score centering weighs them
    assert not scores.exp().any()
    assert not model.lm_head.weight.grad.any()


@pytest.mark.usefixtures("either_packing")
def test_a_batch_without_labels_gives_zeros_with_a_gradient(utils):
    use_fp32_logprobs()
    utils.add_fused_lm_head(model := small_model(), outputs=OUTPUTS)
    inputs = batch() | {"labels": torch.full((2, 9), -100)}
    output = model(**inputs, **listed_ids(inputs, supported=True, scored=True), fused_lm_head=True)
    (output.loss + output.score_log_probs.sum()).backward()
    assert not output.score_log_probs.any()
    assert not model.lm_head.weight.grad.any()


def test_grpo_trains_on_the_supports_that_its_sampler_reports(tmp_path):
    """Were each token its own support, it would be certain, and there would be nothing to learn."""
    use_fp32_logprobs()
    norms = []
    for others in ([], [3, 4, 5]):
        trainer = build("GRPO", small_model(), tmp_path, max_steps=1)

        def with_supports(*args, generate=trainer._generate_single_turn, others=others):
            completions, logprobs, _ = generate(*args)
            return completions, logprobs, [[[token, *others] for token in ids] for ids in completions]

        trainer._generate_single_turn = with_supports
        with hw.trace() as calls:
            trainer.train()
        assert any(call.op != "mm" and call.problem.backward for call in calls)
        norms.append(trainer.state.log_history[0]["grad_norm"])
    assert norms[0] == 0
    assert norms[1] > 0.01
