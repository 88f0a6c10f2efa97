"""The tiles of `kernels/forward.py`. The thresholds come from even and ragged bags of many sizes, on an H100."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.toolchain import triton_release
from halfwide.embedding.configs import common
from halfwide.embedding.configs.common import LOAD_BYTES, TRANSACTION_BYTES, Config, Group, Widths
from halfwide.embedding.layout import next_power_of_2
from halfwide.embedding.problem import Problem

MOST_LOADS = 16  # that a lane has the registers to keep in flight
MOST_IN_ONE_STREAM = 2**21  # lookups. Up to here a second stream costs the host 100 us, and saves the device about 20.
SLICE = 256  # elements of a wide row that one wave pools


@dataclass(frozen=True)
class BagTile:
    block_d: int  # the padded width
    chunk: int  # the elements of a row that one load instruction covers
    bags: int
    accumulators: int  # sums that go side by side: one for each bag, or many for a single bag
    unroll: int  # rows of each accumulator that are in flight together
    features: int  # that have this padded width
    mean: bool  # divide by the bag's length
    tail: int = 0  # if not 0, a row is read as half of `block_d` and then this many elements
    slices: int = 1  # programs that share a wide row, `block_d` elements each

    def __str__(self) -> str:
        columns = self.block_d // 2 + self.tail if self.tail else self.block_d
        slices = f" in {self.slices} slices" * (self.slices > 1)
        return f"{self.accumulators}x{self.unroll}x{columns}{slices}{' on one bag' * (self.accumulators > self.bags)}"


@dataclass(frozen=True)
class ForwardConfig(Config):
    groups: tuple[Group[BagTile], ...]
    overlaps: bool = False  # the sort runs in a second stream

    def __str__(self) -> str:
        sort = f"; {self.sort} sort{' in a second stream' * self.overlaps}" if self.sort else ""
        return "; ".join(map(str, self.groups)) + sort


class Loads(NamedTuple):
    """How a program reads its bags."""

    per_row: int  # a lane's loads for one row of every accumulator; more loads mean more accumulators
    unroll: int  # rows of each accumulator that are in flight together
    threads_on_a_bag: int | None = None  # without it, a program takes several bags


def _threads_on_a_bag(length: int, lookups: int) -> int:
    """More threads fill the device with few bags, and shorten the longest. But each bag ends in a sum across them."""
    if length <= 320:
        return 64 if lookups <= 2**17 else 32
    if length <= 1536:
        return 128 if lookups <= 2**21 else 64 if lookups <= 2**22 else 32
    return 512 if lookups <= 2**21 or length > 6144 else 128


def _for_long_bags(problem: Problem, width: int) -> Loads:
    """Unrolling takes registers, and so waves. That pays if waves are few, or if a lookup alone fills a wave's load."""
    threads = _threads_on_a_bag(problem.length, problem.most_lookups)
    if 32 < width < next_power_of_2(width) and threads <= 128:  # few lanes to a row, so that few fall on its padding
        return Loads(2 if problem.layout.vector < 8 and 64 < width < 128 else 4, 4, threads)
    if threads != 32:
        return Loads(1, 4 if threads == 64 else 8, threads)
    if problem.most_lookups <= 2**21:
        return Loads(4, 4, threads) if width <= 128 and width * problem.dtype.itemsize >= 256 else Loads(1, 8, threads)
    if 128 < width <= 256:
        return Loads(1, 8, threads)
    return Loads(2, 2, threads) if problem.dtype.itemsize == 4 and 64 <= width <= 128 else Loads(1, 4, threads)


def _for_short_bags(problem: Problem, width: int) -> Loads:
    length, lookups, row_bytes = problem.length, problem.most_lookups, width * problem.dtype.itemsize
    is_16_bit = problem.dtype.itemsize == 2
    short_loads = problem.layout.vector * problem.dtype.itemsize < 16
    if is_16_bit and len(problem.layout.widths) > 1:
        if lookups <= 2**15 * length:
            return Loads(1, 4, 32)  # bags are few, so the longest of the slowest tile would set the time
        if lookups > 2**20:
            return Loads(4, 2)  # the tile that needs most registers would set them for all
    # A wave holds too many of the narrowest bags to take them in turn. If they are few, it would wait for the longest.
    if row_bytes <= 32 and length > 18 and lookups <= (2**19 if length <= 28 else 2**21):
        return Loads(1, 4, 32)
    if width <= 32 or (row_bytes <= 128 and not short_loads):  # a wave has many accumulators as it is
        return Loads(1, 8)
    if width <= 3 * next_power_of_2(width) // 4 or short_loads:
        return Loads(4, 2 if row_bytes > 1024 or (short_loads and width > 128) else 4)
    if lookups <= (2**18 if length <= 18 else 2**20):
        return Loads(1, 4)
    if is_16_bit:
        return Loads(2, 2)  # these rows need twice the arithmetic for an address
    if not 512 <= row_bytes <= 1024:
        return Loads(1, 4)
    # In a real model, a mean length that is this short hides features of one lookup, on which unrolling is wasted.
    return Loads(4, 1) if length <= 18 and lookups > 2**20 else Loads(2, 2)


