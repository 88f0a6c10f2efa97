"""The fused loss and the FP32 head last, however a model is wrapped, copied, threaded or driven by `Trainer`."""

import copy
import functools
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from transformers import Trainer, TrainingArguments

import halfwide as hw
from halfwide.integrations.transformers import check_fp32_head, use_fp32_head, use_fused_loss
from halfwide.integrations.transformers import loss as fused_loss
from tests.support.fp32_head import (
    GRADIENT_TOLERANCE,
    assert_close_as_vectors,
    assert_matches,
    batch,
    gradients,
    pair,
    small_model,
    widen_head,
)

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

pytestmark = pytest.mark.usefixtures("stock_torch", "fresh_accelerate")

ROWS = [{name: value[0] for name, value in batch(seed=seed).items()} for seed in range(4)]


@pytest.fixture
def fresh_accelerate():
    """It keeps one mixed precision for the whole process."""
    accelerate.state.AcceleratorState._reset_state(True)
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False))


def prepare(model):
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


def unwrap(model):
    return accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)


def hook(model):
    return accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())


def rebind(model):
    """As a library does that patches a model, and later puts the stock forward back."""
    model.forward = inspect.unwrap(type(model).forward).__get__(model)
    return model


def duplicate(copier, model):
    twin = copier(model)
    model.lm_head.weight.data.fill_(torch.nan)  # so that a copy which calls the original shows
    return twin


CHANGES = {
    "fuse": use_fused_loss,
    "prepare": prepare,
    "unwrap": unwrap,
    "hook": hook,
    "unhook": accelerate.hooks.remove_hook_from_module,
    "rebind": rebind,
    "copy": functools.partial(duplicate, copy.deepcopy),
    "pickle": functools.partial(duplicate, lambda model: pickle.loads(pickle.dumps(model))),
}


@pytest.mark.parametrize(
    "history",
    [
        "prepare fuse unwrap",
        "prepare fuse unwrap pickle",
        "prepare fuse copy unwrap",
        "prepare fuse unwrap prepare copy",
        "fuse prepare copy",
        "fuse prepare unwrap pickle",
        "hook fuse unhook",
        "hook fuse copy unhook pickle",
        "fuse hook prepare unwrap unhook copy",
        "fuse rebind pickle",
    ],
)
def test_the_fused_loss_stays(history):
    model = small_model()
    for change in history.split():
        model = CHANGES[change](model)
    assert_matches(model, widen_head(small_model()), autocast=True)
    assert inspect.signature(model.forward) == inspect.signature(small_model().forward)
    assert type(model).__name__ == "LlamaForCausalLM"


def test_a_head_inside_another_module():
    models = pair("bert", is_decoder=True, tie_word_embeddings=False)
    assert_matches(pickle.loads(pickle.dumps(models[0])), models[1])


def test_a_model_that_was_pickled_with_the_wrapper_as_its_forward():
    model = small_model()
    settings = fused_loss._Settings("lm_head", 5, False, True, True)  # by position, as a pickle holds them
    model.forward = functools.partial(fused_loss._fused_forward, model.forward, model, model, settings)
    assert_matches(pickle.loads(pickle.dumps(model)), widen_head(small_model()))


@pytest.mark.parametrize(
    "name",
    [
        "transformers.head._wide_forward",
        "transformers.loss._fused_forward",
        "transformers.loss._Settings",
        "trl._forward",
        "trl._Settings",
    ],
)
def test_the_names_in_stored_pickles_are_found(name):
    module, _, member = name.rpartition(".")
    assert callable(pickle.loads(f"chalfwide.integrations.{module}\n{member}\n.".encode()))


def test_compiled_after_prepare():
    torch.compiler.reset()
    fused, reference = pair()
    prepare(use_fp32_head(fused)).compile(backend="aot_eager", fullgraph=True)
    assert_matches(fused, reference, batch() | {"use_cache": False}, autocast=True)


def test_a_replica_of_data_parallel_is_refused():
    replica = use_fused_loss(small_model())._replicate_for_data_parallel()
    with pytest.raises(TypeError, match=r"nn\.DataParallel.*torchrun"):
        replica(**batch())


@pytest.mark.parametrize("place", ["model.norm", "lm_head"])
def test_calls_of_every_kind_while_another_thread_is_inside_one(place):
    fused, reference = pair()
    stock_logits = small_model()(batch()["input_ids"]).logits
    inside, go_on = threading.Event(), threading.Event()

    def pause(module, args):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            assert go_on.wait(60)

    fused.get_submodule(place).register_forward_pre_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(fused, **batch(seed=2))
        try:
            assert inside.wait(60)
            assert torch.equal(fused(batch()["input_ids"]).logits, stock_logits)
            assert fused.state_dict().keys() == reference.state_dict().keys()
            assert_matches(fused, reference)
        finally:
            go_on.set()
    assert paused.result().logits is None
    torch.testing.assert_close(paused.result().loss, reference(**batch(seed=2)).loss, rtol=1e-5, atol=0)
    assert_matches(fused, reference)


