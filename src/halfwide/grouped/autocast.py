"""Autocast for experts, whose weights may be a list, and may be of the other 16-bit type."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from halfwide.grouped.problem import Matrices
from halfwide.tiling import autocast as dense
from halfwide.tiling.operands import OUTPUT_TYPES


def is_mixed(members: Sequence[Tensor]) -> bool:
    """Whether they are of several types, all of which autocast casts."""
    dtypes = [member.dtype for member in members]
    return any(dtype != dtypes[0] for dtype in dtypes) and all(dtype in OUTPUT_TYPES for dtype in dtypes)


def autocast(x: Tensor, weight: Matrices) -> tuple[Tensor, Matrices]:
    """As for `linear`. In a list of several types no weight can set the type, so all take that of autocast."""
    if not dense.autocasting(x):
        return x, weight
    if not isinstance(weight, Tensor) and is_mixed(weight):
        weight = [member.to(torch.get_autocast_dtype(x.device.type)) for member in weight]
    return dense.autocast(x, weight)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Under autocast, `torch.stack` and `torch.cat` refuse the other 16-bit type, and FP32 products are narrowed."""
    return torch.autocast(tensor.device.type, enabled=False) if dense.autocasting(tensor) else contextlib.nullcontext()


def stack(tensors: Sequence[Tensor]) -> Tensor:
    with without_autocast(tensors[0]):
        return torch.stack(list(tensors))
