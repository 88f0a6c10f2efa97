"""A tile of table rows in registers: loading it with its moments, applying an optimizer, and storing it.

Every tensor here has the axes lanes, rows, unroll, chunks and vector, with size 1 where it doesn't vary. A row of the
table is spread over lanes, chunks and vector, and `unroll` counts the gradients of one row that are in flight. Threads
lie along lanes and then rows, and the rest stays in registers: `axes.py` puts the axes in the order that gives this.
A value that belongs to a row, such as its key, is repeated for each of the row's lanes. All tensors then share one
layout, and nothing is shuffled or loaded twice.

FLAGS is a `launch.update.KernelFlags`, and TILE a `configs.update.RowTile`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.host import settings as cache
from halfwide.embedding.kernels.axes import CHUNK_AXIS, LANE_AXIS, ROW_AXIS, UNROLL_AXIS, VECTOR_AXIS, along
from halfwide.embedding.kernels.common import load_rows, mix, modifier_for
from halfwide.embedding.kernels.metadata import Table, row_start
from halfwide.embedding.kernels.optimizers import Step
from halfwide.embedding.kernels.rounding import round_stochastically

MARKS = tl.constexpr(cache.MARKS)


class State(NamedTuple):
    """What an update writes: the tables on the device, or those in host memory with their cache."""

    weights: tl.tensor
    first_moment: tl.tensor | None
    second_moment: tl.tensor | None
    lines: tl.tensor | None
    dirty: tl.tensor | None


class Axes(NamedTuple):
    """Each element's index within the tile."""

    row: tl.tensor
    unroll: tl.tensor
    column: tl.tensor
    vector_start: tl.tensor  # the column of the first element of its vector
    in_chunk: tl.tensor  # the column, counted from its chunk's first
    is_first_lane: tl.tensor  # of its row; that lane stores what a row has only one of
    is_used: tl.tensor  # its chunk starts within the widest row; in each register this is a constant


class Tile(NamedTuple):
    """The rows of a table that a tile holds."""

    axes: Axes
    key: tl.tensor
    live: tl.tensor  # for each row
    offsets: tl.tensor  # of the elements, in the table's storage
    mask: tl.tensor  # for each element
    line: tl.tensor  # the row's cache line, or -1
    width: tl.tensor


