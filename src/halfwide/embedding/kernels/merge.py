"""A stable sort of a small batch's keys [lookups], in two launches. It gives the sorted keys and their positions.

Each key is packed above its position in one int64, a *pair*. No two pairs are equal, which makes the sort stable.
A program of `sort_tiles` sorts one tile of pairs. A program of `merge_tiles` takes PAIRS neighbours of a sorted tile,
and finds each one's place by counting the smaller pairs in every tile, with binary searches.

That is more work than a radix sort does. But a small batch's time goes to launches, and this takes only two.
"""

import triton
import triton.language as tl

from halfwide.embedding.kernels.axes import along, axis_for
from halfwide.embedding.kernels.common import pdl_wait

# The axes of the searches. Neighbouring lanes take neighbouring pairs, whose searches of a tile read the same words.
PAIR_AXIS = axis_for(0, tied=2)
FAN_AXIS = axis_for(1, tied=2)


@triton.jit
def _compare_and_swap(pairs: tl.tensor, LEVEL: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """One step of Batcher's bitonic sort: order each two pairs whose places differ only in BIT.

    Runs of 2^LEVEL pairs rise and fall in turn. `split` gives one thread both pairs, so each comparison is made once.
    In `tl.sort` two threads make it, and exchange their pairs by a reduction, whose code varies with Triton's version.
    """
    GROUPS: tl.constexpr = pairs.shape[0] >> (BIT + 1)
    first, second = pairs.reshape(GROUPS, 2, 1 << BIT).permute(0, 2, 1).split()
    falls = (tl.arange(0, GROUPS)[:, None] >> (LEVEL - BIT - 1) & 1) == 1
    swaps = (first > second) != falls
    ordered = tl.join(tl.where(swaps, second, first), tl.where(swaps, first, second))
    return ordered.permute(0, 2, 1).reshape(pairs.shape)


@triton.jit(do_not_specialize=["lookups"])
def sort_tiles(
    keys: tl.tensor, tiles: tl.tensor, lookups: tl.tensor, LEVELS: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    TILE: tl.constexpr = 1 << LEVELS
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    # Padding repeats the last key, so that it widens no tile's range. It is known by its positions past the end.
    key = tl.load(keys + tl.minimum(at, lookups - 1))
    pairs = key.to(tl.int64) << 32 | at
    for level in tl.static_range(1, LEVELS + 1):
        for bit in tl.static_range(level - 1, -1, -1):
            pairs = _compare_and_swap(pairs, level, bit)
    tl.store(tiles + at, pairs)


@triton.jit(do_not_specialize=["lookups"])
def merge_tiles(
    keys: tl.tensor,
    tiles: tl.tensor,
    sorted_keys: tl.tensor,
    order: tl.tensor,
    lookups: tl.tensor,
    LEVELS: tl.constexpr,
    MOST_TILES: tl.constexpr,
    PAIRS: tl.constexpr,
    FAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Only tiles whose range overlaps this program's, as those of the same table do, are searched: FAN at a time."""
    pdl_wait(USE_PDL)
    TILE: tl.constexpr = 1 << LEVELS
    own = tiles + tl.program_id(0) * PAIRS
    pair = tl.load(own + tl.arange(0, PAIRS))
    least, most = tl.load(own), tl.load(own + PAIRS - 1)
    count = tl.cdiv(lookups, TILE)
    tile = tl.arange(0, MOST_TILES)
    below = tl.load(tiles + tile * TILE + TILE - 1, tile < count, 0) < least
    above = tl.load(tiles + tile * TILE, tile < count, 0) > most
    overlaps = (tile < count) & ~below & ~above
    first, last = tl.min(tl.where(overlaps, tile, MOST_TILES)), tl.max(tl.where(overlaps, tile, 0))
    wholly_below = (tile < count) & below & ((tile < first) | (tile > last))
    place = tl.sum(wholly_below.to(tl.int32)) * TILE + tl.zeros((PAIRS,), tl.int32)
    for done in range(0, last + 1 - first, FAN):
        other = first + done + along(tl.arange(0, FAN), FAN_AXIS, 2)
        searched = tiles + tl.minimum(other, last) * TILE
        sought = along(pair, PAIR_AXIS, 2)
        smaller = tl.zeros((sought + other).shape, tl.int32)
        for level in tl.static_range(LEVELS):
            further = smaller + (TILE >> (level + 1))
            smaller = tl.where(tl.load(searched + further - 1) < sought, further, smaller)
        smaller += (tl.load(searched + smaller) < sought).to(tl.int32)
        place += tl.sum(tl.where(other <= last, smaller, 0), FAN_AXIS)
    # The padding sits just after the last lookup's pair, so every larger key has counted it.
    place -= tl.where(pair >> 32 > tl.load(keys + lookups - 1), count * TILE - lookups, 0)
    real = pair.to(tl.int32) < lookups
    tl.store(sorted_keys + place, pair >> 32, real)
    tl.store(order + place, pair.to(tl.int32), real)
