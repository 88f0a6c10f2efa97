"""Which calls of the experts are fused, against Megatron's own forward in float64, in one process."""

import pickle
import types

import pytest
import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.integrations import megatron as ours
from halfwide.testing.judging import relative_error
from tests.integrations.megatron.moe import EXPERTS, HIDDEN, make_config

pytestmark = [pytest.mark.megatron, pytest.mark.filterwarnings("ignore:::megatron")]

ALONE = types.SimpleNamespace(ep=None, expt_tp=None, expt_dp=None)
SIZES = 5, 0, 11, 3


@pytest.fixture(autouse=True)
def module(stock_torch):
    pytest.importorskip("megatron", reason="run `make test-megatron`")
    from megatron.core.transformer.moe import experts

    with torch.compiler.set_stance("force_eager"):  # Megatron compiles its activations
        yield experts


def build(dtype=torch.float16, fused=False, **settings):
    """The settings go around Megatron's validation, which allows some only beside TransformerEngine."""
    config = make_config(dtype=dtype, gradient_accumulation_fusion=fused)
    vars(config).update(settings, bias_dropout_fusion=False)
    experts = pickle.loads(pickle.dumps(ours.experts_spec()))(EXPERTS, config, pg_collection=ALONE)
    generator = torch.Generator().manual_seed(1)
    for parameter in experts.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator).half() / 4)
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    return experts


def run(experts, dtype=torch.float16, sizes=SIZES):
    """The output and the gradients of the rows, their probabilities and all parameters; and what was fused."""
    generator = torch.Generator().manual_seed(2)
    x, upstream = torch.randn(2, sum(sizes), HIDDEN, generator=generator).half().to(dtype)
    probs = torch.rand(sum(sizes), generator=generator).to(torch.promote_types(dtype, torch.float32))
    with hw.trace() as calls:
        out, bias = experts(x.requires_grad_(), torch.tensor(sizes), probs.requires_grad_())
        fused = [call.problem.activation and call.problem.activation.name for call in calls if call.op == "moe"]
    out.backward(upstream)
    assert bias is None
    gradients = [p.main_grad if p.grad is None else p.grad for p in experts.parameters()]
    return [out, x.grad, probs.grad, torch.cat([gradient.flatten() for gradient in gradients])], fused


def assert_close(got, exact):
    for mine, want in zip(got, exact, strict=True):
        assert relative_error(mine, want) < 3 * torch.finfo(torch.float16).eps


GPT_OSS = {"activation_func": "quick_gelu", "glu_linear_offset": 1.0}
# A gradient jumps at a clamp, so each limit is one that no pre-activation here rounds across.
ACTIVATIONS = [
    ({"add_bias_linear": True, "moe_single_grouped_weight": True, "moe_single_grouped_bias": True}, "swiglu"),
    ({"activation_func": F.gelu}, "geglu"),
    ({"activation_func": F.gelu, "gated_linear_unit": False}, "gelu"),
    ({"activation_func": "squared_relu", "gated_linear_unit": False}, "relu2"),
    (GPT_OSS, "clamped_swiglu"),
    (GPT_OSS | {"activation_func_clamp_value": 1.0, "add_bias_linear": True}, "clamped_swiglu"),
    ({"activation_func": "quick_gelu"}, None),
    ({"activation_func": torch.tanh}, None),
    ({"gated_linear_unit": False}, None),
    ({"activation_func_clamp_value": 1.5}, None),
    ({"glu_linear_offset": 1.0}, None),
    ({"moe_mlp_glu_interleave_size": 4}, None),
    ({"moe_apply_probs_on_input": True, "moe_router_topk": 1}, None),
]


@pytest.mark.parametrize(("settings", "name"), ACTIVATIONS)
def test_each_activation_is_fused_or_left_to_megatron(settings, name, module):
    if isinstance(function := settings.get("activation_func"), str):
        settings = settings | {"activation_func": getattr(module, function)}
    exact, fused = run(build(torch.float64, **settings), torch.float64)
    assert not fused
    got, fused = run(build(fused=True, **settings))
    assert fused == ([name] if name else [])
    assert_close(got, exact)


def hook_the_input(experts):
    experts.linear_fc2.register_forward_pre_hook(lambda layer, args: (2 * args[0], *args[1:]))


def hook_the_gradient(experts):
    experts.linear_fc1.register_full_backward_hook(lambda layer, grads, _: (2 * grads[0], *grads[1:]))


def patch_a_layer(experts):
    forward = experts.linear_fc1.forward
    experts.linear_fc1.forward = lambda x, sizes: forward(2 * x, sizes)


def subclass_a_layer(experts):
    class Doubled(ours.RowParallelGroupedLinear):
        def forward(self, x, sizes):
            return super().forward(2 * x, sizes)

    experts.linear_fc2.__class__ = Doubled


def change_the_config(experts):
    experts.config.glu_linear_offset = 0.5


@pytest.mark.parametrize(
    "change", [hook_the_input, hook_the_gradient, patch_a_layer, subclass_a_layer, change_the_config]
)
def test_a_later_change_is_followed(change):
    experts, wide = build(), build(torch.float64)
    assert run(experts)[1] == ["swiglu"]
    experts.zero_grad()
    change(experts)
    change(wide)
    got, fused = run(experts)
    assert not fused
    assert_close(got, run(wide, torch.float64)[0])


@pytest.mark.parametrize("frozen", ["linear_fc1.", "linear_fc", "linear_fc2.weight2"])
def test_frozen_weights_get_no_gradient(frozen):
    experts, wide = build(fused=True), build(torch.float64)
    for name, parameter in (*experts.named_parameters(), *wide.named_parameters()):
        parameter.requires_grad_(not name.startswith(frozen))
    assert_close(run(experts)[0][:3], (exact := run(wide, torch.float64)[0])[:3])
    got = torch.cat([parameter.main_grad.flatten() for parameter in experts.parameters()])
    assert relative_error(got, exact[3]) < 3 * torch.finfo(torch.float16).eps if exact[3].any() else not got.any()


def test_a_rank_with_no_rows_still_tells_ddp_that_its_gradients_are_done():
    experts = build(fused=True)
    for parameter in experts.parameters():
        parameter.grad_added_to_main_grad = False
    x = torch.empty(0, HIDDEN, dtype=torch.float16, requires_grad=True)
    with hw.trace() as calls:
        experts(x, torch.zeros(EXPERTS, dtype=torch.long), torch.empty(0))[0].sum().backward()
    assert [call.op for call in calls].count("moe") == 2
    assert all(p.grad_added_to_main_grad and p.grad is not None and not p.main_grad.any() for p in experts.parameters())


@pytest.mark.parametrize(("version", "fused"), [("0.21.7", ["swiglu"]), ("99.0.0", [])])
def test_another_series_of_megatron_keeps_its_own_forward(version, fused, module, monkeypatch):
    monkeypatch.setattr("megatron.core.__version__", version)
    with pytest.warns(UserWarning, match="still reads allreduce"):
        experts = build()
    assert isinstance(experts, module.TEGroupedMLP)
    assert run(experts)[1] == fused
