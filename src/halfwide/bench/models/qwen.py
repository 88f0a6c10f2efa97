"""Qwen3 models with random weights, built by transformers from their published sizes."""

import copy
from typing import Any

import torch

_ATTENTION = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_DENSE = {"model_type": "qwen3", "vocab_size": 151936, **_ATTENTION}

QWEN3_8B = _DENSE | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_1_7B = _DENSE | {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "tie_word_embeddings": True,
}
# A twelfth of Qwen3-30B-A3B: of its layers and of its vocabulary, so that the head keeps its share of the work.
QWEN3_MOE = _ATTENTION | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "vocab_size": 12672,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

_SHRUNK = {
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def build(sizes: dict[str, Any], shrunk: bool, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {name: _SHRUNK.get(name, size) if shrunk else size for name, size in sizes.items()}
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(use_cache=False, **sizes), dtype=dtype)


def twin(model: Any) -> Any:
    """A model with modules and a config of its own, on the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def random_tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)


def describe(name: str, model: Any, shrunk: bool) -> str:
    config = model.config
    sizes = f"{config.num_hidden_layers} layers of {config.hidden_size} and a vocabulary of {config.vocab_size}"
    return f"{name}{', shrunk,' * shrunk} with {sizes}"
