"""The partitions, passes and tiles of `kernels/radix.py`."""

import itertools
from dataclasses import dataclass

from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.problem import Problem

DIGIT_BITS = 9, 10, 11  # a thread looks after 2, 4 or 8 digits
THREADS = 256
ITEMS = 16  # pairs for each thread. Twice as many took 0.93 to 1.37 of the time.
TILE = THREADS * ITEMS
REGISTERS = 128  # so that two programs share a compute unit


@dataclass(frozen=True)
class RadixSizes:
    """What the kernels know at compile time."""

    passes: int
    bits: int  # of a digit
    threads: int
    items: int  # pairs for each thread
    digits: int
    tile: int


def tables_in_a_partition(problem: Problem) -> int:
    """One, unless features are out of order, or tables are so many that most tiles would be nearly empty."""
    layout = problem.layout
    if any(later < earlier for earlier, later in itertools.pairwise(layout.features)):
        return len(layout.tables)
    return ceil_div(len(layout.tables), max(problem.most_lookups // TILE, problem.hardware.compute_units))


def radix_sizes(problem: Problem) -> RadixSizes:
    """The fewest passes, and then the narrowest digits, that leave the last pass's largest digit unused."""
    first_keys = problem.layout.first_keys
    bounds = *first_keys[: -1 : tables_in_a_partition(problem)], first_keys[-1]
    keys = max(end - first for first, end in itertools.pairwise(bounds))
    passes, bits = next(
        (passes, bits)
        for passes in itertools.count(1)
        for bits in DIGIT_BITS
        if keys <= (2**bits - 1) << bits * (passes - 1)
    )
    return RadixSizes(passes, bits, THREADS, ITEMS, digits=2**bits, tile=TILE)
