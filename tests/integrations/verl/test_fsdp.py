"""verl's FSDP engine on two ranks, against the unsharded model in float64."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import halfwide as hw
from halfwide.integrations.verl import use_fp32_logprobs
from halfwide.testing.judging import relative_error
from tests.integrations.megatron.gpt import head_passes
from tests.integrations.verl import ranks

pytestmark = pytest.mark.verl

# The layers under the head round to BF16 at each step.
GRADIENT_BOUND = 3 * torch.finfo(torch.bfloat16).eps
FUSED = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "triton"}}


def ulysses_attention():
    """The name of an attention that is verl's own all-to-all, around plain torch in place of FlashAttention."""
    import transformers
    from verl.models.transformers import monkey_patch

    def packed_attention(query, key, value, mask, length, position_ids):
        sequence = (position_ids[0] == 0).cumsum(0)
        sees = (sequence[:, None] == sequence).tril()
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(*heads_first, attn_mask=sees).transpose(1, 2)

    def attention(module, query, key, value, mask, position_ids, **unused):
        tokens_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return monkey_patch._ulysses_flash_attention_forward(*tokens_first, mask, 0, position_ids=position_ids), None

    monkey_patch._flash_attention_forward = packed_attention
    transformers.AttentionInterface.register("ulysses", attention)
    return "ulysses"


def make_engine(config, model_type="language_model", strategy="fsdp2", **settings):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig
    from verl.workers.engine import EngineRegistry

    config.model_type = model_type
    engine = EngineRegistry.new(
        model_type=model_type,
        backend=strategy,
        model_config=config,
        engine_config=FSDPEngineConfig(strategy=strategy, use_torch_compile=False, **settings),
        optimizer_config=FSDPOptimizerConfig(total_training_steps=2),
        checkpoint_config=CheckpointConfig(),
    )
    engine.initialize()
    return engine


