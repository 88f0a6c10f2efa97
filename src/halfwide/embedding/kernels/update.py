"""The fused backward pass: sum each looked-up row's gradient in a fixed order, and apply the optimizer to it once.

    g[row, :] = sum over the lookups i of that row of scales[i] * gradient[sources[i] : sources[i] + width]
    weights[row, :], moments = OPTIMIZER(weights[row, :], g[row, :], moments)

The lookups come sorted by key, so those of one row are neighbours: a *segment*. They are cut into *sorted blocks* of
nearly equal size, and one program takes one block. So a hot row costs no program more than cold ones do, and no atomics
are needed. A program lists its block's segments, and then goes through them a tile at a time. Short segments go many
to a tile, and a long one has the whole tile to itself.

An edge between blocks moves forward by up to `reach` lookups so as not to cut a segment. An ordinary row therefore
lies in one block, whose program updates it. A *hot row* is one whose segment is cut all the same. For it, each block
only leaves a partial sum in `partials`, which is FP32 [blocks, 2, width], and `hot_rows.py` does the rest:

    sorted keys       | a a b c H H | H H H H H H | H H H d e e |
    updated here        a, b, c                     d, e
    partials[:, 0]                    sum of 6 H    sum of 3 H      of a segment that began in an earlier block
    partials[:, 1]      sum of 2 H                                  of one that begins here, and is cut at the end
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.axes import ROW_AXIS, UNROLL_AXIS
from halfwide.embedding.kernels.common import clipped, larger, load_line_ids, pdl_wait, program_id, tile_at, unsigned
from halfwide.embedding.kernels.metadata import Metadata, Table, table_of
from halfwide.embedding.kernels.optimizers import Settings, Step, make_step
from halfwide.embedding.kernels.rows import Axes, State, apply_optimizer, fits, in_row, load_state, make_axes, make_tile

SHORT = tl.constexpr(8)  # lookups in a segment that still shares a tile, which takes as long as its longest segment
# A segment is packed in a word as start | length << BITS | cuts << 2 * BITS. Its start counts from the block's.
# A word of 0 is no segment.
BITS = tl.constexpr(10)
MASK = tl.constexpr(2**10 - 1)
GOES_ON = tl.constexpr(2)  # the bit of `cuts` for a segment that goes on in the next block. Bit 0: it began earlier.


class Block(NamedTuple):
    """A program's sorted block. The first four point at its first lookup."""

    keys: tl.tensor
    line_ids: tl.tensor | None
    sources: tl.tensor  # in units of FLAGS.vector, which shows the compiler that they are aligned
    scales: tl.tensor | None
    gradient: tl.tensor
    max_gradient: tl.tensor | None
    partials: tl.tensor  # this block's two


class Segments(NamedTuple):
    """One table's segments in a block, as `_list_segments` leaves them."""

    packed: tl.tensor
    short: tl.tensor  # how many are short; they come first
    count: tl.tensor