@triton.jit
def make_axes(TILE: tl.constexpr) -> Axes:
    lane = along(tl.arange(0, TILE.lanes), LANE_AXIS, 5)
    row = along(tl.arange(0, TILE.rows), ROW_AXIS, 5) + tl.zeros_like(lane)
    chunk = along(tl.arange(0, TILE.block_d // (TILE.lanes * TILE.vector)), CHUNK_AXIS, 5)
    vector_start = (chunk * TILE.lanes + lane) * TILE.vector
    element = along(tl.arange(0, TILE.vector), VECTOR_AXIS, 5)
    unroll = along(tl.arange(0, TILE.unroll), UNROLL_AXIS, 5)
    in_chunk = lane * TILE.vector + element
    return Axes(row, unroll, vector_start + element, vector_start, in_chunk, lane == 0, chunk < TILE.chunks)


@triton.jit
def in_row(axes: Axes, width: tl.tensor) -> tl.tensor:
    """A tile's sizes are powers of two. The compiler sees that the unused chunks are masked, and drops their work."""
    return axes.is_used & (axes.column < width)


@triton.jit
def fits(table: Table, BLOCK_D: tl.constexpr, ON_HOST: tl.constexpr) -> tl.tensor:
    """Whether a table is for this tile and this launch. ON_HOST is None if all tables are in one storage."""
    fitting = (table.width <= BLOCK_D) & (table.width > BLOCK_D // 2)
    if ON_HOST is not None:
        fitting &= (table.location > 0) == ON_HOST
    return fitting


@triton.jit
def make_tile(table: Table, key: tl.tensor, live: tl.tensor, line: tl.tensor, axes: Axes) -> Tile:
    offsets = row_start(table, key) + axes.column
    return Tile(axes, key, live, offsets, live & in_row(axes, table.width), line, table.width)


@triton.jit
def _load_moment(moment: tl.tensor, tile: Tile, BY_ROW: tl.constexpr) -> tl.tensor:
    if moment is None:
        value = 0.0
    elif BY_ROW:
        value = tl.load(moment + tile.key, tile.live, 0.0)
    else:
        value = tl.load(moment + tile.offsets, tile.mask, 0.0)
    return value


@triton.jit
def load_state(state: State, tile: Tile, FLAGS: tl.constexpr) -> tl.tuple:
    """The rows' weights and their two moments. A row is used once, so it should not push the gradient out of L2."""
    column = tile.axes.column
    w = load_rows(
        state.weights, tile.offsets, tile.mask, state.lines, tile.line, column, FLAGS.line_width, "evict_first"
    )
    m = _load_moment(state.first_moment, tile, FLAGS.first_by_row)
    return w, m, _load_moment(state.second_moment, tile, FLAGS.second_by_row)


@triton.jit
def _split_columns(axes: Axes) -> tl.tuple:
    """Each column as column // 8 and column % 8, of which the rounding noise has a hash each.

    The first is the same throughout a vector, and the second in every chunk. With short vectors the compiler misses
    that, and keeps a register for each element's hashes, which spills.
    """
    if axes.column.shape[VECTOR_AXIS] < 8:
        octet, place = axes.vector_start >> 3, axes.in_chunk & 7
    else:
        octet, place = axes.column >> 3, axes.column & 7
    return octet, place


@triton.jit
def _store_rows(
    pointers: tl.tensor, mask: tl.tensor, w: tl.tensor, tile: Tile, step: Step, FLAGS: tl.constexpr
) -> None:
    if FLAGS.stochastic and pointers.dtype.element_ty != tl.float32:
        octet, place = _split_columns(tile.axes)
        w = round_stochastically(w, tile.key, octet, place, step.salt, pointers.dtype.element_ty)
    tl.store(pointers, w, mask, cache_modifier=modifier_for("evict_first", "store"), eviction_policy="evict_first")


@triton.jit
def _store_moment(
    moment: tl.tensor, tile: Tile, value: tl.tensor, step: Step, NUMBER: tl.constexpr, BY_ROW: tl.constexpr
) -> None:
    """A BF16 moment always rounds stochastically: to nearest, it would drop every change of under 1 part in 512.

    Its NUMBER, 1 or 2, keeps its noise apart from that of the weights and of the other moment.
    """
    if moment is not None:
        if moment.dtype.element_ty != tl.float32:
            octet, place = (tl.zeros_like(tile.key), tl.zeros_like(tile.key)) if BY_ROW else _split_columns(tile.axes)
            value = round_stochastically(value, tile.key, octet, place, mix(step.salt + NUMBER), tl.bfloat16)
        if BY_ROW:
            tl.store(moment + tile.key, value, tile.live & tile.axes.is_first_lane)
        else:
            tl.store(moment + tile.offsets, value, tile.mask)


@triton.jit
def apply_optimizer(
    state: State, tile: Tile, old: tl.tuple, g: tl.tensor, step: Step, FLAGS: tl.constexpr, OPTIMIZER: tl.constexpr
) -> None:
    """Update the rows that `load_state` gave as `old` from their summed gradient `g`, and store them where they lie."""
    w, m, v = old
    w, m, v = OPTIMIZER(
        w.to(tl.float32), g, tl.cast(m, tl.float32), tl.cast(v, tl.float32), 1 / tile.width.to(tl.float32), step
    )
    _store_rows(state.weights + tile.offsets, tile.mask & (tile.line < 0), w, tile, step, FLAGS)
    if state.lines is not None:
        pointers = state.lines + tile.line.to(tl.int64) * FLAGS.line_width + tile.axes.column
        _store_rows(pointers, tile.mask & (tile.line >= 0), w, tile, step, FLAGS)
        dirty = state.dirty + tile.line
        tl.store(dirty, (step.number & MARKS - 1) + 1, tile.live & tile.axes.is_first_lane & (tile.line >= 0))
    _store_moment(state.first_moment, tile, m, step, 1, FLAGS.first_by_row)
    _store_moment(state.second_moment, tile, v, step, 2, FLAGS.second_by_row)
