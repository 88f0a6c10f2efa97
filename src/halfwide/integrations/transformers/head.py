"""FP32 logits from a 16-bit transformers model.

A bare head becomes an `hw.nn.LMHead`. A head inside an adapter keeps its forward, in which each `F.linear` then gives
FP32. The model's own forward is wrapped to check that nothing rounds the logits afterwards.

Pickled models refer to `_wide_forward` and `_checked_forward` by name.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import halfwide as hw
from halfwide import _compat
from halfwide._compat import disable_dynamo
from halfwide.adapters import HALF_TYPES, KEEPS_FP32, adopt, has_plain_weight, is_dtensor, linear_on_shards
from halfwide.integrations.transformers.dependency import Model, forward_name, method_of
from halfwide.integrations.transformers.parallel import peek_at_weight, rows_of, torchs_linear
from halfwide.integrations.transformers.wrapping import wrap_forward

_HEAD_NAME = "_halfwide_head_name"  # kept on the head's parent
_SCORE_NAMES = ("score", "classifier")  # what transformers calls the head of a classifier or a reward model
_PROMISES = ("precise", "batch_invariant")  # the flags of a layer that restrict which kernels may run


class _WideLinear(TorchFunctionMode):
    """Gives every `F.linear` inside a wrapped head an FP32 result, whichever adapter calls it."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype in HALF_TYPES and (
            weight is peek_at_weight(self.base) or weight.shape[1] == self.base.in_features
        ):
            linear = functools.partial(hw.linear, precise=self.base.precise, batch_invariant=self.base.batch_invariant)
            if is_dtensor(weight):
                return linear_on_shards(linear, input.to(weight.dtype), weight, bias)
            return linear(input.to(weight.dtype), weight, bias)
        if self.base.batch_invariant:
            raise hw.RouteError("an adapter on the head runs in the vendor's SGEMM, which can't keep batch_invariant")
        # What is left is an adapter's low-rank factor, which is small enough to widen.
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), weight.float(), None if bias is None else bias.float())


def _wide_forward(forward: Callable[..., Tensor], base: Any, *args: Any, **kwargs: Any) -> Tensor:
    with torchs_linear(), _WideLinear(base):
        logits = forward(*args, **kwargs)
    if logits.dtype != torch.float32:
        raise TypeError(f"the module around the head rounded its logits to {logits.dtype}")
    return logits


def _narrow_forward(forward: Any) -> Any:
    """A layer's forward as it was before `use_fp32_head`."""
    return forward.args[0] if isinstance(forward, functools.partial) and forward.func is _wide_forward else forward


def _widen(head: Any, base: torch.nn.Linear) -> None:
    """Under accelerate's hook this wraps the inner forward, which is the one that stays when the hook is removed."""
    name = forward_name(head)
    forward = _narrow_forward(getattr(head, name))
    wide = functools.partial(_wide_forward, forward, base)  # unlike a closure, it follows deepcopy and pickle
    vars(wide)["__wrapped__"] = forward
    vars(head).update({name: wide, KEEPS_FP32: True})


def own_forward(layer: torch.nn.Module) -> Any:
    """The forward that this one layer was given in place of its class's, as by tensor parallelism, or None."""
    forward = _narrow_forward(layer.__dict__.get(forward_name(layer)))
    return None if getattr(forward, "__func__", None) is type(layer).forward else forward


def is_fp32(head: torch.nn.Module) -> bool:
    return isinstance(head, hw.nn.LMHead) or KEEPS_FP32 in head.__dict__


def unserved_weight(layer: torch.nn.Linear) -> str | None:
    """What is wrong with a head's weight, if anything is."""
    weight = peek_at_weight(layer)
    plain = type(weight) in (torch.nn.Parameter, Tensor) or is_dtensor(weight) or has_plain_weight(layer)
    if plain and weight.dtype in (torch.float32, *HALF_TYPES):
        return None
    found = f"a {type(weight).__name__} of {weight.dtype}"
    return f"must be float16, bfloat16 or float32, got {found}; leave it unquantised"


