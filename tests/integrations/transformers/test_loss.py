"""`use_fused_loss`, against each model's own loss with an FP32 head."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import halfwide as hw
from halfwide.integrations.transformers import check_fp32_head, use_fp32_head, use_fused_loss
from tests.support.checks import TorchCalls
from tests.support.fp32_head import (
    GRADIENT_TOLERANCE,
    VOCABULARY,
    assert_close_as_vectors,
    assert_matches,
    batch,
    gradients,
    pair,
    small_model,
    step,
    widen_head,
)

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

pytestmark = pytest.mark.usefixtures("stock_torch")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("gemma3_text", {"final_logit_softcapping": 5.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),
        ("gpt2", {}),
        ("mamba", {}),
    ],
)
def test_each_family(kind, settings):
    assert_matches(*pair(kind, **settings))


def test_the_auxiliary_loss_of_experts_is_added():
    models = pair("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    got, wanted = assert_matches(*models)
    assert got.aux_loss == wanted.aux_loss > 0


def test_a_setting_that_changes_later_is_followed():
    models = pair("gemma2", final_logit_softcapping=3.0)
    for model in models:
        step(model, batch())
        model.config.final_logit_softcapping = 1.5
    assert_matches(*models)


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch(seed=3)["labels"]},
        {"ignore_index": 7, "labels": batch()["labels"].clamp(min=7)},
        {"logits_to_keep": 4, "labels": batch(length=4, seed=3)["input_ids"]},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_the_arguments_of_the_loss(extra):
    assert_matches(*pair(), batch() | extra)


def test_tuples_and_positional_labels():
    model = use_fused_loss(small_model())
    inputs = batch()
    wanted = model(**inputs).loss
    loss, logits, *_ = model(**inputs, return_dict=False)
    assert (loss, logits) == (wanted, None)
    positional = [inputs.get(name) for name in list(inspect.signature(model.forward).parameters)[:6]]
    output = model(*positional)
    assert (output.loss, output.logits) == (wanted, None)


def test_a_batch_with_nothing_to_learn_gives_zero():
    model = use_fused_loss(small_model())
    assert step(model, batch() | {"labels": torch.full((2, 9), -100)}).loss == 0
    assert not any(grad.any() for grad in gradients(model).values())


def test_no_logits_are_stored():
    model = use_fused_loss(small_model(vocab_size=2**15), max_scratch=2**21)
    inputs = batch(length=256)
    with TorchCalls() as recorded:
        step(model, inputs)
    sizes = [result.numel() for _, _, result in recorded.calls if isinstance(result, torch.Tensor)]
    assert max(sizes) <= inputs["labels"].numel() * 2**15 / 4


def test_calls_without_labels_and_generation_are_unchanged():
    fused = use_fused_loss(small_model())
    stock = small_model()
    tokens = batch()["input_ids"]
    step(fused, batch())
    with hw.trace() as calls:
        assert torch.equal(fused(tokens).logits, stock(tokens).logits)
        assert torch.equal(fused.generate(tokens, max_new_tokens=3), stock.generate(tokens, max_new_tokens=3))
    assert not calls
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)


def test_a_second_call_replaces_the_settings():
    model = use_fused_loss(use_fused_loss(small_model()), batch_invariant=True, recompute=False, in_eval=False)
    assert torch.equal(model(**batch()).loss, small_model()(**batch()).loss)
    with hw.trace() as calls:
        assert model.train()(**batch()).logits is None
    assert [(call.problem.batch_invariant, call.problem.flags.saves_exp) for call in calls] == [(True, True)]


def test_with_an_fp32_head_and_its_own_scale():
    model, reference = (use_fp32_head(small_model("granite", logits_scaling=2.0)) for _ in range(2))
    for head in (model.lm_head, reference.lm_head):
        head.scale, head.softcap = 0.7, 4.0
    assert_matches(use_fused_loss(model), reference)
    check_fp32_head(model)


@pytest.mark.parametrize("tied", [False, True])
def test_resizing(tied):
    models = use_fused_loss(small_model(tie_word_embeddings=tied)), small_model(tie_word_embeddings=tied)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_matches(models[0], widen_head(models[1]), batch(vocabulary=120))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    fused, reference = pair()
    fused.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches(fused, reference)


def test_fp32_weights_need_autocast():
    fused, reference = pair(dtype=torch.float32)
    with pytest.raises(TypeError, match="float32 and autocast is off"):
        fused(**batch())
    assert_matches(fused, reference, autocast=True)


def test_copies_are_their_own_and_checkpoints_are_stock(tmp_path):
    fused, reference = pair()
    fused.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(**batch()).loss, small_model()(**batch()).loss)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_matches(twin, reference)
    assert not gradients(fused)


def test_under_accelerate_hooks():
    fused, reference = pair()
    assert_matches(use_fused_loss(accelerate.hooks.add_hook_to_module(fused, accelerate.hooks.ModelHook())), reference)
    offloaded = accelerate.cpu_offload(use_fused_loss(small_model()), execution_device=torch.device("cpu"))
    with torch.no_grad():
        torch.testing.assert_close(offloaded(**batch()).loss, reference(**batch()).loss, rtol=1e-5, atol=0)
    assert offloaded.lm_head.weight.is_meta


def test_trainer_accumulates_and_evaluates(tmp_path):
    rows = [{name: value[0] for name, value in batch(seed=seed).items()} for seed in range(4)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1, "bf16": True}
    args = TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
    results = []
    for model in pair(dtype=torch.float32):
        trainer = Trainer(model, args, train_dataset=rows)
        results.append((trainer.evaluate(rows)["eval_loss"], trainer.train().training_loss))
    assert results[0] == pytest.approx(results[1], rel=1e-5)


def lora(*targets, **settings):
    return peft.LoraConfig(r=4, lora_alpha=2, target_modules=["q_proj", *targets], init_lora_weights=False, **settings)


def adapted(model, config):
    torch.manual_seed(1)
    return peft.get_peft_model(model, copy.deepcopy(config)).train()


ADAPTERS = {
    "below": lora(),
    "head": lora("lm_head"),
    "bias": lora("lm_head", lora_bias=True),
    "dropout": lora("lm_head", lora_dropout=0.5),
    "saved": lora(modules_to_save=["lm_head"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft(name, order):
    config = ADAPTERS[name]
    model = small_model("phi")
    fused = adapted(use_fused_loss(model), config) if order == "before" else use_fused_loss(adapted(model, config))
    assert_matches(fused, widen_head(adapted(small_model("phi"), config)))


def test_trainable_tokens_in_a_tied_head():
    config = lora(trainable_token_indices=[5, 9, 40])
    fused, reference = (adapted(small_model(tie_word_embeddings=True), config) for _ in range(2))
    for model in (fused, reference):
        model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data.mul_(2)
    assert_matches(use_fused_loss(fused), use_fp32_head(reference))


def test_adapters_that_are_added_disabled_or_merged():
    fused, reference = (adapted(small_model(), lora("lm_head")) for _ in range(2))
    for model in (fused, reference):
        torch.manual_seed(3)
        model.add_adapter("second", lora("lm_head"))
        model.base_model.set_adapter(["default", "second"])
    assert_matches(use_fused_loss(fused), widen_head(reference))
    with fused.disable_adapter():
        assert fused(**batch()).loss == use_fused_loss(small_model())(**batch()).loss
    for model in (fused, reference):
        model.merge_adapter()
    torch.testing.assert_close(fused(**batch()).loss, reference(**batch()).loss, rtol=1e-5, atol=0)
    assert_matches(fused.unload().requires_grad_(), reference.unload().requires_grad_())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora("lm_head", use_dora=True), "DoraLinearVariant"),
        (peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[]), "peft.tuners.ia3"),
    ],
)
def test_other_adapters_on_the_head_are_refused(config, message):
    with pytest.raises(TypeError, match=message):
        use_fused_loss(adapted(small_model(), config))
    with pytest.raises(TypeError, match=message):
        adapted(use_fused_loss(small_model()), config)(**batch())


def test_a_factor_inside_a_wrapper_is_refused():
    """PEFT's policy for FSDP1 wraps each factor, whose gradient is then averaged only if it is called."""
    model = use_fused_loss(adapted(small_model(), lora("lm_head")))
    factors = model.get_output_embeddings().lora_B
    factors["default"] = torch.nn.Sequential(factors["default"])
    with pytest.raises(TypeError, match="a factor of its adapter 'default' is a Sequential; under FSDP1"):
        model(**batch())


