"""`Linear`, and turning a model's own `torch.nn.Linear` layers into it."""

import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.arguments import as_device, as_integer, check_kind
from halfwide.gemm.api import linear
from halfwide.tiling.autocast import autocasting
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES, check_parameter_dtype

Model = TypeVar("Model", bound=torch.nn.Module)

KEEPS_FP32 = "_halfwide_keeps_fp32"  # set on a module whose inner layers an integration already routes


class RoutedLinear(torch.nn.Linear):
    """What `Linear` and `LMHead` share. Settings have class defaults, since `adopt` runs no constructor."""

    precise: bool = False
    batch_invariant: bool = False

    def __init__(self, in_features: int, out_features: int, bias: bool, device: Any, dtype: torch.dtype | None) -> None:
        check_parameter_dtype("dtype", dtype)
        features = as_integer("in_features", in_features, 0), as_integer("out_features", out_features, 0)
        super().__init__(*features, bias, as_device(device), dtype)

    def _is_full_precision(self, x: Tensor, weight: Tensor) -> bool:
        """A layer that was cast to FP32 or FP64 has nothing to widen, and is left to torch."""
        if weight.dtype in HALF_TYPES or (weight.dtype == torch.float32 and autocasting(x)):
            return False
        if self.batch_invariant:
            raise TypeError(f"batch_invariant needs a float16 or bfloat16 weight, got {weight.dtype}")
        return True

    def extra_repr(self) -> str:
        promises = "".join(f", {name}=True" for name in ("precise", "batch_invariant") if getattr(self, name))
        return super().extra_repr() + promises


class Linear(RoutedLinear):
    """`torch.nn.Linear` through `halfwide.linear`: [..., in_features] -> [..., out_features].

    Args:
        in_features, out_features, bias, device, dtype: As for torch's layer, whose state dict this one has.
        out_dtype: float32, float16 or bfloat16; or None for the type that torch's layer would return.
        precise: Hold FP32 accuracy however many input features there are.
        batch_invariant: Give a row the same bits in any batch. It needs a 16-bit weight.

    Raises:
        TypeError: `dtype` or `out_dtype` is not a type that the layer takes.
    """

    out_dtype: torch.dtype | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        out_dtype: torch.dtype | None = torch.float32,
        precise: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        if out_dtype not in (None, *OUTPUT_TYPES):
            raise TypeError(f"out_dtype must be float32, float16, bfloat16 or None, got {out_dtype!r}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.out_dtype = out_dtype
        self.precise = precise
        self.batch_invariant = batch_invariant

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        dtype = self.out_dtype
        if self._is_full_precision(input, weight):
            result = F.linear(input, weight, self.bias)
            return result if dtype is None else result.to(dtype)
        if dtype is None:
            dtype = torch.get_autocast_dtype(input.device.type) if autocasting(input) else weight.dtype
        return linear(
            input, weight, self.bias, out_dtype=dtype, precise=self.precise, batch_invariant=self.batch_invariant
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, out_dtype={self.out_dtype}"


def has_plain_weight(layer: torch.nn.Module) -> bool:
    return type(layer.weight) in (torch.nn.Parameter, Tensor)


def adopt(layer: torch.nn.Module, cls: type[torch.nn.Linear]) -> None:
    """Change a layer's class in place, so that its parameters, ties and hooks all stay."""
    old_forward = type(layer).forward
    layer.__class__ = cls
    # accelerate keeps the old bound method in `_old_forward`, and leaves it in `forward` when its hook is removed.
    for name, value in list(vars(layer).items()):
        if getattr(value, "__func__", None) is old_forward:
            vars(layer)[name] = cls.forward.__get__(layer)


def convert(model: Model, *, precise: bool = False, batch_invariant: bool = False) -> Model:
    """Route every `torch.nn.Linear` of a model through halfwide, in place, keeping its output dtype.

    Layers with a class or a weight type of their own, such as quantised ones, are left alone with a warning.

    Args:
        model: Any module. Its parameters, ties and hooks stay as they are.
        precise: Turn on `precise` in each layer.
        batch_invariant: Turn on `batch_invariant` in each layer.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` is not a module.
    """
    check_kind("model", model, torch.nn.Module, "a torch.nn.Module")
    uncalled = torch.nn.modules.linear.NonDynamicallyQuantizableLinear  # MultiheadAttention only reads its weight
    # Inside a head that keeps FP32, an adapter's layers must not go back to 16-bit outputs.
    heads = [module for module in model.modules() if vars(module).get(KEEPS_FP32)]
    in_head = {layer for head in heads for layer in head.modules() if not isinstance(layer, RoutedLinear)}
    left_alone = []
    for name, layer in model.named_modules():
        if layer in in_head:
            continue
        if type(layer) is torch.nn.Linear and has_plain_weight(layer):
            adopt(layer, Linear)
        if isinstance(layer, RoutedLinear):
            layer.precise |= precise
            layer.batch_invariant |= batch_invariant
        elif isinstance(layer, torch.nn.Linear) and not isinstance(layer, uncalled):
            left_alone.append(f"{name} ({type(layer).__name__})")
    if left_alone:
        warnings.warn(
            f"convert left {len(left_alone)} layers alone, as they have their own class or weight type: "
            + ", ".join(left_alone[:5]),
            stacklevel=2,
        )
    return model
