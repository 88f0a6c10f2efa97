"""Splitting bags among BUCKETS ranks: a stable counting sort of indices [lookups] by their bucket.

An index within its table goes to bucket `index // block_size`, and becomes the remainder. Any other is read as
unsigned, goes to bucket `index % BUCKETS`, and becomes the quotient. The input is in the order of its bags, so the
sorted indices are in the order of `new_lengths` [BUCKETS, bags].

One program takes a span of the indices, a tile at a time, so that long and short bags cost the same. `count_buckets`
counts each span's indices in each bucket, and clears `new_lengths`. `place_indices` adds up the counts before its own,
ranks each index within its tile, and moves it. It adds to `new_lengths` atomically, which for integers gives the same
result in any order.

To rank a tile takes a scan for each bucket. Four buckets share one, as the 16-bit fields of a 64-bit word.
"""

import triton
import triton.language as tl

from halfwide.jagged.kernels.search import bisect, bracket

FIELDS = tl.constexpr(4)
FIELD_BITS = tl.constexpr(16)


@triton.jit
def _classify(
    indices: tl.tensor,
    offsets: tl.tensor,
    block_sizes: tl.tensor,
    first: tl.tensor,
    lookups: tl.tensor,
    bags: tl.tensor,
    batch: tl.tensor,
    levels: tl.tensor,
    BUCKETS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """For the tile from `first`: each index's bag, its bucket, which is -1 past the end, and its new value."""
    UNSIGNED: tl.constexpr = tl.uint64 if indices.dtype.element_ty == tl.int64 else tl.uint32
    at = first + tl.arange(0, TILE)
    index = tl.load(indices + at, at < lookups, 0)
    low, high = bracket(offsets, bags, levels, first, tl.minimum(first + TILE, lookups) - 1)
    bag = bisect(offsets, low, high, at)
    block_size = tl.load(block_sizes + bag // batch)

    unsigned = index.to(UNSIGNED, bitcast=True)
    divisor = tl.maximum(block_size, 1).to(UNSIGNED)
    block = unsigned // divisor
    in_table = (index >= 0) & (block_size > 0) & (block < BUCKETS)
    dealt = unsigned // BUCKETS
    bucket = tl.where(in_table, block, unsigned - dealt * BUCKETS).to(tl.int32)
    new_index = tl.where(in_table, unsigned - block * divisor, dealt).to(index.dtype, bitcast=True)
    return bag, tl.where(at < lookups, bucket, -1), new_index


@triton.jit
def _packed_ones(bucket: tl.tensor, first_bucket: tl.tensor) -> tl.tensor:
    """A one in the field of each index's bucket, if that is among the four from `first_bucket`."""
    field = bucket - first_bucket
    return ((field >= 0) & (field < FIELDS)).to(tl.int64) << ((field & (FIELDS - 1)) * FIELD_BITS).to(tl.int64)


@triton.jit
def _unpacked(words: tl.tensor, bucket: tl.tensor, first_bucket: tl.tensor) -> tl.tensor:
    """Each bucket's field, or zero if it is not among the four from `first_bucket`."""
    field = bucket - first_bucket
    count = (words >> ((field & (FIELDS - 1)) * FIELD_BITS).to(tl.int64)).to(tl.int32) & ((1 << FIELD_BITS) - 1)
    return tl.where((field >= 0) & (field < FIELDS), count, 0)


@triton.jit(
    do_not_specialize=["lookups", "bags", "batch", "levels", "span", "spans"],
    do_not_specialize_on_alignment=["indices", "offsets", "block_sizes", "counts", "new_lengths"],
)
def count_buckets(
    indices: tl.tensor,
    offsets: tl.tensor,
    block_sizes: tl.tensor,
    counts: tl.tensor,
    new_lengths: tl.tensor,
    lookups: tl.tensor,
    bags: tl.tensor,
    batch: tl.tensor,
    levels: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    BUCKETS: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`counts` is [spans, BINS], where BINS is BUCKETS rounded up to a power of two."""
    program = tl.program_id(0)
    for cleared in range(0, BUCKETS * bags - program * TILE, spans * TILE):
        at = program * TILE + cleared + tl.arange(0, TILE)
        tl.store(new_lengths + at, 0, at < BUCKETS * bags)

    bins = tl.arange(0, BINS)
    own = tl.zeros((BINS,), tl.int32)
    start = program * span
    for done in range(0, tl.minimum(span, lookups - start), TILE):
        _, bucket, _ = _classify(
            indices, offsets, block_sizes, start + done, lookups, bags, batch, levels, BUCKETS, TILE
        )
        for first_bucket in range(0, BUCKETS, FIELDS):
            own += _unpacked(tl.sum(_packed_ones(bucket, first_bucket)), bins, first_bucket)
    tl.store(counts + program * BINS + bins, own)


@triton.jit
def _first_places(counts: tl.tensor, spans: tl.tensor, BINS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[BINS]: where this span's first index of each bucket goes, after all lower buckets and all earlier spans."""
    of_all = tl.zeros((TILE,), tl.int32)
    of_earlier = tl.zeros((TILE,), tl.int32)
    for first in range(0, spans * BINS, TILE):
        at = first + tl.arange(0, TILE)
        loaded = tl.load(counts + at, at < spans * BINS, 0)
        of_all += loaded
        of_earlier += tl.where(at < tl.program_id(0) * BINS, loaded, 0)
    totals = tl.sum(tl.reshape(of_all, (TILE // BINS, BINS)), 0)
    return tl.cumsum(totals, 0) - totals + tl.sum(tl.reshape(of_earlier, (TILE // BINS, BINS)), 0)


@triton.jit(
    do_not_specialize=["lookups", "bags", "batch", "levels", "span", "spans"],
    do_not_specialize_on_alignment=[
        *("indices", "offsets", "block_sizes", "counts", "weights"),
        *("new_lengths", "new_indices", "new_weights", "positions", "places"),
    ],
)
def place_indices(
    indices: tl.tensor,
    offsets: tl.tensor,
    block_sizes: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    new_lengths: tl.tensor,
    new_indices: tl.tensor,
    new_weights: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    lookups: tl.tensor,
    bags: tl.tensor,
    batch: tl.tensor,
    levels: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    KEEPS_INDICES: tl.constexpr,
    BUCKETS: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`positions` gets where each index stood in its bag, and `places` where each index of the input has gone."""
    bins = tl.arange(0, BINS)
    next_places = _first_places(counts, spans, BINS, TILE)
    start = tl.program_id(0) * span
    for done in range(0, tl.minimum(span, lookups - start), TILE):
        first = start + done
        bag, bucket, index = _classify(
            indices, offsets, block_sizes, first, lookups, bags, batch, levels, BUCKETS, TILE
        )
        place = tl.zeros((TILE,), tl.int32)
        for first_bucket in range(0, BUCKETS, FIELDS):
            ones = _packed_ones(bucket, first_bucket)
            place += _unpacked(tl.cumsum(ones, 0) - ones, bucket, first_bucket)
            for field in tl.static_range(FIELDS):
                next_place = tl.sum(tl.where(bins == first_bucket + field, next_places, 0))
                place += tl.where(bucket == first_bucket + field, next_place, 0)
            next_places += _unpacked(tl.sum(ones), bins, first_bucket)

        at = first + tl.arange(0, TILE)
        exists = at < lookups
        if KEEPS_INDICES:
            index = tl.load(indices + at, exists)
        tl.store(new_indices + place, index, exists)
        tl.atomic_add(new_lengths + (bucket * bags + bag), 1, exists, sem="relaxed")
        if weights is not None:
            tl.store(new_weights + place, tl.load(weights + at, exists), exists)
        if positions is not None:
            tl.store(positions + place, at - tl.load(offsets + bag), exists)
        if places is not None:
            tl.store(places + at, place, exists)
