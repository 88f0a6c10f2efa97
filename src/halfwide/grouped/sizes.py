"""How many rows each expert has. Counts on the host are checked; counts on the device are clamped."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.arguments import as_integer

Sizes = Sequence[int] | Tensor


def as_sizes(sizes: Sizes) -> Sizes:
    """A tensor as it is, or a tuple of Python integers that the caller can no longer change."""
    if isinstance(sizes, Tensor):
        if sizes.dtype not in (torch.int32, torch.int64) or sizes.layout is not torch.strided:
            raise TypeError(f"sizes must be a dense int32 or int64 tensor, got {sizes.dtype}")
        if sizes.dim() != 1:
            raise ValueError(f"sizes must have 1 dimension, got shape {tuple(sizes.shape)}")
        return sizes
    if not isinstance(sizes, list | tuple):
        raise TypeError(f"sizes must be a list of counts or a tensor, got {type(sizes).__name__}")
    if not torch.compiler.is_compiling() and set(map(type, sizes)) == {int}:
        return tuple(sizes)
    return tuple([size if type(size) is int else as_integer("each of sizes", size) for size in sizes])


def tensor_of(sizes: Sizes) -> Tensor | None:
    return sizes if isinstance(sizes, Tensor) else None


def check_device(sizes: Sizes, x: Tensor) -> None:
    if isinstance(sizes, Tensor) and not sizes.is_cpu and sizes.device != x.device:
        raise ValueError(f"sizes is on {sizes.device}, but x is on {x.device}")


def _listed(sizes: Tensor) -> list[int]:
    """`tolist` refuses most subclasses, and a lazy zero."""
    is_plain = type(sizes) is Tensor and (torch.compiler.is_compiling() or not _compat.is_zero_tensor(sizes))
    return sizes.tolist() if is_plain else [int(size) for size in sizes]


def checked(sizes: Sizes, x: Tensor) -> Sizes:
    """The sizes that a route is given: a sound list, or a tensor on the device of `x`."""
    if isinstance(sizes, Tensor):
        if x.is_cpu or not sizes.is_cpu:
            return sizes
        sizes = _listed(sizes)
    if min(sizes, default=0) < 0:
        raise ValueError(f"sizes must not be negative, got {min(sizes)} for expert {sizes.index(min(sizes))}")
    if sum(sizes) > x.shape[0]:
        raise ValueError(f"sizes add up to {sum(sizes)}, but x has {x.shape[0]} rows; they are counts, not offsets")
    return sizes


def row_ranges(sizes: Sizes, tokens: int) -> list[slice]:
    """Each expert's rows. Reading a tensor waits for its device."""
    counts = _listed(sizes) if isinstance(sizes, Tensor) else sizes
    ends = [min(end, tokens) for end in itertools.accumulate((max(count, 0) for count in counts), initial=0)]
    return [slice(*pair) for pair in itertools.pairwise(ends)]
