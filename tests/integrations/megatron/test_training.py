"""Megatron's DDP and MoE layer on two ranks, against plain float64."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.integrations.megatron.moe import HIDDEN, load, local_parts, make_config, make_layer, plain_moe, whole_weights

pytestmark = pytest.mark.megatron

# For each microbatch. With one token on each rank, some experts are likely to be idle.
LENGTHS = 9, 1, 14


def wrap(layer, config, overlap, distributed_optimizer, overlap_param_gather=False):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=overlap,
        use_distributed_optimizer=distributed_optimizer,
        overlap_param_gather=overlap_param_gather,
        bucket_size=1 if overlap_param_gather else None,  # or the router's hook would gather the experts too
        delay_wgrad_compute=layer.experts.linear_fc1.delay_wgrad_compute,
    )
    return DistributedDataParallel(config, settings, layer)


def step(model, whole, dtype):
    """Run the microbatches through both. Returns halfwide's calls."""
    rank = dist.get_rank()
    layer = model.module
    bound = max(3 * torch.finfo(dtype).eps, 1e-5)
    model.zero_grad_buffer()
    for value in whole.values():
        value.grad = None
    with hw.trace() as calls:
        for length in LENGTHS:
            hidden, upstream = torch.randn(2, 2, length, 1, HIDDEN).to(dtype)  # for both ranks, on each
            exact = hidden.double().requires_grad_()
            want = torch.stack([plain_moe(whole, tokens) for tokens in exact])
            want.backward(upstream.double())
            mine = hidden[rank].requires_grad_()
            with contextlib.nullcontext() if length == LENGTHS[-1] else model.no_sync():
                out, _ = model(mine)
                out.backward(upstream[rank])
                if layer.config.delay_wgrad_compute:
                    before = len(calls)
                    layer.backward_dw()
                    assert [call.op for call in calls[before:]] == ["grouped_wgrad"] * 2
            assert relative_error(out, want[rank]) < bound
            assert relative_error(mine.grad, exact.grad[rank]) < bound
    model.finish_grad_sync()
    parts = list(local_parts(layer, {name: value.grad / 2 for name, value in whole.items()}))
    assert len(parts) == len(list(layer.parameters()))
    for parameter, want in parts:
        assert parameter.grad is None
        scattered = model.ddp_config.use_distributed_optimizer and parameter is layer.router.weight
        assert scattered or relative_error(parameter.main_grad, want) < bound
    return calls


def train(folder, overlap=True, distributed_optimizer=False, **settings):
    config = make_config(**settings)
    layer = make_layer(config)
    whole = whole_weights(config)
    dtype = config.params_dtype
    load(layer, whole)
    model = wrap(layer, config, overlap, distributed_optimizer)
    for _ in range(2):
        calls = step(model, whole, dtype)
        if dtype == torch.float32:
            assert not calls
            continue
        passes = 3 if "moe" in config.recompute_modules else 2
        if not layer.experts.linear_fc1.delay_wgrad_compute:
            problems = [call.problem for call in calls if call.op == "moe"]
            assert [problem.activation.name for problem in problems] == ["swiglu"] * passes * len(LENGTHS)
            wanted = [problem.wanted for problem in problems if problem.wanted]
            targets = [target for each in wanted for target in (each.gate_up, each.down)]
            fused = sum(target.accumulate and target.experts.matrix.dtype == torch.float32 for target in targets)
            assert fused == 2 * len(LENGTHS) * config.gradient_accumulation_fusion
            continue
        # For each of two layers: forward, the input's gradient and the weights'. The first also has one for its bias.
        assert not any(call.op == "moe" for call in calls)
        assert sum(call.op == "grouped_mm" for call in calls) == 2 * passes * len(LENGTHS)
        wgrads = [call.problem for call in calls if call.op == "grouped_wgrad"]
        assert len(wgrads) == (2 + config.add_bias_linear) * len(LENGTHS)
        fused = sum(problem.accumulate and problem.experts.matrix.dtype == torch.float32 for problem in wgrads)
        assert fused == 2 * len(LENGTHS) * config.gradient_accumulation_fusion


def gather_during_forward(folder):
    """Each rank holds half of the new weights, as after an optimizer's step. Only a layer's hook fetches the rest."""
    config = make_config()
    layer = make_layer(config)
    whole = whole_weights(config)
    model = wrap(layer, config, overlap=True, distributed_optimizer=True, overlap_param_gather=True)
    load(layer, whole)
    for bucket in (bucket for buffer in model.buffers + model.expert_parallel_buffers for bucket in buffer.buckets):
        bucket.param_data.chunk(2)[1 - dist.get_rank()].fill_(torch.nan)
    hidden = torch.randn(9, 1, HIDDEN).bfloat16()
    with torch.no_grad(), hw.trace() as calls:
        out, _ = model(hidden)
    assert [call.problem.activation.name for call in calls if call.op == "moe"] == ["swiglu"]
    assert relative_error(out, plain_moe(whole, hidden.double())) < 3 * torch.finfo(torch.bfloat16).eps


SETTINGS = {
    "data parallel": {},
    "data parallel, fp64 router": {"moe_router_dtype": "fp64"},
    "data parallel, fp16, bias": {"dtype": torch.float16, "add_bias_linear": True},
    "data parallel, unfused": {"gradient_accumulation_fusion": False},
    "data parallel, no overlap": {"overlap": False},
    "data parallel, delayed, bias": {"delay_wgrad_compute": True, "add_bias_linear": True},
    "data parallel, stacked": {"moe_single_grouped_weight": True},
    "expert parallel": {"ep": 2},
    "expert parallel, fp32": {"ep": 2, "dtype": torch.float32, "add_bias_linear": True},
    "expert parallel, all to all": {"ep": 2, "moe_token_dispatcher_type": "alltoall"},
    "expert parallel, distributed optimizer": {"ep": 2, "distributed_optimizer": True},
    "expert parallel, delayed": {"ep": 2, "delay_wgrad_compute": True},
    "expert parallel, delayed, unfused": {"ep": 2, "delay_wgrad_compute": True, "gradient_accumulation_fusion": False},
    "expert parallel, overlapped": {"ep": 2, "overlap_dispatch_backward_with_experts_wgrad": True},
    "expert parallel, recomputed": {"ep": 2, "recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "expert parallel, activation recomputed": {
        "ep": 2,
        "moe_grouped_gemm": True,
        "recompute_granularity": "selective",
        "recompute_modules": ["moe_act"],
    },
    "expert tensor parallel": {"etp": 2},
}
SCENARIOS = {name: functools.partial(train, **settings) for name, settings in SETTINGS.items()}
SCENARIOS["experts that are still being gathered"] = gather_during_forward


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_megatron):
    check_megatron(name)
