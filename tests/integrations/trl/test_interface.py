"""Each output of the fused head, the settings, and the refusals."""

import copy
import importlib
import inspect
import pickle
import sys
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import extract_model_from_parallel
from peft import LoraConfig

import halfwide as hw
from halfwide.integrations.dependencies import TRL
from halfwide.integrations.transformers import check_fp32_head, use_fused_loss
from halfwide.integrations.trl import restore_trl, use_fp32_logprobs
from tests.integrations.trl.trainers import add_reference_head, build
from tests.support.dependencies import raises_changed
from tests.support.fp32_head import VOCABULARY, assert_close_as_vectors, batch, gradients, small_model

pytestmark = pytest.mark.trl

OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def score(model, labels=None):
    tokens = torch.randint(3, VOCABULARY, (3, 9), generator=torch.Generator().manual_seed(0))
    if labels is None:
        labels = tokens.clone()
        labels[0, :4], labels[1, 1:] = -100, model(tokens).logits[1, :-1].argmax(-1)
    return model(tokens, labels=labels, fused_lm_head=True)


@pytest.mark.usefixtures("either_packing")
@pytest.mark.parametrize(
    ("kind", "settings"), [("phi", {}), ("gemma2", {"final_logit_softcapping": 3.0}), ("cohere", {"logit_scale": 0.3})]
)
def test_every_output(kind, settings, utils):
    stock, ours, reference = (small_model(kind, **settings) for _ in range(3))
    utils.add_fused_lm_head(stock, temperature=0.7)
    rounded = score(stock).log_probs
    use_fp32_logprobs()
    utils.add_fused_lm_head(ours, temperature=0.7, outputs=OUTPUTS)
    add_reference_head(reference, temperature=0.7)
    got, wanted = score(ours), score(reference)
    for name in (*OUTPUTS, "loss", "label_mask"):
        torch.testing.assert_close(got[name], wanted[name], rtol=1e-5, atol=1e-5)
        assert got[name].requires_grad == wanted[name].requires_grad
    assert got.is_top1[1].all()
    assert (rounded - wanted.log_probs)[2].abs().max() > 100 * (got.log_probs - wanted.log_probs)[2].abs().max()
    for output in (got, wanted):
        (output.loss + output.entropy.mean()).backward()
    assert_close_as_vectors(gradients(ours), gradients(reference), 2**-6)


@pytest.mark.usefixtures("either_packing")
def test_a_batch_without_labels_gives_a_zero_with_a_gradient(utils):
    use_fp32_logprobs()
    utils.add_fused_lm_head(model := small_model())
    output = score(model, torch.full((3, 9), -100))
    output.loss.backward()
    assert (output.loss, output.entropy, output.is_top1) == (0, None, None)
    assert not model.lm_head.weight.grad.any()


def test_shifted_labels_and_the_loss_of_experts_are_still_trls(utils):
    stock, ours = (small_model("mixtral", num_local_experts=4, output_router_logits=True) for _ in range(2))
    tokens = torch.randint(VOCABULARY, (2, 8))
    utils.add_fused_lm_head(stock)
    wanted = stock(tokens, shift_labels=tokens, fused_lm_head=True)
    use_fp32_logprobs()
    utils.add_fused_lm_head(ours)
    got = ours(tokens, shift_labels=tokens, fused_lm_head=True)
    assert got.aux_loss == wanted.aux_loss
    torch.testing.assert_close(got.log_probs, wanted.log_probs, rtol=0, atol=0.05)


def test_the_last_calls_settings_reach_the_op_and_generation(tmp_path):
    use_fp32_logprobs()
    use_fp32_logprobs(batch_invariant=True, recompute=False)
    model = build("GRPO", small_model(), tmp_path).model
    with hw.trace() as calls:
        score(model)
    assert [(call.op, call.problem.batch_invariant) for call in calls] == [("mm", True), ("logprobs", True)]
    assert calls[1].problem.flags.saves_exp
    check_fp32_head(model)


