"""`use_fp32_router`, against the same router in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import halfwide as hw
from halfwide.integrations.transformers import use_experts, use_fp32_router
from halfwide.testing.judging import relative_error
from tests.integrations.transformers.test_experts import EXPERTS, HIDDEN, moe_model
from tests.support.models import tiny_model

DEEPSEEK = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
SETTINGS = {
    "qwen3_moe": {},
    "mixtral": {},
    "gpt_oss": {},
    "deepseek_v3": DEEPSEEK | {"moe_intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8, "head_dim": 64},
    "phimoe": {"num_local_experts": EXPERTS},  # its router is a Linear
    "afmoe": {"num_experts": EXPERTS, "moe_intermediate_size": 8, "num_dense_layers": 0},  # its router holds one
}
FP32_BOUND = 2**-20


def build(kind, dtype=torch.bfloat16, device="cpu"):
    model = moe_model(kind, dtype, device, top_k=2, **SETTINGS[kind]).eval()
    router_of(model).to(dtype)  # DeepSeek-V3's is built in FP32
    for parameter in router_of(model).parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def router_of(model):
    block = model.model.layers[0].mlp
    return block.router if hasattr(block, "router") else block.gate


def route(router, hidden):
    """The logits, the weights and the ids."""
    if type(router).__name__.startswith("Afmoe"):
        return router(hidden[None], hidden.new_zeros(EXPERTS, dtype=torch.float32))
    return router(hidden.clone())


class InFloat64(TorchFunctionMode):
    """Some routers cast their operands to FP32, whatever they were."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            return func(*(None if tensor is None else tensor.double() for tensor in args))
        return func(*args, **kwargs or {})


def exactly(router, hidden):
    with InFloat64():
        return route(router, hidden.double())


def changed_tokens(ids, want):
    return int((ids.sort().values != want.sort().values).any(-1).sum())


def gemms_in(calls):
    return [call.problem.out.dtype for call in calls if call.op == "mm"]


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_chosen_experts_and_the_gradients_are_those_of_float64(kind, autocast, device):
    model, hidden = build(kind, device=device), torch.randn(2000, HIDDEN).to(device, torch.bfloat16).requires_grad_()
    router, wide = router_of(model), copy.deepcopy(router_of(model)).double()
    want_logits, want_weights, want_ids = exactly(wide, hidden)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        is_fp32_already = kind == "deepseek_v3" and not autocast
        assert is_fp32_already or changed_tokens(route(router, hidden)[2], want_ids) > 0
        use_fp32_router(model)
        with hw.trace() as calls:
            logits, weights, ids = route(router, hidden)
    assert gemms_in(calls) == [torch.float32]
    assert relative_error(logits, want_logits) < FP32_BOUND
    assert changed_tokens(ids, want_ids) == 0

    upstream = torch.randn(2000, EXPERTS, device=device)
    got = torch.autograd.grad((weights * upstream.gather(1, ids)).sum(), [hidden, *router.parameters()])
    exact = torch.autograd.grad((want_weights * upstream.gather(1, want_ids)).sum(), [hidden, *wide.parameters()])
    for ours, want in zip(got, exact, strict=True):
        assert relative_error(ours, want.double()) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(("kind", "dtype"), [("gpt_oss", torch.float32), ("deepseek_v3", torch.bfloat16)], ids=str)
def test_fp32_weights_under_autocast_keep_all_their_bits(kind, dtype, device):
    model, hidden = build(kind, torch.float32, device), torch.randn(50, HIDDEN).to(device, dtype)
    want = exactly(router_of(model), hidden)[0]
    with torch.autocast(device, torch.bfloat16):
        assert relative_error(route(router_of(use_fp32_router(model)), hidden)[0], want) < FP32_BOUND


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_model_trains_with_its_auxiliary_loss(kind, fused, device):
    def trained(model):
        result = model(tokens, labels=tokens, output_router_logits=True)
        (result.loss + result.aux_loss).backward()
        return [*result.router_logits, result.aux_loss, result.logits, router_of(model).weight.grad]

    model, tokens = build(kind, torch.float16, device).train(), torch.randint(3, 96, (2, 6), device=device)
    exact = trained(copy.deepcopy(model).double())
    got = trained(use_fp32_router(use_experts(model) if fused else model))
    assert [tensor.dtype for tensor in got] == [torch.float32] * 2 + [torch.float16] * 2
    for ours, want in zip(got, exact, strict=True):
        assert relative_error(ours, want.double()) < 8 * torch.finfo(torch.float16).eps


