"""Reading rows, for the forward pass and for the gradient of the per-sample weights.

    pool_bags   out[bag, :] = sum over the bag's lookups i of sample_weights[i] * table[indices[i], :]
    dot_bags    dots[i] = table[indices[i], :] . gradient[bag of i, :]
    copy_rows   out[i, :] = table[indices[i], :], without pooling

Under mean pooling the first two divide by the bag's length. One program takes a few neighbouring bags of one feature,
and loads their rows as a tile with the axes accumulators, unroll, chunks and chunk. An accumulator sums one bag, or its
share of a long one, and has `unroll` rows in flight; a row is [chunks, chunk]. Lanes lie along a chunk and then across
accumulators, so the sum over `unroll` stays within each lane. Shapes are given in that order here, but from Triton 3.7
on the axes before `chunk` are reversed: see `axes.py`.

The work is random reads from memory, so the schedule keeps many wide loads in flight and pads little. A tile's sizes
are powers of two, so a row that would leave much of one empty goes in two: a head and a shorter tail. A wide row is cut
into slices, which separate programs pool. `configs/forward.py` picks the tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from halfwide.embedding.kernels.axes import along, axis_for
from halfwide.embedding.kernels.bounds import check_index, report_faults
from halfwide.embedding.kernels.common import clipped, load_line_ids, load_rows, pdl_wait, program_id, tile_at, unsigned
from halfwide.embedding.kernels.metadata import Bags, BatchShape, Metadata, Table, find_bags, row_start, tables_of
from halfwide.kernels.common import assume_multiple
from halfwide.kernels.workarounds import widened

# The axes of the sums [accumulators, chunks, chunk]. A tile of rows is the same with UNROLL_AXIS put in.
ACCUMULATOR_AXIS = axis_for(0, tied=2)
CHUNKS_AXIS = axis_for(1, tied=2)
COLUMN_AXIS = tl.constexpr(2)
UNROLL_AXIS = axis_for(1, tied=3)
# The other axis of the lookups [accumulators, unroll], beside ACCUMULATOR_AXIS.
STEP_AXIS = axis_for(1, tied=2)
# Where a tile of rows has its chunks.
TILE_CHUNKS_AXIS = axis_for(2, tied=3)


class Rows(NamedTuple):
    """The tables on the device, or those in host memory. The latter may have a cache."""

    weights: tl.tensor
    lines: tl.tensor | None
    line_ids: tl.tensor | None  # of each lookup
    line_width: tl.tensor  # known no better than a table's width, so that a cache doesn't change the order of sums


class PoolJob(NamedTuple):
    rows: Rows
    indices: tl.tensor
    offsets: tl.tensor
    sample_weights: tl.tensor | None
    out: tl.tensor
    faults: tl.tensor | None
    alarm: tl.tensor | None
    key_type: tl.constexpr


class DotJob(NamedTuple):
    rows: Rows
    keys: tl.tensor
    offsets: tl.tensor
    gradient: tl.tensor
    dots: tl.tensor
    limit: tl.tensor | None


class Columns(NamedTuple):
    """The part of each row that a program reads."""

    first: tl.tensor  # 0, but for the later slices of a wide row
    head: tl.tensor
    tail: tl.tensor | None


@triton.jit
def _columns(BLOCK_D: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """A padded row as [1, chunks, CHUNK].

    Lanes lie along a chunk and then across accumulators, and each keeps its chunks in registers. So with chunks of
    128 bytes, a load covers whole memory transactions of several rows, and a lane computes the address of few rows.
    """
    return along(tl.arange(0, BLOCK_D // CHUNK), CHUNKS_AXIS, 3) * CHUNK + along(tl.arange(0, CHUNK), COLUMN_AXIS, 3)


@triton.jit
def _steps(ACCUMULATORS: tl.constexpr, UNROLL: tl.constexpr) -> tl.tensor:
    """[ACCUMULATORS, UNROLL] consecutive positions within a bag."""
    return _for_each_step(tl.arange(0, ACCUMULATORS)) * UNROLL + along(tl.arange(0, UNROLL), STEP_AXIS, 2)


@triton.jit
def _for_each_step(values: tl.tensor) -> tl.tensor:
    """[accumulators] as [accumulators, 1]."""
    return along(values, ACCUMULATOR_AXIS, 2)


@triton.jit
def _for_each_column(values: tl.tensor) -> tl.tensor:
    """[accumulators, unroll] as [accumulators, unroll, 1, 1]."""
    return tl.expand_dims(values, (TILE_CHUNKS_AXIS, -1))


@triton.jit
def _extents(offsets: tl.tensor, bags: Bags, BAGS: tl.constexpr) -> tl.tuple:
    """The first position and the length of each bag of a tile."""
    bag = tl.arange(0, BAGS)
    start = tl.load(offsets + bags.first + bag, bag < bags.count, 0)
    return start, tl.load(offsets + bags.first + bag + 1, bag < bags.count, 0) - start


@triton.jit
def _gather(rows: Rows, table: Table, row: tl.tensor, line: tl.tensor, live: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The FP32 tile of these [accumulators, unroll] rows."""
    starts = rows.weights + table.base + unsigned(row) * unsigned(table.width)
    columns = tl.expand_dims(column, UNROLL_AXIS)
    mask = _for_each_column(live) & (columns < table.width)
    starts, line = _for_each_column(starts), _for_each_column(line)
    return widened(load_rows(starts, columns, mask, rows.lines, line, columns, rows.line_width, ""))


