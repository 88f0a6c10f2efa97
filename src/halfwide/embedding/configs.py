"""Tiles for the embedding kernels. They follow from the row widths, the types and the wave size."""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from halfwide.dispatch import toolchain
from halfwide.embedding import pooling
from halfwide.embedding.layout import block_of
from halfwide.embedding.optimizers import ELEMENT, MOMENTS
from halfwide.embedding.problem import Problem

LOAD_BYTES = 16  # the most that a lane loads at once
MOST_LOADS = 16  # that a lane has the registers to keep in flight
LINE_BYTES = 128
WIDEST_NARROW = 512  # a wider row would not fit in one wave's registers beside its gradient and its moments
WIDE_THREADS = 256
MAX_WINDOW = 128
FOLD = 32
MOST_UNFOLDED = 2**13  # lookups of a table. If all are of one row, it costs about as much as the launch that folds.
# A GPU translates host addresses a page at a time, one page after another, and remembers about this many bytes' worth.
PAGE_BYTES = 2**16
TRANSLATED_BYTES = 2**29
DIRECT_PROGRAMS = 1024  # in a launch that reads larger tables directly; more would push out each other's translations
SWEEPING_THREADS = 4096  # with four loads each, they keep the bus full
MOST_SMALL = 2**16  # up to this many lookups, time goes to launches and latency and not to bandwidth


@dataclass(frozen=True)
class BagTile:
    block: int  # the padded width
    chunk: int  # the elements of a row that one load instruction covers
    bags: int
    strands: int  # sums that run side by side: one for each bag, or many for a single bag
    depth: int  # lookups of each strand that are in flight together
    features: int  # that have this padded width

    def __str__(self) -> str:
        return f"{self.strands}x{self.depth}x{self.block}{' on one bag' * (self.strands > self.bags)}"


@dataclass(frozen=True)
class RowTile:
    block: int
    lanes: int  # that share a row
    rows: int
    depth: int  # gradients of each row that are in flight together
    vector: int  # neighbouring elements in one lane

    def __str__(self) -> str:
        return f"{self.rows}x{self.depth}x{self.block}"


Tile = TypeVar("Tile", BagTile, RowTile)


@dataclass(frozen=True)
class Group(Generic[Tile]):
    """Tiles that share a launch."""

    threads: int
    tiles: tuple[Tile, ...]
    on_host: bool
    most_programs: int | None  # in one launch
    registers: int | None  # a cap for each thread

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.tiles))} in {self.threads} threads{' for the host' * self.on_host}"


@dataclass(frozen=True)
class ForwardConfig:
    groups: tuple[Group[BagTile], ...]
    sort: str | None  # "merge", "radix" or "torch", for a backward pass or a cache

    def __str__(self) -> str:
        return "; ".join(map(str, self.groups)) + (f"; {self.sort} sort" if self.sort else "")


@dataclass(frozen=True)
class UpdateConfig:
    groups: tuple[Group[RowTile], ...]
    window: int  # sorted lookups in one program
    reach: int  # how many more it takes, to finish a run
    fold: int  # windows whose sums of a very hot row are added up ahead of the rest, or 1

    def __str__(self) -> str:
        return (
            f"{'; '.join(map(str, self.groups))}; windows of {self.window}{f', folds of {self.fold}' * (self.fold > 1)}"
        )


@dataclass(frozen=True)
class CacheConfig:
    sort: str
    sets: int  # that one wave fills
    block: int
    rows: int  # that a program moves at a time
    threads: int
    evicting: int  # programs that empty lines
    sweeping: int  # programs that go through host memory
    writes_early: bool

    def __str__(self) -> str:
        sweep = f"{self.sweeping} programs sweep {self.rows}x{self.block} in {self.threads} threads"
        return f"{self.sort} sort; {sweep}{'; early writes' * self.writes_early}"


def wave_size(problem: Problem) -> int:
    """The interpreter has no waves, and gets the tiles of the narrower kind."""
    return problem.hardware.wave_size if problem.hardware.is_gpu else 32


def is_small(problem: Problem) -> bool:
    return problem.most_lookups <= MOST_SMALL


def runs_ptx(problem: Problem) -> bool:
    return problem.hardware.vendor == "nvidia" and not toolchain.interpreting()


def _outgrow_translations(problem: Problem, location: str) -> bool:
    tables = zip(problem.layout.tables, problem.layout.locations, strict=True)
    elements = sum(rows * width for (rows, width), own in tables if own == location)
    return elements * problem.dtype.itemsize > TRANSLATED_BYTES


