"""What the plugin needs of vLLM, and how it declines."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from halfwide.integrations.hosts import VLLM

log = logging.getLogger("vllm.plugins.halfwide")  # under vLLM's own, so that its level and format apply


class Parts(NamedTuple):
    processor: Any  # the LogitsProcessor class
    unquantized: tuple[type, ...]  # the `quant_method`s that leave a head's weight plain
    replacements: Mapping[str, type]  # other plugins' layers, by the name of the class that each replaces
    device_type: str
    batch_invariant: Callable[[], bool]


_said: set[str] = set()


def stand_aside(reason: str) -> None:
    """Warn once. An error would also stop those who never asked for an FP32 head, and vLLM's own still works."""
    if not torch.compiler.is_compiling() and reason not in _said:
        _said.add(reason)
        log.warning("halfwide leaves head_dtype=float32 to vLLM, because %s. Other heads are not affected.", reason)


def is_served(platform: Any) -> bool:
    return bool(platform.is_cuda() or platform.is_rocm())


def connect() -> Parts | None:
    """What the plugin needs of vLLM, or None on a platform that it does not serve."""
    platform = VLLM.find("platforms", "current_platform")
    if not is_served(platform):
        return None
    processor = VLLM.find("model_executor.layers.logits_processor", "LogitsProcessor")
    VLLM.check_signature(VLLM.read(processor, "_apply_head"), ("self", "lm_head", "hidden_states", "embedding_bias"))
    VLLM.check_uses(VLLM.read(processor, "_get_logits"), "_apply_head")
    VLLM.check_uses(VLLM.read(processor, "forward"), "_get_logits")
    VLLM.find("envs", "VLLM_BATCH_INVARIANT")  # a default for a renamed switch would silently drop the promise
    envs = VLLM.module("envs")
    return Parts(
        processor=processor,
        unquantized=(
            VLLM.find("model_executor.layers.vocab_parallel_embedding", "UnquantizedEmbeddingMethod"),
            VLLM.find("model_executor.layers.linear", "UnquantizedLinearMethod"),
        ),
        replacements=VLLM.find("model_executor.custom_op", "op_registry_oot"),
        device_type=platform.device_type,
        batch_invariant=lambda: bool(envs.VLLM_BATCH_INVARIANT),
    )
