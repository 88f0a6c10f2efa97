"""Which experts take a fused activation, and that they and all others compute what the model's own code does."""

import copy
import functools
import importlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig
from transformers.activations import ACT2FN, SiLUActivation
from transformers.integrations import moe

import halfwide as hw
from halfwide.integrations.transformers import gates, register_experts, use_experts
from halfwide.integrations.transformers.experts import is_experts
from halfwide.testing.judging import relative_error
from tests.integrations.transformers.test_experts import (
    EXPERTS,
    HIDDEN,
    activations_in,
    both_ways,
    default_route,
    experts_of,
    moe_model,
    routed,
)

BOUND = 2 * torch.finfo(torch.float16).eps


def build(family, name, device="cpu", **settings):
    """One layer of a family's experts, in FP16."""
    register_experts()
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = AutoConfig.for_model(family).get_text_config()
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
    sizes |= {"hidden_size": HIDDEN, "intermediate_size": 24, "moe_intermediate_size": 24}
    for setting, value in (sizes | settings).items():
        setattr(config, setting, value)
    kind = getattr(module, name)
    experts = kind(config, 0) if "layer_idx" in inspect.signature(kind).parameters else kind(config)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    config._experts_implementation = "halfwide"
    return experts.to(device, torch.float16)


def check(experts, activation, device="cpu", through=None):
    """Against transformers in float64."""
    batch = routed(torch.float16, device)
    with hw.trace() as calls:
        got = both_ways(experts if through is None else through, *batch)
    assert activations_in(calls) == [activation]
    route = "triton" if activation and device != "cpu" else "composed"
    assert {call.route for call in calls if call.op == "moe"} == {route}
    wide = copy.deepcopy(experts).double()
    wide.config._experts_implementation = "batched_mm"  # which calls `_apply_gate`, as not every eager forward does
    exact = both_ways(wide, *(tensor.double() if tensor.is_floating_point() else tensor for tensor in batch))
    for ours, want in zip(got, exact, strict=True):
        assert relative_error(ours, want) < BOUND


def qwen(device="cpu", **settings):
    return build("qwen3_moe", "Qwen3MoeExperts", device, **settings)


def gpt_oss(**settings):
    return build("gpt_oss", "GptOssExperts", **settings)


CURVES = {
    "silu": ("swiglu", None),
    "swish": ("swiglu", None),
    "gelu": ("geglu", "gelu"),
    "gelu_pytorch_tanh": ("geglu_tanh", "gelu_tanh"),
    "gelu_new": ("geglu_tanh", "gelu_tanh"),
    "gelu_fast": ("geglu_tanh", "gelu_tanh"),
    "relu2": (None, "relu2"),
    "quick_gelu": (None, None),
    "gelu_python": (None, None),
    "prelu": (None, None),  # it has a parameter
}


@pytest.mark.parametrize("curve", CURVES)
def test_the_default_gate_and_no_gate_with_each_activation(curve, device):
    gated, ungated = CURVES[curve]
    check(qwen(device, hidden_act=curve), gated, device)
    check(build("nemotron_h", "NemotronHExperts", device, mlp_hidden_act=curve), ungated, device)


@pytest.mark.parametrize(
    ("act_fn", "activation"),
    [(F.silu, "swiglu"), (torch.nn.GELU(), "geglu"), (torch.nn.GELU("tanh"), "geglu_tanh"), (torch.tanh, None)],
)
def test_torchs_own_activations(act_fn, activation):
    experts = qwen()
    del experts.act_fn
    experts.act_fn = act_fn
    check(experts, activation)


CLAMPED = {"swiglu_alpha": 1.3, "swiglu_limit": 1.5}


@pytest.mark.parametrize(
    ("family", "name", "settings", "activation"),
    [
        ("gpt_oss", "GptOssExperts", CLAMPED, "clamped_swiglu"),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", CLAMPED, "clamped_swiglu"),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", CLAMPED, "clamped_swiglu"),
        ("beam", "BeamExperts", {}, "swiglu"),
        ("bailing_hybrid", "BailingHybridExperts", {"swiglu_limits": [0]}, "swiglu"),
        ("step3p7", "Step3p7Experts", {"swiglu_limits": [0]}, "swiglu"),
        ("step3p7", "Step3p7Experts", {"swiglu_limits": [1.5]}, None),
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 1.5}, None),
    ],
)
def test_each_family_with_a_gate_of_its_own(family, name, settings, activation, device):
    pytest.importorskip(f"transformers.models.{family}")
    experts = build(family, name, device, **settings)
    if not is_experts(experts):
        pytest.skip("in this release of transformers, these experts take no experts_implementation")
    check(experts, activation, device)


