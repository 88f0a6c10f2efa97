"""The FP32 head, the fused loss and the experts on two gloo ranks: tensor and expert parallelism, DDP, and FSDP2."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from transformers import AutoModelForCausalLM

from halfwide.integrations.transformers import (
    check_fp32_head,
    use_experts,
    use_fp32_head,
    use_fp32_router,
    use_fused_loss,
)
from halfwide.testing.judging import relative_error
from tests.integrations.transformers.test_experts import EXPERTS, HIDDEN, default_route, experts_of, moe_model
from tests.support.fp32_head import (
    GRADIENT_TOLERANCE,
    assert_close_as_vectors,
    batch,
    gradients,
    pair,
    small_model,
    step,
    widen_head,
)
from tests.support.ranks import run_on_two


def loaded_in_parallel(folder, model, plan, **settings):
    from transformers.distributed import DistributedConfig

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    model.save_pretrained(folder)
    dist.barrier()
    config = DistributedConfig(tp_size=2, tp_plan=plan, **settings)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, distributed_config=config)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_as_on_one_rank(model):
    """The model's logits and its head's gradients, against float64 from the hidden states that reach the head."""
    head = model.lm_head
    seen = []
    head.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()), prepend=True)
    with torch.no_grad():  # transformers then swaps the DTensors for their shards
        inferred = model(batch()["input_ids"]).logits
    trained = step(model, batch()).logits.detach()
    model.zero_grad()
    operands = [seen[0].requires_grad_(), *head.parameters()]
    exact = [whole(operand.detach()).double().requires_grad_() for operand in operands]
    wanted = F.linear(*exact)
    assert relative_error(inferred, wanted.detach()) < 1e-6
    assert relative_error(trained, F.linear(seen[1].double(), *exact[1:]).detach()) < 1e-6
    grad_output = torch.randn(wanted.shape)
    head(operands[0]).backward(grad_output)
    wanted.backward(grad_output.double())
    for operand, reference in zip(operands, exact, strict=True):
        assert relative_error(whole(operand.grad), reference.grad) < GRADIENT_TOLERANCE
    check_fp32_head(model)


def head_by_transformers(style, folder):
    model = loaded_in_parallel(folder, small_model("phi"), {"lm_head": style})
    with pytest.raises(TypeError, match="tensor parallelism"):
        use_fused_loss(model)
    assert_as_on_one_rank(use_fp32_head(model))


def tied_model_by_transformers(folder):
    model = use_fp32_head(loaded_in_parallel(folder, small_model(tie_word_embeddings=True), None))
    assert model.lm_head.weight.to_local().shape == (48, 32)
    assert_as_on_one_rank(model)


def under_ddp(folder):
    fused, reference = pair()
    assert step(torch.nn.parallel.DistributedDataParallel(fused), batch(seed=dist.get_rank())).logits is None
    (sum(reference(**batch(seed=seed)).loss for seed in range(2)) / 2).backward()
    assert_close_as_vectors(gradients(fused), gradients(reference), GRADIENT_TOLERANCE)


class Around(torch.nn.Module):
    """As PEFT's wrappers do, it calls the forward directly."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model.forward(**inputs)


def output_dtype(folder):
    mesh = init_device_mesh("cpu", (2,))
    rounding = functools.partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    wanted = widen_head(small_model())(**batch()).loss
    for use in (use_fp32_head, use_fused_loss):
        for root in (use(small_model()), Around(use(small_model()))):
            with pytest.raises(TypeError, match="output_dtype=None"):
                rounding(root)(**batch())
        model = small_model()
        rounding(model.model.layers[0])  # below the head it does no harm
        torch.testing.assert_close(use(fully_shard(model, mesh=mesh))(**batch()).loss, wanted, rtol=1e-5, atol=0)


def expert_parallel(folder):
    model = moe_model("qwen3_moe")
    split = use_fp32_router(use_experts(loaded_in_parallel(folder, model, None, ep_size=2)))
    assert len(experts_of(split).down_proj.to_local()) == EXPERTS // 2
    hidden, upstream = torch.randn(2, 1, 10, HIDDEN).bfloat16()

    def trained(block, dtype):
        x = hidden.to(dtype, copy=True).requires_grad_()
        out = block(x)
        out.backward(upstream.to(dtype))
        return [out, x.grad, *(whole(parameter.grad) for parameter in block.parameters())]

    with default_route("cpu"):
        got = trained(split.model.layers[0].mlp, torch.bfloat16)
    for ours, want in zip(got, trained(model.model.layers[0].mlp.double(), torch.float64), strict=True):
        assert relative_error(ours, want) < 2 * torch.finfo(torch.bfloat16).eps


def replicated_router(folder):
    mesh = init_device_mesh("cpu", (2,))
    router = use_fp32_router(moe_model("gpt_oss")).model.layers[0].mlp.router
    hidden = torch.randn(10, HIDDEN).bfloat16()
    want = F.linear(hidden.double(), router.weight.double(), router.bias.double())
    logits, _, _ = distribute_module(router, mesh)(distribute_tensor(hidden, mesh, [Replicate()]))
    assert relative_error(whole(logits), want) < 1e-6


SCENARIOS = {
    "colwise": functools.partial(head_by_transformers, "colwise_gather_output"),
    "rowwise": functools.partial(head_by_transformers, "rowwise_split_input"),
    "tied": tied_model_by_transformers,
    "ddp": under_ddp,
    "output_dtype": output_dtype,
    "expert parallel": expert_parallel,
    "replicated router": replicated_router,
}


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    return run_on_two(dict, SCENARIOS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.stress
def test_on_two_ranks(name, passed):
    passed(name)