def whole_parameters(engine):
    """The values and the gradients, by name."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    def whole(tensor):
        return None if tensor is None else getattr(tensor, "full_tensor", tensor.clone)().detach().double()

    with FullyShardedDataParallel.summon_full_params(engine.module, with_grads=True):
        parameters = dict(engine.module.named_parameters())
        values = {name: whole(parameter) for name, parameter in parameters.items()}
        return values, {name: whole(parameter.grad) for name, parameter in parameters.items()}


def exact_model(engine, path):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="sdpa")
    if engine.model_config.lora_rank:
        model = peft.get_peft_model(model, copy.deepcopy(engine.module.peft_config["default"]))
    values, _ = whole_parameters(engine)
    assert not model.double().load_state_dict(values, strict=False).unexpected_keys
    return model


def final_norm(model):
    return next(module for name, module in model.named_modules() if name.endswith("model.norm"))


def logits_from(hidden, model, sequence):
    """The float64 model's own scale and cap, on the hidden states that the engine's model had."""
    with final_norm(model).register_forward_hook(lambda *unused: hidden[None].double()), torch.no_grad():
        return model(sequence.tokens[None]).logits[0]


def hidden_of_each(microbatches, is_packed, ulysses):
    """Split each microbatch's last hidden states into its sequences'."""
    for index, hidden in enumerate(microbatches):
        lengths = ranks.LENGTHS[index * ranks.MICROBATCH :][: ranks.MICROBATCH]
        if ulysses:
            slices = [torch.empty_like(hidden) for _ in range(2)]
            dist.all_gather(slices, hidden)
            hidden = torch.cat(slices, 1)
        if is_packed:
            yield from hidden[0, : sum(lengths)].split(lengths)
        else:
            yield from (row[:length] for row, length in zip(hidden, lengths, strict=True))


def train(
    folder,
    names=("log_probs", "entropy"),
    temperature=None,
    is_packed=True,
    ulysses=False,
    distils=False,
    model=None,
    config=None,
    **settings,
):
    use_fp32_logprobs()
    path = ranks.save_model(folder, **model or {})
    attention = ulysses_attention() if ulysses else "sdpa"
    config = ranks.model_config(path, attention, use_remove_padding=is_packed, **config or {})
    asks = {"use_fused_kernels": config.use_fused_kernels, "use_remove_padding": is_packed}
    engine = make_engine(config, ulysses_sequence_parallel_size=1 + ulysses, **settings)
    with torch.no_grad():
        for name, parameter in engine.module.named_parameters():
            if "lora_" in name:  # the second factor starts at zero
                parameter.to_local().normal_(std=0.05).copy_(parameter.to_local().bfloat16())
    exact = exact_model(engine, path)
    replicas = [ranks.random_sequences(seed, names, temperature) for seed in range(engine.get_data_parallel_size())]
    mine = replicas[engine.get_data_parallel_rank()]
    microbatches = len(mine) // ranks.MICROBATCH

    for forward_only in (True, False):
        seen = []
        batch = ranks.make_batch(mine, temperature, distillation_use_topk=distils, **asks)
        hook = final_norm(engine.module).register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.detach()))
        mode = engine.eval_mode() if forward_only else engine.train_mode(zero_grad_on_exit=False)
        with mode, hook, hw.trace() as calls:
            result = engine.forward_backward_batch(batch, ranks.loss_function, forward_only)
        if distils:
            assert "mm" in {call.op for call in calls}
            assert result["model_output"]["first_logit"].dtype == torch.float32
        else:
            assert head_passes(calls) == (microbatches, not forward_only)
        hidden = hidden_of_each(seen, is_packed, ulysses)
        ranks.check_outputs(
            result, mine, [logits_from(own, exact, each) for own, each in zip(hidden, mine, strict=True)]
        )

    for sequence in (sequence for replica in replicas for sequence in replica):
        (ranks.exact_loss(exact(sequence.tokens[None]).logits[0], sequence) / len(replicas)).backward()
    _, gradients = whole_parameters(engine)
    for name, parameter in exact.named_parameters():
        if parameter.requires_grad:
            error = relative_error(gradients[name], parameter.grad)
            assert error < GRADIENT_BOUND, (name, error)


def refuse_fp32(folder):
    use_fp32_logprobs()
    engine = make_engine(ranks.model_config(ranks.save_model(folder)), mixed_precision={"param_dtype": "fp32"})
    with engine.eval_mode(), pytest.raises(TypeError, match="float32 and autocast is off"):
        engine.infer_batch(ranks.make_batch(ranks.random_sequences(0, ["log_probs"])))


ALL_OUTPUTS = "log_probs", "entropy", "sum_pi_squared"
TIED = {"tie_word_embeddings": True}
SETTINGS = {
    "FSDP2, a head that is its own unit": {},
    "FSDP2, tied, one temperature, no entropy": {"model": TIED, "temperature": 0.7, "names": ["log_probs"]},
    "FSDP2, padded": {"is_packed": False, "names": ALL_OUTPUTS},
    "FSDP2, Ulysses": {"ulysses": True, "names": ALL_OUTPUTS},
    "FSDP2, padded to a bucket, use_fused_kernels": {
        "config": FUSED,
        "pad_to_length": True,
        "pad_to_length_bucket": 16,
    },
    "FSDP2, a soft cap": {"model": {"family": "Gemma2", "final_logit_softcapping": 2.0, **TIED}},
    "FSDP2, a scale": {"model": {"family": "Granite", "logits_scaling": 3.0}},
    "FSDP2, a LoRA on the head": {"model": TIED, "config": {"lora_rank": 4, "target_modules": ["v_proj", "lm_head"]}},
    "FSDP2, top-k distillation": {"distils": True, "config": FUSED},
    "FSDP1": {"strategy": "fsdp", "use_orig_params": True},
    "FSDP1, tied, Ulysses": {"strategy": "fsdp", "use_orig_params": True, "model": TIED, "ulysses": True},
}
SCENARIOS = {name: functools.partial(train, **settings) for name, settings in SETTINGS.items()}
SCENARIOS["FSDP2, FP32 weights"] = refuse_fp32


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_verl):
    check_verl(name)
