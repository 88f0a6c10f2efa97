"""Pooling rows into bags, copying them unpooled, and the gradient of the per-sample weights.

A tile is [strands, depth, chunks, chunk]. Lanes lie along a chunk and then across strands, so a sum over the depth
stays within each lane. A strand sums a bag, or its share of a long one. A tile's sizes are powers of two, so a row
that would leave much of it empty goes in two tiles: a head and a shorter tail. A wide row is cut into slices, which
separate programs pool.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import (
    Bags,
    Directory,
    Shape,
    Table,
    checked,
    clipped,
    find_bags,
    follow,
    load_rows,
    load_slots,
    program_after,
    report_faults,
    start_of,
    tables_of,
    unsigned,
)
from halfwide.kernels.common import assume_multiple
from halfwide.kernels.workarounds import widened


class Rows(NamedTuple):
    """The tables of one side. The host's may have a cache, with a slot for each lookup."""

    weights: tl.tensor
    lines: tl.tensor | None
    slots: tl.tensor | None
    pitch: tl.tensor  # known no better than a table's width, so that sums go in the same order with a cache and without


class Pooling(NamedTuple):
    rows: Rows
    indices: tl.tensor
    offsets: tl.tensor
    sample_weights: tl.tensor | None
    out: tl.tensor
    faults: tl.tensor | None
    alarm: tl.tensor | None
    key_type: tl.constexpr


class Dotting(NamedTuple):
    rows: Rows
    keys: tl.tensor
    offsets: tl.tensor
    gradient: tl.tensor
    dots: tl.tensor
    limit: tl.tensor | None


class Columns(NamedTuple):
    first: tl.tensor
    head: tl.tensor
    tail: tl.tensor | None


