"""A model given to `use_experts`, under partial backward passes, transforms, copies and wrappers."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import ExpertsInterface

import halfwide as hw
from halfwide.integrations.transformers import use_experts, use_fp32_router
from halfwide.testing.judging import relative_error
from tests.grouped.test_partial_backward import WRAPPERS
from tests.grouped.test_transforms import OURS, with_dual, with_jvp
from tests.integrations.transformers.test_experts import (
    activations_in,
    backward,
    experts_of,
    fused_experts,
    moe_model,
    routed,
    with_main_grads,
)
from tests.support.grouped_linear import START, Batch, assert_exact, make
from tests.support.ranks import joined

pytestmark = pytest.mark.usefixtures("stock_torch")


def taken(weights):
    """The weights' `main_grad`, which is left at zero."""
    found = [weight.main_grad.clone() for weight in weights]
    for weight in weights:
        weight.main_grad.zero_()
    return found


@pytest.mark.parametrize("zero_bubble", [False, True])
def test_the_inputs_pass_then_the_weights_pass(zero_bubble, device):
    experts, batch = fused_experts("gpt_oss", device), routed(torch.bfloat16, device)
    weights, (hidden, ids, shares, upstream) = with_main_grads(experts), batch
    backward(experts, *batch)
    once, out = taken(weights), experts(hidden.requires_grad_(), ids, shares)
    if zero_bubble:
        _, groups = stage_backward_input([out.clone()], [upstream], [hidden], experts.parameters())
    else:
        out.backward(upstream, inputs=[hidden], retain_graph=True)
    assert not any(weight.main_grad.any() for weight in weights)
    if zero_bubble:
        stage_backward_weight(experts.parameters(), groups)
    else:
        out.backward(upstream, inputs=weights)
    torch.testing.assert_close(taken(weights), once, rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_two_uses_in_a_microbatch_that_overwrites_add_up(wrapper, dtype, device):
    experts = experts_of(use_experts(moe_model("gpt_oss", dtype, device), fuse_wgrad_accumulation=True))
    weights, (hidden, ids, shares, upstream) = with_main_grads(experts), routed(dtype, device)
    with torch.autocast(device, torch.float16, enabled=dtype == torch.float32):
        backward(experts, hidden, ids, shares, upstream)
        twice, through = [2 * weight.main_grad for weight in weights], WRAPPERS[wrapper](experts)
        for weight in weights:
            weight.overwrite_main_grad, weight.grad_added_to_main_grad = True, False
        for _ in range(2):
            sum(through(hidden.requires_grad_(), ids, shares) for _ in range(2)).backward(upstream)
            torch.testing.assert_close([weight.main_grad for weight in weights], twice)


@pytest.mark.parametrize("transform", [with_dual, with_jvp])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_forward_mode_is_refused(transform, fused, trained):
    experts = experts_of(use_experts(moe_model("mixtral"), fuse_wgrad_accumulation=fused))
    hidden, ids, shares, _ = routed(torch.bfloat16, "cpu")
    with pytest.raises(NotImplementedError, match=OURS):
        transform(lambda hidden: experts(hidden, ids, shares), hidden.requires_grad_(trained))


def test_a_gradient_penalty_is_right_or_refused():
    def penalty(model, dtype):
        hidden = batch[0].to(dtype).requires_grad_()
        out = experts_of(model)(hidden, batch[1], batch[2].to(dtype))
        torch.autograd.grad(out, hidden, batch[3].to(dtype), create_graph=True)[0].square().sum().backward()
        return experts_of(model).down_proj.grad

    model, batch = moe_model("mixtral", torch.float16), routed(torch.float16, "cpu")
    want = penalty(copy.deepcopy(model).double(), torch.float64)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        penalty(use_experts(model), torch.float16)
    experts_of(model).act_fn.register_forward_hook(lambda *args: None)  # the model's own gate has one
    assert relative_error(penalty(model, torch.float16), want) < 2**-8
    weights = with_main_grads(experts_of(use_experts(model, fuse_wgrad_accumulation=True)))
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        penalty(model, torch.float16)
    assert not weights[0].main_grad.any()


@pytest.mark.parametrize("how", ["deep copy", "pickle"])
def test_a_copy_is_served_even_where_nothing_is_registered(how, monkeypatch):
    model = use_experts(moe_model("mixtral"), fuse_wgrad_accumulation=True)
    pickled = pickle.dumps(model)
    monkeypatch.delitem(ExpertsInterface._global_mapping, "halfwide")
    experts = experts_of(copy.deepcopy(model) if how == "deep copy" else pickle.loads(pickled))
    weights = with_main_grads(experts)
    backward(experts, *routed(torch.bfloat16, "cpu"))
    assert all(weight.main_grad.any() and weight.grad is None for weight in weights)


def test_another_model_on_the_same_config_does_not_silently_end_the_fusion():
    model, batch = use_experts(moe_model("mixtral"), fuse_wgrad_accumulation=True), routed(torch.bfloat16, "cpu")
    AutoModelForCausalLM.from_config(model.config, experts_implementation="eager")
    with pytest.raises(RuntimeError, match="config now names 'eager'"):
        backward(experts_of(model), *batch)
    use_experts(model).set_experts_implementation("eager")
    backward(experts_of(model), *batch)
    assert experts_of(model).down_proj.grad.any()


def loss_of(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def test_fsdp2_is_served_unless_it_would_miss_a_gradient(tmp_path):
    def shard(module):
        return fully_shard(module, mesh=init_device_mesh("cpu", (1,)))

    model, tokens = use_fp32_router(use_experts(moe_model("gpt_oss"))), torch.randint(1, 96, (1, 9))
    whole, batch = copy.deepcopy(model), Batch(make(stacked=True, delay_wgrad_compute=True))
    loss_of(whole, tokens).backward()
    with joined(tmp_path):
        shard(model.model.layers[0])
        with hw.trace() as calls:
            loss_of(shard(model), tokens).backward()
        assert activations_in(calls) == ["clamped_swiglu"]
        for ours, want in zip(experts_of(model).parameters(), experts_of(whole).parameters(), strict=True):
            assert torch.equal(ours.grad.to_local(), want.grad)

        batch.run(through=shard(batch.layer))
        with pytest.raises(RuntimeError, match="turn off delay_wgrad_compute"):
            batch.layer.backward_dw()
        with_main_grads(experts_of(use_experts(model, fuse_wgrad_accumulation=True)))
        with pytest.raises(RuntimeError, match="FSDP2"):
            loss_of(model, tokens).backward()


@pytest.fixture
def two_ranks():
    """This process is the first of two, and its collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("two_ranks")
def test_ddp_is_refused_gradients_that_it_would_not_average():
    ddp = functools.partial(DistributedDataParallel, init_sync=False)
    model = use_experts(moe_model("mixtral"), fuse_wgrad_accumulation=True)
    with pytest.raises(RuntimeError, match="would not average them"):
        loss_of(ddp(model), torch.randint(1, 96, (1, 9)))
    for arguments in ({"fused": True}, {"delay_wgrad_compute": True}):
        batch = Batch(make(stacked=True, **arguments))
        with pytest.raises(RuntimeError, match="would not average them"):
            batch.run(through=ddp(batch.layer))

    batch = Batch(layer := make(fused=True, stacked=True))
    layer._ddp_params_and_buffers_to_ignore = ["weight", ".weight"]
    wrapped = ddp(layer)
    wrapped.register_comm_hook(None, noop_hook)
    batch.run(through=wrapped)
    assert_exact(layer.weight.main_grad, batch.answers().weight + START)
