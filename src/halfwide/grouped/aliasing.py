"""Refusing an output that shares memory with itself or with an input. Addresses change, so no plan can know."""

import bisect
import functools
from collections.abc import Mapping

from torch import Tensor

from halfwide.gemm.problem import overlaps_itself
from halfwide.grouped.problem import Matrices, any_member

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]) + 1


def _interleave(layout: Layout, distance: int) -> bool:
    """Whether two matrices that start `distance` elements apart have no element in common, as column slices do."""
    (inner, length), (outer, _) = sorted(zip(layout[1], layout[0], strict=True))
    run = (length - 1) * inner + 1
    return outer > 0 and run <= distance % outer <= outer - run


@functools.lru_cache(maxsize=1024)
def _extents(starts: tuple[int, ...], layouts: tuple[Layout, ...], itemsize: int) -> tuple[list[int], list[int]]:
    """The starts and ends of the byte ranges that outputs cover, merged and in order. Raises if two of them meet."""
    firsts: list[int] = []
    ends: list[int] = []
    neighbours: list[int] = []  # the outputs in the last range
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        start, layout = starts[index], layouts[index]
        if overlaps_itself(*layout):
            raise ValueError(f"out's rows overlap each other: it has shape {tuple(layout[0])} and strides {layout[1]}")
        if not ends or start >= ends[-1]:
            firsts.append(start)
            ends.append(start)
            neighbours = []
        for other in neighbours:
            distance = (start - starts[other]) // itemsize
            if distance < _span(*layouts[other]) and not (layout == layouts[other] and _interleave(layout, distance)):
                raise ValueError(f"out[{index}] shares memory with out[{other}]")
        neighbours.append(index)
        ends[-1] = max(ends[-1], start + _span(*layout) * itemsize)
    return firsts, ends


def _members(tensors: Matrices) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def check_no_alias(out: Matrices, uniform: bool, inputs: Mapping[str, Matrices]) -> None:
    """`uniform` says that the members of `out` all have the same strides."""
    first, members = any_member(out), _members(out)
    if not first.numel():
        return
    if uniform:
        layouts = ((first.shape, first.stride()),) * len(members)
    else:
        layouts = tuple([(member.shape, member.stride()) for member in members])
    firsts, ends = _extents(tuple(map(Tensor.data_ptr, members)), layouts, first.itemsize)
    for name, tensors in inputs.items():
        for tensor in _members(tensors):
            start = tensor.data_ptr()
            size = tensor.nbytes if tensor.is_contiguous() else _span(tensor.shape, tensor.stride()) * tensor.itemsize
            after = bisect.bisect_right(ends, start)
            if size and after < len(firsts) and firsts[after] < start + size:
                raise ValueError(f"out shares memory with {name}, which would be overwritten while it is read")
