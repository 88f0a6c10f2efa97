"""FP32 log-probs in TRL's SFT, DPO, KTO, GRPO and RLOO trainers.

TRL's own fused forward still runs the backbone, shifts and masks. It hands the head's weight to one kernel, so this
module gives it a handle in the weight's place, and takes the place of the kernel.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.hosts import TRL
from halfwide.integrations.transformers.deferred import Squash
from halfwide.integrations.transformers.head import use_fp32_head
from halfwide.integrations.transformers.layers import Head, Outputs, read_head, run_head
from halfwide.integrations.transformers.shadow import shadowed, wrap_forward

__all__ = ["restore_trl", "use_fp32_logprobs"]

_KERNEL = "_ChunkedLogProbFunction"
_TRAINERS = ("sft", "dpo", "kto", "grpo", "rloo")
_ADD_TAKES = ("model", "temperature", "cast_lm_head_to_fp32", "outputs")
_KERNEL_TAKES = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
)
_LISTS_OF_IDS = ("support_ids", "score_ids")  # taken from 1.17 on, when the kernel also has one more result
# TRL's optional outputs in the order of its kernel's results, each with the one of ours that it needs.
_OUTPUTS = {"entropy": "entropy", "log_sum_sq_probs": "log_collision", "mean_logits": "mean_logprob", "is_top1": None}

_replaced: list[tuple[Any, str, Any]] = []  # module, name, TRL's own value


class _Settings(NamedTuple):
    batch_invariant: bool
    recompute: bool


class _Handle(torch.nn.Module):
    """What TRL's forward takes for the head and for its weight. It is no tensor, so only our kernel can use it.

    TRL walks it as a module, and must find nothing in it: the head's own hooks load the weight.
    """

    bias = None

    def __init__(self, head: Head, settings: _Settings, device: torch.device) -> None:
        super().__init__()
        self.head, self.settings, self.device, self.used = head, settings, device, False

    @property
    def weight(self) -> "_Handle":
        return self


class _NoLayer:
    """Takes the place of the class by which the trainers refuse an adapter on the head."""


def _statistics(
    handle: _Handle, hidden: Tensor, targets: Tensor, temperature: float, squash: Squash, outputs: Sequence[str]
) -> Outputs:
    needed = tuple([ours for theirs, ours in _OUTPUTS.items() if ours is not None and theirs in outputs])
    invariant = handle.settings.batch_invariant or getattr(handle.head.base, "batch_invariant", False)
    options = {"batch_invariant": invariant, "recompute": handle.settings.recompute, **squash.keywords()}

    def compute(*operands: Any, lora: Any) -> Outputs:
        found = hw.token_statistics(*operands, outputs=needed, temperature=temperature, lora=lora, **options)
        # TRL promises these two without a gradient.
        collision = None if found.log_collision is None else found.log_collision.detach()
        mean_logit = None if found.mean_logprob is None else (found.mean_logprob + found.logsumexp).detach()
        return found.logprob, found.entropy, collision, mean_logit, found.is_top if "is_top1" in outputs else None

    return run_head(handle.head, compute, hidden, targets)


class _Kernel:
    """Takes the place of TRL's ChunkedLogProbFunction, and stays after `restore_trl` for the models that need it."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def apply(self, hidden: Tensor, weight: Any, *rest: Any) -> Any:
        if isinstance(weight, _Handle):
            _, targets, temperature, _, softcap, scale, outputs, *lists_of_ids = rest
            if given := [name for name, ids in zip(_LISTS_OF_IDS, lists_of_ids, strict=False) if ids is not None]:
                raise ValueError(f"halfwide scores one target over the whole vocabulary, and takes no {given[0]}")
            squash = Squash.of(weight.head).then(scale, softcap)
            found = _statistics(weight, hidden, targets, temperature, squash, outputs)
            weight.used = True
            return (*found, None) if lists_of_ids else found
        if _replaced:
            raise RuntimeError(
                "this model got TRL's own fused head, which rounds its logits: call use_fp32_logprobs() before "
                "building an SFT, DPO, KTO, GRPO or RLOO trainer, or restore_trl() to run without halfwide"
            )
        return self.stock.apply(hidden, weight, *rest)


