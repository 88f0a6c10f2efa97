"""The reference for the fused losses: a model's own forward, with its head's products in plain FP32."""

import functools

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from halfwide.gemm.reference import relative_error

VOCABULARY = 96


def small_model(kind="llama", dtype=torch.bfloat16, **settings):
    """The same weights on each call."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **{"initializer_range": 0.3, **sizes, **tokens, **settings})
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model


def _in_fp32(layer, name, x):
    """As under autocast, the hidden states and the head's own weight are rounded. A LoRA's factors are not."""

    def as_bf16(tensor):
        return tensor.float() + (tensor.bfloat16().float() - tensor.float()).detach()

    x = x if "lora_B" in name else as_bf16(x)
    weight = layer.weight.float() if "lora_" in name else as_bf16(layer.weight)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight, None if layer.bias is None else layer.bias.float())


def widen_head(model):
    for name, layer in model.get_output_embeddings().named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(_in_fp32, layer, name)
    return model


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in found.items()}


def assert_close_as_vectors(got, wanted, tolerance):
    """Each of the head's tensors alone, and all together: some of a backbone's are nothing but rounding noise."""
    assert got.keys() == wanted.keys()
    for names in [list(wanted), *([name] for name in wanted if "lm_head" in name)]:
        ours, theirs = (torch.cat([side[name].double().flatten() for name in names]) for side in (got, wanted))
        assert theirs.any(), names
        assert relative_error(ours, theirs) < tolerance, names
