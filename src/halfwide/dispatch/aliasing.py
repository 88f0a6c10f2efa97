"""Refusing an output that shares memory with itself or with an input. Addresses change, so no plan can know."""

import bisect
import functools
import operator
from collections import deque
from collections.abc import Mapping, Sequence

from torch import Tensor

Tensors = Tensor | Sequence[Tensor]
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Unless each dimension steps over all that the finer ones cover, two elements may share an address."""
    covered = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= covered:
            return True
        covered += (size - 1) * stride
    return False


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else sum(map(operator.mul, shape, strides)) - sum(strides) + 1


def _bytes(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else _span(tensor.shape, tensor.stride()) * tensor.itemsize


def _interleave(layout: Layout, distance: int) -> bool:
    """Whether two matrices that start `distance` elements apart have no element in common, as column slices do."""
    (inner, length), (outer, _) = sorted(zip(layout[1], layout[0], strict=True))
    run = (length - 1) * inner + 1
    return outer > 0 and run <= distance % outer <= outer - run


@functools.lru_cache(maxsize=1024)
def _extents(name: str, starts: tuple[int, ...], layouts: tuple[Layout, ...], itemsize: int) -> tuple[list[int], ...]:
    """The starts and ends of the byte ranges that outputs cover, merged and in order. Raises if two of them meet."""
    firsts: list[int] = []
    ends: list[int] = []
    # The outputs that reach past the current start, as (offset within a row, index). They all have one layout.
    by_start: deque[tuple[int, int]] = deque()
    by_offset: list[tuple[int, int]] = []
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        start, layout = starts[index], layouts[index]
        if _overlaps_itself(*layout):
            raise ValueError(f"{name}'s rows overlap each other: it has shape {tuple(layout[0])}, strides {layout[1]}")
        if not ends or start >= ends[-1]:
            firsts.append(start)
            ends.append(start)
        while by_start and starts[oldest := by_start[0][1]] + _span(*layouts[oldest]) * itemsize <= start:
            del by_offset[bisect.bisect_left(by_offset, by_start.popleft())]
        entry = start // itemsize % max([1, *layout[1]]), index
        place = bisect.bisect_left(by_offset, entry)
        # Column slices can meet only if two that are next to each other within a row do.
        for _, other in (by_offset[place - 1], by_offset[place % len(by_offset)]) if by_offset else ():
            if not (layout == layouts[other] and _interleave(layout, (start - starts[other]) // itemsize)):
                raise ValueError(f"{name}[{index}] shares memory with {name}[{other}]")
        by_start.append(entry)
        by_offset.insert(place, entry)
        ends[-1] = max(ends[-1], start + _span(*layout) * itemsize)
    return firsts, ends


def _covered(name: str, out: Tensors, uniform: bool) -> tuple[list[int], ...]:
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
    """`uniform` says that the members of `out` all have the same strides. Meta tensors have no addresses to give."""
    firsts, ends = _covered(name, out, uniform)
    for other, tensors in inputs.items():
        for tensor in () if tensors is None else (tensors,) if isinstance(tensors, Tensor) else tensors:
            start = tensor.data_ptr()
            after = bisect.bisect_right(ends, start)
            if after < len(firsts) and firsts[after] < start + (size := _bytes(tensor)) and size:
                raise ValueError(f"{name} shares memory with {other}, which writing to it would change")