def _forward(forward: Callable[..., Any], model: Any, settings: _Settings, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head") or "get_output_embeddings" in model.__dict__:
        return forward(*args, **kwargs)
    head = read_head(model.get_output_embeddings())
    # An offloaded weight is not where it will be used, so the hidden states move only once the head's hooks have run.
    handle = _Handle(head, settings, kwargs["labels" if kwargs.get("labels") is not None else "shift_labels"].device)
    output = shadowed(model, "get_output_embeddings", lambda: handle, lambda: forward(*args, **kwargs))
    if not handle.used:
        raise TRL.changed(f"the fused forward does not give get_output_embeddings().weight to {_KERNEL}")
    return output


def _add_head(
    stock: Callable[..., None],
    settings: _Settings,
    model: Any,
    temperature: float = 1.0,
    cast_lm_head_to_fp32: bool = False,
    outputs: tuple[str, ...] = ("log_probs",),
) -> None:
    if cast_lm_head_to_fp32:
        raise ValueError("use_fp32_logprobs gives FP32 logits from the 16-bit head; set cast_lm_head_to_fp32=False")
    if unknown := set(outputs) - {"log_probs", *_OUTPUTS}:
        raise TRL.changed(f"a trainer asks for {sorted(unknown)}")
    head = read_head(model.get_output_embeddings())
    # Generation runs a LoRA's factors in the vendor's SGEMM, which can't promise invariance.
    use_fp32_head(model, batch_invariant=settings.batch_invariant and head.lora is None)
    stock(model, temperature=temperature, outputs=outputs)
    if "fused_lm_head" not in inspect.signature(model.forward, follow_wrapped=False).parameters:
        raise TRL.changed("add_fused_lm_head gives the model no forward that takes fused_lm_head")
    wrap_forward(model, _forward, model, settings)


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


def _replacements(settings: _Settings) -> list[tuple[Any, str, Any]]:
    add = TRL.find("trainer.utils", "add_fused_lm_head")
    TRL.check_signature(add, _ADD_TAKES)
    add_head = functools.partial(_add_head, add, settings)
    found: list[tuple[Any, str, Any]] = [(TRL.module("trainer.utils"), "add_fused_lm_head", add_head)]
    for trainer in _TRAINERS:
        module, _ = _hook(f"trainer.{trainer}_trainer", "add_fused_lm_head")
        found.append((module, "add_fused_lm_head", add_head))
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


def use_fp32_logprobs(*, batch_invariant: bool = False, recompute: bool = True) -> None:
    """Make the SFT, DPO, KTO, GRPO and RLOO trainers that are built from now on use FP32 logits.

    That covers the policy's and the reference model's log-probs, and generation inside the trainer. A later call
    replaces the settings for later trainers.

    batch_invariant, recompute: as in `halfwide.logprobs`. batch_invariant covers the head, not the layers below it.
    """
    restore_trl()
    utils, kernel = _hook("trainer.utils", _KERNEL)
    kernel = kernel.stock if isinstance(kernel, _Kernel) else kernel
    TRL.check_signature(TRL.read(kernel, "forward"), _KERNEL_TAKES, _KERNEL_TAKES + _LISTS_OF_IDS)
    outputs = TRL.find("kernels.chunked_logprob", "OPTIONAL_OUTPUTS")
    if tuple(outputs) != tuple(_OUTPUTS):
        raise TRL.changed(f"the kernel's optional outputs are {outputs}")
    for module, name, value in _replacements(_Settings(batch_invariant, recompute)):
        _replaced.append((module, name, getattr(module, name)))
        setattr(module, name, value)
    setattr(utils, _KERNEL, _Kernel(kernel))


def restore_trl() -> None:
    """Give the trainers that are built from now on TRL's own log-probs. Those already built keep what they have."""
    while _replaced:
        setattr(*_replaced.pop())