def _base_layer(head: torch.nn.Module) -> torch.nn.Linear:
    """The layer that holds the head's weight: the head itself, the one that an adapter wraps, or the largest inside."""
    # A reward model's head is smaller than the factors of a LoRA on it.
    wrapped = getattr(head, "base_layer", head)
    layers = [layer for layer in wrapped.modules() if isinstance(layer, torch.nn.Linear)]
    if not layers:
        raise TypeError(f"the head must be a torch.nn.Linear or an adapter around one, got {type(head).__name__}")
    base = max(layers, key=lambda layer: layer.in_features * layer.out_features)
    if fault := unserved_weight(base):
        raise TypeError(f"the head's weight {fault}")
    return base


def why_not_fp32(head: torch.nn.Module) -> str | None:
    """Why `use_fp32_head` would refuse this head, if it would."""
    try:
        _base_layer(head)
    except TypeError as error:
        return str(error)
    return None


def promises_of(head: torch.nn.Module) -> set[str]:
    return {name for layer in head.modules() for name in _PROMISES if vars(layer).get(name)}


def _make_fp32(head: torch.nn.Module, promises: set[str]) -> None:
    """Promises live on the head's layers, where `convert` puts them too, and none is ever taken back."""
    base = _base_layer(head)
    promises = promises | promises_of(head)
    for layer in head.modules():
        if layer is base and type(layer) in (torch.nn.Linear, hw.nn.Linear):
            adopt(layer, hw.nn.LMHead)
        elif type(layer) is hw.nn.Linear:  # a converted adapter layer would round its output
            adopt(layer, torch.nn.Linear)
        if layer is base or isinstance(layer, hw.nn.LMHead):
            vars(layer).update({name: name in promises for name in _PROMISES})
    # A forward of the layer's own may hold on to that of its old class.
    if not isinstance(head, hw.nn.LMHead) or own_forward(head) is not None:
        _widen(head, base)


def _on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """Resizing and PEFT both put a new module in the head's place, which would silently give 16-bit logits."""
    if vars(parent).get(_HEAD_NAME) == name and child is not None:
        outgoing = parent._modules.get(name)  # torch calls this hook before it replaces the child
        _make_fp32(child, set() if outgoing is None else promises_of(outgoing))


torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def head_of(model: Any) -> torch.nn.Module:
    head: torch.nn.Module | None = method_of(model, "get_output_embeddings")()
    if head is None:
        raise ValueError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
    return head


def score_of(model: Any) -> torch.nn.Module | None:
    """The head of a classifier or a reward model, where that is one linear layer, with or without PEFT's wrappers."""
    for name in _SCORE_NAMES:
        head = layer = getattr(model, name, None)
        while hasattr(layer, "active_adapters"):
            children = dict(layer.named_children())  # type: ignore[union-attr]
            layer = children.get("original_module", children.get("base_layer"))
        if isinstance(layer, torch.nn.Linear):
            return head
    return None


def _any_head_of(model: Any) -> torch.nn.Module:
    head: torch.nn.Module | None = method_of(model, "get_output_embeddings")()
    if head is None and (head := score_of(model)) is None:
        raise ValueError(
            f"{type(model).__name__} has no language-model head, and no linear layer named score or classifier; "
            "load it with AutoModelForCausalLM or AutoModelForSequenceClassification"
        )
    return head


