"""FP32 router logits from a 16-bit mixture of experts.

A router keeps its own forward, with its scoring, groups and biases, in which each `F.linear` then gives FP32. What
follows is FP32 by type promotion. A router that multiplies in another way, or rounds before it chooses, raises.

Pickled models refer to `_fp32_forward` by name.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import halfwide as hw
from halfwide.adapters import HALF_TYPES, KEEPS_FP32, autocasting, is_dtensor, linear_on_shards
from halfwide.integrations.transformers.dependency import Model, language_model
from halfwide.integrations.transformers.experts import is_experts
from halfwide.integrations.transformers.parallel import torchs_linear
from halfwide.integrations.transformers.wrapping import wrap_forward

_ROUTER_NAMES = ("gate", "router")  # what transformers calls the module beside `experts`

# torch's functions and methods, by name.
_CASTS = ("float", "to", "type")
_MATMULS = ("matmul", "__matmul__", "mm", "addmm", "bmm", "einsum")
_CHOICES = ("topk", "sort", "argsort", "max", "argmax")


class _Widened(NamedTuple):
    wide: Tensor
    source: Tensor


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_TYPES


def _is_widening(source: Any, result: Any) -> bool:
    is_fp32 = isinstance(result, Tensor) and result.dtype == torch.float32
    return is_fp32 and _is_half(source) and result.device == source.device


def _fp32_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An operand that has more than 16 bits keeps them, so the GEMM is then torch's."""
    if weight.dtype in HALF_TYPES and x.dtype == weight.dtype:
        return linear_on_shards(hw.linear, x, weight, bias) if is_dtensor(weight) else hw.linear(x, weight, bias)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _Fp32Routing(TorchFunctionMode):
    """Active during one call of one router."""

    def __init__(self, router_name: str) -> None:
        super().__init__()
        self.router_name = router_name
        # DeepSeek's routers widen both operands just before the GEMM, which can take the 16-bit sources instead.
        # Any other call might write to a tensor, and so empties this.
        self.widened: list[_Widened] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return self._linear(*args, **kwargs)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name not in _CASTS:
            self.widened = []
        elif _is_widening(args[0], result):
            self.widened.append(_Widened(result, args[0]))
        if name in _MATMULS and _is_half(result):
            raise self._refusal(f"computes a 16-bit {name}, where only F.linear is served")
        if name in _CHOICES and args and _is_half(args[0]):
            raise self._refusal(f"rounds its scores to 16 bits before {name}")
        return result

    def _refusal(self, cause: str) -> RuntimeError:
        """It is no TypeError, which the `@` operator would swallow."""
        return RuntimeError(f"use_fp32_router can't serve {self.router_name}, which {cause}; load the model without it")

    def _source_of(self, tensor: Tensor) -> Tensor:
        for widened in self.widened:
            if widened.wide is tensor:
                return widened.source
        return tensor

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self._source_of(input)
        weight = self._source_of(weight)
        if not autocasting(x):
            return _fp32_linear(x, weight, bias)
        with torch.autocast(x.device.type, enabled=False):
            return _fp32_linear(x, weight, bias)


def _fp32_forward(forward: Callable[..., Any], router: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torchs_linear(), _Fp32Routing(type(router).__name__):
        return forward(*args, **kwargs)


def _inside_adapters(module: Any) -> Iterator[torch.nn.Module]:
    """A router itself, which outlasts merging and unloading, and the copies that `modules_to_save` made of it."""
    children = dict(module.named_children())
    if "modules_to_save" in children:
        yield from (module.original_module, *module.modules_to_save.values())
    elif "base_layer" in children:
        yield from _inside_adapters(module.base_layer)
    else:
        yield module


def _routers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The router of each layer of experts."""
    unrouted = {layer: name for name, layer in model.named_modules() if is_experts(layer)}
    if not unrouted:
        raise ValueError(f"{type(model).__name__} has no experts that take an experts_implementation")
    routers: list[torch.nn.Module] = []
    for block in model.modules():
        children = dict(block.named_children())
        found = [children[name] for name in _ROUTER_NAMES if name in children]
        if "experts" in children and len(found) == 1:
            routers += _inside_adapters(*found)
            for layer in children["experts"].modules():
                unrouted.pop(layer, None)
    for name in unrouted.values():
        raise ValueError(f"use_fp32_router finds no one module named gate or router beside {name}")
    return routers


def _check_weights(router: torch.nn.Module) -> None:
    for name, weight in router.named_parameters():
        is_plain = type(weight) in (torch.nn.Parameter, Tensor) or is_dtensor(weight)
        if name.endswith("weight") and not (is_plain and weight.dtype in (torch.float32, *HALF_TYPES)):
            raise TypeError(
                f"the {name} of {type(router).__name__} must be float16, bfloat16 or float32, "
                f"got a {type(weight).__name__} of {weight.dtype}; leave the routers unquantised"
            )


def use_fp32_router(model: Model) -> Model:
    """Choose a model's experts by FP32 logits, in place. Its weights stay 16-bit, and it saves as before.

    Calling it again changes nothing. The choice is not saved: call it again after loading.

    Args:
        model: A transformers or PEFT model whose experts take an `experts_implementation`, whichever they use.

    Returns:
        The same model. Each router is now an instance of a subclass with the same name.

    Raises:
        TypeError: `model` is of another kind, or a router is quantised.
        ValueError: The model has no such experts, or a layer of them has no router beside it.
        RuntimeError: At a call of the model, a router multiplies without `F.linear`, or rounds before it chooses.
    """
    language_model(model)
    routers = _routers(model)
    for router in routers:
        _check_weights(router)
    for router in routers:
        wrap_forward(router, _fp32_forward)
        # A layer of `hw.nn.convert`'s calls no `F.linear`.
        vars(router)[KEEPS_FP32] = True
        for layer in router.modules():
            if isinstance(layer, hw.nn.Linear):
                layer.out_dtype = torch.float32
    return model
