"""`experts_implementation="halfwide"`, against each model's own eager experts."""

import contextlib
import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import halfwide as hw
from halfwide.integrations.transformers import register_experts, use_experts, use_fp32_head, use_fp32_router
from halfwide.testing.judging import relative_error
from tests.support.checks import TorchCalls, no_waiting, runs_on
from tests.support.models import tiny_model

EXPERTS, TOP_K, HIDDEN, TOKENS = 6, 3, 32, 21
KINDS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
}
MODELS = pytest.mark.parametrize("kind", KINDS)
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def moe_model(kind, dtype=torch.bfloat16, device="cpu", top_k=TOP_K, **settings):
    sizes = {"vocab_size": 96, "hidden_size": HIDDEN, "intermediate_size": 40, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": top_k}
    sizes |= KINDS.get(kind, {}) | settings
    config = AutoConfig.for_model(kind, initializer_range=0.2, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):  # they start as zeros, which would hide a bias that is left out
            torch.nn.init.normal_(parameter)
    return model.to(device)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(dtype, device, weights_dtype=None, tokens=TOKENS):
    """Hidden states, ids, routing weights and an upstream gradient. The last expert is idle."""
    ids = torch.rand(tokens, EXPERTS - 1).argsort(1)[:, :TOP_K].to(device)
    hidden, upstream = (torch.randn(tokens, HIDDEN).to(device, dtype) for _ in range(2))
    return hidden, ids, torch.rand(tokens, TOP_K).to(device, weights_dtype or dtype), upstream


def both_ways(experts, hidden, ids, weights, upstream):
    """The output, and the gradients of the hidden states, the routing weights and each parameter."""
    hidden, weights = hidden.detach().requires_grad_(), weights.detach().requires_grad_()
    out = experts(hidden, ids, weights)
    return [out, *torch.autograd.grad(out, (hidden, weights, *experts.parameters()), upstream)]


def in_float64(experts, *batch):
    return both_ways(copy.deepcopy(experts).double(), *(t.double() if t.is_floating_point() else t for t in batch))


def assert_as_good(got, eager, exact):
    for ours, theirs, want in zip(got, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert relative_error(ours, want) <= 2 * relative_error(theirs, want)


def activations_in(calls):
    """For each forward pass through a layer, the fused activation's name, or None for the model's own gate."""
    problems = [call.problem for call in calls if call.op == "moe" and call.problem.wanted is None]
    return [problem.activation and problem.activation.name for problem in problems]


@contextlib.contextmanager
def default_route(device):
    """Fail unless the block runs experts, each with a fused activation, on the route for this device."""
    with hw.trace() as calls:
        yield calls
    assert {call.route for call in calls if call.op == "moe"} == {"composed" if device == "cpu" else "triton"}
    assert None not in activations_in(calls)


@MODELS
@HALVES
@pytest.mark.parametrize("weights_dtype", [None, torch.float32], ids=str)
def test_the_experts_are_as_close_to_float64_as_the_eager_ones(kind, dtype, weights_dtype, device):
    model, batch = moe_model(kind, dtype, device), routed(dtype, device, weights_dtype)
    eager, exact = both_ways(experts_of(model), *batch), in_float64(experts_of(model), *batch)
    with default_route(device) as calls:
        got = both_ways(experts_of(use_experts(model)), *batch)
    assert activations_in(calls) == ["clamped_swiglu" if kind == "gpt_oss" else "swiglu"]
    assert_as_good(got, eager, exact)


@pytest.mark.interpreter
@MODELS
def test_the_experts_on_our_kernels(kind):
    model, batch = moe_model(kind), routed(torch.bfloat16, "cpu")
    eager, exact = both_ways(experts_of(model), *batch), in_float64(experts_of(model), *batch)
    with hw.options(target="gfx942"), runs_on("triton"):
        assert_as_good(both_ways(experts_of(use_experts(model)), *batch), eager, exact)


def trained(model, tokens):
    model.zero_grad()
    result = model(tokens, labels=tokens)
    result.loss.backward()
    # The others count as one: gpt-oss's attention sinks are two numbers, each a sum that mostly cancels.
    others = [parameter.grad.flatten() for name, parameter in model.named_parameters() if ".mlp." not in name]
    return [result.logits, torch.cat(others), *(parameter.grad for parameter in model.model.layers[0].mlp.parameters())]


@MODELS
@HALVES
def test_a_whole_model_trains_as_with_eager_experts(kind, dtype, device):
    # With one layer, the router sees the same input either way, and so picks the same experts.
    model, tokens = moe_model(kind, dtype, device), torch.randint(96, (2, 12), device=device)
    eager = trained(model, tokens)
    with default_route(device):
        got = trained(use_experts(model), tokens)
    for ours, theirs in zip(got, eager, strict=True):
        assert relative_error(ours, theirs.double()) < 4 * torch.finfo(dtype).eps


@MODELS
def test_fp32_weights_run_under_autocast_only(kind, device):
    model, batch = moe_model(kind, torch.float32, device), routed(torch.float32, device)
    exact = in_float64(experts_of(model), *batch)
    # Under autocast, eager gpt-oss goes back to FP32 with each bias. The like of ours is the model cast to BF16.
    rounded = [tensor.bfloat16() if tensor.is_floating_point() else tensor for tensor in batch]
    eager = [tensor.float() for tensor in both_ways(copy.deepcopy(experts_of(model)).bfloat16(), *rounded)]
    with torch.autocast(device, torch.bfloat16), default_route(device):
        got = both_ways(experts_of(use_experts(model)), *batch)
    assert_as_good(got, eager, exact)
    with pytest.raises(TypeError, match=r"load the model with dtype=torch\.bfloat16"):
        experts_of(model)(*batch[:3])


@MODELS
@pytest.mark.parametrize("sentinel", [EXPERTS, 2**40, -1])
@pytest.mark.parametrize("share", [0.4, 1.0])
def test_another_ranks_experts_add_nothing_in_either_direction(kind, sentinel, share, device):
    experts = experts_of(use_experts(moe_model(kind, device=device)))
    hidden, ids, weights, upstream = routed(torch.bfloat16, device)
    elsewhere = torch.rand(ids.shape, device=device) < share
    want = both_ways(experts, hidden, ids, weights.masked_fill(elsewhere, 0), upstream)
    want[2].masked_fill_(elsewhere, 0)
    ids, weights = ids.masked_fill(elsewhere, sentinel), weights.masked_fill(elsewhere, torch.nan)
    torch.testing.assert_close(both_ways(experts, hidden, ids, weights, upstream), want)


class Flagged(torch.nn.Module):
    """Experts with any of transformers' flags, and a forward pass that takes one token and one expert at a time."""

    def __init__(self, has_gate, has_bias, is_transposed, has_post_expert_norm):
        super().__init__()
        self.has_gate, self.has_bias, self.is_transposed = has_gate, has_bias, is_transposed
        self.has_post_expert_norm, self.act_fn, self.ours = has_post_expert_norm, torch.tanh, False
        self.first = "gate_up_proj" if has_gate else "up_proj"
        for name, shape in ((self.first, (48 if has_gate else 24, HIDDEN)), ("down_proj", (HIDDEN, 24))):
            stored = shape[::-1] if is_transposed else shape
            self.register_parameter(name, torch.nn.Parameter(torch.randn(EXPERTS, *stored) / 6))
            if has_bias:
                self.register_parameter(f"{name}_bias", torch.nn.Parameter(torch.randn(EXPERTS, shape[0])))
        if has_post_expert_norm:
            self.gains = torch.nn.Parameter(torch.randn(EXPERTS, HIDDEN))

    def _apply_gate(self, rows):
        return rows[..., 1::2].sigmoid() * rows[..., ::2]

    def _apply_post_expert_norm(self, rows, ids):
        return torch.nn.functional.rms_norm(rows, (HIDDEN,), eps=1e-3) * self.gains[ids] + 1

    def _project(self, name, row, expert):
        weight = getattr(self, name)[expert]
        return row @ (weight if self.is_transposed else weight.T) + (
            getattr(self, f"{name}_bias")[expert] if self.has_bias else 0
        )

    def _one(self, row, expert):
        row = (self._apply_gate if self.has_gate else self.act_fn)(self._project(self.first, row, expert))
        row = self._project("down_proj", row, expert)
        return self._apply_post_expert_norm(row, expert) if self.has_post_expert_norm else row

    def forward(self, hidden, ids, weights):
        if self.ours:
            return ALL_EXPERTS_FUNCTIONS["halfwide"](self, hidden, ids, weights)
        return torch.stack(
            [
                sum(self._one(row, expert) * weight for expert, weight in zip(*choice, strict=True) if expert < EXPERTS)
                for row, *choice in zip(hidden, ids.tolist(), weights, strict=True)
            ]
        )


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_post_expert_norm", [False, True])
def test_each_flag_is_followed(has_gate, has_bias, is_transposed, has_post_expert_norm):
    register_experts()
    experts, batch = Flagged(has_gate, has_bias, is_transposed, has_post_expert_norm).half(), routed(torch.half, "cpu")
    batch[1][::4, 1] = EXPERTS
    eager, exact = both_ways(experts, *batch), in_float64(experts, *batch)
    experts.ours = True
    with hw.trace() as calls:
        assert_as_good(both_ways(experts, *batch), eager, exact)
    assert activations_in(calls) == [None]


@pytest.mark.parametrize(("tokens", "top_k"), [(0, TOP_K), (1, TOP_K), (TOKENS, 1)])
def test_few_tokens_or_one_expert_each(tokens, top_k, device):
    model = moe_model("gpt_oss", torch.float16, device)
    hidden, ids, weights, upstream = routed(torch.float16, device, tokens=tokens)
    batch = hidden, ids[:, :top_k], weights[:, :top_k], upstream
    exact = in_float64(experts_of(model), *batch) if tokens else None
    got = both_ways(experts_of(use_experts(model)), *batch)
    assert got[0].shape == hidden.shape
    for index, ours in enumerate(got):
        assert relative_error(ours, exact[index]) < 2**-8 if tokens else not ours.any()


@pytest.mark.usefixtures("stock_torch")
def test_no_float_is_scattered_and_nothing_is_read_by_the_host():
    experts = experts_of(use_experts(moe_model("gpt_oss"))).to("meta")  # a meta tensor has no values to read
    with TorchCalls() as seen:
        both_ways(experts_of(use_experts(moe_model("gpt_oss"))), *routed(torch.bfloat16, "cpu"))
    scatters = [args for op, args, _ in seen.calls if any(s in op.__name__ for s in ("scatter", "index_add", "put"))]
    assert scatters
    assert not any(args[0].is_floating_point() for args in scatters)
    assert both_ways(experts, *routed(torch.bfloat16, "meta"))[0].shape == (TOKENS, HIDDEN)


@pytest.mark.gpu
@MODELS
def test_on_a_gpu_nothing_waits_and_every_run_gives_the_same_bits(kind):
    experts = experts_of(use_experts(moe_model(kind, device="cuda")))
    batch = routed(torch.bfloat16, "cuda", tokens=5000)
    first = both_ways(experts, *batch)
    with no_waiting():
        again = both_ways(experts, *batch)
    torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_experts_compile_to_one_graph(kind, device):
    torch.compiler.reset()
    model, batch = moe_model(kind, device=device), routed(torch.bfloat16, device)
    eager, exact = both_ways(experts_of(model), *batch), in_float64(experts_of(model), *batch)
    with default_route(device):
        got = both_ways(torch.compile(experts_of(use_experts(model)), fullgraph=True), *batch)
    assert_as_good(got, eager, exact)


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.stress
def test_a_whole_model_compiles_to_one_graph_for_any_length():
    torch.compiler.reset()
    model = use_fp32_router(use_experts(moe_model("mixtral")))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (5, 9):
        tokens = torch.randint(96, (2, length))
        torch.testing.assert_close(trained(compiled, tokens), trained(model, tokens))


def fused_experts(kind, device="cpu"):
    return experts_of(use_experts(moe_model(kind, device=device), fuse_wgrad_accumulation=True))


def with_main_grads(experts):
    weights = [experts.gate_up_proj, experts.down_proj]
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    return weights


def backward(experts, hidden, ids, weights, upstream):
    hidden = hidden.detach().requires_grad_()
    experts(hidden, ids, weights).backward(upstream)
    return hidden.grad


@MODELS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_microbatches_add_up_in_main_grad(kind, dtype, device):
    model, batches = use_experts(moe_model(kind, dtype, device)), [routed(dtype, device) for _ in range(3)]
    plain, fused = experts_of(model), experts_of(use_experts(copy.deepcopy(model), fuse_wgrad_accumulation=True))
    weights, names = with_main_grads(fused), [name for name, _ in plain.named_parameters()]
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32), default_route(device):
        each = [both_ways(plain, *batch) for batch in batches]
        for batch, want in zip(batches, each, strict=True):
            assert torch.equal(backward(fused, *batch), want[1])
    for name, *parts in zip(names, *(want[3:] for want in each), strict=True):
        parameter = getattr(fused, name)
        got = parameter.grad if name.endswith("bias") else parameter.main_grad
        assert relative_error(got, sum(part.double() for part in parts)) < 2**-8
    for weight in weights:
        assert weight.grad is None
        assert not weight.main_grad[-1].any()


def test_main_grad_is_never_rounded_to_16_bits(device):
    experts = fused_experts("qwen3_moe", device)
    batch, (weight, _) = routed(torch.bfloat16, device), with_main_grads(experts)
    backward(experts, *batch)
    once = weight.main_grad.clone()
    assert relative_error(once.bfloat16(), once.double()) > 2**-10
    weight.main_grad = once * 1024  # a wrapper may move its buffers between passes
    backward(experts, *batch)
    assert relative_error(weight.main_grad, once.double() * 1025) < 2**-22


def test_megatrons_flags_are_followed():
    experts, batch = fused_experts("gpt_oss"), routed(torch.bfloat16, "cpu")
    weight, _ = with_main_grads(experts)
    backward(experts, *batch)
    once = weight.main_grad.clone()
    weight.overwrite_main_grad, weight.grad_added_to_main_grad = True, False
    backward(experts, *batch)
    assert torch.equal(weight.main_grad, once)
    assert weight.grad_added_to_main_grad
    assert not weight.grad.to_dense().any()


def test_a_frozen_weight_needs_no_main_grad():
    experts = fused_experts("mixtral")
    frozen, trained = with_main_grads(experts)
    del frozen.requires_grad_(False).main_grad
    backward(experts, *routed(torch.bfloat16, "cpu"))
    assert trained.main_grad.any()


def test_main_grad_is_left_alone_unless_it_is_asked_for():
    experts = experts_of(use_experts(use_experts(moe_model("mixtral"), fuse_wgrad_accumulation=True)))
    weights = with_main_grads(experts)
    backward(experts, *routed(torch.bfloat16, "cpu"))
    assert all(weight.grad.any() and not weight.main_grad.any() for weight in weights)


def test_a_main_grad_that_is_gone_or_misshapen_is_named():
    experts, batch = fused_experts("mixtral"), routed(torch.bfloat16, "cpu")
    _, weight = with_main_grads(experts)
    weight.main_grad = weight.main_grad[:, 1:]
    with pytest.raises(ValueError, match="down's main_grad must have shape"):
        backward(experts, *batch)
    out = experts(*batch[:3])
    del weight.main_grad
    with pytest.raises(RuntimeError, match="down has none"):
        out.backward(batch[3])


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("how", ["compiled", "checkpointed", "checkpointed, reentrant", "gated in place"])
def test_main_grad_gets_each_gradient_once(how):
    torch.compiler.reset()
    model, tokens = use_experts(moe_model("mixtral")).train(), torch.randint(96, (2, 5))
    if how == "compiled":
        experts_of(model).compile(backend="eager")
    if "checkpointed" in how:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in how})
    if how == "gated in place":
        experts_of(model)._apply_gate = lambda rows: rows.relu_()[:, ::2]
    model(tokens, labels=tokens, use_cache=False).loss.backward()  # so a compiled graph has to notice the change
    weights = with_main_grads(experts_of(use_experts(model, fuse_wgrad_accumulation=True)))
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    for weight in weights:
        assert relative_error(weight.main_grad, weight.grad.double()) < 2**-7


def test_the_name_can_be_given_when_loading_and_is_not_saved(tmp_path):
    use_experts(moe_model("qwen3_moe")).save_pretrained(tmp_path)
    assert "halfwide" not in (tmp_path / "config.json").read_text()
    register_experts()
    register_experts()
    model = use_fp32_head(AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="halfwide"))
    with hw.trace() as calls:
        model.generate(torch.ones(1, 3, dtype=torch.long), min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert [call.op for call in calls if call.op != "grouped_mm"] == ["moe", "mm"] * 2


def test_a_model_that_cannot_take_our_experts_is_refused():
    with pytest.raises(TypeError, match="must be a transformers or PEFT model"):
        use_experts(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        use_experts(tiny_model())
    model = moe_model("mixtral")
    experts_of(model).config = copy.copy(model.config)
    with pytest.raises(RuntimeError, match="can't change all its experts"):
        use_experts(model)
    experts_of(model).to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"got torch\.float8_e4m3fn"):
        use_experts(model)