def places_of(head: torch.nn.Module, model: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    """Each parent of the head, with the head's name there."""
    places = [(parent, name) for parent in model.modules() for name, child in parent.named_children() if child is head]
    if not places:
        raise ValueError(f"the head that {type(model).__name__}.get_output_embeddings returns is not part of the model")
    return places


def _rounding_units() -> list[torch.nn.Module]:
    """The FSDP2 units with a 16-bit `output_dtype`.

    The cast is a hook of the unit, which may be a wrapper around the model, and runs after all of our code. So the
    policy is read from torch's own list of units.
    """
    return [unit for unit, policy in _compat.fsdp_policies() if policy.output_dtype in HALF_TYPES]


@_compat.constant_in_graphs
def _any_unit_rounds() -> bool:
    return bool(_rounding_units())


@disable_dynamo
def _refuse_around(model: Any) -> None:
    head = _any_head_of(model)
    inside = set(head.modules())
    for unit in _rounding_units():
        if unit in inside or any(module is head for module in unit.modules()):
            raise TypeError(
                f"FSDP2's output_dtype on {type(unit).__name__} would round the FP32 results of the head to 16 bits; "
                "give the root and the head a MixedPrecisionPolicy with output_dtype=None"
            )


def check_not_rounded(model: Any) -> None:
    """Raise if FSDP2 would round what the head computed. Compiled code pays nothing unless some unit rounds."""
    if _any_unit_rounds():
        _refuse_around(model)


def _checked_forward(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_not_rounded(model)
    output = forward(*args, **kwargs)
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.dtype in HALF_TYPES:
        raise RuntimeError(
            f"the model rounds its logits to {logits.dtype} after the head, or computes them without calling it; "
            "remove the hook or the forward that does so, or call halfwide.logits on the last hidden states"
        )
    return output


def use_fp32_head(model: Model, *, precise: bool = False, batch_invariant: bool = False) -> Model:
    """Make a model's logits FP32, in place. Its weights stay 16-bit and tied, and it saves as before.

    It holds through resizing, copying, `device_map` hooks, PEFT adapters, FSDP2 and tensor parallelism. Call it again
    after loading a checkpoint.

    Args:
        model: A transformers model, or a PEFT model around one. Its head is that of a language model, or else the
            linear layer `score` or `classifier` of a reward model or a classifier.
        precise: Hold FP32 accuracy however wide the hidden states are.
        batch_invariant: Give a row of logits the same bits in any batch. Like `precise`, once set it stays set.

    Returns:
        `model`, now an instance of a subclass with the same name.

    Raises:
        TypeError: It is no transformers model, or its head is quantised or holds no `torch.nn.Linear`.
        ValueError: It has no such head.
        HostChangedError: transformers or accelerate lacks something that this relies on.
    """
    head = _any_head_of(model)
    places = places_of(head, model)
    _make_fp32(head, {name for name, asked in zip(_PROMISES, (precise, batch_invariant), strict=True) if asked})
    for parent, name in places:
        vars(parent)[_HEAD_NAME] = name
    # The model itself, inside any wrappers that pass attributes on to it.
    inner = next((module for module in model.modules() if hasattr(type(module), "get_output_embeddings")), model)
    wrap_forward(inner, _checked_forward)
    return model


def check_fp32_head(model: torch.nn.Module) -> None:
    """Run one token through a causal model or a classifier, to check that its logits come out of a GEMM in FP32.

    Args:
        model: One that `use_fp32_head` was given.

    Raises:
        RuntimeError: The head did not run through halfwide, or the model rounds the logits afterwards.
    """
    base: Any = _base_layer(_any_head_of(model))
    rows = {rows_of(base), len(base.weight.to_local() if is_dtensor(base.weight) else base.weight)}  # or this rank's
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), None)
    with torch.no_grad(), hw.trace() as calls:
        logits = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device)).logits
    # The dtype alone proves nothing: `generate` and accelerate cast rounded logits back to FP32.
    gemms = [call.problem for call in calls if call.op == "mm"]
    if not any(problem.n in rows and problem.out.dtype == torch.float32 for problem in gemms):
        raise RuntimeError("the model's head did not run through halfwide; call use_fp32_head(model) after loading it")
    if logits.dtype != torch.float32:
        raise RuntimeError(f"the model rounds its logits to {logits.dtype} after the head")
