"""Autocast for experts, whose weights may be a list, and may be of the other 16-bit type."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from halfwide.gemm import api as gemm
from halfwide.gemm.problem import OUTPUT_TYPES
from halfwide.grouped.problem import Matrices


def autocast(x: Tensor, weight: Matrices) -> tuple[Tensor, Matrices]:
    """As for `linear`. In a list of several types no weight can set the type, so all take that of autocast."""
    if not gemm.autocasting(x):
        return x, weight
    if not isinstance(weight, Tensor):
        dtypes = {member.dtype for member in weight}
        if len(dtypes) > 1 and dtypes.issubset(OUTPUT_TYPES):
            weight = [member.to(torch.get_autocast_dtype(x.device.type)) for member in weight]
    return gemm.autocast(x, weight)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Under autocast, `torch.stack` and `torch.cat` refuse the other 16-bit type, and FP32 products are narrowed."""
    return torch.autocast(tensor.device.type, enabled=False) if gemm.autocasting(tensor) else contextlib.nullcontext()


def stack(tensors: Sequence[Tensor]) -> Tensor:
    with without_autocast(tensors[0]):
        return torch.stack(list(tensors))
