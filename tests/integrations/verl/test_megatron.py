"""verl's Megatron engine on two ranks, against an unsharded model in float64.

Megatron-Bridge, which builds verl's models, and Megatron's optimizer need a GPU. So the engine is handed its model.
"""

import contextlib
import functools
import types

import pytest
import torch
import torch.distributed as dist

import halfwide as hw
from halfwide.integrations.verl import use_fp32_logprobs
from tests.integrations.megatron import gpt
from tests.integrations.verl import ranks

pytestmark = pytest.mark.verl


@contextlib.contextmanager
def handing_over(model):
    from megatron.core.distributed import finalize_model_grads
    from verl.workers.engine.megatron import transformer_impl

    def build_config(engine):
        engine.tf_config = model.config
        engine.is_value_model = False

    model.config.finalize_model_grads_func = finalize_model_grads
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer_impl.MegatronEngine, "_build_tf_config", build_config)
        patch.setattr(transformer_impl.MegatronEngine, "_build_megatron_module", lambda engine: [gpt.wrap(model)])
        patch.setattr(transformer_impl.MegatronEngine, "to", lambda engine, **unused: None)
        yield


def run(engine, batch, forward_only):
    """Megatron's schedules make their counters on the device "cuda"."""

    def on_the_cpu(construct, *args, device=None, **kwargs):
        return construct(*args, device="cpu" if device == "cuda" else device, **kwargs)

    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(not forward_only):
        for name in ("zeros", "tensor"):
            patch.setattr(torch, name, functools.partial(on_the_cpu, getattr(torch, name)))
        return engine.forward_backward_batch(batch, ranks.loss_function, forward_only)


def make_engine(folder, model, config=None, **settings):
    from verl.workers.config import McoreEngineConfig
    from verl.workers.engine import EngineRegistry

    use_fp32_logprobs()
    config = ranks.model_config(ranks.save_model(folder), **config or {})
    config.tokenizer = types.SimpleNamespace(pad_token_id=0)
    engine_config = McoreEngineConfig(
        tensor_model_parallel_size=model.config.tensor_model_parallel_size,
        pipeline_model_parallel_size=model.config.pipeline_model_parallel_size,
        context_parallel_size=model.config.context_parallel_size,
        use_fused_kernels=config.use_fused_kernels,
        forward_only=True,  # so that it builds no optimizer
        **settings,
    )
    engine = EngineRegistry.new("language_model", "megatron", config, engine_config, None, None)
    with handing_over(model):
        engine.initialize()
    return engine


def train(
    folder, names=("log_probs", "entropy"), temperature=None, tied=False, is_packed=True, distils=False, **settings
):
    config = gpt.make_config(**settings)
    stage = dist.get_rank() % config.pipeline_model_parallel_size
    model = gpt.make_model(config, tied, pre_process=stage == 0, post_process=stage == settings.get("pp", 1) - 1)
    weights = gpt.whole_weights(tied)
    gpt.load(model, weights)
    engine = make_engine(folder, model, {"use_fused_kernels": True}, use_remove_padding=is_packed)
    replicas = [ranks.random_sequences(seed, names, temperature) for seed in range(engine.get_data_parallel_size())]
    mine = replicas[engine.get_data_parallel_rank()]

    def logits_of(sequence):
        return gpt.exact_logits(weights, sequence.tokens) * settings.get("mup_output_mult", 1)

    for forward_only in (True, False):
        asks = {"use_fused_kernels": engine.engine_config.use_fused_kernels, "distillation_use_topk": distils}
        batch = ranks.make_batch(mine, temperature, **asks)
        with hw.trace() as calls:
            result = run(engine, batch, forward_only)
        if not model.post_process:
            assert not calls
            continue
        if distils:
            assert "mm" in {call.op for call in calls}
            assert result["model_output"]["first_logit"].dtype == torch.float32
        else:
            assert gpt.head_passes(calls) == (len(mine) // ranks.MICROBATCH, not forward_only)
        ranks.check_outputs(result, mine, map(logits_of, mine))

    for sequence in (sequence for replica in replicas for sequence in replica):
        ranks.exact_loss(logits_of(sequence), sequence).backward()
    gpt.check_main_grads(model, weights, divisor=len(replicas))


def refuse(folder):
    from verl.workers.config import MtpConfig

    model = gpt.make_model(gpt.make_config())
    with pytest.raises(ValueError, match=r"model\.mtp\.enable"):
        make_engine(folder, model, {"mtp": MtpConfig(enable=True)})
    with pytest.raises(ValueError, match="use_megatron_fsdp"):
        make_engine(folder, model, use_megatron_fsdp=True)

    engine = make_engine(folder, model)
    del model._postprocess
    with pytest.raises(TypeError, match="without GPTModel's _postprocess"):
        run(engine, ranks.make_batch(ranks.random_sequences(0, ["log_probs"])), forward_only=True)

    model = gpt.make_model(gpt.make_config())
    model.output_layer.__class__ = type("Capped", (type(model.output_layer),), {})
    with pytest.raises(TypeError, match="it is a Capped, not a plain"):
        make_engine(folder, model)
    model.__class__ = type(model).__base__
    with pytest.raises(TypeError, match="holds one GPTModel, and this one holds 0"):
        make_engine(folder, model)


SEQUENCE_PARALLEL = {"tp": 2, "sequence_parallel": True}
SETTINGS = {
    "Megatron, data parallel, one temperature, no entropy": {"temperature": 0.7, "names": ["log_probs"]},
    "Megatron, tensor parallel": {"tp": 2, "names": ["log_probs", "entropy", "sum_pi_squared"]},
    "Megatron, tensor parallel, top-k distillation": {"tp": 2, "distils": True},
    "Megatron, sequence parallel, tied": {**SEQUENCE_PARALLEL, "tied": True},
    "Megatron, sequence parallel, padded, muP": {
        **SEQUENCE_PARALLEL,
        "is_packed": False,
        "use_mup": True,
        "mup_output_mult": 0.3,
    },
    "Megatron, sequence parallel, top-k distillation": {**SEQUENCE_PARALLEL, "distils": True},
    "Megatron, context parallel": {"cp": 2},
    "Megatron, pipeline parallel": {"pp": 2, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"},
}
SCENARIOS = {name: functools.partial(train, **settings) for name, settings in SETTINGS.items()}
SCENARIOS["Megatron, refusals"] = refuse


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_verl):
    check_verl(name)