def test_mixed_adapter_batches_are_refused():
    model = use_fused_loss(adapted(small_model(), lora("lm_head"))).eval()
    with pytest.raises(TypeError, match="adapter_names"):
        model(**batch(), adapter_names=["default", "__base__"])


def with_loss(model, function):
    model.loss_function = lambda logits, labels, **_: function(logits, labels)
    return model


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda logits, labels: flat_loss(logits[..., :-1, :].contiguous(), labels[:, 1:], label_smoothing=0.1),
        lambda logits, labels: flat_loss(logits[:, 2:], labels[:, 2:], reduction="none").square().sum(),
        lambda logits, labels: flat_loss(logits[..., :90], labels.clamp(max=89)),
        lambda logits, labels: flat_loss(-2 * (logits / 3).tanh() / 0.5, labels),
    ],
)
def test_a_loss_function_of_the_users_own(function):
    assert_matches(*(with_loss(model, function) for model in pair()))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits, labels: flat_loss(logits, labels) + logits.logsumexp(-1).mean(), "logits.logsumexp"),
        (lambda logits, labels: flat_loss(logits + 1, labels), "arithmetic"),
        (lambda logits, labels: flat_loss(logits * torch.ones(VOCABULARY), labels), "by a Tensor"),
        (lambda logits, labels: flat_loss(torch.sigmoid(logits), labels), "to sigmoid"),
        (lambda logits, labels: flat_loss(logits.tanh().tanh(), labels), "twice"),
        (lambda logits, labels: flat_loss(logits[..., 1:], labels), "part"),
        (lambda logits, labels: flat_loss(logits.view(-1, VOCABULARY // 2), labels), "reshapes"),
        (lambda logits, labels: flat_loss(logits, labels, weight=torch.ones(VOCABULARY)), "given weight"),
        (lambda logits, labels: logits.__setitem__(0, 0), "overwrites"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(function, message):
    model = with_loss(use_fused_loss(small_model()), function)
    with pytest.raises(TypeError, match=f"can't reproduce.*{message}"):
        model(**batch())
    assert torch.equal(model(batch()["input_ids"]).logits, small_model()(batch()["input_ids"]).logits)


def test_heads_that_do_more_than_a_gemm_are_refused():
    model = use_fused_loss(small_model())
    doubling = model.lm_head.register_forward_hook(lambda module, args, output: output * 2)
    with doubling, pytest.raises(TypeError, match="a hook on its Linear"):
        model(**batch())
    model.lm_head.forward = lambda hidden: F.linear(hidden, F.normalize(model.lm_head.weight))
    with pytest.raises(TypeError, match="has been replaced"):
        model(**batch())
    with pytest.raises(ValueError, match="no language-model head"):
        use_fused_loss(model.model)
    with pytest.raises(TypeError, match="transformers or PEFT model"):
        use_fused_loss(model.lm_head)


def test_compiled_as_one_graph():
    torch.compiler.reset()
    models = [small_model("gemma2", final_logit_softcapping=3.0, tie_word_embeddings=False) for _ in range(2)]
    fused, reference = (adapted(model, ADAPTERS["head"]) for model in models)
    use_fused_loss(fused).compile(backend="aot_eager", fullgraph=True)
    assert_matches(fused, widen_head(reference), batch() | {"use_cache": False})


def check_under_fsdp2(mesh):
    """Each rank has a batch of its own. `make test-trl` runs this on two."""
    rank = mesh.get_rank()
    layouts = [
        (True, None, lambda model: []),
        (False, None, lambda model: [model.lm_head]),
        (True, None, lambda model: [[model.model.norm, model.model.embed_tokens, model.lm_head]]),  # accelerate's
        (False, "head", lambda model: [model.lm_head.lora_B["default"], model.lm_head.base_layer]),
    ]
    for tied, adapter, units in layouts:
        models = [small_model(dtype=torch.float32, tie_word_embeddings=tied) for _ in range(2)]
        sharded, reference = (adapted(model, ADAPTERS[adapter]) if adapter else model for model in models)
        for unit in [*units(use_fused_loss(sharded)), sharded]:
            fully_shard(unit, mesh=mesh)
        loss = step(sharded, batch(seed=rank), autocast=True).loss
        with torch.autocast("cpu", torch.bfloat16):
            losses = torch.stack([widen_head(reference)(**batch(seed=seed)).loss for seed in range(mesh.size())])
        losses.mean().backward()
        torch.testing.assert_close(loss, losses[rank], rtol=1e-5, atol=0)
        assert_close_as_vectors(gradients(sharded), gradients(reference), GRADIENT_TOLERANCE)
    rounding = use_fused_loss(small_model())
    fully_shard(rounding.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    with pytest.raises(TypeError, match="output_dtype"):
        fully_shard(rounding, mesh=mesh)(**batch())


def test_under_fsdp2(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        check_under_fsdp2(init_device_mesh("cpu", (1,)))
    finally:
        dist.destroy_process_group()
