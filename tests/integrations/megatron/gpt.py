"""Megatron's GPT model with a layer that changes nothing, and the same model unsharded in float64.

Its hidden states are rows of the embedding, so float64 gets them exactly, and their gradient is the embedding's.
"""

import contextlib
import sys
import types
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.testing.judging import relative_error

VOCABULARY, HIDDEN = 48, 16
FP32_BOUND = 1e-5
GRADIENT_BOUND = 2 * torch.finfo(torch.bfloat16).eps


class Weights(NamedTuple):
    embedding: Tensor
    head: Tensor  # the embedding again, if they are tied


def stand_in_for_apex():
    """Megatron's own layers take `gradient_accumulation_fusion` only beside this CUDA extension."""

    def accumulate(inputs, grad_output, main_grad):
        main_grad += grad_output.float().T @ inputs.float()

    layers = sys.modules["megatron.core.tensor_parallel.layers"]
    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )


def make_config(tp=1, pp=1, cp=1, dtype=torch.bfloat16, **settings):
    """Also starts the process groups."""
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import get_cuda_rng_tracker
    from megatron.core.transformer.transformer_config import TransformerConfig

    stand_in_for_apex()
    get_cuda_rng_tracker().fork = contextlib.nullcontext  # for dropout, which is off
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp)
    defaults = {
        "num_layers": pp,
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "gradient_accumulation_fusion": True,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    return TransformerConfig(**defaults | settings)


def idle_layer():
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

    attention = ModuleSpec(IdentityOp, params={"attn_mask_type": AttnMaskType.causal})
    return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(self_attention=attention))


def make_model(config, tied=False, **arguments):
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    return GPTModel(
        config,
        TransformerBlockSubmodules(layer_specs=[idle_layer()], layer_norm=None),
        vocab_size=VOCABULARY,
        max_sequence_length=64,
        share_embeddings_and_output_weights=tied,
        position_embedding_type="none",
        **arguments,
    )


def wrap(model, **settings):
    """As Megatron's trainers do."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer.module import Float16Module

    settings = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True} | settings)
    return DistributedDataParallel(model.config, settings, Float16Module(model.config, model))


def whole_weights(tied, dtype=torch.bfloat16):
    values = torch.randn(2, VOCABULARY, HIDDEN, generator=torch.Generator().manual_seed(1)) / 2
    embedding, head = (value.to(dtype).double().requires_grad_() for value in values)
    return Weights(embedding, embedding if tied else head)


def own_rows(model, weights):
    """Each of this rank's parameters, with its rows of the whole tensor."""
    group = model.pg_collection.tp
    parameters = Weights(
        embedding=model.embedding.word_embeddings.weight if model.pre_process else None,
        head=model.output_layer.weight if model.post_process else None,
    )
    for parameter, whole in zip(parameters, weights, strict=True):
        if parameter is not None:
            yield parameter, whole.chunk(group.size())[group.rank()]


@torch.no_grad()
def load(model, weights):
    for parameter, rows in own_rows(model, weights):
        parameter.copy_(rows)


def exact_logits(weights, tokens):
    return weights.embedding[tokens] @ weights.head.T


def logprobs_and_entropy(logits, labels):
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(-1, labels[..., None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)


def check_main_grads(model, weights, divisor=1):
    """`divisor` is the number of ranks over which DDP averages."""
    gradients = Weights(*(weight.grad / divisor for weight in weights))
    for parameter, want in own_rows(model, gradients):
        if parameter.requires_grad:
            assert parameter.grad is None
            assert relative_error(parameter.main_grad, want) < GRADIENT_BOUND


def head_passes(calls):
    """How many forward passes of the head a trace holds, and whether it holds a backward pass."""
    problems = [call.problem for call in calls if call.op == "logprobs"]
    return sum(not problem.backward for problem in problems), any(problem.backward for problem in problems)
