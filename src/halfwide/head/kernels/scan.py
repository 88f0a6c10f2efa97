"""The kernels that read one chunk of a scan's logits, [rows, classes], of which only some tiles were stored.

    update_top   keys[rows, k] of the largest logits before the chunk -> the same with the chunk
    take_listed  the logits of those of its classes that each row lists

`update_top` is for thousands of rows, and gives each one wave. A row's k-th logit so far is its floor for storing the
next chunk, so of n tiles only about k * (1 + ln(n / k)) are ever stored or read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.head.kernels.epilogues import GROUP, MASKED, MIN_ROW_MAX
from halfwide.head.kernels.per_token import INFINITY
from halfwide.head.kernels.search import LOADS, bisect
from halfwide.head.kernels.top import LOW_BITS, NOTHING, key_of
from halfwide.kernels.common import assume_multiple

SPAN = tl.constexpr(64)  # the tiles whose maxima are looked at together


class Top(NamedTuple):
    """A row's k largest logits so far, in any order. An empty place holds -inf, and a place past k holds +inf."""

    logits: tl.tensor
    ids: tl.tensor  # those of empty places are distinct, and negative
    least: tl.tensor


@triton.jit
def _load_top(keys: tl.tensor, k: tl.tensor, PLACES: tl.constexpr) -> Top:
    place = tl.arange(0, PLACES)
    held = tl.load(keys + place, place < k, other=NOTHING)
    rank = (held >> 32).to(tl.int32)
    logits = tl.where(held == NOTHING, MASKED, tl.where(rank < 0, rank ^ LOW_BITS, rank).to(tl.float32, bitcast=True))
    logits = tl.where(place < k, logits, INFINITY)
    return Top(logits, tl.where(held == NOTHING, -1 - place, held.to(tl.int32) ^ LOW_BITS), tl.min(logits))


@triton.jit
def _load_tile(logits: tl.tensor, tile: tl.tensor, tiles: tl.tensor, TILE_N: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tile * TILE_N + tl.arange(0, TILE_N), tile < tiles, other=MASKED)


@triton.jit
def _first_bound(logits: tl.tensor, tiles: tl.tensor, k: tl.tensor, TILE_N: tl.constexpr) -> tl.tensor:
    """A value that k logits reach, from each column's maximum over the tiles. It spares most of the evictions."""
    maxima = tl.full((TILE_N,), MASKED, tl.float32)
    for start in range(0, tiles, LOADS):
        for load in tl.static_range(LOADS):
            maxima = tl.maximum(maxima, _load_tile(logits, start + load, tiles, TILE_N))
    is_logit, largest = maxima >= MIN_ROW_MAX, tl.max(maxima)
    low, _ = bisect(maxima, is_logit.to(tl.int32), k, tl.min(tl.where(is_logit, maxima, largest)), largest)
    return tl.where(tl.sum(is_logit.to(tl.int32)) >= k, low, MIN_ROW_MAX)


@triton.jit
def _admit(
    top: Top, entrants: tl.tensor, largest: tl.tensor, first_id: tl.tensor, bound: tl.tensor, k: tl.tensor
) -> Top:
    """A tile's largest logits evict the least, one by one. Of equals the lowest id enters, and the highest leaves."""
    logits, ids, least = top
    columns, column = tl.arange(0, entrants.shape[0]), 0
    count = tl.sum(((entrants > least) & (entrants >= bound)).to(tl.int32))
    for step in range(tl.minimum(count, k)):
        if step > 0:
            entrants = tl.where(columns == column, MASKED, entrants)
            largest = tl.max(entrants)
        column = tl.min(tl.where(entrants == largest, columns, entrants.shape[0]))
        highest = tl.max(tl.where(logits == least, ids, -LOW_BITS))
        is_evicted = ids == tl.where(largest > least, highest, LOW_BITS)  # no class has that id
        logits, ids = tl.where(is_evicted, largest, logits), tl.where(is_evicted, first_id + column, ids)
        least = tl.min(logits)
    return Top(logits, ids, least)


@triton.jit(
    do_not_specialize=["classes", "vocab_start", "row_stride", "sums_stride", "k"],
    do_not_specialize_on_alignment=["tile_sums", "keys", "floors"],
)
def update_top(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    keys: tl.tensor,
    floors: tl.tensor,
    classes: tl.tensor,
    vocab_start: tl.tensor,
    row_stride: tl.tensor,
    sums_stride: tl.tensor,
    k: tl.tensor,
    TILE_N: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """It takes the tiles in order, so a logit that only ties with the least stays out."""
    row, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(classes, TILE_N)
    logits += row * assume_multiple(row_stride, GROUP)
    tile_sums, keys = tile_sums + row * sums_stride, keys + row * k
    top, bound = _load_top(keys, k, PLACES), tl.full((), MIN_ROW_MAX, tl.float32)
    if top.least == MASKED:  # then every tile was stored
        bound = _first_bound(logits, tiles, k, TILE_N)
    for start in range(0, tiles, SPAN):
        numbers = start + tl.arange(0, SPAN)
        maxima = tl.load(tile_sums + 2 * numbers, numbers < tiles, other=MASKED)
        waiting = tl.where((maxima > top.least) & (maxima >= bound), numbers, tiles)
        next_tile = tl.min(waiting)
        ahead = _load_tile(logits, next_tile, tiles, TILE_N)  # each tile loads while the one before it is admitted
        for _ in range(tl.sum((waiting < tiles).to(tl.int32))):
            tile, entrants = next_tile, ahead
            waiting = tl.where(waiting == tile, tiles, waiting)
            next_tile = tl.min(waiting)
            ahead = _load_tile(logits, next_tile, tiles, TILE_N)
            top = _admit(top, entrants, tl.load(tile_sums + 2 * tile), vocab_start + tile * TILE_N, bound, k)
    place = tl.arange(0, PLACES)
    tl.store(keys + place, tl.where(top.ids < 0, NOTHING, key_of(top.logits, top.ids)), place < k)
    tl.store(floors + row, top.least)


@triton.jit(
    do_not_specialize=["classes", "first", "row_stride", "rows", "count"],
    do_not_specialize_on_alignment=["columns", "out"],
)
def take_listed(
    logits: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    row_stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`columns` and `out` are [rows, count]. The chunk starts at column `first`, and other entries are left alone."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + entry, entry < rows.to(tl.int64) * count, other=-1) - first
    is_here = (column >= 0) & (column < classes)
    tl.store(out + entry, tl.load(logits + entry // count * row_stride + column, is_here), is_here)
