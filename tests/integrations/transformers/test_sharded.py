"""The FP32 head, the fused loss and the experts on two gloo ranks: tensor and expert parallelism, DDP, and FSDP2."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import halfwide as hw
from halfwide.integrations.transformers import (
    check_fp32_head,
    use_experts,
    use_fp32_head,
    use_fp32_router,
    use_fused_loss,
    use_fused_sampling,
)
from halfwide.testing.judging import relative_error
from tests.integrations.transformers.exact import exact_loss, last_norm, tasks_of, with_values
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


def assert_loss_as_on_one_rank(model, unsharded):
    """Sharded layers round otherwise, so the reference's head is given the values that reached ours."""
    seen = []
    with last_norm(model).register_forward_hook(lambda *given: seen.append(given[-1].detach())), hw.trace() as calls:
        got = step(model, batch())
    with with_values(unsharded, seen[0]):
        (wanted,) = exact_loss(unsharded, [batch()])
    assert [call.problem.backward for call in calls if call.op == "logprobs"] == [False, True]
    assert got.logits is None
    torch.testing.assert_close(got.loss.double(), wanted, rtol=1e-5, atol=0)
    assert_close_as_vectors(gradients(model), gradients(unsharded), GRADIENT_TOLERANCE)


def head_by_transformers(style, folder):
    model = loaded_in_parallel(folder, small_model("phi"), {"lm_head": style})
    assert_loss_as_on_one_rank(use_fused_loss(model), small_model("phi"))
    assert_as_on_one_rank(use_fp32_head(use_fused_loss(model, in_eval=False)))


def tied_model_by_transformers(folder):
    model = use_fp32_head(loaded_in_parallel(folder, small_model(tie_word_embeddings=True), None))
    assert model.lm_head.weight.to_local().shape == (48, 32)
    assert_as_on_one_rank(model)


def tied_head(folder):
    """The embedding is sharded with the head."""
    unsharded = small_model("gemma2", final_logit_softcapping=3.0)
    model = use_fused_sampling(use_fused_loss(loaded_in_parallel(folder, unsharded, None)))
    assert_loss_as_on_one_rank(model, unsharded)
    prompts, greedy = batch()["input_ids"], {"max_new_tokens": 3, "do_sample": False}
    with hw.trace() as calls:
        drawn = model.generate(prompts, **greedy)
    assert tasks_of(calls) == ["sample"] * 2
    assert torch.equal(drawn, unsharded.generate(prompts, **greedy))


def lora_on_a_sharded_head(folder):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False))

    model = adapted(loaded_in_parallel(folder, small_model(), {"lm_head": "colwise_gather_output"}))
    unsharded = adapted(small_model())
    unsharded.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
    assert_loss_as_on_one_rank(use_fused_loss(model), unsharded)


def other_sharding_is_refused(folder):
    with pytest.raises(TypeError, match='plan it as "colwise_gather_output"'):
        use_fused_loss(loaded_in_parallel(folder, small_model(), {"lm_head": "colwise"}))
    model = use_fused_loss(small_model())
    parallelize_module(model.lm_head, init_device_mesh("cpu", (2,)), ColwiseParallel(output_layouts=Replicate()))
    with pytest.raises(TypeError, match="sharded by something other than"):
        model(**batch())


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
    "tied loss": tied_head,
    "lora": lora_on_a_sharded_head,
    "other sharding": other_sharding_is_refused,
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
