"""Refusing an output that shares memory with itself or with an input. Addresses change, so each call checks."""

import bisect
import functools
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

Tensors = Tensor | Sequence[Tensor]
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides
Extents = tuple[list[int], list[int]]  # the starts and the ends of byte ranges


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Unless each dimension steps over all that the finer ones cover, two elements may share an address."""
    covered = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= covered:
            return True
        covered += (size - 1) * stride
    return False


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements from the first to the last, gaps included."""
    return 0 if 0 in shape else sum(map(operator.mul, shape, strides)) - sum(strides) + 1


def _bytes(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else _span(tensor.shape, tensor.stride()) * tensor.itemsize


def _interleave(shape: tuple[int, ...], strides: tuple[int, ...], distance: int) -> bool:
    """Whether two such matrices, `distance` elements apart, have no element in common, as column slices do."""
    (inner, length), (outer, _) = sorted(zip(strides, shape, strict=True))
    row_span = (length - 1) * inner + 1
    return outer > 0 and row_span <= distance % outer <= outer - row_span


class _Slice(NamedTuple):
    column: int  # the offset of its first element within a row
    position: int  # among the outputs
    end: int  # the address after its last byte


@functools.lru_cache(maxsize=1024)
def _extents(name: str, starts: tuple[int, ...], layouts: tuple[Layout, ...], itemsize: int) -> Extents:
    """The byte ranges that outputs cover, merged and in order. Raises if two outputs share an element."""
    firsts: list[int] = []
    ends: list[int] = []
    # The outputs that reach past the current start, in two orders. They must be column slices with one layout.
    by_start: deque[_Slice] = deque()
    by_column: list[_Slice] = []
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        start = starts[index]
        shape, strides = layouts[index]
        if _overlaps_itself(shape, strides):
            raise ValueError(f"{name}'s rows overlap each other: it has shape {tuple(shape)}, strides {strides}")
        if not ends or start >= ends[-1]:
            firsts.append(start)
            ends.append(start)
        while by_start and by_start[0].end <= start:
            del by_column[bisect.bisect_left(by_column, by_start.popleft())]
        new = _Slice(start // itemsize % max([1, *strides]), index, start + _span(shape, strides) * itemsize)
        place = bisect.bisect_left(by_column, new)
        # Column slices can meet only if two that are next to each other within a row do.
        for other in (by_column[place - 1], by_column[place % len(by_column)]) if by_column else ():
            distance = (start - starts[other.position]) // itemsize
            if not (layouts[index] == layouts[other.position] and _interleave(shape, strides, distance)):
                raise ValueError(f"{name}[{index}] shares memory with {name}[{other.position}]")
        by_start.append(new)
        by_column.insert(place, new)
        ends[-1] = max(ends[-1], new.end)
    return firsts, ends


def _covered(name: str, out: Tensors, uniform: bool) -> Extents:
    members = (out,) if isinstance(out, Tensor) else out
    first = members[0]
    if not (size := first.nbytes):
        return [], []
    if first is out and first.is_contiguous():
        return [start := first.data_ptr()], [start + size]
    if uniform:
        layouts = ((first.shape, first.stride()),) * len(members)
    else:
        layouts = tuple([(member.shape, member.stride()) for member in members])
    return _extents(name, tuple(map(Tensor.data_ptr, members)), layouts, first.itemsize)


def check_no_alias(name: str, out: Tensors, inputs: Mapping[str, Tensors | None], uniform: bool = False) -> None:
    """Raise ValueError if `out`, a tensor or a list of them, overlaps itself or any of `inputs`, which go by name.

    `uniform` says that the members of `out` all have one shape and the same strides. Pass no meta tensors, which have
    no addresses.
    """
    firsts, ends = _covered(name, out, uniform)
    for other, tensors in inputs.items():
        for tensor in () if tensors is None else (tensors,) if isinstance(tensors, Tensor) else tensors:
            start = tensor.data_ptr()
            after = bisect.bisect_right(ends, start)
            if after < len(firsts) and firsts[after] < start + (size := _bytes(tensor)) and size:
                raise ValueError(f"{name} shares memory with {other}, which writing to it would change")
