"""Reaching into vLLM, and saying so plainly where it is not what this was written for."""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

WRITTEN_FOR = "0.33"
PARAMETERS = ["self", "lm_head", "hidden_states", "embedding_bias"]

log = logging.getLogger("vllm.plugins.halfwide")  # under vLLM's own, so that its level and format apply


class Changed(Exception):
    """Something that the plugin relies on is not in this vLLM."""


class Host(NamedTuple):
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


def changed(what: object) -> str:
    found = getattr(sys.modules.get("vllm"), "__version__", "of unknown version")
    return f"it is written for vLLM {WRITTEN_FOR}, and in vLLM {found} {what}"


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"vllm.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise Changed(f"vllm.{module}.{name} can't be had ({error})") from error


def is_served(platform: Any) -> bool:
    return bool(platform.is_cuda() or platform.is_rocm())


def _check(processor: type) -> None:
    method = getattr(processor, "_apply_head", None)
    if not inspect.isfunction(method):
        raise Changed("LogitsProcessor has no method _apply_head")
    if (found := list(inspect.signature(method).parameters)) != PARAMETERS:
        raise Changed(f"LogitsProcessor._apply_head takes ({', '.join(found)}), not ({', '.join(PARAMETERS)})")
    caller = inspect.unwrap(getattr(processor, "_get_logits", method))
    if "_apply_head" not in caller.__code__.co_names:
        raise Changed("LogitsProcessor._get_logits does not call _apply_head")


def connect() -> Host | None:
    """What the plugin needs of vLLM, or None on a platform that it does not serve."""
    platform = _find("platforms", "current_platform")
    if not is_served(platform):
        return None
    processor = _find("model_executor.layers.logits_processor", "LogitsProcessor")
    _check(processor)
    _find("envs", "VLLM_BATCH_INVARIANT")  # a default for a renamed switch would drop the promise without a word
    envs = sys.modules["vllm.envs"]
    return Host(
        processor=processor,
        unquantized=(
            _find("model_executor.layers.vocab_parallel_embedding", "UnquantizedEmbeddingMethod"),
            _find("model_executor.layers.linear", "UnquantizedLinearMethod"),
        ),
        replacements=_find("model_executor.custom_op", "op_registry_oot"),
        device_type=platform.device_type,
        batch_invariant=lambda: bool(envs.VLLM_BATCH_INVARIANT),
    )
