"""What the embedding kernels share: reading the directory, finding a program's bags, and checking indices."""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.layout import LOCATIONS
from halfwide.kernels.common import assume_multiple
from halfwide.kernels.workarounds import widened

CACHED = tl.constexpr(LOCATIONS.index("cached"))


class Directory(NamedTuple):
    """`layout.directory`: a row for each field, and a column for each feature, then for each table."""

    fields: tl.tensor
    entries: tl.tensor


class Table(NamedTuple):
    """A kernel loads only the fields that it uses."""

    number: tl.tensor
    first_key: tl.tensor
    rows: tl.tensor
    base: tl.tensor
    width: tl.tensor
    location: tl.tensor
    first_cached: tl.tensor


class Shape(NamedTuple):
    """How a call's bags are arranged. `blocks` is None unless the batch size varies."""

    blocks: tl.tensor
    size: tl.tensor
    ranks: tl.tensor
    out_width: tl.tensor


class Bags(NamedTuple):
    """Neighbouring bags of one feature."""

    first: tl.tensor
    count: tl.tensor  # from `first` to the feature's last; it may pass the tile, or be negative
    source: tl.tensor  # where the first one's output starts
    pitch: tl.tensor


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """Every kernel starts with this. From Hopper on, a chained kernel is launched while the one before it still runs.

    It waits here until that one has ended, and then lets the next be launched: the gaps between kernels close.
    """
    if CHAINED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1
        )


@triton.jit
def program_after(first_program: tl.tensor) -> tl.tensor:
    """This program's number in a grid that may be launched in slices."""
    return tl.program_id(0) if first_program is None else first_program + tl.program_id(0)


@triton.jit
def unsigned(value: tl.tensor) -> tl.tensor:
    """Widen a value that is not negative. The product of two such is one instruction."""
    if value.dtype == tl.int32:
        value = value.to(tl.uint32)
    return value.to(tl.int64)


@triton.jit
def table_at(directory: Directory, entry: tl.tensor, VECTOR: tl.constexpr) -> Table:
    field = directory.fields + entry
    first_key = tl.load(field + 2 * directory.entries)
    rows = tl.load(field + 3 * directory.entries)
    base = assume_multiple(tl.load(field + 4 * directory.entries), VECTOR)
    width = assume_multiple(tl.load(field + 5 * directory.entries).to(tl.int32), VECTOR)
    location, first_cached = tl.load(field + 6 * directory.entries), tl.load(field + 7 * directory.entries)
    return Table(tl.load(field).to(tl.int32), first_key, rows, base, width, location.to(tl.int32), first_cached)


@triton.jit
def tables_of(directory: Directory, tables: tl.tensor, key: tl.tensor, VECTOR: tl.constexpr) -> Table:
    """For each of many keys, the last table that starts at or before it."""
    entry, left = directory.entries - tables + tl.zeros(key.shape, tl.int32), tables
    while left > 1:
        later = entry + left // 2
        entry = tl.where(tl.load(directory.fields + 2 * directory.entries + later) <= key, later, entry)
        left -= left // 2
    return table_at(directory, entry, VECTOR)


@triton.jit
def start_of(table: Table, key: tl.tensor) -> tl.tensor:
    return table.base + unsigned(key - table.first_key.to(key.dtype)) * unsigned(table.width)


@triton.jit
def number_of(table: Table, key: tl.tensor) -> tl.tensor:
    """Among the rows of the cached tables."""
    return key + (table.first_cached - table.first_key).to(key.dtype)


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    word = word.to(tl.uint32)
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.jit
def set_of(number: tl.tensor, sets: tl.tensor) -> tl.tensor:
    """Each stretch of `sets` rows goes once round the sets, from a random start.

    So every set serves as many rows as any other, which a plain hash would not, and strided ids spread all the same.
    """
    stretch, count = number // sets, sets.to(tl.uint32)
    return (((number - stretch * sets).to(tl.uint32) + mix(stretch) % count) % count).to(tl.int32)


@triton.jit
def load_rows(
    weights: tl.tensor,
    places: tl.tensor,
    inside: tl.tensor,
    lines: tl.tensor,
    slot: tl.tensor,
    column: tl.tensor,
    pitch: tl.tensor,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Rows from their lines, if there is a cache and `slot` names one, and else from their table."""
    if lines is None:
        rows = tl.load(weights + places, inside, 0.0, eviction_policy=POLICY)
    else:
        near = tl.load(lines + slot.to(tl.int64) * pitch + column, inside & (slot >= 0), 0.0)
        far = tl.load(weights + places, inside & (slot < 0), 0.0)
        if near.dtype == far.dtype:
            rows = tl.where(slot >= 0, near, far)
        else:
            rows = tl.where(slot >= 0, near.to(tl.float32), far.to(tl.float32))
    return rows


@triton.jit
def load_slots(slots: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    slot = tl.full(at.shape, -1, tl.int32)
    if slots is not None:
        slot = tl.load(slots + at, live, -1)
    return slot


@triton.jit
def find_bags(
    directory: Directory,
    shape: Shape,
    first_entry: tl.tensor,
    program: tl.tensor,
    per_program: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Programs go by feature, then by rank, so that those which run together read one table."""
    tiles = tl.cdiv(shape.size, per_program)
    block, sample = program // tiles, program % tiles * per_program
    if shape.blocks is None:
        entry = first_entry + block
    else:
        entry = first_entry + block // shape.ranks
    table = table_at(directory, entry, VECTOR)
    feature = tl.load(directory.fields + entry).to(tl.int32)
    if shape.blocks is None:
        first, count, pitch = feature * shape.size, shape.size, shape.out_width
        source = tl.load(directory.fields + directory.entries + entry)
    else:
        facts = shape.blocks + 3 * (feature * shape.ranks + block % shape.ranks)
        first, count, pitch = tl.load(facts).to(tl.int32), tl.load(facts + 1).to(tl.int32), table.width
        source = tl.load(facts + 2)
    source = assume_multiple(source + sample.to(tl.int64) * pitch, VECTOR)
    return table, Bags(first + sample, count - sample, source, assume_multiple(pitch, VECTOR))


@triton.jit
def checked(index: tl.tensor, table: Table, KEY: tl.constexpr) -> tl.tuple:
    """The row to read, whether to read it, and whether the index is a fault. -1 asks for no row."""
    inside = index.to(tl.int64).to(tl.uint64) < table.rows.to(tl.uint64)  # a negative index becomes a huge one
    wanted = index != -1
    return tl.where(inside, index, 0).to(KEY), wanted & (table.rows > 0), wanted & ~inside


@triton.jit
def report_faults(faults: tl.tensor, alarm: tl.tensor, count: tl.tensor, code: tl.tensor) -> None:
    """Add to the module's count, and leave `code` in its alarm (see `bounds`). A sound batch writes nothing."""
    tl.atomic_add(faults, count.to(tl.int64), count > 0, sem="relaxed")
    tl.store(alarm, code, count > 0)


@triton.jit
def clipped(rows: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Widen rows of the output's gradient, and clamp them. A NaN stays one."""
    rows = widened(rows)
    if limit is not None:
        rows = tl.where(rows > limit, limit, tl.where(rows < -limit, -limit, rows))
    return rows


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)