@pytest.mark.parametrize(("max_scratch", "wanted"), [(None, 128 * 2**20 + 4 * 8192 * 32), (2**30, 2**30)])
def test_the_scratch_stays_under_trls_own_unless_it_is_given(max_scratch, wanted, utils, monkeypatch):
    statistics = mock.Mock(wraps=hw.token_statistics)
    monkeypatch.setattr(hw, "token_statistics", statistics)
    use_fp32_logprobs(max_scratch=max_scratch)
    utils.add_fused_lm_head(model := small_model().requires_grad_(False))
    tokens = torch.full((1024, 8), 5)
    model(tokens, shift_labels=tokens, fused_lm_head=True)
    assert statistics.call_args.kwargs["max_scratch"] == wanted


def test_a_model_passes_from_one_trainer_to_the_next(tmp_path):
    use_fp32_logprobs(fused_sampling=False)
    first = build("SFT", use_fused_loss(small_model()), tmp_path, max_steps=1)
    first.train()
    second = build("GRPO", use_fused_loss(first.model), tmp_path, max_steps=1, beta=0.0)
    with hw.trace() as calls:
        second.train()
    assert [call.problem.backward for call in calls if call.op == "logprobs"] == [False, True]


def test_a_trainer_keeps_the_head_it_was_built_with_or_says_so(tmp_path):
    early = build("SFT", small_model(), tmp_path)
    use_fp32_logprobs()
    late = build("SFT", small_model(), tmp_path)
    with pytest.raises(RuntimeError, match=r"call use_fp32_logprobs\(\) before"):
        early.train()
    restore_trl()
    for trainer, ops in [(early, set()), (late, {"logprobs"})]:
        with hw.trace() as calls:
            trainer.train()
        assert {call.op for call in calls} == ops
    with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
        build("SFT", small_model(), tmp_path, LoraConfig(target_modules=["lm_head"]))


def test_heads_that_cannot_be_served_are_refused(tmp_path):
    use_fp32_logprobs()
    with pytest.raises(TypeError, match="DoraLinearVariant"):
        build("SFT", small_model(), tmp_path, LoraConfig(target_modules=["lm_head"], use_dora=True))
    lora = LoraConfig(target_modules=["lm_head"])
    with pytest.raises(ValueError, match="leave out the adapter"):
        build("GRPO", small_model(), tmp_path, lora, cast_lm_head_to_fp32=True)
    with pytest.raises(TypeError, match="float32 and autocast is off"):
        score(build("SFT", small_model(dtype=torch.float32), tmp_path, lora, bf16=False).model, torch.full((3, 9), 5))
    use_fp32_logprobs(batch_invariant=True)
    with pytest.raises(ValueError, match="can't keep batch_invariant"):
        build("GRPO", small_model(), tmp_path, cast_lm_head_to_fp32=True)


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("trl.trainer.utils.add_fused_lm_head", lambda model, top_k: None, r"takes \(model, top_k\)"),
        ("trl.kernels.ChunkedLogProbFunction.forward", lambda ctx, hidden: None, r"takes \(ctx, hidden\)"),
        ("trl.kernels.chunked_logprob.OPTIONAL_OUTPUTS", ("is_top1", "entropy"), "optional outputs"),
        ("trl.trainer.rloo_trainer.add_fused_lm_head", None, "no trl.trainer.rloo_trainer.add_fused_lm_head"),
    ],
)
def test_a_changed_trl_is_refused_and_left_alone(target, value, message, monkeypatch):
    from trl.trainer import sft_trainer

    stock = sft_trainer.add_fused_lm_head
    monkeypatch.delattr(target) if value is None else monkeypatch.setattr(target, value)
    with raises_changed(TRL, message):
        use_fp32_logprobs()
    assert sft_trainer.add_fused_lm_head is stock


