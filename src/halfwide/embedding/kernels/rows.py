"""A tile of table rows in registers: loading it, applying an optimizer, and storing it.

Every tensor here is [lanes, rows, depth, chunks, vector], with 1 where it doesn't vary. Triton deals threads along the
first two axes and keeps the rest in registers. A value that belongs to a row, such as its key, is repeated for each of
the row's lanes: all tensors then share one layout, and nothing is shuffled or loaded twice to get from one to another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import Directory, Table, table_at, unsigned
from halfwide.embedding.kernels.optimizers import Settings, Step


class State(NamedTuple):
    weights: tl.tensor
    first: tl.tensor | None
    second: tl.tensor | None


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
def fits(table: Table, BLOCK: tl.constexpr) -> tl.tensor:
    return (table.width <= BLOCK) & (table.width > BLOCK // 2)


@triton.jit
def make_tile(table: Table, key: tl.tensor, live: tl.tensor, axes: Axes) -> Tile:
    starts = table.base + unsigned(key - table.first_key.to(key.dtype)) * unsigned(table.width)
    return Tile(key, live, starts + axes.column, live & (axes.column < table.width))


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
def load_state(state: State, tile: Tile, RULE: tl.constexpr) -> tl.tuple:
    # A row is used once, and should not push the gradient out of L2.
    w = tl.load(state.weights + tile.places, tile.inside, 0.0, eviction_policy="evict_first")
    return w, _load_moment(state.first, tile, RULE.first_by_row), _load_moment(state.second, tile, RULE.second_by_row)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    word = word.to(tl.uint32)
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.jit
def make_step(settings: Settings, learning_rate: tl.tensor, number: tl.tensor, seed: tl.tensor) -> Step:
    whole = tl.load(seed)
    return Step(settings, tl.load(learning_rate), number, _mix(_mix(whole ^ whole >> 32) + number.to(tl.uint32)))


@triton.jit
def _rounded_at_random(
    rows: tl.tensor, key: tl.tensor, column: tl.tensor, salt: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Round up with a chance equal to the fraction that is dropped. The result converts to DTYPE exactly.

    Each step keeps the noise uniform. A row costs one hash, eight columns a square, and an element a multiplication.
    """
    start = _mix(key.to(tl.uint32) ^ salt)
    word = start + (column >> 3).to(tl.uint32) * 0x9E3779B1
    noise = word * (2 * word + 1) * (_mix(column & 7 | 8) | 1)
    if tl.float16 == DTYPE:  # scaled so that FP16's subnormals are FP32's, and lose 13 bits like all other values
        words = (rows * 2.0**-112).to(tl.uint32, bitcast=True) + (noise >> 19)
        result = (words & 0xFFFFE000).to(tl.float32, bitcast=True) * 2.0**112
    else:
        result = ((rows.to(tl.uint32, bitcast=True) + (noise >> 16)) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return tl.where(rows == rows, result, rows)  # noise could carry a NaN's bits into its sign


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
    if RULE.stochastic:
        w = _rounded_at_random(w, tile.key, axes.column, step.salt, state.weights.dtype.element_ty)
    tl.store(state.weights + tile.places, w, tile.inside, eviction_policy="evict_first")
    _store_moment(state.first, tile, axes, m, RULE.first_by_row)
    _store_moment(state.second, tile, axes, v, RULE.second_by_row)
