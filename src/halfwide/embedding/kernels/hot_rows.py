"""Updating the hot rows, from the partial sums that `update_blocks` left. Read `update.py` first.

A hot row's segment begins in one sorted block b and goes on through the next n, so its gradient is

    g = partials[b, 1] + partials[b + 1, 0] + ... + partials[b + n, 0]

`update_hot_rows` adds those in a fixed order, and applies the optimizer once. One program looks at a few blocks, and
takes each hot row that begins in one of them. Most find none, and end at once.

A row with 100,000 lookups has some thousand partial sums, which one program would be slow to add. So in a large batch
`reduce_superblocks` runs first, as a second-level reduction. A *superblock* is `FLAGS.superblock` aligned blocks, and
has a program. If one segment runs through all of it, the program leaves the total of its blocks' sums in the first
block's place, and `update_hot_rows` reads only that one.
"""

import triton
import triton.language as tl

from halfwide.embedding.kernels.axes import ROW_AXIS, UNROLL_AXIS
from halfwide.embedding.kernels.common import load_line_ids, pdl_wait, tile_at
from halfwide.embedding.kernels.metadata import Metadata, Table, table_of
from halfwide.embedding.kernels.optimizers import Settings, make_step
from halfwide.embedding.kernels.rows import State, Tile, apply_optimizer, fits, in_row, load_state, make_axes, make_tile
from halfwide.kernels.workarounds import widened


