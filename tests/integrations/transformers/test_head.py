"""`use_fp32_head`, against each way that a head silently drops to 16 bits."""

import copy
import pickle

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from peft import LoraConfig, TrainableTokensConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import halfwide as hw
from halfwide.integrations.transformers import check_fp32_head, use_fp32_head
from halfwide.testing.judging import relative_error
from tests.support.checks import TorchCalls, runs_on
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("stock_torch")

TOKENS = torch.arange(3, 15).view(2, 6)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def through_head(model):
    """The hidden states that reach the head in float64, and the logits that leave it."""
    seen = []
    with model.get_output_embeddings().register_forward_hook(lambda _, args, out: seen.append((args[0], out))):
        model(input_ids=TOKENS.to(model.device))
    ((hidden, logits),) = seen
    return hidden.detach().double(), logits


def assert_fp32_accuracy(model, weight=None):
    hidden, logits = through_head(model)
    head = model.get_output_embeddings()
    exact = hidden @ (head.weight if weight is None else weight).detach().double().T
    if getattr(head, "bias", None) is not None:
        exact += head.bias.detach()
    assert logits.dtype == torch.float32
    assert relative_error(logits.detach(), exact) < 1e-6
    check_fp32_head(model)


def in_either_order(change, model, head_first):
    return change(use_fp32_head(model)) if head_first else use_fp32_head(change(model))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "cohere", "granite", "phi", "mamba"])
def test_weights_stay_16_bit_and_tied(kind, tied):
    model = tiny_model(kind, tied)
    parameters = list(model.parameters())
    assert use_fp32_head(model) is model
    assert_fp32_accuracy(model)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.lm_head.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("tied", [False, True])
def test_resizing(tied):
    model = use_fp32_head(tiny_model(tied=tied), precise=True)
    model.resize_token_embeddings(120, mean_resizing=False)
    assert_fp32_accuracy(model)
    assert (model.lm_head.out_features, model.lm_head.precise) == (120, True)