@triton.jit
def _block_edge(keys: tl.tensor, nominal: tl.tensor, lookups: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    """An edge moves from `nominal` to the end of the segment that it falls in, if that is within REACH."""
    at = nominal + tl.arange(0, 32)  # more than REACH
    last = tl.load(keys + nominal - 1, (nominal > 0) & (nominal < lookups), -1)
    rest = tl.sum((tl.load(keys + at, (at < lookups) & (at <= nominal + REACH), -2) == last).to(tl.int32))
    return tl.minimum(nominal + tl.where(rest > REACH, 0, rest), lookups)


@triton.jit
def _list_segments(
    keys: tl.tensor,
    packed: tl.tensor,
    table: Table,
    first: tl.tensor,
    size: tl.tensor,
    lookups: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Write a table's segments in this block to `packed`: single lookups, then other short ones, then long or cut ones.

    Returns them, and how many lookups they hold.
    """
    lane = tl.arange(0, BLOCK)
    at = first + lane
    inside = lane < size
    key = tl.load(keys + at, inside, -1)
    same_as_previous = key == tl.load(keys + at - 1, inside & (at > 0), -1)
    same_as_next = key == tl.load(keys + at + 1, inside & (at + 1 < lookups), -1)
    in_table = (key >= table.first_key) & (key < table.first_key + table.rows)
    # -1 is the start of a segment that began in an earlier block.
    start = tl.associative_scan(tl.where(same_as_previous, -1, lane), 0, larger)
    length = lane + 1 - tl.maximum(start, 0)
    is_last = in_table & (~same_as_next | (lane == size - 1))  # a segment's last lookup is the one that lists it
    # Kind 0 is a single lookup, 1 is another short segment, and 2 is a long or a cut one.
    kind = tl.where((start < 0) | same_as_next | (length > SHORT), 2, tl.where(length > 1, 1, 0))
    # One scan counts all three kinds, each in its own BITS bits.
    one = tl.where(is_last, tl.full((BLOCK,), 1, tl.int32) << kind * BITS, 0)
    totals = tl.sum(one)
    singles = totals & MASK
    short = (totals & MASK) + (totals >> BITS & MASK)
    place = ((tl.cumsum(one) - one) >> kind * BITS) & MASK
    place += tl.where(kind == 2, short, tl.where(kind == 1, singles, 0))
    cuts = (start < 0).to(tl.int32) + GOES_ON * same_as_next.to(tl.int32)
    tl.store(packed + place, tl.maximum(start, 0) | length << BITS | cuts << 2 * BITS, is_last)
    return Segments(packed, short, short + (totals >> 2 * BITS)), tl.sum(in_table.to(tl.int32))


@triton.jit
def _load_gradient(
    block: Block, table: Table, source: tl.tensor, live: tl.tensor, axes: Axes, VECTOR: tl.constexpr
) -> tl.tensor:
    return tl.load(block.gradient + unsigned(source) * VECTOR + axes.column, live & in_row(axes, table.width), 0.0)


@triton.jit
def _weighted_sum(block: Block, rows: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    rows = clipped(rows, block.max_gradient)
    if block.scales is not None:
        rows *= tl.load(block.scales + at, live, 0.0)
    return tl.sum(rows, UNROLL_AXIS, keep_dims=True)


@triton.jit
def _tile_segments(block: Block, segments: Segments, tile_id: tl.tensor, row: tl.tensor) -> tl.tuple:
    """For each row of a tile: its packed segment, its key, its cache line, and the source of its first lookup.

    The first tiles have a short segment in each row. Each later tile has one long segment in all its rows.
    """
    long_id = tile_id - tl.cdiv(segments.short, row.shape[ROW_AXIS])
    at = tl.where(long_id < 0, tile_id * row.shape[ROW_AXIS] + row, segments.short + long_id)
    segment = tl.load(segments.packed + at, at < tl.where(long_id < 0, segments.short, segments.count), 0)
    skipped = tl.where(long_id < 0, 0, row)
    source = tl.load(block.sources + (segment & MASK) + skipped, skipped < (segment >> BITS & MASK), 0)
    key = tl.load(block.keys + (segment & MASK))
    return segment, key, load_line_ids(block.line_ids, segment & MASK, segment > 0), source


@triton.jit
def _update_segments(
    state: State,
    block: Block,
    step: Step,
    table: Table,
    segments: Segments,
    TILE: tl.constexpr,
    FLAGS: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    axes = make_axes(TILE)
    short_tiles = tl.cdiv(segments.short, TILE.rows)
    segment, key, line, source = _tile_segments(block, segments, 0, axes.row)
    for tile_id in range(0, short_tiles + segments.count - segments.short):
        # Row r of the tile sums a long segment's lookups r, r + rows, r + 2 * rows and so on.
        is_long = tile_id >= short_tiles
        skipped, stride = tl.where(is_long, axes.row, 0), tl.where(is_long, TILE.rows, 1)
        start, length = (segment & MASK) + skipped, (segment >> BITS & MASK) - skipped
        # The table's row is loaded and updated only for a segment that is not cut, and by one row of the tile.
        tile = make_tile(table, key, (segment > 0) & (segment >> 2 * BITS == 0) & (skipped == 0), line, axes)
        old = load_state(state, tile, FLAGS)
        rows = _load_gradient(block, table, source, length > 0, axes, FLAGS.vector)
        # Cuts and length are the high bits, so the largest word has the tile's longest length, and its cuts.
        largest = tl.max(segment)
        longest, cuts = largest >> BITS & MASK, largest >> 2 * BITS
        # The next tile's dependent small loads hide behind these. The barrier keeps them all ahead of their uses.
        segment, key, line, source = _tile_segments(block, segments, tile_id + 1, axes.row)
        tl.debug_barrier()
        g = _weighted_sum(block, rows, start, length > 0)
        if longest > stride:  # the lookups after each row's first, `unroll` at a time
            at = (1 + axes.unroll) * stride
            sources = tl.load(block.sources + start + at, at < length, 0)
            for _ in range(0, longest - stride, stride * TILE.unroll):
                more = _load_gradient(block, table, sources, at < length, axes, FLAGS.vector)
                later = at + stride * TILE.unroll
                sources = tl.load(block.sources + start + later, later < length, 0)
                tl.debug_barrier()
                g += _weighted_sum(block, more, start + at, at < length)
                at += stride * TILE.unroll
        if is_long:
            g = tl.broadcast_to(tl.sum(g, ROW_AXIS, keep_dims=True), g.shape)
        if cuts == 0:
            apply_optimizer(state, tile, old, g, step, FLAGS, OPTIMIZER)
        else:  # a hot row
            slot = 1 - cuts % 2  # 0 if the segment began in an earlier block, and else 1
            pointers = block.partials + (slot + axes.row) * FLAGS.partial_stride + axes.column
            tl.store(pointers, g, (axes.row == 0) & in_row(axes, table.width))


@triton.jit(do_not_specialize=["lookups", "first_program", "block_size", "entries", "tables", "no_key"])
def update_blocks(
    weights: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    lines: tl.tensor,
    dirty: tl.tensor,
    line_ids: tl.tensor,
    gradient: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_scales: tl.tensor,
    packed_segments: tl.tensor,
    partials: tl.tensor,
    metadata: tl.tensor,
    learning_rate: tl.tensor,
    steps: tl.tensor,
    this_step: tl.tensor,
    seed: tl.tensor,
    halt: tl.tensor,
    settings: Settings,
    max_gradient: tl.tensor,
    lookups: tl.tensor,
    first_program: tl.tensor,
    block_size: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
    FLAGS: tl.constexpr,
    OPTIMIZER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`keys`, `order`, `sources`, `scales` and `halt` are as in `problem.Lookups`. BLOCK holds `block_size` + reach.

    Without an `order`, the sources are sorted already.
    `sorted_sources`, `sorted_scales` and `packed_segments` are [lookups] of scratch, of which each block has its part.
    """
    pdl_wait(USE_PDL)
    if halt is not None:
        if tl.load(halt) != 0:
            return
    program = program_id(first_program)
    step = None
    if steps is not None:
        step = make_step(settings, learning_rate, tl.load(steps) + 1, seed)
        # `steps` can't change while programs read it. `update_hot_rows` reads this copy, and writes `steps`.
        tl.store(this_step, step.number, program == 0)
    nominal = program * block_size
    at = nominal + tl.arange(0, BLOCK)
    position = at if order is None else tl.load(order + at, at < lookups, 0)
    first = _block_edge(keys, nominal, lookups, FLAGS.reach)
    size = _block_edge(keys, nominal + block_size, lookups, FLAGS.reach) - first
    inside = (at >= first) & (at < first + size)
    # Put the block's sources and scales in sorted order once, so that the main loop has one dependent load fewer.
    tl.store(sorted_sources + at, tl.load(sources + position, inside) // FLAGS.vector, inside)
    own_scales = None
    if scales is not None:
        own_scales = sorted_scales + first
        tl.store(sorted_scales + at, tl.load(scales + position, inside), inside)
    own_line_ids = None
    if line_ids is not None:
        own_line_ids = line_ids + first
    own_partials = partials + program.to(tl.int64) * (2 * FLAGS.partial_stride)
    state = State(weights, first_moment, second_moment, lines, dirty)

    done = 0
    key = tl.load(keys + first, size > 0, no_key)
    while key < no_key:  # once for each table in the block
        table = table_of(Metadata(metadata, entries), tables, key, FLAGS.vector)
        segments, in_table = _list_segments(keys, packed_segments + first + done, table, first, size, lookups, BLOCK)
        tl.debug_barrier()  # lanes now read what other lanes listed
        for i in tl.static_range(len(TILES)):
            if fits(table, TILES[i].block_d, FLAGS.on_host):
                block = Block(
                    keys + first, own_line_ids, sorted_sources + first, own_scales, gradient, max_gradient, own_partials
                )
                _update_segments(state, block, step, table, segments, tile_at(TILES, i), FLAGS, OPTIMIZER)
        done += in_table
        key = tl.load(keys + first + done, done < size, no_key)