def _loads_for(problem: Problem, width: int) -> Loads:
    if problem.length <= 2 or problem.layout.pooling == "none":
        return Loads(4, 1)
    if problem.length <= 6:
        return Loads(4, 2)
    return _for_short_bags(problem, width) if problem.length <= 48 else _for_long_bags(problem, width)


def _registers(loads: Loads, vector: int) -> int | None:
    """Unless it is told of more registers, NVIDIA's compiler saves a few by making some loads wait for each other."""
    if loads.unroll == 8 or (loads.per_row, loads.unroll) == (4, 4):
        return 128
    if loads.threads_on_a_bag:
        return 80 if loads.unroll == 4 else None
    return 80 if loads.unroll > 1 and loads.per_row * loads.unroll == 4 and vector == 8 else None


def _fitted(tile: BagTile, width: int) -> BagTile:
    """Cover rows of up to this width with little padding."""
    if width > tile.block_d:
        return replace(tile, slices=ceil_div(width, tile.block_d))
    tail = max(tile.chunk, next_power_of_2(width - tile.block_d // 2))
    return replace(tile, tail=tail) if tail < tile.block_d // 2 else tile


def _group(problem: Problem, widths: Widths, whole_rows: bool) -> Group[BagTile]:
    """Where it can be, a program is one wave, which needs no barrier. `whole_rows` rules out tails and slices."""
    layout = problem.layout
    is_sliced = widths.are_wide and not whole_rows
    needs_many_waves = widths.are_wide and whole_rows
    widest = {padded: max(width for width in layout.widths if width <= padded) for padded in widths.features}
    loads = {padded: _loads_for(problem, SLICE if is_sliced else width) for padded, width in widest.items()}
    fewest = common.WIDE_THREADS if needs_many_waves else common.wave_size(problem)
    threads = max(fewest, *(own.threads_on_a_bag or 0 for own in loads.values()))
    one_load = threads * min(LOAD_BYTES // widths.element_bytes, layout.vector)  # elements, over the whole program
    tiles = []
    for padded, own in loads.items():
        block_d = SLICE if is_sliced else padded
        accumulators = max(1, min(threads, own.per_row * one_load // block_d))
        unroll = min(own.unroll, max(2, MOST_LOADS * one_load // block_d))
        chunk = min(block_d, max(TRANSACTION_BYTES // widths.element_bytes, one_load // accumulators))
        bags = 1 if own.threads_on_a_bag else accumulators
        tile = BagTile(block_d, chunk, bags, accumulators, unroll, widths.features[padded], layout.pooling == "mean")
        tiles.append(tile if whole_rows else _fitted(tile, widest[padded]))
    registers = max(filter(None, (_registers(own, layout.vector) for own in loads.values())), default=None)
    # From Triton 3.9 on, NVIDIA's compiler must also be told for several widths of 16-bit rows, 8 elements to a load.
    pools_several = len(tiles) > 1 and not whole_rows and one_load == 8 * threads
    if pools_several and Loads(4, 2) in loads.values() and triton_release() >= (3, 9):
        registers = 128
    return widths.group(problem, threads, tiles, None if needs_many_waves else registers)


def for_forward(problem: Problem, backend: str) -> ForwardConfig:
    sort = common.pick_sort(problem, backend) if problem.training or problem.layout.cache else None
    whole_rows = problem.layout.pooling == "none"
    groups = tuple(_group(problem, own, whole_rows) for own in common.widths_by_launch(problem))
    # A cache needs the sorted keys before any row is read.
    overlaps = problem.training and not problem.layout.cache and problem.most_lookups > MOST_IN_ONE_STREAM
    return ForwardConfig(backend, sort, groups, overlaps)


def for_sample_grad(problem: Problem, backend: str) -> ForwardConfig:
    groups = tuple(_group(problem, widths, whole_rows=True) for widths in common.widths_by_launch(problem))
    return ForwardConfig(backend, None, groups)
