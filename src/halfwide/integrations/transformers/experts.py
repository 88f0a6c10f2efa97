"""`experts_implementation="halfwide"`: each layer of experts is one call of `hw.moe`."""

import functools
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide.adapters import HALF_TYPES, autocasting
from halfwide.integrations.dependencies import TRANSFORMERS
from halfwide.integrations.transformers.dependency import Model, add_experts_implementation, method_of
from halfwide.integrations.transformers.gates import fused_activation

NAME = "halfwide"

_FUSED = "_halfwide_fuse_wgrad_accumulation"  # set on each layer of experts


def _first_projection(experts: Any) -> str:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it is a layer of experts that takes an `experts_implementation`."""
    return {"is_transposed", "has_bias"} <= vars(module).keys()


def _own_gate(experts: Any, dtype: torch.dtype, pre: Tensor) -> Tensor:
    """The gate gets the GEMM's type, as under transformers' implementations, since it may have parameters of that."""
    gate = experts._apply_gate if getattr(experts, "has_gate", True) else experts.act_fn
    activated: Tensor = gate(pre.to(dtype))
    return activated


def _normed_sum(experts: Any, rows: Tensor, ids: Tensor, weights: Tensor, count: int) -> Tensor:
    """`rows` is [tokens * k, hidden]. An id that is not among this rank's `count` experts adds nothing."""
    own_ids = ids.clamp(0, count - 1)
    normed: Tensor = experts._apply_post_expert_norm(rows, own_ids.flatten().long()).unflatten(0, ids.shape)
    return (normed * weights.masked_fill(own_ids != ids, 0).unsqueeze(-1)).sum(1)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs. No shape depends on the routing, so the host never waits."""
    first = _first_projection(experts)
    gate_up = getattr(experts, first)  # each weight is read once, since a parametrization computes it anew
    down = experts.down_proj
    if gate_up.dtype not in HALF_TYPES and not autocasting(hidden_states):
        raise TypeError(
            f"halfwide's experts need float16 or bfloat16 weights, or autocast, and these are {gate_up.dtype}; "
            'load the model with dtype=torch.bfloat16, or call set_experts_implementation("eager")'
        )
    has_post_norm = getattr(experts, "has_post_expert_norm", False)
    activation: Any = None if has_post_norm else fused_activation(experts)
    if activation is None:
        dtype = torch.get_autocast_dtype(hidden_states.device.type) if autocasting(hidden_states) else gate_up.dtype
        activation = functools.partial(_own_gate, experts, dtype)

    x = hidden_states
    ids = top_k_index
    weights = top_k_weights
    if has_post_norm:  # it comes before the weighted sum, so each choice goes through as a token of its own
        x = x.unsqueeze(1).expand(-1, ids.shape[1], -1).flatten(0, 1)
        ids = ids.reshape(-1, 1)
        weights = weights.new_ones(ids.shape)
    out = hw.moe(
        x,
        gate_up,
        down,
        ids,
        weights,
        activation=activation,
        gate_up_bias=getattr(experts, f"{first}_bias") if experts.has_bias else None,
        down_bias=experts.down_proj_bias if experts.has_bias else None,
        transposed=experts.is_transposed,
        main_grad=(gate_up.requires_grad, down.requires_grad) if getattr(experts, _FUSED, False) else None,
    )
    if has_post_norm:
        out = _normed_sum(experts, out, top_k_index, top_k_weights, down.shape[0])
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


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

    A gate that is one of `hw.Activation`'s is fused into the kernels. Any other is called between two grouped GEMMs.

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
    layers: list[Any] = [layer for layer in model.modules() if is_experts(layer)]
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
