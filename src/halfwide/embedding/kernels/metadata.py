"""Reading the table metadata on the device: which table a key or a program belongs to, and where its rows lie.

A row's *key* is its number when all tables are laid end to end. `layout.metadata` makes the tensor that is read here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import unsigned
from halfwide.embedding.layout import FIELD
from halfwide.kernels.common import assume_multiple

_NAMES = "number", "column", "first_key", "rows", "base", "width", "location", "first_cached"
NUMBER, COLUMN, FIRST_KEY, ROWS, BASE, WIDTH, LOCATION, FIRST_CACHED = (tl.constexpr(FIELD[name]) for name in _NAMES)
FIRST_FEATURE = tl.constexpr(FIELD["first_feature"])


class Metadata(NamedTuple):
    fields: tl.tensor  # int64 [fields of `layout.Entry`, entries]
    entries: tl.tensor  # one for each feature, and then one for each table


class Table(NamedTuple):
    """As in `layout.Entry`. The compiler drops the loads of the fields that a kernel doesn't use."""

    number: tl.tensor
    first_key: tl.tensor
    rows: tl.tensor
    base: tl.tensor
    width: tl.tensor
    location: tl.tensor
    first_cached: tl.tensor


class BatchShape(NamedTuple):
    """As in `batch.Batch`."""

    variable_batch: tl.tensor | None  # [features, ranks, 3] from `batch.variable_batch`, if the batch size varies
    size: tl.tensor
    ranks: tl.tensor
    out_width: tl.tensor


class Bags(NamedTuple):
    """Neighbouring bags of one feature, which one program takes."""

    first: tl.tensor
    count: tl.tensor  # from `first` to the feature's last; it may be more than the program takes, or negative
    out_start: tl.tensor  # of the first one's output
    out_stride: tl.tensor


@triton.jit
def _table_at(metadata: Metadata, entry: tl.tensor, VECTOR: tl.constexpr) -> Table:
    fields = metadata.fields + entry
    first_key = tl.load(fields + FIRST_KEY * metadata.entries)
    rows = tl.load(fields + ROWS * metadata.entries)
    base = assume_multiple(tl.load(fields + BASE * metadata.entries), VECTOR)
    width = assume_multiple(tl.load(fields + WIDTH * metadata.entries).to(tl.int32), VECTOR)
    location = tl.load(fields + LOCATION * metadata.entries)
    first_cached = tl.load(fields + FIRST_CACHED * metadata.entries)
    number = tl.load(fields + NUMBER * metadata.entries).to(tl.int32)
    return Table(number, first_key, rows, base, width, location.to(tl.int32), first_cached)


@triton.jit
def table_of(metadata: Metadata, tables: tl.tensor, key: tl.tensor, VECTOR: tl.constexpr) -> Table:
    """The table of one key: count the tables that start at or before it, 64 at a time."""
    first_keys = metadata.fields + (FIRST_KEY + 1) * metadata.entries - tables
    passed = tl.zeros((64,), tl.int32)
    first = 0
    while first < tables:
        table = first + tl.arange(0, 64)
        passed += ((table < tables) & (tl.load(first_keys + table, table < tables, 0) <= key)).to(tl.int32)
        first += 64
    return _table_at(metadata, metadata.entries - tables + tl.sum(passed) - 1, VECTOR)


@triton.jit
def tables_of(metadata: Metadata, tables: tl.tensor, key: tl.tensor, VECTOR: tl.constexpr) -> Table:
    """The table of each of many keys, by binary search."""
    entry = metadata.entries - tables + tl.zeros(key.shape, tl.int32)
    left = tables
    while left > 1:
        later = entry + left // 2
        entry = tl.where(tl.load(metadata.fields + FIRST_KEY * metadata.entries + later) <= key, later, entry)
        left -= left // 2
    return _table_at(metadata, entry, VECTOR)


@triton.jit
def row_start(table: Table, key: tl.tensor) -> tl.tensor:
    """In elements of the storage that holds the table."""
    return table.base + unsigned(key - table.first_key.to(key.dtype)) * unsigned(table.width)


@triton.jit
def find_bags(
    metadata: Metadata,
    shape: BatchShape,
    first_entry: tl.tensor,
    program: tl.tensor,
    per_program: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """A program's table and bags. Programs go by feature, then by rank, so those that run together read one table."""
    programs_each = tl.cdiv(shape.size, per_program)
    feature_and_rank, sample = program // programs_each, program % programs_each * per_program
    if shape.variable_batch is None:
        entry = first_entry + feature_and_rank
    else:
        entry = first_entry + feature_and_rank // shape.ranks
    table = _table_at(metadata, entry, VECTOR)
    feature = tl.load(metadata.fields + NUMBER * metadata.entries + entry).to(tl.int32)
    if shape.variable_batch is None:
        first, count, stride = feature * shape.size, shape.size, shape.out_width
        start = tl.load(metadata.fields + COLUMN * metadata.entries + entry)
    else:
        own = shape.variable_batch + 3 * (feature * shape.ranks + feature_and_rank % shape.ranks)
        first, count, stride = tl.load(own).to(tl.int32), tl.load(own + 1).to(tl.int32), table.width
        start = tl.load(own + 2)
    start = assume_multiple(start + sample.to(tl.int64) * stride, VECTOR)
    return table, Bags(first + sample, count - sample, start, assume_multiple(stride, VECTOR))
