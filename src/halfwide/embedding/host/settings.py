"""`hw.Cache` and `hw.CacheStatistics`, and the tensors that a cache is made of."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_integer
from halfwide.embedding.layout import KERNEL_TYPES, Geometry, Layout
from halfwide.embedding.optimizers import check_number
from halfwide.hardware import Hardware

ALGORITHMS = ("lru", "lfu")
MAX_LINES = 10**9  # a batch may make two transfers for each, and transfers are counted in 32 bits
# A line's score is its priority above its key, so that no two in a set are equal.
KEY_BITS = 40
MAX_PRIORITY = 2**22 - 1
MAX_COUNT = MAX_PRIORITY // 2  # the lowest bit lets a newcomer win a tie
GUEST_SHARE = 4  # under LFU, the worst of every so many ways of a set yield to any row, however rare
MARKS = 2**30  # an update marks a line with 1 + its step modulo this, which seeds the rounding of the write-back


@dataclass(frozen=True)
class Cache:
    """The device's cache of a module's "cached" tables.

    It is set-associative. A line holds one row, and a set has a line for each lane of a wave: 32 or 64.

    Args:
        load_factor: The share of the tables' rows that it holds, unless `sets` is given.
        algorithm: "lru" keeps the rows of the latest batches, and "lfu" those with the most lookups. Under "lfu" a
            quarter of each set yields to any row that a batch needs.
        dtype: The type of its lines: FP32, FP16 or BF16. By default the tables'.
        sets: The number of sets, in place of `load_factor`.
        max_bytes: The most that its lines may take. It always has one set.

    Raises:
        TypeError: A setting is of the wrong kind.
        ValueError: A size is not above 0, or the algorithm is unknown.
    """

    load_factor: float = 0.2
    algorithm: str = "lru"
    dtype: torch.dtype | None = None
    sets: int | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "load_factor", check_number("load_factor", self.load_factor))
        if not self.load_factor:
            raise ValueError("load_factor must be above 0; for no cache, give the tables the location 'host'")
        if self.algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be one of {ALGORITHMS}, got {self.algorithm!r}")
        if self.dtype not in (None, *KERNEL_TYPES):
            raise TypeError(f"a cache's dtype must be one of {KERNEL_TYPES} or None, got {self.dtype!r}")
        for name, value in (("sets", self.sets), ("max_bytes", self.max_bytes)):
            if value is not None:
                object.__setattr__(self, name, as_integer(name, value, 1))


class CacheStatistics(NamedTuple):
    """Counts over the cached tables. A row counts once in each batch that looks it up.

    Attributes:
        batches: Batches that were brought in, by a prefetch or by a forward pass.
        lookups: Their indices into cached tables.
        rows: The distinct rows among those.
        missed_rows: Rows that were not in the cache.
        unplaced_rows: Missed rows that found no line.
        unplaced_lookups: Lookups that a forward pass read from host memory.
        batches_with_misses: Batches with at least one missed row.
        written_rows: Lines that were written back to host memory.
        missed_by_table: `missed_rows` for each of the module's tables.
    """

    batches: int
    lookups: int
    rows: int
    missed_rows: int
    unplaced_rows: int
    unplaced_lookups: int
    batches_with_misses: int
    written_rows: int
    missed_by_table: tuple[int, ...]

    @property
    def hit_rate(self) -> float:
        """The share of rows that were in the cache, or NaN if there were none."""
        return 1 - self.missed_rows / self.rows if self.rows else math.nan


COUNTER = {name: place for place, name in enumerate(CacheStatistics._fields)}


class CacheTensors(NamedTuple):
    """`dirty`, `stamps` and `line_counts` are [sets, ways], as `tags` is."""

    lines: Tensor  # [sets * ways, the widest cached table's width]
    tags: Tensor  # [sets, ways]: each line's key, or -1
    dirty: Tensor  # the mark of the line's last update, negated once that is written back
    stamps: Tensor  # twice the clock of the last batch that used the line, plus 1 if it was a hit; they may wrap
    line_counts: Tensor | None  # LFU's count of the line's row
    row_counts: Tensor | None  # of the lookups of every cached row
    heads: Tensor  # [sets]: the kernels chain a set's missing rows from here, and leave -1
    clock: Tensor  # batches so far
    counters: Tensor  # `CacheStatistics`, flat


def geometry(cache: Cache, layout: Layout, dtype: torch.dtype, card: Hardware) -> Geometry:
    """A set has a way for each lane, so a wave compares all its tags at once."""
    ways = card.wave_size if card.is_gpu else 32
    dtype = cache.dtype or dtype
    sets = cache.sets or math.ceil(layout.first_cached[-1] * cache.load_factor / ways)
    if cache.max_bytes is not None:
        sets = min(sets, cache.max_bytes // (ways * layout.line_width * dtype.itemsize))
    if sets * ways > MAX_LINES or layout.no_key >= 2**KEY_BITS:
        raise ValueError(
            f"a cache has at most {MAX_LINES} lines, in a module of fewer than 2^{KEY_BITS} rows; "
            f"got {sets * ways} lines and {layout.no_key} rows"
        )
    return Geometry(max(1, sets), ways, cache.algorithm, dtype)


def make_tensors(layout: Layout, shape: Geometry, device: torch.device) -> CacheTensors:
    def new(dtype: torch.dtype, *size: int) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=device)

    counts = shape.algorithm == "lfu"
    tensors = CacheTensors(
        lines=new(shape.dtype, shape.lines, layout.line_width),
        tags=new(layout.key_dtype, shape.sets, shape.ways),
        dirty=new(torch.int32, shape.sets, shape.ways),
        stamps=new(torch.int32, shape.sets, shape.ways),
        line_counts=new(torch.int32, shape.sets, shape.ways) if counts else None,
        row_counts=new(torch.int32, layout.first_cached[-1]) if counts else None,
        heads=new(torch.int32, shape.sets),
        clock=new(torch.int32),
        counters=new(torch.int64, COUNTER["missed_by_table"] + len(layout.tables)),
    )
    forget(tensors)
    return tensors


def forget(tensors: CacheTensors) -> None:
    tensors.tags.fill_(-1)
    tensors.heads.fill_(-1)
    tensors.dirty.zero_()
    if tensors.row_counts is not None:
        tensors.row_counts.zero_()