def doubled(function):
    return functools.wraps(function)(lambda *args: 2 * function(*args))


def subclass(module, method):
    stock = type(module)
    module.__class__ = type(stock.__name__, (stock,), {method: doubled(getattr(stock, method))})


def double_the_gradient(module, grads, *_):
    return (2 * grads[0],)


CHANGES = {
    "a subclass's gate": lambda experts, _: subclass(experts, "_apply_gate"),
    "a patched class": lambda experts, patch: patch.setattr(
        type(experts), "_apply_gate", doubled(moe._default_apply_gate)
    ),
    "a patched layer": lambda experts, _: vars(experts).update(_apply_gate=lambda rows: rows[:, ::2]),
    "another layer's gate": lambda experts, _: vars(experts).update(_apply_gate=qwen(hidden_act="gelu")._apply_gate),
    "a subclass's activation": lambda experts, _: subclass(experts.act_fn, "forward"),
    "a subclass's call": lambda experts, _: subclass(experts.act_fn, "__call__"),
    "a patched activation": lambda experts, _: vars(experts.act_fn).update(forward=torch.tanh),
    "a patched activation class": lambda _, patch: patch.setattr(
        SiLUActivation, "forward", doubled(SiLUActivation.forward)
    ),
    "a hook": lambda experts, _: experts.act_fn.register_forward_hook(lambda module, args, out: 2 * out),
    "a pre-hook": lambda experts, _: experts.act_fn.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "a backward hook": lambda experts, _: experts.act_fn.register_full_backward_hook(double_the_gradient),
    "a backward pre-hook": lambda experts, _: experts.act_fn.register_full_backward_pre_hook(double_the_gradient),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_ends_the_fusion(change, monkeypatch):
    experts = qwen()
    check(experts, "swiglu")
    CHANGES[change](experts, monkeypatch)
    check(experts, None)


def test_a_hook_on_all_modules_ends_the_fusion_while_it_lasts():
    experts = qwen()
    register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda module, args, out: 2 * out if isinstance(module, SiLUActivation) else None):
        check(experts, None)
    check(experts, "swiglu")


def test_a_clamps_settings_are_read_on_each_call():
    experts = gpt_oss()
    check(experts, "clamped_swiglu")
    experts.alpha = 0.5
    check(experts, "clamped_swiglu")
    experts.alpha = torch.nn.Parameter(torch.ones(24, dtype=torch.float16))
    check(experts, None)


def test_a_release_whose_gate_reads_a_further_setting_is_not_fused():
    source = "def _default_apply_gate(self, x):\n gate, up = x.chunk(2, dim=-1)\n return self.act_fn(gate) * up"
    experts = qwen()
    for addition, activation in (("", "swiglu"), (" * self.gain", None)):
        exec(source + addition, release := {"__name__": moe.__name__})
        experts._apply_gate = release["_default_apply_gate"].__get__(experts)
        assert gates.fused_activation(experts) == activation


@pytest.mark.usefixtures("stock_torch")
def test_a_compiled_layer_notices_a_change(monkeypatch):
    torch.compiler.reset()
    experts = qwen()
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    check(experts, "swiglu", through=compiled)
    experts.act_fn = ACT2FN["gelu_pytorch_tanh"]
    check(experts, "geglu_tanh", through=compiled)
    monkeypatch.setattr(type(experts), "_apply_gate", lambda self, rows: rows[:, ::2])
    check(experts, None, through=compiled)

    experts = gpt_oss()
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    for experts.alpha in (1.702, 0.5):
        check(experts, "clamped_swiglu", through=compiled)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("targets", [["gate_up_proj", "down_proj"], ["down_proj"]], ids=len)
def test_expert_loras_train_on_the_fused_layer(kind, targets, device):
    peft = pytest.importorskip("peft")
    names = [f"mlp.experts.{target}" for target in targets]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=names, init_lora_weights=False)
    model = peft.get_peft_model(moe_model(kind, torch.float16, device), config)
    wide = copy.deepcopy(model).double()
    hidden, ids, weights, upstream = routed(torch.float16, device)

    def trained(model, dtype):
        experts = experts_of(model.get_base_model())
        adapters = [parameter for parameter in experts.parameters() if parameter.requires_grad]
        assert len(adapters) == 2 * len(targets)
        x = hidden.to(dtype).requires_grad_()
        out = experts(x, ids, weights.to(dtype))
        return [out, *torch.autograd.grad(out, [x, *adapters], upstream.to(dtype))]

    with default_route(device):
        got = trained(use_experts(model), torch.float16)
    for ours, want in zip(got, trained(wide, torch.float64), strict=True):
        assert relative_error(ours, want) < BOUND