@triton.jit(do_not_specialize=["lookups", "block_size", "entries", "tables", "no_key"])
def reduce_superblocks(
    keys: tl.tensor,
    partials: tl.tensor,
    metadata: tl.tensor,
    halt: tl.tensor,
    lookups: tl.tensor,
    block_size: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    COLUMNS: tl.constexpr,
    FLAGS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    if halt is not None:
        if tl.load(halt) != 0:
            return
    first_block = (tl.program_id(0) + 1) * FLAGS.superblock  # no segment can begin before superblock 0
    # A segment that holds this lookup cuts the last block's first edge. One that also holds the lookup before the
    # superblock cuts all its edges.
    last = (first_block + FLAGS.superblock - 1) * block_size + FLAGS.reach
    key = tl.load(keys + last, last < lookups, no_key)
    if (key < no_key) & (key == tl.load(keys + first_block * block_size - 1)):
        width = table_of(Metadata(metadata, entries), tables, key, FLAGS.vector).width
        sums = partials + 2 * first_block.to(tl.int64) * FLAGS.partial_stride
        block = tl.arange(0, FLAGS.superblock)[:, None].to(tl.int64)
        for done in range(0, width, COLUMNS):
            column = done + tl.arange(0, COLUMNS)[None, :]
            parts = tl.load(sums + 2 * block * FLAGS.partial_stride + column, column < width, 0.0)
            tl.store(sums + column, tl.sum(parts, 0, keep_dims=True), column < width)


@triton.jit
def _count_later_blocks(
    keys: tl.tensor, key: tl.tensor, block: tl.tensor, lookups: tl.tensor, block_size: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    """How many blocks after `block` the segment of `key` goes on in.

    A galloping search, 64 blocks at a time: the stride grows until it passes the segment's end, and then shrinks.
    """
    count = 0
    stride = 1
    last_block = (lookups - 1 - REACH) // block_size
    while stride > 0:
        later = block + count + stride * (1 + tl.arange(0, 64))
        found = tl.sum((tl.load(keys + later * block_size + REACH, later <= last_block, -1) == key).to(tl.int32))
        count += found * stride
        stride = tl.where(found == 64, stride * 64, stride // 64)
    return count


@triton.jit
def _sum_partials(
    partials: tl.tensor, tile: Tile, block: tl.tensor, later_blocks: tl.tensor, TILE: tl.constexpr, FLAGS: tl.constexpr
) -> tl.tensor:
    """The gradient of a hot row that begins in `block`. The tile's rows share out the partial sums.

    Those are, in order: one for each block up to the next superblock, one for each whole superblock, and one for each
    block that is left.
    """
    axes = tile.axes
    g = tl.zeros(tile.offsets.shape, tl.float32)
    leading = FLAGS.superblock - block % FLAGS.superblock
    superblocks = tl.maximum(later_blocks + 1 - leading, 0) // FLAGS.superblock
    parts = later_blocks + 1 - superblocks * (FLAGS.superblock - 1)
    for done in range(0, parts, TILE.rows * TILE.unroll):
        part = done + axes.unroll * TILE.rows + axes.row
        at = block + part + tl.minimum(tl.maximum(part - leading, 0), superblocks) * (FLAGS.superblock - 1)
        pointers = partials + (2 * at + (part == 0).to(tl.int32)).to(tl.int64) * FLAGS.partial_stride + axes.column
        sums = widened(tl.load(pointers, (part < parts) & in_row(axes, tile.width), 0.0))
        g += tl.sum(sums, UNROLL_AXIS, keep_dims=True)
    return tl.broadcast_to(tl.sum(g, ROW_AXIS, keep_dims=True), g.shape)


@triton.jit
def _one_row_tile(table: Table, key: tl.tensor, line_ids: tl.tensor, at: tl.tensor, TILE: tl.constexpr) -> Tile:
    """A tile in whose first row is the table's row of sorted lookup `at`."""
    axes = make_axes(TILE)
    zeros = tl.zeros_like(axes.row)
    live = axes.row == 0
    return make_tile(table, key + zeros, live, load_line_ids(line_ids, at + zeros, live), axes)


@triton.jit(do_not_specialize=["lookups", "block_size", "entries", "tables", "no_key"])
def update_hot_rows(
    weights: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    lines: tl.tensor,
    dirty: tl.tensor,
    line_ids: tl.tensor,
    keys: tl.tensor,
    partials: tl.tensor,
    metadata: tl.tensor,
    learning_rate: tl.tensor,
    steps: tl.tensor,
    this_step: tl.tensor,
    seed: tl.tensor,
    halt: tl.tensor,
    settings: Settings,
    lookups: tl.tensor,
    block_size: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    TILES: tl.constexpr,
    BLOCKS: tl.constexpr,
    FLAGS: tl.constexpr,
    OPTIMIZER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Update each hot row that begins in one of this program's BLOCKS blocks. Program 0 also counts the step."""
    pdl_wait(USE_PDL)
    if halt is not None:
        if tl.load(halt) != 0:
            return
    step = None
    if steps is not None:
        step = make_step(settings, learning_rate, tl.load(this_step), seed)
        tl.store(steps, step.number, tl.program_id(0) == 0)
    state = State(weights, first_moment, second_moment, lines, dirty)
    # A hot row begins in a block if the block's last key goes on out of the edge's reach, and is not the key before it.
    blocks = tl.arange(0, BLOCKS)
    first = (tl.program_id(0) * BLOCKS + blocks) * block_size
    may_be_cut = first + block_size + FLAGS.reach < lookups
    after = tl.load(keys + first + block_size + FLAGS.reach, may_be_cut, no_key)
    last = tl.load(keys + first + block_size - 1, may_be_cut, -1)
    before = tl.load(keys + first - 1, may_be_cut & (first > 0), -1)
    begins = ((after < no_key) & (after == last) & (after != before)).to(tl.int32)
    begun = tl.cumsum(begins)
    for hot_row in range(0, tl.sum(begins)):
        block = tl.program_id(0) * BLOCKS + tl.sum((begun <= hot_row).to(tl.int32))
        key = tl.load(keys + (block + 1) * block_size)
        table = table_of(Metadata(metadata, entries), tables, key, FLAGS.vector)
        later_blocks = _count_later_blocks(keys, key, block, lookups, block_size, FLAGS.reach)
        for i in tl.static_range(len(TILES)):
            if fits(table, TILES[i].block_d, FLAGS.on_host):
                tile = _one_row_tile(table, key, line_ids, (block + 1) * block_size, tile_at(TILES, i))
                old = load_state(state, tile, FLAGS)
                g = _sum_partials(partials, tile, block, later_blocks, tile_at(TILES, i), FLAGS)
                apply_optimizer(state, tile, old, g, step, FLAGS, OPTIMIZER)
