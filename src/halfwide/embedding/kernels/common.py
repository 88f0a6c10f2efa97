"""What the embedding kernels share: reading the directory, finding a program's bags, and checking indices."""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.dispatch.workarounds import widened


class Directory(NamedTuple):
    """`layout.directory`: a row for each field, and a column for each feature, then for each table."""

    fields: tl.tensor
    entries: tl.tensor


class Table(NamedTuple):
    first_key: tl.tensor
    rows: tl.tensor
    base: tl.tensor
    width: tl.tensor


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
def aligned(offset: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Changes no value, but shows the compiler that loads can be wide."""
    return offset // VECTOR * VECTOR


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
    base = aligned(tl.load(field + 4 * directory.entries), VECTOR)
    width = aligned(tl.load(field + 5 * directory.entries).to(tl.int32), VECTOR)
    return Table(first_key, rows, base, width)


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
    source = aligned(source + sample.to(tl.int64) * pitch, VECTOR)
    return table, Bags(first + sample, count - sample, source, aligned(pitch, VECTOR))


@triton.jit
def checked(index: tl.tensor, table: Table, KEY: tl.constexpr) -> tl.tuple:
    """The row to read, whether to read it, and whether the index is a fault. -1 asks for no row."""
    inside = index.to(tl.int64).to(tl.uint64) < table.rows.to(tl.uint64)  # a negative index becomes a huge one
    wanted = index != -1
    return tl.where(inside, index, 0).to(KEY), wanted & (table.rows > 0), wanted & ~inside


@triton.jit
def count_faults(faults: tl.tensor, found: tl.tensor) -> None:
    """A sound batch issues no atomic."""
    if faults is not None:
        count = tl.sum(found)
        tl.atomic_add(faults, count.to(tl.int64), count > 0, sem="relaxed")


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
