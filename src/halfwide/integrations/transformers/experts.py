"""`experts_implementation="halfwide"`: a mixture of experts as two grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide.adapters import HALF_TYPES, autocasting, gather_rows
from halfwide.integrations.dependencies import TRANSFORMERS
from halfwide.integrations.transformers.dependency import Model, add_experts_implementation, method_of

NAME = "halfwide"

_FUSED = "_halfwide_fuse_wgrad_accumulation"  # set on each layer of experts


def _first_projection(experts: Any) -> str:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"


def _project(experts: Any, name: str, rows: Tensor, sizes: Tensor) -> Tensor:
    weight = getattr(experts, name)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    fused = bool(getattr(experts, _FUSED, False) and weight.requires_grad)
    return hw.grouped_mm(rows, weight, sizes, bias, transposed=experts.is_transposed, main_grad=fused)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs. No shape depends on the routing, so the host never waits."""
    first = _first_projection(experts)
    weight = getattr(experts, first)
    if weight.dtype not in HALF_TYPES and not autocasting(hidden_states):
        raise TypeError(
            f"halfwide's experts need float16 or bfloat16 weights, or autocast, and these are {weight.dtype}; "
            'load the model with dtype=torch.bfloat16, or call set_experts_implementation("eager")'
        )
    count = weight.shape[0]
    tokens, top_k = top_k_index.shape
    device = hidden_states.device

    # Another rank's experts sort last, past the last group, where a grouped GEMM is zero in both directions.
    elsewhere = top_k_index.clamp(0, count - 1) != top_k_index
    ids, order = top_k_index.masked_fill(elsewhere, count).flatten().int().sort(stable=True)
    sizes = torch.searchsorted(ids, torch.arange(count + 1, dtype=ids.dtype, device=device)).diff()
    places = order.scatter(0, order, torch.arange(tokens * top_k, device=device))  # a checkpoint may keep `order`

    rows = _project(experts, first, gather_rows(hidden_states, order // top_k, places, top_k), sizes)
    rows = experts._apply_gate(rows) if first == "gate_up_proj" else experts.act_fn(rows)
    rows = _project(experts, "down_proj", rows, sizes)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1).long())

    by_token: Tensor = gather_rows(rows, places, order, 1).unflatten(0, (tokens, top_k))
    return (by_token * top_k_weights.masked_fill(elsewhere, 0).unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def register_experts() -> None:
    """Make `experts_implementation="halfwide"` available to every model. Calling it again changes nothing."""
    add_experts_implementation(NAME, experts_forward)


class _Registered:
    """Kept on each layer, so that a process that unpickles the model knows the implementation's name."""

    def __init__(self) -> None:
        register_experts()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registered, ()


def _check_still_fused(experts: Any, args: Any) -> None:
    """A forward pre-hook. Any other implementation would leave `main_grad` without its gradient."""
    if getattr(experts, _FUSED) and torch.is_grad_enabled() and experts.config._experts_implementation != NAME:
        raise RuntimeError(
            "these experts have fuse_wgrad_accumulation, but their config now names "
            f"{experts.config._experts_implementation!r}, perhaps through another model that shares it; "
            "call use_experts again, and to leave halfwide first do so with fuse_wgrad_accumulation=False"
        )


def use_experts(model: Model, *, fuse_wgrad_accumulation: bool = False) -> Model:
    """Run a model's experts through halfwide, in place. The choice is not saved: call it again after loading.

    Args:
        model: A transformers or PEFT model whose experts take an `experts_implementation`.
        fuse_wgrad_accumulation: Add each weight's gradient straight to its `main_grad`, and not to `.grad`.

    Returns:
        The same model.

    Raises:
        TypeError: `model` is of another kind, or its experts' weights are not float16, bfloat16 or float32.
        ValueError: The model has no such experts.
        RuntimeError: The model can't change all its experts once it is built.
        HostChangedError: This release of transformers refuses a registered implementation.
    """
    choose = method_of(model, "set_experts_implementation")
    registered = _Registered()
    layers: list[Any] = [layer for layer in model.modules() if {"is_transposed", "has_bias"} <= vars(layer).keys()]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no experts that take an experts_implementation")
    for layer in layers:
        dtype = getattr(layer, _first_projection(layer)).dtype
        if dtype not in (torch.float32, *HALF_TYPES):
            raise TypeError(f"the experts' weights must be float16, bfloat16 or float32, got {dtype}")
    try:
        choose(NAME)
    except ValueError as error:  # before 5.7 a model takes only the built-in names, whatever is registered
        raise TRANSFORMERS.changed(f"{type(model).__name__} refuses a registered implementation: {error}") from error
    if any(layer.config._experts_implementation != NAME for layer in layers):
        raise RuntimeError(
            f"{type(model).__name__} can't change all its experts once it is built; call register_experts(), "
            f'then load it with experts_implementation="{NAME}"'
        )
    for layer in layers:
        setattr(layer, _FUSED, fuse_wgrad_accumulation)
        layer._halfwide_registered = registered
        if fuse_wgrad_accumulation and (_check_still_fused, False) not in _compat.forward_hooks(layer, before=True):
            layer.register_forward_pre_hook(_check_still_fused)
    return model
