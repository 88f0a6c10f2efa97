"""What `torch.autocast` does to the operands of a GEMM."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfwide._compat import any_autocast
from halfwide.tiling.operands import OUTPUT_TYPES

Weight = TypeVar("Weight", bound=Tensor | Sequence[Tensor])


def autocasting(tensor: Tensor) -> bool:
    return any_autocast() and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The type that autocast gives a GEMM's operands, or None where it leaves them alone.

    A 16-bit weight sets the type, so that it is not copied or rounded again. But under BF16 autocast, FP16 may be too
    narrow for the input and for its unscaled gradient. So there an FP16 weight sets it only for an FP16 input.
    """
    if not (autocasting(x) and x.dtype in OUTPUT_TYPES and weight.dtype in OUTPUT_TYPES):
        return None
    if weight.dtype == torch.bfloat16 or weight.dtype == x.dtype == torch.float16:
        return weight.dtype
    return torch.get_autocast_dtype(x.device.type)


def autocast(x: Tensor, weight: Weight) -> tuple[Tensor, Weight]:
    """Both in their `autocast_dtype`. The weight may be a list, with one for each expert."""
    first = weight if isinstance(weight, Tensor) else weight[0]
    dtype = autocast_dtype(x, first)
    if dtype is None:
        return x, weight
    if dtype == first.dtype:
        return x.to(dtype), weight
    cast: Any = weight.to(dtype) if isinstance(weight, Tensor) else [member.to(dtype) for member in weight]
    return x.to(dtype), cast