def test_an_interrupted_call_leaves_nothing_behind():
    def interrupt(module, args):
        raise KeyboardInterrupt

    fused, reference = pair()
    with fused.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        fused(**batch())
    assert type(fused.lm_head) is torch.nn.Linear
    assert_matches(fused, reference)


def test_hooks_on_the_head_may_change_its_input():
    models = pair()
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 2)
        model.lm_head.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    assert_matches(*models)


# Trainer


def trainer(model, folder, kind=Trainer, settings=None, **keywords):
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    steps = {"max_steps": 1, "per_device_eval_batch_size": 2, "optim": "sgd", "max_grad_norm": 0}
    return kind(model, TrainingArguments(folder, **quiet, **steps, **(settings or {})), train_dataset=ROWS, **keywords)


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        loss = own_loss(outputs, inputs["labels"])
        return (loss, outputs) if return_outputs else loss


SMOOTHING = {"settings": {"label_smoothing_factor": 0.1}}


@pytest.mark.parametrize(
    ("keywords", "change"),
    [
        pytest.param(SMOOTHING, lambda model: model, id="smoothing"),
        pytest.param({"settings": {"label_smoothing_factor": 0.1, "bf16": True}}, with_lora, id="lora"),
        pytest.param({"compute_loss_func": own_loss}, lambda model: model, id="function"),
        pytest.param({"kind": OwnLoss}, lambda model: model, id="subclass"),
    ],
)
@pytest.mark.stress
def test_a_trainer_with_a_loss_of_its_own_gets_fp32_logits(keywords, change, tmp_path):
    losses, grads = [], []
    for model in (change(use_fused_loss(small_model())), widen_head(change(small_model()))):
        driver = trainer(model, tmp_path, **keywords)
        losses.append([driver.evaluate(ROWS)["eval_loss"]])
        model.zero_grad = lambda *args, **kwargs: None
        losses[-1].append(driver.train().training_loss)
        grads.append(gradients(model))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_close_as_vectors(*grads, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("change", [hw.nn.convert, use_fp32_head, torch.nn.Module.float])
def test_a_loss_function_gets_fp32_logits_from_any_head(change, tmp_path):
    seen = []

    def look(outputs, labels, num_items_in_batch=None):
        seen.append(outputs.logits.detach())
        return own_loss(outputs, labels)

    trainer(use_fused_loss(change(small_model())), tmp_path, compute_loss_func=look).train()
    assert seen[0].dtype == torch.float32
    assert not torch.equal(seen[0], seen[0].bfloat16().float())


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("mixtral", {"num_local_experts": 4, "output_router_logits": True})]
)
def test_predictions_and_metrics_are_stock(kind, settings, tmp_path):
    def metrics(found):
        logits = found.predictions[0] if isinstance(found.predictions, tuple) else found.predictions
        return {"mean": float(logits.mean())}

    fused = use_fused_loss(small_model(kind, **settings))
    stock = small_model(kind, **settings)
    ours, theirs = (trainer(model, tmp_path) for model in (fused, stock))
    torch.testing.assert_close(ours.predict(ROWS).predictions, theirs.predict(ROWS).predictions, rtol=0, atol=0)
    with hw.trace() as calls:
        ours.evaluate(ROWS)
    assert [call.op for call in calls] == ["logprobs"] * 2  # with no metrics, no logits
    ours.compute_metrics = theirs.compute_metrics = metrics
    assert ours.evaluate(ROWS)["eval_mean"] == theirs.evaluate(ROWS)["eval_mean"]
    assert ours.prediction_step(fused, batch(), prediction_loss_only=False)[1] is not None
    assert fused(**batch()).logits is None


# The FP32 head


def test_an_adapted_head_stays_fp32_when_its_hook_is_removed():
    model = with_lora(small_model())
    head = hook(model.get_output_embeddings())
    use_fp32_head(model)
    accelerate.hooks.remove_hook_from_module(head)
    check_fp32_head(model)


def test_a_forward_that_holds_on_to_the_stock_one_is_served():
    model = small_model()
    stock = model.lm_head.forward
    model.lm_head.forward = lambda hidden: stock(hidden)
    check_fp32_head(use_fp32_head(model))


@pytest.mark.parametrize("use", [use_fp32_head, use_fused_loss])
def test_a_copy_is_resized_and_tied_again(use):
    model = pickle.loads(pickle.dumps(use(small_model(tie_word_embeddings=True))))
    model.resize_token_embeddings(120, mean_resizing=False)
    model.set_output_embeddings(torch.nn.Linear(32, 120, bias=False, dtype=torch.bfloat16))
    model.tie_weights()
    reference = widen_head(small_model(tie_word_embeddings=True, vocab_size=120))
    reference.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(**batch()).loss, reference(**batch()).loss, rtol=1e-5, atol=0)


def test_logits_that_are_rounded_after_the_head_are_an_error():
    model = use_fp32_head(small_model())
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.bfloat16())
    with pytest.raises(RuntimeError, match=r"rounds its logits to torch\.bfloat16"):
        model(**batch())