@triton.jit
def _columns(BLOCK: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """A padded row as [1, chunks, CHUNK].

    Triton lays lanes along the last axis and then the first, and keeps the middle one in registers. So with a chunk
    of one cache line, a load covers whole lines of several rows, and a lane pays for the address of few rows.
    """
    return tl.arange(0, BLOCK // CHUNK)[None, :, None] * CHUNK + tl.arange(0, CHUNK)[None, None, :]


@triton.jit
def _extents(offsets: tl.tensor, bags: Bags, BAGS: tl.constexpr) -> tl.tuple:
    """The first position and the length of each bag of a tile."""
    bag = tl.arange(0, BAGS)
    start = tl.load(offsets + bags.first + bag, bag < bags.count, 0)
    return start, tl.load(offsets + bags.first + bag + 1, bag < bags.count, 0) - start


@triton.jit
def _rows(rows: Rows, table: Table, row: tl.tensor, slot: tl.tensor, live: tl.tensor, column: tl.tensor) -> tl.tensor:
    starts, each = rows.weights + table.base + unsigned(row) * unsigned(table.width), column[None, :, :, :]
    inside = live[:, :, None, None] & (each < table.width)
    starts, slot = starts[:, :, None, None], slot[:, :, None, None]
    return widened(load_rows(starts, each, inside, rows.lines, slot, each, rows.pitch, ""))


@triton.jit
def _outputs(out: tl.tensor, table: Table, bags: Bags, column: tl.tensor, BAGS: tl.constexpr) -> tl.tuple:
    bag = tl.arange(0, BAGS)[:, None, None]
    return out + bags.source + bag.to(tl.int64) * bags.pitch + column, (bag < bags.count) & (column < table.width)


@triton.jit
def _no_sums(at: tl.tensor, column: tl.tensor) -> tl.tensor:
    sums = 0.0
    if column is not None:
        sums = tl.zeros((at.shape[0], column.shape[1], column.shape[2]), tl.float32)
    return sums


@triton.jit
def _summed(job: Pooling, rows: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    if job.sample_weights is not None:
        rows *= tl.load(job.sample_weights + at, live, 0.0)[:, :, None, None]
    return tl.sum(rows, 1)


@triton.jit
def _sum_rows(
    job: Pooling,
    table: Table,
    at: tl.tensor,
    left: tl.tensor,
    longest: tl.tensor,
    columns: Columns,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Each slot of [strands, depth] reads position `at`, then every STRIDE-th after it, of the `left` that remain."""
    head, tail = _no_sums(at, columns.head), _no_sums(at, columns.tail)
    bad = tl.zeros(at.shape, tl.int32)
    index, slot = tl.load(job.indices + at, left > 0, -1), load_slots(job.rows.slots, at, left > 0)
    for done in range(0, longest, STRIDE):
        row, live, fault = checked(index, table, job.key_type)
        heads = _rows(job.rows, table, row, slot, live, columns.head)
        if columns.tail is not None:
            tails = _rows(job.rows, table, row, slot, live, columns.tail)
        # Asked for before the rows are used, so that the two latencies overlap.
        index = tl.load(job.indices + at + done + STRIDE, left > done + STRIDE, -1)
        slot = load_slots(job.rows.slots, at + done + STRIDE, left > done + STRIDE)
        head += _summed(job, heads, at + done, live)
        if columns.tail is not None:
            tail += _summed(job, tails, at + done, live)
        bad += fault.to(tl.int32)
    if job.faults is not None:
        if columns.first == 0:  # every slice sees the same indices
            report_faults(job.faults, job.alarm, tl.sum(bad), table.number + 1)
    return head, tail


@triton.jit
def _store_sums(
    out: tl.tensor,
    table: Table,
    bags: Bags,
    columns: Columns,
    sums: tl.tuple,
    length: tl.tensor,
    BAGS: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    for part in tl.static_range(1 + (columns.tail is not None)):
        total = sums[part]
        if total.shape[0] > BAGS:
            total = tl.sum(total, 0, keep_dims=True)
        if MEAN:
            total = tl.div_rn(total, tl.maximum(length, 1).to(tl.float32))
        places, inside = _outputs(out, table, bags, columns.tail if part else columns.head, BAGS)
        tl.store(places, total, inside)


@triton.jit
def _slots(STRANDS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, STRANDS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]


@triton.jit
def _pool_in_turn(
    job: Pooling,
    table: Table,
    bags: Bags,
    columns: Columns,
    BAGS: tl.constexpr,
    STRANDS: tl.constexpr,
    DEPTH: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """Each bag gets the whole tile."""
    slot = _slots(STRANDS, DEPTH)
    for bag in range(0, tl.minimum(bags.count, BAGS)):
        start = tl.load(job.offsets + bags.first + bag)
        length = tl.load(job.offsets + bags.first + bag + 1) - start
        sums = _sum_rows(job, table, start + slot, length - slot, length, columns, STRANDS * DEPTH)
        own = Bags(bags.first + bag, 1, bags.source + tl.cast(bag, tl.int64) * bags.pitch, bags.pitch)
        _store_sums(job.out, table, own, columns, sums, length, 1, MEAN)


@triton.jit
def _pool(
    job: Pooling,
    table: Table,
    bags: Bags,
    columns: Columns,
    BAGS: tl.constexpr,
    STRANDS: tl.constexpr,
    DEPTH: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """Side by side, bags take as long as the longest. In turn, each costs about a round more to sum across lanes."""
    start, length = _extents(job.offsets, bags, BAGS)
    longest = tl.max(length)
    if STRANDS > BAGS:  # decided at compile time, unlike the next test
        _pool_in_turn(job, table, bags, columns, BAGS, STRANDS, DEPTH, MEAN)
    elif (
        BAGS > 1 and BAGS <= 8 and DEPTH > 1 and tl.sum(tl.cdiv(length, BAGS * DEPTH)) + BAGS < tl.cdiv(longest, DEPTH)
    ):
        _pool_in_turn(job, table, bags, columns, BAGS, STRANDS, DEPTH, MEAN)
    else:
        step = _slots(1, DEPTH)
        sums = _sum_rows(job, table, start[:, None] + step, length[:, None] - step, longest, columns, DEPTH)
        _store_sums(job.out, table, bags, columns, sums, length[:, None, None], BAGS, MEAN)


@triton.jit
def _dots(
    job: Dotting,
    table: Table,
    bags: Bags,
    columns: Columns,
    BAGS: tl.constexpr,
    STRANDS: tl.constexpr,
    DEPTH: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    tl.static_assert(columns.tail is None)
    column = columns.head
    start, length = _extents(job.offsets, bags, BAGS)
    places, inside = _outputs(job.gradient, table, bags, column, BAGS)
    upstream = clipped(tl.load(places, inside, 0.0), job.limit)
    step = _slots(STRANDS // BAGS, DEPTH)
    at, left = start[:, None] + step, length[:, None] - step
    for done in range(0, tl.max(length), STRANDS // BAGS * DEPTH):
        row = tl.load(job.keys + at + done, left > done, 0) - table.first_key
        live = (left > done) & (row < table.rows)
        rows = _rows(job.rows, table, row, load_slots(job.rows.slots, at + done, left > done), live, column)
        dot = tl.sum(tl.sum(rows * upstream[:, None, :, :], 2), 2)
        if MEAN:
            dot = tl.div_rn(dot, tl.maximum(length, 1).to(tl.float32)[:, None])
        tl.store(job.dots + at + done, dot, live)


@triton.jit
def _walk(
    BODY: tl.constexpr,
    job: tl.tuple,
    directory: Directory,
    shape: Shape,
    program: tl.tensor,
    first_entry: tl.tensor,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """One launch serves several widths: the programs of each tile follow those of the one before."""
    for number in tl.static_range(len(TILES)):
        # The last tile takes what is left, so one width is one binary for any count of features.
        later = -1
        if number < len(TILES) - 1:
            tiles = TILES[number].features * shape.ranks * tl.cdiv(shape.size, TILES[number].bags)
            later = program - tiles * TILES[number].slices
        if (program >= 0) & (later < 0):
            tile, first = program // TILES[number].slices, program % TILES[number].slices * TILES[number].block
            table, bags = find_bags(directory, shape, first_entry, tile, TILES[number].bags, VECTOR)
            if TILES[number].tail:
                tail = TILES[number].block // 2 + _columns(TILES[number].tail, TILES[number].chunk)
                columns = Columns(first, _columns(TILES[number].block // 2, TILES[number].chunk), tail)
            else:
                columns = Columns(first, first + _columns(TILES[number].block, TILES[number].chunk), None)
            BODY(job, table, bags, columns, TILES[number].bags, TILES[number].strands, TILES[number].depth, MEAN)
        program = later
        first_entry += TILES[number].features


@triton.jit(
    do_not_specialize=["size", "ranks", "first_program", "entries", "first_entry", "out_width", "line_width"],
    do_not_specialize_on_alignment=["indices", "sample_weights"],
)
def pool_bags(
    weights: tl.tensor,
    lines: tl.tensor,
    slots: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    out: tl.tensor,
    faults: tl.tensor,
    alarm: tl.tensor,
    fields: tl.tensor,
    blocks: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    first_program: tl.tensor,
    entries: tl.tensor,
    first_entry: tl.tensor,
    out_width: tl.tensor,
    line_width: tl.tensor,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    MEAN: tl.constexpr,
    KEY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    rows = Rows(weights, lines, slots, assume_multiple(line_width, VECTOR))
    _walk(
        _pool,
        Pooling(rows, indices, offsets, sample_weights, out, faults, alarm, KEY),
        Directory(fields, entries),
        Shape(blocks, size, ranks, out_width),
        program_after(first_program),
        first_entry,
        TILES,
        VECTOR,
        MEAN,
    )


@triton.jit(do_not_specialize=["size", "ranks", "first_program", "entries", "first_entry", "out_width", "line_width"])
def dot_bags(
    weights: tl.tensor,
    lines: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    offsets: tl.tensor,
    gradient: tl.tensor,
    dots: tl.tensor,
    limit: tl.tensor,
    fields: tl.tensor,
    blocks: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    first_program: tl.tensor,
    entries: tl.tensor,
    first_entry: tl.tensor,
    out_width: tl.tensor,
    line_width: tl.tensor,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    MEAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each lookup's row times its bag's gradient."""
    follow(CHAINED)
    _walk(
        _dots,
        Dotting(Rows(weights, lines, slots, assume_multiple(line_width, VECTOR)), keys, offsets, gradient, dots, limit),
        Directory(fields, entries),
        Shape(blocks, size, ranks, out_width),
        program_after(first_program),
        first_entry,
        TILES,
        VECTOR,
        MEAN,
    )


@triton.jit(do_not_specialize=["lookups", "entries", "tables", "no_key"])
def copy_rows(
    weights: tl.tensor,
    lines: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    fields: tl.tensor,
    lookups: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    ON_HOST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Unpooled tables have one width. If they are all on one side, a key is all that it takes to find a row."""
    follow(CHAINED)
    at, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    key, own = tl.load(keys + at, at < lookups, no_key), at < lookups
    start = key.to(tl.int64) * WIDTH
    if ON_HOST is not None:
        table = tables_of(Directory(fields, entries), tables, key, VECTOR)
        start, own = start_of(table, key), own & ((table.location > 0) == ON_HOST)
    inside, slot = own & (column < WIDTH), load_slots(slots, at, own)
    rows = load_rows(weights, start + column, inside & (key < no_key), lines, slot, column, WIDTH, "")
    tl.store(out + at.to(tl.int64) * WIDTH + column, rows.to(tl.float32), inside)
