"""A tile of table rows in registers: loading it, applying an optimizer, and storing it.

Every tensor here is [lanes, rows, depth, chunks, vector], with 1 where it doesn't vary. Triton deals threads along the
first two axes and keeps the rest in registers. A value that belongs to a row, such as its key, is repeated for each of
the row's lanes: all tensors then share one layout, and nothing is shuffled or loaded twice to get from one to another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.host import settings as cache
from halfwide.embedding.kernels.common import Directory, Table, load_rows, start_of, table_at
from halfwide.embedding.kernels.optimizers import Settings, Step
from halfwide.embedding.kernels.rounding import at_random, salt_of

MARKS = tl.constexpr(cache.MARKS)


class State(NamedTuple):
    """Of one side: the device, or the host with its cache."""

    weights: tl.tensor
    first: tl.tensor | None
    second: tl.tensor | None
    lines: tl.tensor | None
    dirty: tl.tensor | None


class Axes(NamedTuple):
    row: tl.tensor  # for each lane
    depth: tl.tensor
    column: tl.tensor
    leads: tl.tensor  # a row's first lane


class Tile(NamedTuple):
    key: tl.tensor
    live: tl.tensor
    places: tl.tensor  # offsets of the elements
    inside: tl.tensor
    slot: tl.tensor  # the row's line, or -1


@triton.jit
def make_axes(
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Axes:
    lane = tl.arange(0, LANES)[:, None, None, None, None]
    row = tl.arange(0, ROWS)[None, :, None, None, None] + tl.zeros_like(lane)
    chunk = tl.arange(0, BLOCK // (LANES * VECTOR))[None, None, None, :, None]
    column = (chunk * LANES + lane) * VECTOR + tl.arange(0, VECTOR)[None, None, None, None, :]
    return Axes(row, tl.arange(0, DEPTH)[None, None, :, None, None], column, lane == 0)


@triton.jit
def table_of(directory: Directory, tables: tl.tensor, key: tl.tensor, VECTOR: tl.constexpr) -> Table:
    """The last table that starts at or before a key."""
    first_keys = directory.fields + 3 * directory.entries - tables
    passed, first = tl.zeros((64,), tl.int32), 0
    while first < tables:
        table = first + tl.arange(0, 64)
        passed += ((table < tables) & (tl.load(first_keys + table, table < tables, 0) <= key)).to(tl.int32)
        first += 64
    return table_at(directory, directory.entries - tables + tl.sum(passed) - 1, VECTOR)


@triton.jit
def fits(table: Table, BLOCK: tl.constexpr, ON_HOST: tl.constexpr) -> tl.tensor:
    """ON_HOST is None if all tables are on one side."""
    fitting = (table.width <= BLOCK) & (table.width > BLOCK // 2)
    if ON_HOST is not None:
        fitting &= (table.location > 0) == ON_HOST
    return fitting


@triton.jit
def make_tile(table: Table, key: tl.tensor, live: tl.tensor, slot: tl.tensor, axes: Axes) -> Tile:
    return Tile(key, live, start_of(table, key) + axes.column, live & (axes.column < table.width), slot)


@triton.jit
def _load_moment(moment: tl.tensor, tile: Tile, BY_ROW: tl.constexpr) -> tl.tensor:
    if moment is None:
        value = 0.0
    elif BY_ROW:
        value = tl.load(moment + tile.key, tile.live, 0.0)
    else:
        value = tl.load(moment + tile.places, tile.inside, 0.0)
    return value


@triton.jit
def _store_moment(moment: tl.tensor, tile: Tile, axes: Axes, value: tl.tensor, BY_ROW: tl.constexpr) -> None:
    if BY_ROW:
        tl.store(moment + tile.key, value, tile.live & axes.leads)
    elif moment is not None:
        tl.store(moment + tile.places, value, tile.inside)


@triton.jit
def load_state(state: State, tile: Tile, axes: Axes, RULE: tl.constexpr) -> tl.tuple:
    # A row is used once, and should not push the gradient out of L2.
    w = load_rows(
        state.weights, tile.places, tile.inside, state.lines, tile.slot, axes.column, RULE.line, "evict_first"
    )
    return w, _load_moment(state.first, tile, RULE.first_by_row), _load_moment(state.second, tile, RULE.second_by_row)


@triton.jit
def make_step(settings: Settings, learning_rate: tl.tensor, number: tl.tensor, seed: tl.tensor) -> Step:
    return Step(settings, tl.load(learning_rate), number, salt_of(seed, number))


@triton.jit
def _store_rows(
    places: tl.tensor, inside: tl.tensor, w: tl.tensor, tile: Tile, axes: Axes, step: Step, STOCHASTIC: tl.constexpr
) -> None:
    if STOCHASTIC and places.dtype.element_ty != tl.float32:
        w = at_random(w, tile.key, axes.column, step.salt, places.dtype.element_ty)
    tl.store(places, w, inside, eviction_policy="evict_first")


@triton.jit
def apply(
    state: State,
    table: Table,
    tile: Tile,
    axes: Axes,
    old: tl.tuple,
    g: tl.tensor,
    step: Step,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    w, m, v = OPTIMIZER(old[0].to(tl.float32), g, old[1], old[2], 1 / table.width.to(tl.float32), step)
    _store_rows(state.weights + tile.places, tile.inside & (tile.slot < 0), w, tile, axes, step, RULE.stochastic)
    if state.lines is not None:
        places = state.lines + tile.slot.to(tl.int64) * RULE.line + axes.column
        _store_rows(places, tile.inside & (tile.slot >= 0), w, tile, axes, step, RULE.stochastic)
        tl.store(state.dirty + tile.slot, (step.number & MARKS - 1) + 1, tile.live & axes.leads & (tile.slot >= 0))
    _store_moment(state.first, tile, axes, m, RULE.first_by_row)
    _store_moment(state.second, tile, axes, v, RULE.second_by_row)
