"""Listing each lookup's key and the source of its gradient, and sorting a small batch by key."""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import Directory, Shape, checked, count_faults, find_bags


@triton.jit
def _note(
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    key: tl.tensor,
    source: tl.tensor,
    scale: tl.tensor,
) -> None:
    tl.store(keys + at, key, inside)
    if sources is not None:
        tl.store(sources + at, source, inside)
    if scales is not None:
        tl.store(scales + at, scale, inside)


@triton.jit(
    do_not_specialize=["size", "ranks", "entries", "out_width", "no_key"],
    do_not_specialize_on_alignment=["indices", "sample_weights"],
)
def list_lookups(
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    faults: tl.tensor,
    fields: tl.tensor,
    blocks: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    entries: tl.tensor,
    out_width: tl.tensor,
    no_key: tl.tensor,
    POOLING: tl.constexpr,
    LEVELS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program walks the positions of 2^LEVELS bags, so its loads are dense whatever their lengths."""
    BAGS: tl.constexpr = 1 << LEVELS
    lane = tl.arange(0, CHUNK)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # one more program, for what comes before the first bag
        orphans = tl.load(offsets)
        for done in range(0, orphans, CHUNK):
            _note(keys, sources, scales, done + lane, done + lane < orphans, no_key, 0, 0.0)
        return
    table, bags = find_bags(
        Directory(fields, entries), Shape(blocks, size, ranks, out_width), 0, tl.program_id(0), BAGS, 1
    )
    if bags.count <= 0:
        return
    bounds, count = offsets + bags.first, tl.minimum(bags.count, BAGS)
    first, end = tl.load(bounds), tl.load(bounds + count)
    bad = tl.zeros((CHUNK,), tl.int32)
    for done in range(0, end - first, CHUNK):
        at = first + done + lane
        row, live, fault = checked(tl.load(indices + at, at < end, -1), table, keys.dtype.element_ty)
        bad += fault.to(tl.int32)
        scale = 1.0
        if POOLING == "none":
            source = at.to(tl.int64) * table.width
        else:
            bag = tl.zeros((CHUNK,), tl.int32)
            for level in tl.static_range(LEVELS):
                later = tl.minimum(bag + (BAGS >> (level + 1)), count - 1)
                bag = tl.where(tl.load(bounds + later) <= at, later, bag)
            source = bags.source + bag.to(tl.int64) * bags.pitch
            if sample_weights is not None:
                scale = tl.load(sample_weights + at, at < end, 0.0)
            if POOLING == "mean":
                length = tl.maximum(tl.load(bounds + bag + 1) - tl.load(bounds + bag), 1).to(tl.float32)
                scale = tl.div_rn(scale + tl.zeros_like(length), length)
        _note(keys, sources, scales, at, at < end, tl.where(live, table.first_key + row, no_key), source, scale)
    count_faults(faults, bad)


@triton.jit(do_not_specialize=["lookups"])
def sort_tiles(keys: tl.tensor, tiles: tl.tensor, lookups: tl.tensor, TILE: tl.constexpr) -> None:
    """Sort each tile's pairs of key and position. No two pairs are equal, which makes the whole sort stable."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    # Padding repeats the last key, so that it widens no tile's range. Its positions mark it.
    key = tl.load(keys + tl.minimum(at, lookups - 1))
    tl.store(tiles + at, tl.sort(key.to(tl.int64) << 32 | at))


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
) -> None:
    """A pair's place is the count of smaller pairs. Only tiles of the same tables overlap and need a search."""
    TILE: tl.constexpr = 1 << LEVELS
    own = tiles + tl.program_id(0) * PAIRS
    pair, least, most = tl.load(own + tl.arange(0, PAIRS)), tl.load(own), tl.load(own + PAIRS - 1)
    count, tile = tl.cdiv(lookups, TILE), tl.arange(0, MOST_TILES)
    below = tl.load(tiles + tile * TILE + TILE - 1, tile < count, 0) < least
    above = tl.load(tiles + tile * TILE, tile < count, 0) > most
    overlaps = (tile < count) & ~below & ~above
    first, last = tl.min(tl.where(overlaps, tile, MOST_TILES)), tl.max(tl.where(overlaps, tile, 0))
    whole = (tile < count) & below & ((tile < first) | (tile > last))
    place = tl.sum(whole.to(tl.int32)) * TILE + tl.zeros((PAIRS,), tl.int32)
    for done in range(0, last + 1 - first, FAN):
        other = first + done + tl.arange(0, FAN)[:, None]
        searched = tiles + tl.minimum(other, last) * TILE
        smaller = tl.zeros((FAN, PAIRS), tl.int32)
        for level in tl.static_range(LEVELS):
            further = smaller + (TILE >> (level + 1))
            smaller = tl.where(tl.load(searched + further - 1) < pair[None, :], further, smaller)
        smaller += (tl.load(searched + smaller) < pair[None, :]).to(tl.int32)
        place += tl.sum(tl.where(other <= last, smaller, 0), 0)
    # The padding sits just after the last lookup's pair, so every larger key has counted it.
    place -= tl.where(pair >> 32 > tl.load(keys + lookups - 1), count * TILE - lookups, 0)
    real = pair.to(tl.int32) < lookups
    tl.store(sorted_keys + place, pair >> 32, real)
    tl.store(order + place, pair.to(tl.int32), real)
