"""Tiles for the embedding kernels. They follow from the row widths, the types and the wave size."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from halfwide.dispatch import toolchain
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding import pooling
from halfwide.embedding.layout import block_of
from halfwide.embedding.optimizers import ELEMENT, MOMENTS
from halfwide.embedding.problem import Problem

LOAD_BYTES = 16  # the most that a lane loads at once
MOST_LOADS = 16  # that a lane has the registers to keep in flight
LINE_BYTES = 128
WIDEST_NARROW = 512  # a wider row would not fit in one wave's registers beside its gradient and its moments
WIDE_THREADS = 256
SLICE = 256  # of a wider row, that one wave pools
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
    tail: int = 0  # if not 0, a row is read as half the block and then this many elements
    slices: int = 1  # programs that share a wide row, a block each

    def __str__(self) -> str:
        columns = self.block // 2 + self.tail if self.tail else self.block
        slices = f" in {self.slices} slices" * (self.slices > 1)
        return f"{self.strands}x{self.depth}x{columns}{slices}{' on one bag' * (self.strands > self.bags)}"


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


def _launches(problem: Problem) -> Iterator[tuple[bool, int, dict[int, int]]]:
    """The side, the size of an element, and the count of features of each padded width. Wide rows go apart."""
    layout = problem.layout
    counts = collections.Counter(
        (layout.on_host[table], block_of(layout.tables[table][1])) for table in layout.features
    )
    for (on_host, _), kinds in itertools.groupby(sorted(counts), lambda kind: (kind[0], kind[1] > WIDEST_NARROW)):
        size = max(problem.dtype.itemsize, layout.cache.dtype.itemsize if on_host and layout.cache else 0)
        yield on_host, size, {block: counts[on_host, block] for _, block in kinds}


def _group(problem: Problem, on_host: bool, threads: int, tiles: Iterable[Tile], registers: int | None) -> Group[Tile]:
    most_programs = DIRECT_PROGRAMS if on_host and _outgrow_translations(problem, "host") else None
    return Group(threads, tuple(tiles), on_host, most_programs, registers if runs_ptx(problem) else None)


def _sort(problem: Problem) -> str:
    if problem.layout.key_dtype != torch.int32:  # our sorts hold a key and its position in 64 bits
        return "torch"
    return "merge" if is_small(problem) else "radix" if runs_ptx(problem) else "torch"


def _bag_tile(walk: pooling.Walk, block: int, features: int, threads: int, vector: int, size: int) -> BagTile:
    one_load = threads * min(LOAD_BYTES // size, vector)
    strands = max(1, min(threads, walk.loads * one_load // block))
    depth = min(walk.depth, max(2, MOST_LOADS * one_load // block))
    chunk = min(block, max(LINE_BYTES // size, one_load // strands))
    return BagTile(block, chunk, 1 if walk.threads_on_a_bag else strands, strands, depth, features)


def _fitted(tile: BagTile, width: int) -> BagTile:
    """Cover rows of up to this width with little padding."""
    if width > tile.block:
        return replace(tile, slices=ceil_div(width, tile.block))
    tail = max(tile.chunk, block_of(width - tile.block // 2))
    return replace(tile, tail=tail) if tail < tile.block // 2 else tile


def _bag_groups(problem: Problem, whole_rows: bool) -> Iterator[Group[BagTile]]:
    """Where it can be, a program is one wave, which needs no barrier and waits for no other."""
    layout = problem.layout
    for on_host, size, counts in _launches(problem):
        is_wide = max(counts) > WIDEST_NARROW
        sliced = is_wide and not whole_rows
        widths = {block: max(width for width in layout.widths if width <= block) for block in counts}
        walks = {block: pooling.walk_for(problem, SLICE if sliced else widths[block]) for block in counts}
        fewest = WIDE_THREADS if is_wide and whole_rows else wave_size(problem)
        threads = max(fewest, *(walk.threads_on_a_bag or 0 for walk in walks.values()))
        tiles = [
            _bag_tile(walks[block], SLICE if sliced else block, features, threads, layout.vector, size)
            for block, features in counts.items()
        ]
        if not whole_rows:
            tiles = list(map(_fitted, tiles, widths.values()))
        registers = None if is_wide and whole_rows else pooling.registers_for(walks.values(), problem)
        yield _group(problem, on_host, threads, tiles, registers)


def for_forward(problem: Problem) -> ForwardConfig:
    sort = _sort(problem) if problem.training or problem.layout.cache else None
    return ForwardConfig(tuple(_bag_groups(problem, whole_rows=problem.layout.pooling == "none")), sort)


def for_sample_grad(problem: Problem) -> ForwardConfig:
    return ForwardConfig(tuple(_bag_groups(problem, whole_rows=True)), None)


def for_update(problem: Problem) -> UpdateConfig:
    layout, gradient_size = problem.layout, problem.layout.out_dtype.itemsize
    heavy = ELEMENT in MOMENTS[problem.rule or "gradient"]
    per_lane = 8 if heavy or layout.vector < 4 else 16  # elements of a row

    def make_tile(block: int, threads: int, size: int) -> RowTile:
        # Tables, lines, gradient and moments must agree on which lane holds what, so the widest type sets the vector.
        vector = min(layout.vector, LOAD_BYTES // max(size, gradient_size, 4 if heavy else 2))
        lanes = min(threads, block // vector, max(block // per_lane, LINE_BYTES // LOAD_BYTES))
        return RowTile(block, lanes, threads // lanes, 4 // gradient_size, vector)

    def make_group(on_host: bool, size: int, counts: dict[int, int]) -> Group[RowTile]:
        threads = wave_size(problem)
        if max(counts) > WIDEST_NARROW:  # waves that hold different rows would wait for each other at every barrier
            threads = WIDE_THREADS if per_lane == 8 else max(counts) // per_lane
        # Left alone, NVIDIA's compiler takes twice the registers for several widths, and so halves the waves in flight.
        registers = None if heavy else 80
        return _group(problem, on_host, threads, (make_tile(block, threads, size) for block in counts), registers)

    # Short windows spread a small batch over the device, and keep few tables' gradients in L2 at a time. But each has
    # room for two partial sums of the widest row.
    narrow = layout.columns[-1] * gradient_size <= 256 * len(layout.features)
    longest = MAX_WINDOW if narrow or layout.widths[-1] > WIDEST_NARROW else MAX_WINDOW // 2
    window, reach = (24, 8) if is_small(problem) else (longest - 16, 16)
    folds = problem.most_lookups > min(MOST_SMALL, MOST_UNFOLDED * len(layout.tables))
    return UpdateConfig(tuple(itertools.starmap(make_group, _launches(problem))), window, reach, FOLD if folds else 1)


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
