"""Checks that an argument is of the right kind. Whether it fits the others is for each op to say."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def as_float(name: str, value: float) -> float:
    if not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return float(value)


def as_integer(name: str, value: Any, least: int = -(2**63)) -> int:
    """A Python int, since Triton takes no NumPy one. A tensor is refused: reading it would wait for its GPU."""
    is_plain = isinstance(value, int | torch.SymInt)
    if isinstance(value, bool | Tensor) or not (is_plain or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    integer: int = value if is_plain else operator.index(value)
    if integer < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if integer >= 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return integer


def as_device(device: Any) -> torch.device:
    """None stands for torch's default device."""
    try:
        return torch.get_default_device() if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be one that torch knows, got {device!r}: {error}") from None


def check_kind(name: str, value: object, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {described}, got {value!r}")


def check_group(name: str, group: object) -> None:
    if group is not None:
        check_kind(name, group, torch.distributed.ProcessGroup, "a process group that holds this rank, or None")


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


def check_no_gradient(what: str, tensors: Iterable[Tensor | None]) -> None:
    for tensor in tensors if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            raise ValueError(f"{what} records no gradient, but an argument requires one; use torch.no_grad()")
