"""Checks of the operators' arguments. None waits for a device, or adds a guard to a compiled graph."""

import torch
from torch import Tensor


def is_eager(tensor: Tensor) -> bool:
    """False for the fake and functional tensors with which torch traces an operator."""
    return type(tensor) is Tensor and not torch.compiler.is_compiling()


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can be looked at with no wait."""
    return tensor.is_cpu and is_eager(tensor)


def check_integers(name: str, tensor: Tensor, dims: int | None = 1) -> None:
    """It must be int32 or int64, with `dims` dimensions unless that is None."""
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")
    if dims is not None:
        check_dims(name, tensor, dims)


def check_dims(name: str, tensor: Tensor, dims: int) -> None:
    if tensor.dim() != dims:
        raise ValueError(f"{name} must be {dims}-D, got shape {list(tensor.shape)}")


def check_size(what: str, size: int, expected: int) -> None:
    """A symbolic size passes."""
    if isinstance(size, int) and isinstance(expected, int) and size != expected:
        raise ValueError(f"{what} must be {expected}, got {size}")


def check_weights(weights: Tensor | None, values: Tensor) -> None:
    if weights is not None:
        check_size("the number of weights, one for each value,", weights.size(0), values.size(0))


def check_within(name: str, indices: Tensor, limit: int) -> None:
    """On the CPU, every index must be from 0 to `limit` - 1."""
    if is_readable(indices) and (outside := indices[(indices < 0) | (indices >= limit)]).numel():
        raise IndexError(f"{name} must be from 0 to {limit - 1}, got {int(outside[0])}")


def check_lengths(name: str, lengths: Tensor, total: int, *, exactly: bool = True) -> None:
    """On the CPU, none may be negative, and they must add up to `total`, or else to at most that."""
    if not is_readable(lengths):
        return
    if (lengths < 0).any():
        raise ValueError(f"{name} must not be negative, got {int(lengths.min())}")
    found = int(lengths.sum())
    if found > total or (exactly and found < total):
        raise ValueError(f"{name} must add up to {'' if exactly else 'at most '}{total}, got {found}")


def check_offsets(name: str, offsets: Tensor, limit: int) -> None:
    """On the CPU, they must be in order, and from 0 to `limit`."""
    check_integers(name, offsets)
    check_within(name, offsets, limit + 1)
    if is_readable(offsets) and (offsets.diff() < 0).any():
        raise ValueError(f"{name} must not decrease")


def check_permutation(name: str, order: Tensor) -> None:
    """On the CPU, it must hold each number below its length once."""
    check_integers(name, order)
    check_within(name, order, order.numel())
    if is_readable(order) and order.unique().numel() != order.numel():
        raise ValueError(f"{name} must be a permutation, and repeats a number")