@triton.jit
def _outputs(out: tl.tensor, table: Table, bags: Bags, column: tl.tensor, BAGS: tl.constexpr) -> tl.tuple:
    """Pointers to the bags' rows of the output or of its gradient, and their mask."""
    bag = along(tl.arange(0, BAGS), ACCUMULATOR_AXIS, 3)
    pointers = out + bags.out_start + bag.to(tl.int64) * bags.out_stride + column
    return pointers, (bag < bags.count) & (column < table.width)


@triton.jit
def _zero_sums(at: tl.tensor, column: tl.tensor) -> tl.tensor:
    sums = 0.0
    if column is not None:
        accumulator = along(tl.arange(0, at.shape[ACCUMULATOR_AXIS]), ACCUMULATOR_AXIS, 3)
        sums = tl.zeros((accumulator + column).shape, tl.float32)
    return sums


@triton.jit
def _weighted_sum(job: PoolJob, rows: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    if job.sample_weights is not None:
        rows *= _for_each_column(tl.load(job.sample_weights + at, live, 0.0))
    return tl.sum(rows, UNROLL_AXIS)


@triton.jit
def _sum_rows(
    job: PoolJob, table: Table, at: tl.tensor, left: tl.tensor, most: tl.tensor, columns: Columns, STRIDE: tl.constexpr
) -> tl.tuple:
    """The main loop. Returns each accumulator's sums of the head and of the tail.

    Each of [accumulators, unroll] reads position `at`, then every STRIDE-th of the `left` that remain: `most` at most.
    """
    head, tail = _zero_sums(at, columns.head), _zero_sums(at, columns.tail)
    bad = tl.zeros(at.shape, tl.int32)
    index = tl.load(job.indices + at, left > 0, -1)
    line = load_line_ids(job.rows.line_ids, at, left > 0)
    for done in range(0, most, STRIDE):
        row, live, fault = check_index(index, table.rows, job.key_type)
        heads = _gather(job.rows, table, row, line, live, columns.head)
        if columns.tail is not None:
            tails = _gather(job.rows, table, row, line, live, columns.tail)
        # The next indices are asked for before the rows are used, so that the two latencies overlap.
        index = tl.load(job.indices + at + done + STRIDE, left > done + STRIDE, -1)
        line = load_line_ids(job.rows.line_ids, at + done + STRIDE, left > done + STRIDE)
        head += _weighted_sum(job, heads, at + done, live)
        if columns.tail is not None:
            tail += _weighted_sum(job, tails, at + done, live)
        bad += fault.to(tl.int32)
    if job.faults is not None:
        if columns.first == 0:  # every slice sees the same indices
            report_faults(job.faults, job.alarm, tl.sum(bad), table.number + 1)
    return head, tail


@triton.jit
def _store_sums(
    job: PoolJob, table: Table, bags: Bags, columns: Columns, sums: tl.tuple, length: tl.tensor, TILE: tl.constexpr
) -> None:
    """`length` is [bags, 1, 1], or a scalar if all accumulators worked on one bag."""
    BAGS: tl.constexpr = TILE.bags if len(length.shape) else 1
    head, tail = sums
    for is_tail in tl.static_range(1 + (columns.tail is not None)):
        total = tail if is_tail else head
        if total.shape[ACCUMULATOR_AXIS] > BAGS:
            total = tl.sum(total, ACCUMULATOR_AXIS, keep_dims=True)
        if TILE.mean:
            total = tl.div_rn(total, tl.maximum(length, 1).to(tl.float32))
        pointers, mask = _outputs(job.out, table, bags, columns.tail if is_tail else columns.head, BAGS)
        tl.store(pointers, total, mask)


@triton.jit
def _pool_in_turn(job: PoolJob, table: Table, bags: Bags, columns: Columns, TILE: tl.constexpr) -> None:
    """One bag after another, each with all the accumulators."""
    step = _steps(TILE.accumulators, TILE.unroll)
    for bag in range(0, tl.minimum(bags.count, TILE.bags)):
        start = tl.load(job.offsets + bags.first + bag)
        length = tl.load(job.offsets + bags.first + bag + 1) - start
        sums = _sum_rows(job, table, start + step, length - step, length, columns, TILE.accumulators * TILE.unroll)
        own = Bags(bags.first + bag, 1, bags.out_start + tl.cast(bag, tl.int64) * bags.out_stride, bags.out_stride)
        _store_sums(job, table, own, columns, sums, length, TILE)


@triton.jit
def _pool(job: PoolJob, table: Table, bags: Bags, columns: Columns, TILE: tl.constexpr) -> None:
    """Pool the bags side by side, with an accumulator each, unless taking them in turn needs fewer iterations.

    Side by side, bags take as long as the longest. In turn, each costs about one iteration more, to sum across lanes.
    """
    BAGS: tl.constexpr = TILE.bags
    UNROLL: tl.constexpr = TILE.unroll
    MAY_TAKE_TURNS: tl.constexpr = BAGS > 1 and BAGS <= 8 and UNROLL > 1
    start, length = _extents(job.offsets, bags, BAGS)
    longest = tl.max(length)
    if TILE.accumulators > BAGS:  # decided at compile time, unlike the next test
        _pool_in_turn(job, table, bags, columns, TILE)
    elif MAY_TAKE_TURNS and tl.sum(tl.cdiv(length, BAGS * UNROLL)) + BAGS < tl.cdiv(longest, UNROLL):
        _pool_in_turn(job, table, bags, columns, TILE)
    else:
        step = _steps(1, UNROLL)
        at, left = _for_each_step(start) + step, _for_each_step(length) - step
        sums = _sum_rows(job, table, at, left, longest, columns, UNROLL)
        _store_sums(job, table, bags, columns, sums, along(length, ACCUMULATOR_AXIS, 3), TILE)


@triton.jit
def _dot(job: DotJob, table: Table, bags: Bags, columns: Columns, TILE: tl.constexpr) -> None:
    tl.static_assert(columns.tail is None)
    start, length = _extents(job.offsets, bags, TILE.bags)
    pointers, mask = _outputs(job.gradient, table, bags, columns.head, TILE.bags)
    upstream = clipped(tl.load(pointers, mask, 0.0), job.limit)
    step = _steps(TILE.accumulators // TILE.bags, TILE.unroll)
    at, left = _for_each_step(start) + step, _for_each_step(length) - step
    for done in range(0, tl.max(length), TILE.accumulators // TILE.bags * TILE.unroll):
        row = tl.load(job.keys + at + done, left > done, 0) - table.first_key
        live = (left > done) & (row < table.rows)
        line = load_line_ids(job.rows.line_ids, at + done, left > done)
        products = _gather(job.rows, table, row, line, live, columns.head) * tl.expand_dims(upstream, UNROLL_AXIS)
        dot = tl.sum(tl.sum(products, TILE_CHUNKS_AXIS), COLUMN_AXIS)
        if TILE.mean:
            dot = tl.div_rn(dot, _for_each_step(tl.maximum(length, 1).to(tl.float32)))
        tl.store(job.dots + at + done, dot, live)


@triton.jit
def _on_own_bags(
    BODY: tl.constexpr,
    job: tl.tuple,
    metadata: Metadata,
    shape: BatchShape,
    program: tl.tensor,
    first_entry: tl.tensor,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Run BODY on this program's bags. One launch serves several widths, so the grid is cut among the TILES."""
    for i in tl.static_range(len(TILES)):
        # The last tile takes what is left, so one width is one binary for any count of features.
        later = -1
        if i < len(TILES) - 1:
            programs = TILES[i].features * shape.ranks * tl.cdiv(shape.size, TILES[i].bags)
            later = program - programs * TILES[i].slices
        if (program >= 0) & (later < 0):
            own = program // TILES[i].slices
            first = program % TILES[i].slices * TILES[i].block_d
            table, bags = find_bags(metadata, shape, first_entry, own, TILES[i].bags, VECTOR)
            if TILES[i].tail:
                tail = TILES[i].block_d // 2 + _columns(TILES[i].tail, TILES[i].chunk)
                columns = Columns(first, _columns(TILES[i].block_d // 2, TILES[i].chunk), tail)
            else:
                columns = Columns(first, first + _columns(TILES[i].block_d, TILES[i].chunk), None)
            BODY(job, table, bags, columns, tile_at(TILES, i))
        program = later
        first_entry += TILES[i].features


@triton.jit(
    do_not_specialize=["size", "ranks", "first_program", "entries", "first_entry", "out_width", "line_width"],
    do_not_specialize_on_alignment=["indices", "sample_weights"],
)
def pool_bags(
    weights: tl.tensor,
    lines: tl.tensor,
    line_ids: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    out: tl.tensor,
    faults: tl.tensor,
    alarm: tl.tensor,
    metadata: tl.tensor,
    variable_batch: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    first_program: tl.tensor,
    entries: tl.tensor,
    first_entry: tl.tensor,
    out_width: tl.tensor,
    line_width: tl.tensor,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    KEY: tl.constexpr,
    AFTER_SORT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """AFTER_SORT says that the kernel before this one is a sort's, which makes nothing that is read here.

    Under PDL the two then run side by side. Waiting at the end keeps the next kernel behind both.
    """
    if USE_PDL and AFTER_SORT:
        gdc_launch_dependents()
    else:
        pdl_wait(USE_PDL)
    rows = Rows(weights, lines, line_ids, assume_multiple(line_width, VECTOR))
    _on_own_bags(
        _pool,
        PoolJob(rows, indices, offsets, sample_weights, out, faults, alarm, KEY),  # a variable can't hold a constexpr
        Metadata(metadata, entries),
        BatchShape(variable_batch, size, ranks, out_width),
        program_id(first_program),
        first_entry,
        TILES,
        VECTOR,
    )
    if USE_PDL and AFTER_SORT:
        if tl.program_id(0) == 0:
            gdc_wait()


@triton.jit(do_not_specialize=["size", "ranks", "first_program", "entries", "first_entry", "out_width", "line_width"])
def dot_bags(
    weights: tl.tensor,
    lines: tl.tensor,
    line_ids: tl.tensor,
    keys: tl.tensor,
    offsets: tl.tensor,
    gradient: tl.tensor,
    dots: tl.tensor,
    limit: tl.tensor,
    metadata: tl.tensor,
    variable_batch: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    first_program: tl.tensor,
    entries: tl.tensor,
    first_entry: tl.tensor,
    out_width: tl.tensor,
    line_width: tl.tensor,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    rows = Rows(weights, lines, line_ids, assume_multiple(line_width, VECTOR))
    shape = BatchShape(variable_batch, size, ranks, out_width)
    job = DotJob(rows, keys, offsets, gradient, dots, limit)
    _on_own_bags(_dot, job, Metadata(metadata, entries), shape, program_id(first_program), first_entry, TILES, VECTOR)


@triton.jit(do_not_specialize=["lookups", "entries", "tables", "no_key"])
def copy_rows(
    weights: tl.tensor,
    lines: tl.tensor,
    line_ids: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    metadata: tl.tensor,
    lookups: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    ON_HOST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program copies ROWS rows. Unpooled tables have one width, so in one storage a key alone locates a row."""
    pdl_wait(USE_PDL)
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    key = tl.load(keys + at, at < lookups, no_key)
    own = at < lookups
    start = key.to(tl.int64) * WIDTH
    if ON_HOST is not None:  # the other storage has a launch of its own
        table = tables_of(Metadata(metadata, entries), tables, key, VECTOR)
        start = row_start(table, key)
        own &= (table.location > 0) == ON_HOST
    mask = own & (column < WIDTH)
    line = load_line_ids(line_ids, at, own)
    rows = load_rows(weights, start + column, mask & (key < no_key), lines, line, column, WIDTH, "")
    tl.store(out + at.to(tl.int64) * WIDTH + column, rows.to(tl.float32), mask)
