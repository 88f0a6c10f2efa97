"""How a program goes through its bags. The thresholds come from even and ragged bags of many sizes, on an H100."""

from collections.abc import Iterable
from typing import NamedTuple

from halfwide.embedding.layout import block_of
from halfwide.embedding.problem import Problem


class Walk(NamedTuple):
    loads: int  # of a lane, for one lookup of each of its strands
    depth: int  # lookups of each strand that are in flight together
    threads_on_a_bag: int | None = None  # without it, a program takes several bags


def _threads_on_a_bag(length: int, lookups: int) -> int:
    """More threads fill the device with few bags, and shorten the longest. But each bag ends in a sum across them."""
    if length <= 320:
        return 64 if lookups <= 2**17 else 32
    if length <= 1536:
        return 128 if lookups <= 2**21 else 64 if lookups <= 2**22 else 32
    return 512 if lookups <= 2**21 or length > 6144 else 128


def _for_long_bags(problem: Problem, width: int) -> Walk:
    """Deep loads take registers, and so waves. That pays if waves are few, or if a lookup alone fills a wave's load."""
    threads = _threads_on_a_bag(problem.length, problem.most_lookups)
    if 32 < width < block_of(width) and threads <= 128:  # few lanes to a row, so that few fall on its padding
        return Walk(2 if problem.layout.vector < 8 and 64 < width < 128 else 4, 4, threads)
    if threads != 32:
        return Walk(1, 4 if threads == 64 else 8, threads)
    if problem.most_lookups <= 2**21:
        return Walk(4, 4, threads) if width <= 128 and width * problem.dtype.itemsize >= 256 else Walk(1, 8, threads)
    if 128 < width <= 256:
        return Walk(1, 8, threads)
    return Walk(2, 2, threads) if problem.dtype.itemsize == 4 and 64 <= width <= 128 else Walk(1, 4, threads)


def _for_short_bags(problem: Problem, width: int) -> Walk:
    length, lookups, row_bytes = problem.length, problem.most_lookups, width * problem.dtype.itemsize
    is_16_bit, short_loads = problem.dtype.itemsize == 2, problem.layout.vector * problem.dtype.itemsize < 16
    if is_16_bit and len(problem.layout.widths) > 1:
        if lookups <= 2**15 * length:
            return Walk(1, 4, 32)  # bags are few, so the longest of the slowest tile would set the time
        if lookups > 2**20:
            return Walk(4, 2)  # the hungriest tile would set the registers of all
    # A wave holds too many of the narrowest bags to take them in turn. If they are few, it would wait for the longest.
    if row_bytes <= 32 and length > 18 and lookups <= (2**19 if length <= 28 else 2**21):
        return Walk(1, 4, 32)
    if width <= 32 or (row_bytes <= 128 and not short_loads):  # a wave has many strands as it is
        return Walk(1, 8)
    if width <= 3 * block_of(width) // 4 or short_loads:
        return Walk(4, 2 if row_bytes > 1024 or (short_loads and width > 128) else 4)
    if lookups <= (2**18 if length <= 18 else 2**20):
        return Walk(1, 4)
    if is_16_bit:
        return Walk(2, 2)  # these rows need twice the arithmetic for an address
    return Walk(2, 2) if 512 <= row_bytes <= 1024 else Walk(1, 4)


def walk_for(problem: Problem, width: int) -> Walk:
    if problem.length <= 2 or problem.layout.pooling == "none":
        return Walk(4, 1)
    if problem.length <= 6:
        return Walk(4, 2)
    return _for_short_bags(problem, width) if problem.length <= 48 else _for_long_bags(problem, width)


def _registers(walk: Walk, vector: int) -> int | None:
    if walk.depth == 8 or (walk.loads, walk.depth) == (4, 4):
        return 128
    if walk.threads_on_a_bag:
        return 80 if walk.depth == 4 else None
    return 80 if walk.depth > 1 and walk.loads * walk.depth == 4 and vector == 8 else None


def registers_for(walks: Iterable[Walk], problem: Problem) -> int | None:
    """Unless it is told of more registers, NVIDIA's compiler saves a few by making some loads wait for each other."""
    return max(filter(None, (_registers(walk, problem.layout.vector) for walk in walks)), default=None)
