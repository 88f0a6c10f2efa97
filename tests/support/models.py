"""Small transformers models with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_ATTENTION = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}


def tiny_model(kind="llama", tied=False, dtype=torch.bfloat16):
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, **({} if kind == "mamba" else _ATTENTION)}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, tie_word_embeddings=tied, initializer_range=0.3, **sizes, **tokens)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
