"""Putting `halfwide.logits` under vLLM's `LogitsProcessor`.

Sampling, the top-token shortcuts and the LoRA wrapper all project through `_apply_head`, and vLLM does the rest:
the gather, the padding, the cap, the scale and the adapter. That method is wrapped where it is. `register_oot` has
room for one class, so taking it would stop any plugin that comes later, for every model; and it misses subclasses.

A model's own subclass may go around `_apply_head` and ignore `head_dtype`. Such a class is imported with its model,
after the plugin has loaded, so `__init__` is wrapped too, to look at each processor as it is built.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.adapters import HALF_TYPES, read_switch
from halfwide.integrations.dependencies import VLLM, HostChangedError
from halfwide.integrations.vllm import dependency
from halfwide.integrations.vllm.warm_up import warm_up

_SAMPLED = "_halfwide_samples"  # true on a processor whose head is FP32 because we serve its sampler


def _serves(vllm: dependency.Vllm, processor: Any, lm_head: Any, hidden: Tensor) -> bool:
    """Whether this call is halfwide's. If it asks for FP32 and is not, the log says why."""
    try:
        wants_fp32 = VLLM.read(processor, "head_dtype") == torch.float32 or _SAMPLED in vars(processor)
        if not wants_fp32 or hidden.dtype not in HALF_TYPES or hidden.device.type != vllm.device_type:
            return False
        # Asked at each call, because the other plugin may load after this one.
        if other := vllm.replacements.get("LogitsProcessor"):
            dependency.decline(f"{other.__module__}.{other.__name__} is registered in place of LogitsProcessor")
        elif not isinstance(VLLM.read(lm_head, "quant_method"), vllm.unquantized):
            dependency.decline("the head is quantised")
        elif VLLM.read(lm_head, "weight").dtype != hidden.dtype:
            dependency.decline(f"the head's weight is {lm_head.weight.dtype} and the hidden states are {hidden.dtype}")
        else:
            return True
    except HostChangedError as error:
        dependency.decline(str(error))
    return False


def _inkling_forward(base: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Inkling's own forward multiplies by the weight itself, in 16 bits, so as to fold this divisor into the GEMM."""
    logits = base.forward(processor, *args, **kwargs)
    divisor = VLLM.read(processor, "logits_mup_width_multiplier")
    return logits / divisor if logits is not None and divisor else logits


def _check_logits(processor: Any, args: Any, logits: Any) -> None:
    """A forward hook, for a subclass that may never call `_apply_head`."""
    if isinstance(logits, Tensor) and logits.dtype in HALF_TYPES and not processor.logits_as_input:
        raise RuntimeError(
            f"head_dtype is float32, but {type(processor).__name__} computes {logits.dtype} logits by itself; "
            f"remove head_dtype for this model {VLLM.versions()}"
        )


def _ask_for_sampler(vllm: dependency.Vllm, processor: Any) -> None:
    """The switch alone gives an FP32 head, so that the batches which vLLM samples have such logits too."""
    from halfwide.integrations.vllm.runner import serve_sampler  # it needs NumPy, which vLLM brings

    config = VLLM.find("config", "get_current_vllm_config")()
    if VLLM.read(config, "speculative_config") is None:  # a drafter keeps logits in the type that the config names
        setattr(processor, _SAMPLED, True)
    serve_sampler(vllm, config, functools.partial(_serves, vllm))


def _patch(vllm: dependency.Vllm, stock_apply: Callable[..., Tensor], stock_init: Callable[..., None]) -> None:
    @functools.wraps(stock_apply)
    def _apply_head(self: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None) -> Tensor:
        if not _serves(vllm, self, lm_head, hidden_states):
            return stock_apply(self, lm_head, hidden_states, embedding_bias)
        weight = lm_head.weight  # read at each call: an RL trainer replaces it between steps
        batch_invariant = bool(vllm.envs.VLLM_BATCH_INVARIANT)
        hidden = hidden_states.contiguous()  # other strides could need a kernel that was not warmed up
        warm_up(hidden, weight, embedding_bias, batch_invariant)
        return hw.logits(hidden, weight, embedding_bias, batch_invariant=batch_invariant)

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        if read_switch(os.environ, dependency.SAMPLER_SWITCH):
            _ask_for_sampler(vllm, self)
        has_own_forward = type(self).forward is not vllm.processor.forward
        wants_fp32 = getattr(self, "head_dtype", None) == torch.float32
        if has_own_forward and wants_fp32 and not vllm.replacements.get("LogitsProcessor"):
            if type(self).__name__ == "InklingLogitsProcessor":
                self._base_forward = functools.partial(_inkling_forward, vllm.processor, self)
            self.register_forward_hook(_check_logits)

    dependency.mark(_apply_head)
    vllm.processor._apply_head = _apply_head
    vllm.processor.__init__ = __init__


def register() -> None:
    """Serve `head_dtype=float32` through `halfwide.logits`. vLLM calls this in each of its processes.

    With `HALFWIDE_VLLM_SAMPLER=1`, a model that is built later gets its head and sampler from `halfwide.sample`.

    Calling it again, without vLLM, or on a platform other than CUDA or ROCm does nothing. It never raises: if vLLM has
    changed, or another plugin has replaced the head, it logs a warning and leaves vLLM as it is.
    """
    try:
        if not importlib.util.find_spec("vllm"):
            return
        if not dependency.is_served(platform := VLLM.find("platforms", "current_platform")):
            return
        vllm = dependency.Vllm(platform)
    except Exception as error:  # vLLM does not guard this call, and loads the plugin for every model
        change = error if isinstance(error, HostChangedError) else VLLM.changed(f"loading it raised {error!r}")
        dependency.decline(str(change))
        return
    if dependency.is_marked(stock := vllm.processor._apply_head):
        return
    if (owner := getattr(stock, "__globals__", {}).get("__name__", stock)) == vllm.processor.__module__:
        _patch(vllm, stock, vllm.processor.__init__)
    else:
        dependency.decline(f"{owner} has already replaced LogitsProcessor._apply_head")
