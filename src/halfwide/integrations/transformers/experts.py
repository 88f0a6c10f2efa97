"""`experts_implementation="halfwide"`: a mixture of experts as two grouped products."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

import halfwide as hw
from halfwide.gemm.api import autocasting
from halfwide.gemm.main_grad import adding_to, buffer_of, missing_buffer
from halfwide.gemm.modules import Model
from halfwide.gemm.problem import HALF_TYPES
from halfwide.integrations.hosts import TRANSFORMERS
from halfwide.integrations.transformers.host import add_experts_implementation, method_of

NAME = "halfwide"

_FUSED = "_halfwide_fuse_wgrad_accumulation"  # set on each layer of experts


class _Gather(torch.autograd.Function):
    """Rows of `source`, each taken `copies` times. `places` lists where they went, row after row.

    Knowing that, backward is a gather too. Autograd's own would add with atomics, in a different order each run.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad, None, None, None


class _IntoMainGrad(torch.autograd.Function):
    """Passes on the product of a detached weight. Backward adds that weight's gradient to its `main_grad`."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor, rows: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(rows, sizes)
        ctx.mark_dirty(product)  # otherwise it comes back as a view, which a gate could not change in place
        ctx.weight, ctx.transposed = weight, transposed  # a saved tensor may come back without its attributes
        return product

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, sizes), weight = ctx.saved_tensors, ctx.weight
        buffer = buffer_of(weight)
        if buffer is None:
            raise missing_buffer("fuse_wgrad_accumulation", "weight")
        grad, rows = grad.contiguous(), rows.to(grad.dtype)  # as autocast did
        left, right = (rows, grad) if ctx.transposed else (grad, rows)
        accumulate = not getattr(weight, "overwrite_main_grad", False)
        try:
            with adding_to([weight], large=True) as (dummy,):
                hw.grouped_wgrad(left, right, sizes, out=buffer, accumulate=accumulate)
        except (TypeError, ValueError) as error:
            error.add_note("`out` here is the main_grad of the experts' weight")
            raise
        return grad, dummy, None, None, None


@_disable_dynamo  # a compiled graph can't fetch a buffer during its backward pass
def _project_into_main_grad(rows: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None, transposed: bool) -> Any:
    product = hw.grouped_mm(rows, weight.detach(), sizes, bias, transposed=transposed)
    return _IntoMainGrad.apply(product, weight, rows.detach(), sizes, transposed)


def _first_projection(experts: Any) -> str:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"


def _project(experts: Any, name: str, rows: Tensor, sizes: Tensor) -> Tensor:
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
    if getattr(experts, _FUSED, False) and weight.requires_grad and torch.is_grad_enabled():
        product: Tensor = _project_into_main_grad(rows, weight, sizes, bias, experts.is_transposed)
        return product
    return hw.grouped_mm(rows, weight, sizes, bias, transposed=experts.is_transposed)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs. No shape depends on the routing, so the host never waits."""
    first = _first_projection(experts)
    weight = getattr(experts, first)
    if weight.dtype not in HALF_TYPES and not autocasting(hidden_states):
        raise TypeError(
            f"halfwide's experts need float16 or bfloat16 weights, or autocast, and these are {weight.dtype}; "
            'load the model with dtype=torch.bfloat16, or call set_experts_implementation("eager")'
        )
    count, (tokens, top_k), device = weight.shape[0], top_k_index.shape, hidden_states.device

    # Another rank's experts sort last, past the last group, where a grouped product is zero in both directions.
    elsewhere = (top_k_index < 0) | (top_k_index >= count)
    ids, order = top_k_index.masked_fill(elsewhere, count).flatten().int().sort(stable=True)
    sizes = torch.searchsorted(ids, torch.arange(count + 1, dtype=ids.dtype, device=device)).diff()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(tokens * top_k, device=device))

    rows = _project(experts, first, _Gather.apply(hidden_states, order // top_k, places, top_k), sizes)
    rows = experts._apply_gate(rows) if first == "gate_up_proj" else experts.act_fn(rows)
    rows = _project(experts, "down_proj", rows, sizes)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1).long())

    by_token: Tensor = _Gather.apply(rows, places, order, 1).unflatten(0, (tokens, top_k))
    return (by_token * top_k_weights.masked_fill(elsewhere, 0).unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def register_experts() -> None:
    """Make `experts_implementation="halfwide"` available to every model. Calling it again changes nothing."""
    add_experts_implementation(NAME, experts_forward)


def use_experts(model: Model, *, fuse_wgrad_accumulation: bool = False) -> Model:
    """Run a model's experts through halfwide, in place. The choice is not saved: call it again after loading.

    fuse_wgrad_accumulation: add each weight's gradient straight to its `main_grad`, and not to `.grad`.
    """
    choose = method_of(model, "set_experts_implementation")
    register_experts()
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
    return model
