"""The names of TRL's that `use_fp32_logprobs` replaces, and putting them back."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from halfwide.integrations.hosts import TRL
from halfwide.integrations.trl.head import KERNEL, OUTPUTS, Kernel, KernelCall, Settings, add_head
from halfwide.integrations.trl.teachers import matching_heads

_ADD = "add_fused_lm_head"
_ADD_TAKES = ("model", "temperature", "cast_lm_head_to_fp32", "outputs")
_TRAINERS = ("sft", "dpo", "kto", "grpo", "rloo")
_LAST_OF_KERNEL = ("outputs", "score_ids", "vocab_size")  # its last argument in 1.16, from 1.17, and from 1.21

_replaced: list[tuple[Any, str, Any]] = []  # owner, name, TRL's own value


class _NoLayer:
    """Takes the place of the class by which the trainers refuse an adapter on the head."""


def _hash_module(stock: Callable[..., str], module: torch.nn.Module) -> str:
    """Keys the cache of precomputed reference log-probs, which must not serve those from rounded logits."""
    return f"{stock(module)}-fp32-logits"


def _fp32_engine(stock: Callable[..., Any], *args: Any, hf_overrides: Any = None, **kwargs: Any) -> Any:
    return stock(*args, hf_overrides={"head_dtype": "float32", **(hf_overrides or {})}, **kwargs)


def _hook(path: str, name: str) -> tuple[Any, Any]:
    """A module of TRL's, and a global of it that is worth replacing because the module's own code still uses it."""
    module, found = TRL.module(path), TRL.find(path, name)
    TRL.check_uses(module, name)
    return module, found


def _bindings_of_add() -> list[tuple[Any, Any]]:
    """Each loaded module of TRL's that has imported `add_fused_lm_head`, with what it holds under that name."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == TRL.package]
    return [(module, vars(module)[_ADD]) for module in modules if _ADD in getattr(module, "__dict__", ())]


def _replacements() -> list[tuple[Any, str, Any]]:
    base = TRL.find("trainer.base_trainer", "_BaseTrainer")
    found: list[tuple[Any, str, Any]] = [(base, "__setattr__", matching_heads(base.__setattr__))]
    for trainer in _TRAINERS:
        module, _ = _hook(f"trainer.{trainer}_trainer", _ADD)
        if hasattr(module, "BaseTunerLayer"):  # only with PEFT installed
            found.append((module, "BaseTunerLayer", _NoLayer))
    for trainer in ("dpo", "kto"):
        module, stock = _hook(f"trainer.{trainer}_trainer", "hash_module")
        TRL.check_signature(stock, ("module",))
        found.append((module, "hash_module", functools.partial(_hash_module, stock)))
    if TRL.find("generation.vllm_generation", "is_vllm_available")():
        module, engine = _hook("generation.vllm_generation", "LLM")
        found.append((module, "LLM", functools.partial(_fp32_engine, engine)))
    return found


def _checked_kernel() -> Any:
    _, kernel = _hook("trainer.utils", KERNEL)
    kernel = kernel.stock if isinstance(kernel, Kernel) else kernel
    takes = ("ctx", *KernelCall._fields)
    TRL.check_signature(TRL.read(kernel, "forward"), *(takes[: takes.index(last) + 1] for last in _LAST_OF_KERNEL))
    outputs = TRL.find("kernels.chunked_logprob", "OPTIONAL_OUTPUTS")
    if tuple(outputs) != tuple(OUTPUTS):
        raise TRL.changed(f"the kernel's optional outputs are {outputs}")
    return kernel


def use_fp32_logprobs(*, batch_invariant: bool = False, recompute: bool = True) -> None:
    """Make the SFT, DPO, KTO, GRPO, AsyncGRPO and RLOO trainers that are built from now on use FP32 logits.

    That covers their subclasses, the policy, a reference model or a teacher, and generation inside the trainer. A
    later call replaces the settings for later trainers.

    batch_invariant, recompute: as in `halfwide.logprobs`. batch_invariant covers the head, not the layers below it.
    """
    restore_trl()
    kernel = _checked_kernel()
    stock_add = TRL.find("trainer.utils", _ADD)
    TRL.check_signature(stock_add, _ADD_TAKES)
    for owner, name, value in _replacements():
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)
    add = functools.partial(add_head, stock_add, Settings(batch_invariant, recompute))
    for module, _ in _bindings_of_add():
        setattr(module, _ADD, add)
    setattr(TRL.module("trainer.utils"), KERNEL, Kernel(kernel))


def restore_trl() -> None:
    """Give the trainers that are built from now on TRL's own log-probs. Those already built keep what they have."""
    while _replaced:
        setattr(*_replaced.pop())
    for module, add in _bindings_of_add():  # a module that was imported since has ours too
        if isinstance(add, functools.partial) and add.func is add_head:
            setattr(module, _ADD, add.args[0])
    kernel = getattr(sys.modules.get(f"{TRL.package}.trainer.utils"), KERNEL, None)
    if isinstance(kernel, Kernel):
        kernel.refuses_stock = False