@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_is_stock_and_the_check_says_to_apply_it_again(tied, tmp_path):
    model = use_fp32_head(tiny_model(tied=tied))
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    with pytest.raises(RuntimeError, match="call use_fp32_head"):
        check_fp32_head(loaded)
    assert torch.equal(use_fp32_head(loaded)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("removed", [False, True])
def test_accelerate_hooks(removed, head_first):
    def hook(model):
        add_hook_to_module(model.lm_head, AlignDevicesHook(execution_device="cpu"))
        if removed:
            remove_hook_from_module(model.lm_head)
        return model

    assert_fp32_accuracy(in_either_order(hook, tiny_model(), head_first))


def test_a_head_offloaded_by_device_map(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="auto", device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert_fp32_accuracy(use_fp32_head(offloaded), model.lm_head.weight)


def with_lora(model, bf16_adapters=False, **config):
    lora = LoraConfig(r=4, lora_alpha=8, target_modules=["lm_head"], init_lora_weights=False, **config)
    return get_peft_model(model, lora, autocast_adapter_dtype=not bf16_adapters)


def merged_weight(head):
    return (
        head.base_layer.weight.double() + 2 * head.lora_B.default.weight.double() @ head.lora_A.default.weight.double()
    )


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bf16_adapters", [False, True])
def test_lora_on_the_head(bf16_adapters, autocast, head_first, device):
    model = in_either_order(lambda m: with_lora(m, bf16_adapters), tiny_model().to(device), head_first)
    head = model.get_output_embeddings()
    assert head.lora_B.default.weight.dtype == (torch.bfloat16 if bf16_adapters else torch.float32)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_fp32_accuracy(model, merged_weight(head))
        loss = model(input_ids=TOKENS.to(device), labels=TOKENS.to(device)).loss
    loss.backward()
    assert head.lora_A.default.weight.grad.abs().sum() > 0
    assert head.lora_B.default.weight.grad.abs().sum() > 0
    with model.disable_adapter():
        assert_fp32_accuracy(model, head.base_layer.weight)
    assert_fp32_accuracy(model.merge_and_unload())


@pytest.mark.parametrize("head_first", [False, True])
def test_lora_with_convert(head_first):
    model = in_either_order(hw.nn.convert, with_lora(tiny_model(), bf16_adapters=True), head_first)
    assert_fp32_accuracy(model, merged_weight(model.get_output_embeddings()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_adapter(duplicate):
    model = duplicate(use_fp32_head(with_lora(tiny_model())))
    head = model.get_output_embeddings()
    head.lora_B.default.weight.data.mul_(3)
    assert_fp32_accuracy(model, merged_weight(head))


def test_lora_compiles_as_one_graph():
    head = use_fp32_head(with_lora(tiny_model(), bf16_adapters=True)).get_output_embeddings()
    hidden = torch.randn(5, 32).bfloat16()
    assert torch.equal(torch.compile(head, backend="aot_eager", fullgraph=True)(hidden), head(hidden))


def test_an_unmerged_adapter_refuses_batch_invariant():
    with pytest.raises(hw.RouteError, match="can't keep batch_invariant"):
        use_fp32_head(with_lora(tiny_model()), batch_invariant=True)(input_ids=TOKENS)


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("promise", ["precise", "batch_invariant"])
def test_a_promise_from_convert_holds_in_either_order_and_through_resizing(promise, head_first):
    model = in_either_order(lambda m: hw.nn.convert(m, **{promise: True}), tiny_model(), head_first)
    for vocabulary in (96, 120):
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        with runs_on("widen") as calls:
            model.lm_head(torch.ones(1, 32, dtype=torch.bfloat16))
        assert getattr(calls[0].problem, promise)


@pytest.mark.parametrize("head_first", [False, True])
def test_an_unmerged_adapter_refuses_batch_invariant_from_convert_too(head_first):
    model = in_either_order(lambda m: hw.nn.convert(m, batch_invariant=True), with_lora(tiny_model(), True), head_first)
    with pytest.raises(hw.RouteError, match="can't keep batch_invariant"):
        model(input_ids=TOKENS)


def test_dora():
    model = use_fp32_head(with_lora(tiny_model(), use_dora=True))
    check_fp32_head(model)
    logits = through_head(model)[1]
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize(
    ("tied", "config"),
    [
        (True, LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 4])),
        (True, TrainableTokensConfig(token_indices=[3, 4])),
        (False, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])),
    ],
)
def test_trainable_tokens_and_modules_to_save(tied, config, head_first):
    model = tiny_model(tied=tied)
    weight = model.lm_head.weight.detach().clone()
    model = in_either_order(lambda m: get_peft_model(m, copy.deepcopy(config)), model, head_first)
    assert not isinstance(model.get_output_embeddings(), torch.nn.Linear)
    assert_fp32_accuracy(model, weight)


def test_fp32_master_weights_under_autocast():
    model = use_fp32_head(tiny_model(dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16), runs_on("widen"):
        hidden, logits = through_head(model)
    exact = hidden.bfloat16().double() @ model.lm_head.weight.detach().bfloat16().double().T
    assert relative_error(logits.detach(), exact) < 1e-6


def test_heads_that_cannot_be_served_are_refused():
    with pytest.raises(ValueError, match="LlamaModel has no language-model head"):
        use_fp32_head(AutoModel.from_config(tiny_model().config))
    with pytest.raises(TypeError, match="must be a transformers or PEFT model"):
        use_fp32_head(torch.nn.Linear(2, 2))
    model = tiny_model()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().to(torch.int8), requires_grad=False)
    with pytest.raises(TypeError, match=r"torch\.int8; leave it unquantised"):
        use_fp32_head(model)
    assert type(model.lm_head) is torch.nn.Linear


def test_smollm2_generates():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = use_fp32_head(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    hidden = []
    model.lm_head.register_forward_pre_hook(lambda _, args: hidden.append(args[0][:, -1]))
    with runs_on("widen") as calls:
        result = model.generate(
            **prompt, max_new_tokens=10, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
    assert "Paris" in tokenizer.decode(result.sequences[0])
    assert len(calls) == len(result.logits)

    states = torch.cat(hidden)
    weight = model.lm_head.weight.detach()
    exact = (states.double() @ weight.double().T).log_softmax(1)
    ours, narrow = (
        (logits.double().log_softmax(1) - exact).abs().max() for logits in (torch.cat(result.logits), states @ weight.T)
    )
    assert ours * 100 < narrow
    with torch.no_grad(), TorchCalls() as seen:
        model.lm_head(states)
    assert seen.largest_fp32_bytes() < weight.nbytes / 10
