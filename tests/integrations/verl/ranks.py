"""Running verl's engines on two gloo processes, with no Ray cluster, and the batches that they take."""

import os
import sys
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from tests.integrations.megatron import ranks as megatron_ranks

VOCABULARY = 48
LENGTHS = 7, 4, 5, 8  # two microbatches, whose counts of tokens are odd, so that parallel ranks need padding
TEMPERATURES = 0.6, 1.0, 1.3, 0.9
MICROBATCH = 2


def _no_cluster(*args, **kwargs):
    raise AssertionError("these tests must not start Ray")


def prepare():
    warnings.simplefilter("ignore")  # about the GPU libraries and the engines that are not here
    os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # the key under which verl registers its engines
    os.environ["VERL_USE_EXTERNAL_MODULES"] = "tests.integrations.verl.cpu_platform,halfwide.integrations.verl.enable"
    import ray

    ray.init = _no_cluster
    import verl  # noqa: F401

    megatron_ranks.prepare()
    # FSDP1 would refuse to broadcast weights from the CPU, though gloo can.
    sys.modules["torch.distributed.fsdp._init_utils"]._check_module_states_for_sync_module_states = lambda states: None


class Sequence(NamedTuple):
    tokens: Tensor
    temperature: float
    upstream: dict[str, Tensor]  # the loss's gradient for each output. The last token has no label, and gets none.


def random_sequences(seed, names, temperature=None):
    generator = torch.Generator().manual_seed(seed)
    sequences = []
    for length, own in zip(LENGTHS, TEMPERATURES, strict=True):
        has_label = torch.arange(length) < length - 1
        upstream = {name: torch.randn(length, generator=generator) * has_label for name in names}
        tokens = torch.randint(1, VOCABULARY, (length,), generator=generator)
        sequences.append(Sequence(tokens, temperature or own, upstream))
    return sequences


def make_batch(sequences, temperature=None, **settings):
    """As a `TrainingWorker` hands it to its engine. Without `temperature`, each sequence has its own."""
    from verl.utils import tensordict_utils

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    names = sequences[0].upstream
    tensors = {f"upstream_{name}": nested(own.upstream[name] for own in sequences) for name in names}
    tensors["input_ids"] = nested(own.tokens for own in sequences)
    tensors["position_ids"] = nested(torch.arange(len(own.tokens)) for own in sequences)
    tensors["loss_mask"] = nested(torch.ones_like(own.tokens) for own in sequences)
    if temperature is None:
        tensors["temperature"] = torch.tensor([own.temperature for own in sequences])
    else:
        settings["temperature"] = temperature
    usual = {
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": MICROBATCH,
        "return_model_output": True,
        "calculate_entropy": "entropy" in names,
        "calculate_sum_pi_squared": "sum_pi_squared" in names,
    }
    return tensordict_utils.get_tensordict(tensors, usual | settings)


def loss_function(model_output=None, data=None, dp_group=None, student_logits=None, data_format=None):
    """Linear in each output. As in verl's top-k distillation, it is also what makes an output from the logits."""
    if student_logits is not None:
        return {"first_logit": student_logits[..., 0] * 1}
    names = [name for name in model_output if f"upstream_{name}" in data]
    return sum((model_output[name].values() * data[f"upstream_{name}"].values()).sum() for name in names), {}


def exact_outputs(logits, sequence):
    """What verl's engines return, from one sequence's float64 logits."""
    logits = logits / sequence.temperature
    logprobs = logits.log_softmax(-1)
    return {
        "log_probs": logprobs.gather(-1, sequence.tokens.roll(-1)[:, None])[:, 0],
        "entropy": -(logprobs.exp() * logprobs).sum(-1),
        "sum_pi_squared": logprobs.exp().square().sum(-1),
    }


def exact_loss(logits, sequence):
    outputs = exact_outputs(logits, sequence)
    return sum((outputs[name] * upstream).sum() for name, upstream in sequence.upstream.items())


def check_outputs(result, sequences, all_logits):
    """Each output and the loss to FP32's accuracy, given float64 logits from the same hidden states."""
    pairs = list(zip(all_logits, sequences, strict=True))
    for name in sequences[0].upstream:
        for got, (logits, sequence) in zip(result["model_output"][name].unbind(), pairs, strict=True):
            assert got.dtype == torch.float32
            want = exact_outputs(logits.detach(), sequence)[name]
            torch.testing.assert_close(got[:-1].double(), want[:-1], rtol=1e-5, atol=1e-5)
    want = sum(exact_loss(logits.detach(), sequence) for logits, sequence in pairs)
    assert abs(sum(result["loss"]) - want) < 1e-4


def save_model(folder, family="Llama", **settings):
    """A small transformers model with random BF16 weights. Both ranks make the same one, each in its own folder."""
    import transformers

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.1,
        "tie_word_embeddings": False,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes | settings))
    path = folder / f"model{torch.distributed.get_rank()}"
    model.bfloat16().save_pretrained(path)
    return str(path)


def model_config(path, attention="sdpa", **settings):
    from verl.workers.config import HFModelConfig

    return HFModelConfig(
        path=path, load_tokenizer=False, override_config={"attn_implementation": attention}, **settings
    )
