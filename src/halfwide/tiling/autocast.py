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


def is_mixed(members: Sequence[Tensor]) -> bool:
    """Whether they are of several types, all of which autocast casts."""
    dtypes = [member.dtype for member in members]
    return any(dtype != dtypes[0] for dtype in dtypes) and all(dtype in OUTPUT_TYPES for dtype in dtypes)


def autocast(x: Tensor, weight: Weight) -> tuple[Tensor, Weight]:
    """Both in their `autocast_dtype`. The weight may be a list, with one for each expert.

    In a list of several types no weight can set the type, so all take that of autocast.
    """
    if not any_autocast():
        return x, weight
    cast: Any = weight
    if not isinstance(weight, Tensor) and autocasting(x) and is_mixed(weight):
        cast = [member.to(torch.get_autocast_dtype(x.device.type)) for member in weight]
    first = cast if isinstance(cast, Tensor) else cast[0]
    dtype = autocast_dtype(x, first)
    if dtype is not None and dtype != first.dtype:
        cast = cast.to(dtype) if isinstance(cast, Tensor) else [member.to(dtype) for member in cast]
    return x if dtype is None else x.to(dtype), cast


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which under autocast would refuse the other 16-bit type."""
    if not autocasting(tensors[0]):
        return torch.stack(list(tensors))
    with torch.autocast(tensors[0].device.type, enabled=False):  # Dynamo can't trace `_compat.autocast_off`
        return torch.stack(list(tensors))
