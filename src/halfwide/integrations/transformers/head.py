"""FP32 logits from a 16-bit transformers model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import halfwide as hw
from halfwide.gemm.modules import KEEPS_FP32, Model, adopt, has_plain_weight
from halfwide.gemm.problem import HALF_TYPES
from halfwide.integrations.transformers.host import method_of
from halfwide.integrations.transformers.shadow import without, wrap_forward

_HEAD_NAME = "_halfwide_head_name"  # kept on the head's parent
_PROMISES = ("precise", "batch_invariant")


class _WideLinear(TorchFunctionMode):
    """Gives every `F.linear` inside a wrapped head an FP32 result, whichever adapter calls it."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype in HALF_TYPES and weight.shape[1] == self.base.in_features:
            precise, batch_invariant = self.base.precise, self.base.batch_invariant
            return hw.linear(input.to(weight.dtype), weight, bias, precise=precise, batch_invariant=batch_invariant)
        if self.base.batch_invariant:
            raise hw.RouteError("an adapter on the head runs in the vendor's SGEMM, which can't keep batch_invariant")
        # What is left is an adapter's low-rank factor, which is small enough to widen.
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), weight.float(), None if bias is None else bias.float())


def _wide_forward(forward: Callable[..., Tensor], base: Any, *args: Any, **kwargs: Any) -> Tensor:
    with _WideLinear(base):
        logits = forward(*args, **kwargs)
    if logits.dtype != torch.float32:
        raise TypeError(f"the module around the head rounded its logits to {logits.dtype}")
    return logits


def narrow_forward(forward: Any) -> Any:
    """A layer's forward as it was before `use_fp32_head`."""
    return without(_wide_forward, forward)


def unserved_weight(layer: torch.nn.Linear) -> str | None:
    """What is wrong with a head's weight, if anything is."""
    weight = layer.weight
    plain = has_plain_weight(layer) or type(weight).__name__ == "DTensor"  # FSDP2 gathers it before each call
    if plain and weight.dtype in (torch.float32, *HALF_TYPES):
        return None
    return (
        f"must be float16, bfloat16 or float32, got a {type(weight).__name__} of {weight.dtype}; leave it unquantised"
    )


def _base_layer(head: torch.nn.Module) -> torch.nn.Linear:
    """The layer that holds the head's weight: the head itself, or the largest one inside its wrappers."""
    layers = [layer for layer in head.modules() if isinstance(layer, torch.nn.Linear)]
    if not layers:
        raise TypeError(f"the head must be a torch.nn.Linear or an adapter around one, got {type(head).__name__}")
    base = max(layers, key=lambda layer: layer.in_features * layer.out_features)
    if fault := unserved_weight(base):
        raise TypeError(f"the head's weight {fault}")
    return base


def _promises_of(head: torch.nn.Module) -> set[str]:
    return {name for layer in head.modules() for name in _PROMISES if vars(layer).get(name)}


def _make_fp32(head: torch.nn.Module, promises: set[str]) -> None:
    """Promises live on the head's layers, where `convert` puts them too, and none is ever taken back."""
    base, promises = _base_layer(head), promises | _promises_of(head)
    for layer in head.modules():
        if layer is base and type(layer) in (torch.nn.Linear, hw.nn.Linear):
            adopt(layer, hw.nn.LMHead)
        elif type(layer) is hw.nn.Linear:  # a converted adapter layer would round its output
            adopt(layer, torch.nn.Linear)
        if layer is base or isinstance(layer, hw.nn.LMHead):
            vars(layer).update({name: name in promises for name in _PROMISES})
    if not isinstance(head, hw.nn.LMHead):
        wrap_forward(head, _wide_forward, base)
        vars(head)[KEEPS_FP32] = True


def _on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """Resizing and PEFT both put a new module in the head's place, which would silently give 16-bit logits."""
    if vars(parent).get(_HEAD_NAME) == name and child is not None:
        outgoing = parent._modules.get(name)  # torch calls this hook before it replaces the child
        _make_fp32(child, set() if outgoing is None else _promises_of(outgoing))


torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def head_of(model: Any) -> torch.nn.Module:
    head: torch.nn.Module | None = method_of(model, "get_output_embeddings")()
    if head is None:
        raise ValueError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
    return head


def places_of(head: torch.nn.Module, model: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    places = [(parent, name) for parent in model.modules() for name, child in parent.named_children() if child is head]
    if not places:
        raise ValueError(f"the head that {type(model).__name__}.get_output_embeddings returns is not part of the model")
    return places


def use_fp32_head(model: Model, *, precise: bool = False, batch_invariant: bool = False) -> Model:
    """Make a model's logits FP32, in place. Its weights stay 16-bit and tied, and it saves as before.

    It holds through later resizing, `device_map` hooks and PEFT adapters. Call it again after loading a checkpoint.
    """
    head = head_of(model)
    places = places_of(head, model)
    _make_fp32(head, {name for name, asked in zip(_PROMISES, (precise, batch_invariant), strict=True) if asked})
    for parent, name in places:
        vars(parent)[_HEAD_NAME] = name
    return model


def check_fp32_head(model: torch.nn.Module) -> None:
    """Run one token through a causal language model, and raise unless its logits came out of an FP32 product."""
    vocabulary = _base_layer(head_of(model)).out_features
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), None)
    with torch.no_grad(), hw.trace() as calls:
        logits = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device)).logits
    # The dtype alone proves nothing: `generate` and accelerate cast rounded logits back to FP32.
    products = [call.problem for call in calls if call.op == "mm"]
    if not any(problem.n == vocabulary and problem.out.dtype == torch.float32 for problem in products):
        raise RuntimeError("the model's head did not run through halfwide; call use_fp32_head(model) after loading it")
    if logits.dtype != torch.float32:
        raise RuntimeError(f"the model rounds its logits to {logits.dtype} after the head")