def _groups(
    problem: Problem, make_tile: Callable[[int, int, int, int], Tile], registers: int | None, fewest_threads: int = 1
) -> tuple[Group[Tile], ...]:
    """Where it can be, a program is one wave, which needs no barrier and waits for no other."""
    layout, groups = problem.layout, []
    counts = collections.Counter(
        (layout.on_host[table], block_of(layout.tables[table][1])) for table in layout.features
    )
    by_launch = itertools.groupby(sorted(counts), lambda kind: (kind[0], kind[1] > WIDEST_NARROW))
    for (on_host, is_wide), kinds in by_launch:
        threads = max(fewest_threads, WIDE_THREADS if is_wide else wave_size(problem))
        size = max(problem.dtype.itemsize, layout.cache.dtype.itemsize if on_host and layout.cache else 0)
        tiles = tuple(make_tile(block, counts[on_host, block], threads, size) for _, block in kinds)
        limited = on_host and _outgrow_translations(problem, "host")
        groups.append(
            Group(threads, tiles, on_host, DIRECT_PROGRAMS if limited else None, None if is_wide else registers)
        )
    return tuple(groups)


def _sort(problem: Problem) -> str:
    if problem.layout.key_dtype != torch.int32:  # our sorts hold a key and its position in 64 bits
        return "torch"
    return "merge" if is_small(problem) else "radix" if runs_ptx(problem) else "torch"


def for_forward(problem: Problem) -> ForwardConfig:
    walk = pooling.walk_for(problem)
    loads, depth, sharing = walk

    def make_tile(block: int, features: int, threads: int, size: int) -> BagTile:
        one_load = threads * min(LOAD_BYTES // size, problem.layout.vector)
        strands = max(1, min(threads, loads * one_load // block))
        fitting = min(depth, max(2, MOST_LOADS * one_load // block))
        chunk = min(block, max(LINE_BYTES // size, one_load // strands))
        return BagTile(block, chunk, 1 if sharing else strands, strands, fitting, features)

    registers = pooling.registers_for(walk, problem) if runs_ptx(problem) else None
    groups = _groups(problem, make_tile, registers, sharing or 1)
    sort = _sort(problem) if problem.training or problem.layout.cache else None
    return ForwardConfig(groups, sort)


def for_update(problem: Problem) -> UpdateConfig:
    layout, gradient_size = problem.layout, problem.layout.out_dtype.itemsize
    heavy = ELEMENT in MOMENTS[problem.rule or "gradient"]

    def make_tile(block: int, features: int, threads: int, size: int) -> RowTile:
        # Tables, lines, gradient and moments must agree on which lane holds what, so the widest type sets the vector.
        vector = min(layout.vector, LOAD_BYTES // max(size, gradient_size, 4 if heavy else 2))
        per_lane = 8 if heavy or vector < 4 else 16
        lanes = min(threads, block // vector, max(block // per_lane, LINE_BYTES // LOAD_BYTES))
        return RowTile(block, lanes, threads // lanes, 4 // gradient_size, vector)

    # Short windows spread a small batch over the device, and keep few tables' gradients in L2 at a time. But each has
    # room for two partial sums of the widest row.
    narrow = layout.columns[-1] * gradient_size <= 256 * len(layout.features)
    longest = MAX_WINDOW if narrow or layout.widths[-1] > WIDEST_NARROW else MAX_WINDOW // 2
    window, reach = (24, 8) if is_small(problem) else (longest - 16, 16)
    # Left alone, NVIDIA's compiler takes twice the registers for several widths, and so halves the waves in flight.
    registers = 80 if runs_ptx(problem) and not heavy else None
    folds = problem.most_lookups > min(MOST_SMALL, MOST_UNFOLDED * len(layout.tables))
    return UpdateConfig(_groups(problem, make_tile, registers), window, reach, FOLD if folds else 1)


def for_cache(problem: Problem) -> CacheConfig:
    cache, block = problem.layout.cache, block_of(problem.layout.line_width)
    assert cache is not None
    # The sweep needs few threads, and each multiprocessor that it is on is lost to the GEMMs beside it.
    threads = 1024 if runs_ptx(problem) and not is_small(problem) else WIDE_THREADS
    row_bytes = block * max(problem.dtype.itemsize, cache.dtype.itemsize)
    rows = max(1, min(threads // 4, 4 * LOAD_BYTES * threads // row_bytes))
    early = cache.algorithm == "lru" and _outgrow_translations(problem, "cached")  # LFU evicts its newest lines
    evicting = 2048 * problem.hardware.compute_units // threads
    return CacheConfig(_sort(problem), 8, block, rows, threads, evicting, SWEEPING_THREADS // threads, early)