def assert_served(model):
    with hw.trace() as calls:
        logits = model(input_ids=torch.randint(3, 96, (1, 5)), output_router_logits=True).router_logits
    assert {tensor.dtype for tensor in logits} == {torch.float32}
    assert gemms_in(calls).count(torch.float32) == 1


def test_it_is_idempotent_follows_copies_and_saves_a_stock_model(tmp_path):
    model = build("qwen3_moe")
    keys = list(model.state_dict())
    assert use_fp32_router(use_fp32_router(model)) is model
    assert list(model.state_dict()) == keys
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_served(each)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(router_of(loaded).weight, router_of(model).weight)
    assert route(router_of(loaded), torch.ones(1, HIDDEN).bfloat16())[0].dtype == torch.bfloat16


@pytest.mark.parametrize("router_first", [False, True])
def test_convert_does_not_round_the_logits(router_first):
    model, hidden = build("afmoe"), torch.randn(50, HIDDEN).bfloat16()
    want = exactly(router_of(model), hidden)[0]
    model = hw.nn.convert(use_fp32_router(model)) if router_first else use_fp32_router(hw.nn.convert(model))
    assert relative_error(route(router_of(model), hidden)[0], want) < FP32_BOUND


@pytest.mark.parametrize("router_first", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"target_parameters": ["mlp.gate.weight", "mlp.experts.down_proj"]}, {"modules_to_save": ["gate"]}],
    ids=lambda settings: next(iter(settings)),
)
def test_it_holds_through_peft_and_merging(settings, router_first):
    peft = pytest.importorskip("peft")
    config, model = peft.LoraConfig(r=2, target_modules=["q_proj"], **settings), build("qwen3_moe")
    model = peft.get_peft_model(use_fp32_router(model) if router_first else model, config)
    assert_served(model if router_first else use_fp32_router(model))
    assert_served(model.merge_and_unload())


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_a_router_compiles_to_one_graph(kind, device):
    torch.compiler.reset()
    router = router_of(use_fp32_router(build(kind, device=device)))
    hidden = torch.randn(9, HIDDEN).to(device, torch.bfloat16)
    with hw.trace() as calls:
        got = torch.compile(router, fullgraph=True, backend="eager")(hidden)
    assert gemms_in(calls) == [torch.float32]
    torch.testing.assert_close(got, router(hidden), rtol=0, atol=0)


def with_forward(forward):
    """A served router with another forward, and an input for it."""
    router = router_of(use_fp32_router(build("mixtral")))
    router.forward = forward.__get__(router)
    return router, torch.randn(9, HIDDEN).bfloat16()


def test_an_operand_that_is_written_to_after_its_cast_is_used_as_it_is():
    router, hidden = with_forward(lambda self, x: F.linear(x.float().add_(0.001), self.weight.float()))
    assert relative_error(router(hidden), F.linear(hidden.double() + 0.001, router.weight.double())) < FP32_BOUND


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: (x @ self.weight.T).float().topk(2), "computes a 16-bit .*matmul"),
        (lambda self, x: F.linear(x, self.weight).type_as(x).topk(2), "rounds its scores to 16 bits before topk"),
    ],
)
def test_a_router_that_would_still_round_raises(forward, message):
    router, hidden = with_forward(forward)
    with pytest.raises(RuntimeError, match=f"can't serve MixtralTopKRouter, which {message}"):
        router(hidden)


def test_a_model_that_cannot_be_served_is_refused():
    with pytest.raises(TypeError, match="must be a transformers or PEFT model"):
        use_fp32_router(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        use_fp32_router(tiny_model())
    model = build("mixtral")
    router_of(model).to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"weight of MixtralTopKRouter must be .* of torch\.float8_e4m3fn"):
        use_fp32_router(model)
    del model.model.layers[0].mlp.gate
    with pytest.raises(ValueError, match=r"named gate or router beside model\.layers\.0\.mlp\.experts"):
        use_fp32_router(model)
