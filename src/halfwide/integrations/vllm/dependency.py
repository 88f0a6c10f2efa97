"""What the plugin needs of vLLM, and how it declines."""

import logging
from typing import Any

import torch

from halfwide.integrations.dependencies import VLLM

log = logging.getLogger("vllm.plugins.halfwide")  # under vLLM's own, so that its level and format apply

_warned: set[str] = set()


def decline(reason: str) -> None:
    """Warn once. An error would also stop those who never asked for an FP32 head, and vLLM's own still works."""
    if not torch.compiler.is_compiling() and reason not in _warned:
        _warned.add(reason)
        log.warning("halfwide leaves head_dtype=float32 to vLLM, because %s. Other heads are not affected.", reason)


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
