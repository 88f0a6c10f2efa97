"""`use_fused_sampling`: the tokens that `generate` draws, and the calls that it leaves to transformers."""

import copy
import functools
import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, CompileConfig, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

import halfwide as hw
from halfwide.integrations.transformers import sampling, use_fp32_head, use_fused_loss, use_fused_sampling
from tests.integrations.transformers.exact import tasks_of
from tests.support.fp32_head import VOCABULARY, batch, small_model, widen_head

STEPS = 5


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    sampling._say_once.cache_clear()


def generate(model, seed=0, **settings):
    """The sequences, and how many of their steps `hw.sample` drew."""
    prompts = batch(model.device)["input_ids"]
    torch.manual_seed(seed)
    with hw.trace() as calls:
        found = model.generate(prompts, **{"max_new_tokens": STEPS, "eos_token_id": None, **settings})
    return getattr(found, "sequences", found), tasks_of(calls).count("sample")


def with_lora(model):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: small_model(tie_word_embeddings=True),
        lambda: small_model("phi"),
        lambda: small_model("cohere", logit_scale=-0.5),  # which turns the order round
        lambda: with_lora(small_model()),
    ],
    ids=["tied", "bias", "scale", "lora"],
)
def test_greedy_tokens_are_those_of_fp32_logits(make_model, device):
    got, fused_steps = generate(use_fused_sampling(make_model().to(device)), do_sample=False)
    assert fused_steps == STEPS - 1
    assert torch.equal(got, generate(widen_head(make_model().to(device)), do_sample=False)[0])


@pytest.mark.parametrize(
    ("kind", "settings", "filters"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}, {"temperature": 0.3, "top_k": 0}),
        ("granite", {"logits_scaling": 2.0}, {"temperature": 0.8, "top_k": 12, "top_p": 0.7}),
        ("llama", {}, {"top_k": 20, "min_p": 0.2}),
    ],
)
def test_draws_follow_transformers_own_distribution(kind, settings, filters):
    """All rows have one prompt, and the model is fed one first token for all. The second's counts are compared."""
    rows = 4000
    prompt = batch(length=3)["input_ids"][:1]
    ours, reference = use_fused_sampling(small_model(kind, **settings)), widen_head(small_model(kind, **settings))
    first = reference.generate(prompt, max_new_tokens=1, do_sample=False)
    options = {"do_sample": True, "eos_token_id": None, **filters}
    wanted = reference.generate(first, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **options)
    probabilities = wanted.scores[0][0].double().softmax(0)

    def same_history(module, args):
        return (torch.full_like(args[0], first[0, -1]),) if args[0].shape[1] == 1 else None

    ours.get_input_embeddings().register_forward_pre_hook(same_history)
    with hw.trace() as calls:
        drawn = ours.generate(prompt.expand(rows, -1), max_new_tokens=2, **options)[:, -1]
    assert tasks_of(calls) == ["sample"]
    counts = torch.bincount(drawn, minlength=VOCABULARY)
    assert not counts[probabilities == 0].any()
    deviation = (rows * probabilities * (1 - probabilities)).sqrt()
    assert ((counts - rows * probabilities).abs() <= 4.5 * deviation + 1).all()


