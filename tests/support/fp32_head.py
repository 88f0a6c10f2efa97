"""The reference for the fused losses: a model's own forward, with its head's GEMMs in plain FP32."""

import functools

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import halfwide as hw
from halfwide.integrations.transformers import use_fused_loss
from halfwide.testing.judging import relative_error

VOCABULARY = 96
# The logits' gradient is rounded to BF16 once, which moves every later rounding in the backbone's backward.
GRADIENT_TOLERANCE = 2**-6


def small_model(kind="llama", dtype=torch.bfloat16, **settings):
    """The same weights on each call."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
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


def batch(device="cpu", seed=1, length=9, vocabulary=VOCABULARY):
    tokens = torch.randint(3, vocabulary, (2, length), generator=torch.Generator().manual_seed(seed)).to(device)
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def step(model, inputs, autocast=False):
    model.zero_grad()
    torch.manual_seed(2)  # for dropout
    with torch.autocast(inputs["input_ids"].device.type, torch.bfloat16, enabled=autocast):
        output = model(**inputs)
    output.loss.backward()
    return output


def assert_matches(fused, reference, inputs=None, route="torch", autocast=False, tolerance=1e-5):
    """BF16 logits would move these losses by about 1e-3 of their size."""
    inputs = inputs or batch()
    with hw.trace() as calls:
        got = step(fused, inputs, autocast)
    wanted = step(reference, inputs, autocast)
    passes = [(call.route, call.problem.backward) for call in calls if call.op == "logprobs"]
    assert passes == [(route, False), (route, True)]
    assert got.logits is None
    assert type(got) is type(wanted)
    torch.testing.assert_close(got.loss, wanted.loss, rtol=tolerance, atol=0)
    assert_close_as_vectors(gradients(fused), gradients(reference), GRADIENT_TOLERANCE)
    return got, wanted


def pair(*args, **settings):
    return use_fused_loss(small_model(*args, **settings)), widen_head(small_model(*args, **settings))