def test_a_fused_head_that_goes_around_ours_is_an_error(utils, monkeypatch):
    def add(model, temperature=1.0, cast_lm_head_to_fp32=False, outputs=()):
        if temperature == 1.0:
            model.forward = lambda *args, fused_lm_head=False, **kwargs: None

    monkeypatch.setattr(utils, "add_fused_lm_head", add)
    use_fp32_logprobs()
    model = small_model()
    with raises_changed(TRL, "no forward that takes fused_lm_head"):
        utils.add_fused_lm_head(model, temperature=2.0)
    utils.add_fused_lm_head(model)
    with raises_changed(TRL, "the fused forward does not give"):
        score(model, torch.full((3, 9), 5))


def test_a_colocated_vllm_is_asked_for_an_fp32_head(monkeypatch):
    from trl.generation import vllm_generation

    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda: True)
    monkeypatch.setattr(vllm_generation, "LLM", dict, raising=False)
    use_fp32_logprobs()
    arguments = vllm_generation.LLM(model="name")
    restore_trl()
    assert arguments == {"model": "name", "hf_overrides": {"head_dtype": "float32"}}


def test_the_padding_of_a_head_is_not_scored(utils):
    if "vocab_size" not in inspect.signature(TRL.find("kernels", "ChunkedLogProbFunction").forward).parameters:
        pytest.skip("TRL knows of padded heads from 1.21 on")
    ours, reference = small_model("phi"), small_model("phi")
    for model in (ours, reference):
        model.resize_token_embeddings(VOCABULARY + 32, mean_resizing=False)
    ours.config.unpadded_vocab_size = VOCABULARY
    reference.lm_head.register_forward_hook(lambda module, args, logits: logits[..., :VOCABULARY])
    use_fp32_logprobs()
    utils.add_fused_lm_head(ours, outputs=OUTPUTS)
    add_reference_head(reference)
    got, wanted = (model(**batch(), fused_lm_head=True) for model in (ours, reference))
    for name in OUTPUTS:
        torch.testing.assert_close(got[name], wanted[name], rtol=1e-5, atol=1e-5)
    got.loss.backward()
    wanted.loss.backward()
    assert_close_as_vectors(gradients(ours), gradients(reference), 2**-6)
    assert not ours.lm_head.weight.grad[VOCABULARY:].any()


@pytest.mark.parametrize("imported_first", [True, False])
def test_async_grpo_is_served_whenever_it_was_imported(imported_first, utils, monkeypatch):
    """The trainer itself needs a vLLM server, so this calls what its module would."""
    homes = "trl.trainer.async_grpo_trainer", "trl.experimental.async_grpo.async_grpo_trainer"
    home = next(name for name in homes if importlib.util.find_spec(name))
    stock = utils.add_fused_lm_head
    monkeypatch.delitem(sys.modules, home, raising=False)
    if imported_first:
        importlib.import_module(home)
    use_fp32_logprobs()
    module = importlib.import_module(home)
    module.add_fused_lm_head(model := small_model())
    with hw.trace() as calls:
        model(**batch(), fused_lm_head=True)
    assert [call.op for call in calls] == ["logprobs"]
    restore_trl()
    assert module.add_fused_lm_head is stock


def test_a_model_is_served_after_unwrapping_and_a_copy_is_its_own(utils):
    use_fp32_logprobs()
    utils.add_fused_lm_head(model := use_fused_loss(small_model()))
    wanted = score(model).log_probs, model(**batch()).loss
    AcceleratorState._reset_state(True)  # it keeps one mixed precision for the whole process
    prepared = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    twin = copy.deepcopy(extract_model_from_parallel(prepared, keep_fp32_wrapper=False))
    model.lm_head.weight.data.fill_(torch.nan)
    assert torch.equal(score(twin).log_probs, wanted[0])
    assert twin(**batch()).loss == wanted[1]
    with pytest.raises(RuntimeError, match="give it to a trainer again"):
        score(pickle.loads(pickle.dumps(twin)))