def test_draws_follow_the_seed_and_each_step_has_its_own(monkeypatch):
    model = use_fused_sampling(small_model())
    sample, draws = hw.sample, set()

    def noting(*args, seed, position, **kwargs):
        draws.update(zip(seed.tolist(), position.tolist(), strict=True))
        return sample(*args, seed=seed, position=position, **kwargs)

    monkeypatch.setattr(hw, "sample", noting)
    first, again, other = (generate(model, seed, do_sample=True)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(draws) == 2 * len(first) * (STEPS - 1)


def test_a_sequence_that_has_ended_is_padded():
    reference = widen_head(small_model())
    end = int(generate(reference, do_sample=False)[0][0, -3])
    got, _ = generate(use_fused_sampling(small_model()), do_sample=False, eos_token_id=end)
    assert torch.equal(got, generate(reference, do_sample=False, eos_token_id=end)[0])
    assert got[0, -1] == reference.config.pad_token_id


def after_the_head(change):
    def prepare(model):
        stock = model.forward

        @functools.wraps(stock)
        def forward(*args, **kwargs):
            output = stock(*args, **kwargs)
            output.logits = change(output.logits)
            return output

        model.forward = forward

    return prepare


def ban_the_likeliest(logits):
    logits[..., logits[0, -1].argmax()] = -torch.inf
    return logits


def compile_on_the_cpu(model):
    """transformers then compiles for a static cache, as it does on a GPU. The stand-in spares it the time."""
    model.generation_config.compile_config = CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True
    model.get_compiled_call = lambda config: model.__call__


def test_a_model_that_changes_its_logits_only_later_is_an_error():
    model, steps = use_fused_sampling(small_model()), itertools.count()
    after_the_head(lambda logits: logits.masked_fill(logits > 0, -torch.inf) if next(steps) > 2 else logits)(model)
    with pytest.raises(RuntimeError, match="did something to its logits that the first did not"):
        generate(model, do_sample=False)


def test_a_criterion_or_a_streamer_that_calls_the_model_gets_real_logits():
    model, ids, seen = use_fused_sampling(small_model()), batch()["input_ids"], []
    wanted = model(ids).logits

    def look(*given):
        seen.append(torch.equal(model(ids).logits, wanted))
        return torch.zeros(len(ids), dtype=torch.bool)

    streamer = SimpleNamespace(put=look, end=look)
    got, fused_steps = generate(model, do_sample=True, stopping_criteria=[look], streamer=streamer)
    assert seen == [True] * (2 * STEPS + 2)
    assert fused_steps == STEPS - 1
    assert torch.equal(got, generate(model, do_sample=True, cache_implementation="static", disable_compile=True)[0])


def test_padding_that_the_model_cuts_off_is_never_drawn():
    model = use_fused_sampling(small_model())
    after_the_head(lambda logits: logits[..., :10])(model)
    drawn, fused_steps = generate(model, do_sample=True, temperature=9.0)
    assert fused_steps == STEPS - 1
    assert drawn[:, -STEPS:].max() < 10


@pytest.mark.parametrize(
    ("prepare", "settings", "reason"),
    [
        (None, {"repetition_penalty": 1.3}, "RepetitionPenaltyLogitsProcessor"),
        (None, {"top_p": 0.9, "min_p": 0.1}, "both top_p and min_p"),
        (None, {"logits_processor": LogitsProcessorList([TopPLogitsWarper(0.5)]), "temperature": 2.0}, "Temperature"),
        (None, {"logits_processor": LogitsProcessorList([TopKLogitsWarper(3, filter_value=0.0)])}, "filter_value"),
        (None, {"output_scores": True, "return_dict_in_generate": True}, "output_scores"),
        (None, {"num_beams": 2}, "beam search"),
        (compile_on_the_cpu, {"cache_implementation": "static"}, "static cache"),
        (lambda model: model.register_forward_hook(lambda *given: None), {}, "hook on its LlamaForCausalLM"),
        (torch.nn.Module.float, {}, "float32, and autocast is off"),
        (lambda model: model.lm_head.register_forward_hook(lambda *given: given[-1] * 3), {}, "a forward hook"),
        (after_the_head(lambda logits: logits + torch.arange(VOCABULARY)), {}, "applies add"),
        (after_the_head(ban_the_likeliest), {}, "to its logits"),
        (after_the_head(lambda logits: logits[..., 1:]), {}, "applies __getitem__"),
    ],
)
def test_what_is_not_served_takes_the_stock_path_and_says_why_once(prepare, settings, reason, caplog):
    ours, stock = use_fused_sampling(small_model()), use_fp32_head(small_model())
    for model in (ours, stock) if prepare else ():
        prepare(model)
    wanted, _ = generate(stock, do_sample=True, **settings)
    for _ in range(2):
        got, fused_steps = generate(ours, do_sample=True, **settings)
        assert torch.equal(got, wanted)
        assert fused_steps == 0
    (said,) = [record.getMessage() for record in caplog.records if record.name == sampling.log.name]
    assert reason in said


def test_it_lasts_through_copies_and_beside_the_fused_loss():
    model = use_fused_loss(use_fused_sampling(small_model()))
    wanted, _ = generate(model, do_sample=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        got, fused_steps = generate(twin, do_sample=True)
        assert torch.equal(got, wanted)
        assert fused_steps == STEPS - 1
    assert model(batch()["input_ids"]).logits.shape[-1] == VOCABULARY
    with pytest.raises(ValueError, match="no language-model head"):
        use_fused_sampling(AutoModel.from_config(model.config))
