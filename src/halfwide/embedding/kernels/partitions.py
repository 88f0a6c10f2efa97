"""Cutting a batch's lookups into the partitions and tiles of the radix sort.

Lookups come feature by feature. Where features name their tables in order, the keys are therefore sorted by table
already, and only the bits of a row's number within its table need sorting. A *partition* is the lookups of
`tables_each` neighbouring tables. It is sorted by itself, in place, and no tile reaches across its ends.

Only the device knows where partitions start. Partition p gets the tiles from start // TILE + p on, which leaves each
enough of them and takes no prefix sum. A tile that is left over is empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.metadata import FIRST_FEATURE, FIRST_KEY, BatchShape, Metadata

RECORD = tl.constexpr(8)  # words that hold a `Tile`


class Partitions(NamedTuple):
    metadata: Metadata
    shape: BatchShape
    offsets: tl.tensor  # repaired
    tables: tl.tensor
    tables_each: tl.tensor
    lookups: tl.tensor
    no_key: tl.tensor


class Tile(NamedTuple):
    """Positions `first` to `end`, and the partition that they are in."""

    first: tl.tensor
    end: tl.tensor  # of the partition, which may be further than the tile reaches
    start: tl.tensor  # of the partition
    first_tile: tl.tensor
    end_tile: tl.tensor
    first_key: tl.tensor
    bits: tl.tensor  # that each pass sorts


@triton.jit
def _field(parts: Partitions, FIELD: tl.constexpr, partition: tl.tensor, past_the_last: tl.tensor) -> tl.tensor:
    """Of a partition's first table."""
    table, entries = partition * parts.tables_each, parts.metadata.entries
    fields = parts.metadata.fields + (FIELD + 1) * entries - parts.tables
    return tl.load(fields + table, table < parts.tables, past_the_last).to(tl.int32)


@triton.jit
def _start(parts: Partitions, partition: tl.tensor) -> tl.tensor:
    """The first partition also has the lookups before the first bag, and the last one the padding after the last."""
    feature = _field(parts, FIRST_FEATURE, partition, -1)
    is_inner = (partition > 0) & (feature >= 0)
    if parts.shape.variable_batch is None:
        bag = feature * parts.shape.size
    else:
        bag = tl.load(parts.shape.variable_batch + 3 * feature * parts.shape.ranks, is_inner, 0)
    return tl.load(parts.offsets + bag, is_inner, tl.where(partition > 0, parts.lookups, 0))


@triton.jit
def find_tile(parts: Partitions, PASSES: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr) -> Tile:
    """This program's tile. The passes share its partition's bits evenly, since fewer digits leave in longer runs."""
    number, count = tl.program_id(0), tl.cdiv(parts.tables, parts.tables_each)
    begun = tl.zeros((THREADS,), tl.int32)
    for done in range(0, count, THREADS):
        each = done + tl.arange(0, THREADS)
        begun += ((each < count) & (_start(parts, each) // TILE + each <= number)).to(tl.int32)
    own = tl.sum(begun) - 1
    start, end = _start(parts, own), _start(parts, own + 1)
    first_key = _field(parts, FIRST_KEY, own, parts.no_key)
    largest = (_field(parts, FIRST_KEY, own + 1, parts.no_key) - first_key - 1).to(tl.int64)
    bits = 1
    while largest >> bits * PASSES > 0:
        bits += 1
    first_tile = start // TILE + own
    return Tile(start + (number - first_tile) * TILE, end, start, first_tile, end // TILE + own + 1, first_key, bits)


@triton.jit
def store_tile(records: tl.tensor, tile: Tile) -> None:
    for field in tl.static_range(len(tile)):
        tl.store(records + tl.program_id(0) * RECORD + field, tile[field])


@triton.jit
def load_tile(records: tl.tensor) -> Tile:
    own = records + tl.program_id(0) * RECORD
    return Tile(
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
        tl.load(own + 4),
        tl.load(own + 5),
        tl.load(own + 6),
    )
