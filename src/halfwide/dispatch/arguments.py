"""Checks that an argument is of the right kind. Whether it fits the others is for each op to say."""

import numbers

import torch
from torch import Tensor


def as_float(name: str, value: float) -> float:
    if not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return float(value)


def check_integer(name: str, value: int, least: int = -(2**63)) -> None:
    if isinstance(value, bool | Tensor) or not (isinstance(value, int | torch.SymInt) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")


def check_tensors(names: tuple[str, str], first: Tensor, second: Tensor, bias: Tensor | None = None) -> None:
    if not (
        isinstance(first, Tensor) and isinstance(second, Tensor) and first.layout is second.layout is torch.strided
    ):
        check_tensor(names[0], first)
        check_tensor(names[1], second)
    if bias is not None:
        check_tensor("bias", bias)
