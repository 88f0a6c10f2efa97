"""Device code that finds an expert's rows in `sizes`, and its matrix in memory.

Every program does so for itself, which saves a launch. It holds all the sizes in one vector, with a lane for each
expert and at least one to spare. `FLAGS` is a `launch.portable.Flags`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.kernels.common import assume_multiple, remap_xcd, tile_position


class Groups(NamedTuple):
    """Each vector has a lane for each group of rows."""

    starts: tl.tensor
    counts: tl.tensor
    tiles: tl.tensor
    tile_ends: tl.tensor
    all_tiles: tl.tensor  # a scalar


class Place(NamedTuple):
    """Where a program's tile lies."""

    group: tl.tensor  # an expert, or one more than the last for the rows past the last group
    start: tl.tensor  # the group's first row, in 64 bits
    count: tl.tensor  # its rows
    tile_m: tl.tensor
    tile_n: tl.tensor


@triton.jit
def row_bounds(sizes: tl.tensor, lanes: tl.tensor, tokens: tl.tensor, FLAGS: tl.constexpr) -> tl.tuple:
    """Each lane's first row and count of rows. Whatever `sizes` holds, all of them lie within `tokens`.

    The lane after the last expert's gets the rows past the last group, and later lanes get none.
    """
    counts = tl.load(sizes + lanes.to(tl.int64) * FLAGS.sizes_stride, lanes < FLAGS.experts, other=0).to(tl.int64)
    counts = tl.where(lanes < FLAGS.experts, tl.minimum(tl.maximum(counts, 0), tokens), tokens)
    ends = tl.cumsum(counts, 0)
    starts = tl.minimum(ends - counts, tokens).to(tl.int32)
    return starts, tl.minimum(ends, tokens).to(tl.int32) - starts


@triton.jit
def pick(values: tl.tensor, lanes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """`values[lane]`, or 0 if there is no such lane."""
    return tl.sum(tl.where(lanes == lane, values, 0), 0)


@triton.jit
def count_tiles(
    sizes: tl.tensor,
    tokens: tl.tensor,
    tiles_n: tl.tensor,
    BLOCK_M: tl.constexpr,
    FLAGS: tl.constexpr,
    WITH_REST: tl.constexpr = True,
) -> Groups:
    """Cut each group into tiles of BLOCK_M rows, `tiles_n` across. WITH_REST counts the rows past the last group."""
    lanes = tl.arange(0, FLAGS.lanes)
    starts, counts = row_bounds(sizes, lanes, tokens, FLAGS)
    if not WITH_REST:
        counts = tl.where(lanes < FLAGS.experts, counts, 0)
    tiles = tl.cdiv(counts, BLOCK_M) * tiles_n
    return Groups(starts, counts, tiles, tl.cumsum(tiles, 0), tl.sum(tiles, 0))


@triton.jit
def find_tile(groups: Groups, tiles_n: tl.tensor, BLOCK_M: tl.constexpr, NUM_XCDS: tl.constexpr) -> Place:
    """This program's tile. Its number must be under `groups.all_tiles`."""
    lanes = tl.arange(0, groups.starts.shape[0])
    tile = remap_xcd(tl.program_id(0), groups.all_tiles, NUM_XCDS)
    group = tl.sum((groups.tile_ends <= tile).to(tl.int32), 0)
    start = pick(groups.starts, lanes, group).to(tl.int64)
    count = pick(groups.counts, lanes, group)
    tile_in_group = tile - pick(groups.tile_ends - groups.tiles, lanes, group)
    tile_m, tile_n = tile_position(tile_in_group, tl.cdiv(count, BLOCK_M), tiles_n)
    return Place(group, start, count, tile_m, tile_n)


@triton.jit
def find_matrix(
    base: tl.tensor,
    addresses: tl.tensor,
    expert: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FLAGS: tl.constexpr,
) -> tl.tuple:
    """A pointer to an expert's matrix, and the matrix's row and column strides.

    Stacked matrices lie `expert_stride` apart from `base` on, and have no `addresses`. For separate ones, `addresses`
    holds each one's address, and after those each one's two strides if they differ.
    """
    if addresses is None:
        start = base + expert.to(tl.int64) * assume_multiple(expert_stride, FLAGS.expert_divisor)
    else:
        start = tl.load(addresses + expert).to(base.dtype)
        if FLAGS.aligned:
            start = tl.multiple_of(start, 16)
    if FLAGS.mixed:
        row_stride = tl.load(addresses + FLAGS.experts + 2 * expert)
        column_stride = tl.load(addresses + FLAGS.experts + 2 * expert + 1)
    return start, assume_multiple(row_stride, FLAGS.row_divisor), assume_multiple(column_stride, FLAGS.column_divisor)
