"""What the plugin needs of vLLM, and how it declines."""

import inspect
import logging
from typing import Any

import torch

from halfwide.integrations.dependencies import VLLM

log = logging.getLogger("vllm.plugins.halfwide")  # under vLLM's own, so that its level and format apply

SAMPLER_SWITCH = "HALFWIDE_VLLM_SAMPLER"
SAMPLING = "v1.worker.gpu.sample"  # the package of the V2 model runner's sampler

_MARK = "_wrapped_by_halfwide"
# A further option of the sampler's might change its draws.
_SAMPLER_OPTIONS = {
    *("self", "vllm_config", "max_num_reqs", "vocab_size", "device", "req_states", "logprobs_mode"),
    *("num_speculative_tokens", "use_fp64_gumbel", "enable_trace_replay", "return_sampling_mask"),
    "custom_logits_processors",
}

_warned: set[str] = set()


def mark(function: Any) -> None:
    setattr(function, _MARK, True)


def is_marked(function: Any) -> bool:
    return hasattr(function, _MARK)


def _warn_once(message: str) -> None:
    if not torch.compiler.is_compiling() and message not in _warned:
        _warned.add(message)
        log.warning("%s", message)


def decline(reason: str) -> None:
    """Warn once. An error would also stop those who never asked for an FP32 head, and vLLM's own still works."""
    _warn_once(f"halfwide leaves head_dtype=float32 to vLLM, because {reason}. Other heads are not affected.")


def leave_sampling(what: str) -> None:
    _warn_once(f"halfwide leaves to vLLM's own sampler {what}.")


def is_served(platform: Any) -> bool:
    return bool(platform.is_cuda() or platform.is_rocm())


class Vllm:
    """The parts of vLLM that the plugin uses. Making one checks them all, and raises `HostChangedError`."""

    def __init__(self, platform: Any) -> None:
        self.processor = VLLM.find("model_executor.layers.logits_processor", "LogitsProcessor")
        apply_head = VLLM.read(self.processor, "_apply_head")
        VLLM.check_signature(apply_head, ("self", "lm_head", "hidden_states", "embedding_bias"))
        VLLM.read(self.processor, "_get_logits")  # through which `forward` reaches `_apply_head`
        VLLM.find("envs", "VLLM_BATCH_INVARIANT")  # a default for a renamed switch would silently drop the invariance
        self.envs = VLLM.module("envs")
        # The `quant_method`s that leave a head's weight plain.
        self.unquantized = (
            VLLM.find("model_executor.layers.vocab_parallel_embedding", "UnquantizedEmbeddingMethod"),
            VLLM.find("model_executor.layers.linear", "UnquantizedLinearMethod"),
        )
        # Other plugins' layers, by the name of the class that each replaces.
        self.replacements = VLLM.find("model_executor.custom_op", "op_registry_oot")
        self.device_type = platform.device_type


class SamplerParts:
    """The further parts that serving the sampler uses. Making one checks them all, and raises `HostChangedError`."""

    def __init__(self, vllm: Vllm) -> None:
        self.runner = self.find_runner()
        self.sampler = VLLM.find(f"{SAMPLING}.sampler", "Sampler")
        self.output = VLLM.find(f"{SAMPLING}.output", "SamplerOutput")
        self.logprobs = VLLM.find("v1.outputs", "LogprobsTensors")
        self.params = VLLM.find("sampling_params", "SamplingParams")
        self.count_sampled = VLLM.find("v1.worker.gpu.input_batch", "get_num_sampled_and_rejected")
        self.tp_group = VLLM.find("distributed", "get_tp_group")
        VLLM.check_signature(self.runner.sample, ("self", "hidden_states", "input_batch", "grammar_output"))
        VLLM.check_signature(self.sampler.__call__, ("self", "logits", "input_batch"))
        VLLM.check_signature(
            VLLM.read(self.sampler, "add_request"),
            ("self", "req_idx", "prompt_len", "sampling_params"),  # in 0.26
            ("self", "req_idx", "sampling_params"),
        )
        VLLM.check_takes(vllm.processor.forward, "lm_head", "hidden_states", "embedding_bias")
        VLLM.check_takes(
            self.output, "sampled_token_ids", "logprobs_tensors", "num_nans", "num_sampled", "num_rejected"
        )
        VLLM.check_takes(self.logprobs, "logprob_token_ids", "logprobs", "selected_token_ranks")
        if new := set(inspect.signature(self.sampler.__init__).parameters) - _SAMPLER_OPTIONS:
            raise VLLM.changed(f"Sampler has the new options {sorted(new)}")

    @staticmethod
    def find_runner() -> Any:
        return VLLM.find("v1.worker.gpu.model_runner", "GPUModelRunner")
