"""Putting `halfwide.logits` under vLLM's `LogitsProcessor`.

Sampling, the top-token shortcuts and the LoRA wrapper all project through `_apply_head`, and vLLM does the rest:
the gather, the padding, the cap, the scale and the adapter. That method is wrapped where it is. `register_oot` has
room for one class, so taking it would stop any plugin that comes later, for every model; and it misses subclasses.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.hosts import VLLM, HostChangedError
from halfwide.integrations.vllm.host import Parts, connect, stand_aside
from halfwide.integrations.vllm.subclasses import watching
from halfwide.integrations.vllm.warm_up import warm_up
from halfwide.tiling.operands import HALF_TYPES

_MARK = "_wrapped_by_halfwide"


def _serves(host: Parts, processor: Any, lm_head: Any, hidden: Tensor) -> bool:
    """Whether this call is halfwide's. If it asks for FP32 and is not, the log says why."""
    try:
        wide = VLLM.read(processor, "head_dtype") == torch.float32
        if not wide or hidden.dtype not in HALF_TYPES or hidden.device.type != host.device_type:
            return False
        reason = _refusal(host, lm_head, hidden)
    except HostChangedError as error:
        reason = str(error)
    if reason:
        stand_aside(reason)
    return not reason


def _refusal(host: Parts, lm_head: Any, hidden: Tensor) -> str | None:
    # Asked at each call, because the other plugin may load after this one.
    if other := host.replacements.get("LogitsProcessor"):
        return f"{other.__module__}.{other.__name__} is registered in place of LogitsProcessor"
    if not isinstance(VLLM.read(lm_head, "quant_method"), host.unquantized):
        return "the head is quantised"
    if VLLM.read(lm_head, "weight").dtype != hidden.dtype:
        return f"the head's weight is {lm_head.weight.dtype} and the hidden states are {hidden.dtype}"
    return None


def _wrap(host: Parts, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def _apply_head(self: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None) -> Tensor:
        if not _serves(host, self, lm_head, hidden_states):
            return stock(self, lm_head, hidden_states, embedding_bias)
        # Read at each call: an RL trainer replaces the weight between steps.
        weight, invariant = lm_head.weight, host.batch_invariant()
        hidden = hidden_states.contiguous()  # other strides could need a kernel that was not warmed up
        warm_up(hidden, weight, embedding_bias, invariant)
        return hw.logits(hidden, weight, embedding_bias, batch_invariant=invariant)

    setattr(_apply_head, _MARK, True)
    return _apply_head


def register() -> None:
    """What vLLM calls in each of its processes. Calling it again, or without vLLM, does nothing. It never raises."""
    try:
        host = connect() if importlib.util.find_spec("vllm") else None
    except Exception as error:  # vLLM does not guard this call, and loads the plugin for every model
        stand_aside(str(error if isinstance(error, HostChangedError) else VLLM.changed(f"loading it raised {error!r}")))
        return
    if host is None or hasattr(stock := host.processor._apply_head, _MARK):
        return
    if (owner := getattr(stock, "__globals__", {}).get("__name__", stock)) != host.processor.__module__:
        stand_aside(f"{owner} has already replaced LogitsProcessor._apply_head")
        return
    host.processor._apply_head = _wrap(host, stock)
    host.processor.__init__ = watching(host, host.processor.__init__)
