"""The partitions, passes and tiles of `kernels/radix.py`."""

import itertools
from dataclasses import dataclass

from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.problem import Problem

# By the bits of a digit: threads, pairs for each thread, and a cap on registers.
_TILES = {9: (256, 16, 128, False), 10: (256, 16, 128, False), 11: (256, 16, 128, False)}


@dataclass(frozen=True)
class RadixSizes:
    """What the kernels know at compile time."""

    passes: int
    bits: int  # of a digit
    threads: int
    items: int  # pairs for each thread
    registers: int  # a cap for each thread
    digits: int
    tile: int
    reload: bool


def tables_in_a_partition(problem: Problem) -> int:
    """One, unless features are out of order, or tables are so many that most tiles would be nearly empty."""
    layout = problem.layout
    if any(later < earlier for earlier, later in itertools.pairwise(layout.features)):
        return len(layout.tables)
    return ceil_div(len(layout.tables), max(problem.most_lookups // 4096, problem.hardware.compute_units))


def radix_sizes(problem: Problem) -> RadixSizes:
    """The fewest passes, and then the narrowest digits, that leave the last pass's largest digit unused."""
    first_keys = problem.layout.first_keys
    bounds = *first_keys[: -1 : tables_in_a_partition(problem)], first_keys[-1]
    keys = max(end - first for first, end in itertools.pairwise(bounds))
    passes, bits = next(
        (passes, bits)
        for passes in itertools.count(1)
        for bits in _TILES
        if keys <= (2**bits - 1) << bits * (passes - 1)
    )
    threads, items, registers, reload = _TILES[bits]
    return RadixSizes(passes, bits, threads, items, registers, digits=2**bits, tile=threads * items, reload=reload)
