"""What halfwide needs of transformers, PEFT and accelerate."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from halfwide.integrations.dependencies import ACCELERATE, PEFT, TRANSFORMERS

Model = TypeVar("Model", bound=torch.nn.Module)

_SWITCHED = ("active_adapters", "disable_adapters")
_MERGED = (*_SWITCHED, "base_layer", "merged", "unmerge")
# The layers of PEFT's that may stand around a head, and what is read from each.
_PEFT_LAYERS = {
    ("utils.other", "ModulesToSaveWrapper"): (*_SWITCHED, "modules_to_save", "original_module"),
    ("utils.other", "TrainableTokensWrapper"): ("token_adapter",),
    ("tuners.trainable_tokens", "TrainableTokensLayer"): (*_MERGED, "trainable_tokens_delta", "get_merged_weights"),
    ("tuners.lora", "Linear"): (*_MERGED, "lora_A", "lora_B", "lora_dropout", "lora_variant", "scaling"),
}

_EXPERTS_TAKE = ("self", "hidden_states", "top_k_index", "top_k_weights")
# The options of transformers' experts that halfwide knows.
_EXPERT_OPTIONS = {
    *("experts_class", "experts_interface", "is_concatenated", "is_transposed"),
    *("has_bias", "has_gate", "has_post_expert_norm"),
}


def language_model(model: Any) -> Any:
    """The transformers model itself, inside any wrappers of PEFT's."""
    kind = TRANSFORMERS.find("modeling_utils", "PreTrainedModel")
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, kind):
            return module
    raise TypeError(f"model must be a transformers or PEFT model, got {type(model).__name__}")


def method_of(model: Any, name: str) -> Any:
    """A method that every transformers model has. Where it is missing, the error says whose fault that is."""
    return getattr(model, name, None) or TRANSFORMERS.read(language_model(model), name)


def check_adapter(layer: torch.nn.Module) -> None:
    """Raise if one of PEFT's layers lacks a field that halfwide reads from it."""
    for (path, name), fields in _PEFT_LAYERS.items():
        if isinstance(layer, PEFT.find(path, name)):
            for field in fields:
                PEFT.read(layer, field)


def forward_name(layer: torch.nn.Module) -> str:
    """accelerate's hook takes the place of `forward`, and calls the layer's own under another name."""
    if "_hf_hook" not in layer.__dict__:
        return "forward"
    if "_old_forward" not in layer.__dict__:
        raise ACCELERATE.changed(f"a {type(layer).__name__} with a hook has no _old_forward")
    return "_old_forward"


def add_experts_implementation(name: str, forward: Callable[..., Any]) -> None:
    """Register `forward` with transformers.

    An option that is newer than halfwide would silently be ignored, so it stops the experts that use it.
    """
    find = functools.partial(TRANSFORMERS.find, "integrations.moe")
    TRANSFORMERS.check_signature(find("grouped_mm_experts_forward"), _EXPERTS_TAKE)
    TRANSFORMERS.check_takes(decorator := find("use_experts_implementation"), "is_transposed", "has_bias")
    options = inspect.signature(decorator).parameters.values()
    new_defaults = {option.name: option.default for option in options if option.name not in _EXPERT_OPTIONS}

    def checked_forward(experts: Any, *args: Any, **kwargs: Any) -> Any:
        for option, default in new_defaults.items():
            if (value := TRANSFORMERS.read(experts, option)) != default:
                raise TRANSFORMERS.changed(f"{type(experts).__name__} has the new option {option}={value!r}")
        return forward(experts, *args, **kwargs)

    TRANSFORMERS.read(find("ExpertsInterface"), "register")(name, checked_forward if new_defaults else forward)
