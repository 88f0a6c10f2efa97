"""Reordering the segments of jagged values: segment i of the result is segment `permute[i]` of the input.

With lengths [features, batch], a feature's bags stay together, so `sum_features` makes one segment of each feature.
`scan_lengths` then gives `offsets`: those of the `chosen` segments of the result, and after them, counting on from the
result's size, those of the input's `segments`.

One program of `copy_segments` writes a span of the result. If that lies in one segment, as most do when features move,
it is a plain copy. Otherwise each value searches for its segment. Bad lengths or a bad `permute` give wrong values, but
no access outside a tensor.
"""

import triton
import triton.language as tl

from halfwide.jagged.kernels.search import bisect, bracket


@triton.jit(
    do_not_specialize=["features", "chosen", "batch"],
    do_not_specialize_on_alignment=["lengths", "permute", "new_lengths", "sizes"],
)
def sum_features(
    lengths: tl.tensor,
    permute: tl.tensor,
    new_lengths: tl.tensor,
    sizes: tl.tensor,
    features: tl.tensor,
    chosen: tl.tensor,
    batch: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A program adds up one feature of the result, whose lengths it also copies, or after those one of the input."""
    row = tl.program_id(0)
    is_chosen = row < chosen
    feature = tl.where(is_chosen, tl.load(permute + row, is_chosen, 0), row - chosen)
    exists = (feature >= 0) & (feature < features)
    source = tl.where(exists, feature, 0).to(tl.int32) * batch
    sums = tl.zeros((TILE,), tl.int32)
    for first in range(0, batch, TILE):
        at = first + tl.arange(0, TILE)
        own = tl.load(lengths + (source + at), exists & (at < batch), 0)
        tl.store(new_lengths + (row * batch + at), own, is_chosen & (at < batch))
        sums += own.to(tl.int32)
    tl.store(sizes + row, tl.sum(sums))


@triton.jit
def _shift_of(
    segment: tl.tensor, permute: tl.tensor, offsets: tl.tensor, segments: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    """From a segment's positions in the result to those in the input."""
    source = tl.minimum(tl.maximum(tl.load(permute + segment), 0), segments - 1).to(tl.int32)
    return tl.load(offsets + (chosen + source)) - tl.load(offsets + chosen) - tl.load(offsets + segment)


@triton.jit(
    do_not_specialize=["segments", "chosen", "levels", "size", "new_size"],
    do_not_specialize_on_alignment=["permute", "offsets", "values", "weights", "new_values", "new_weights"],
)
def copy_segments(
    permute: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    new_values: tl.tensor,
    new_weights: tl.tensor,
    segments: tl.tensor,
    chosen: tl.tensor,
    levels: tl.tensor,
    size: tl.tensor,
    new_size: tl.tensor,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0) * SPAN
    count = tl.minimum(new_size - start, SPAN)
    low, high = bracket(offsets, chosen, levels, start, start + count - 1)
    source = start + _shift_of(low, permute, offsets, segments, chosen)
    if (low == high) & (count == SPAN) & (source >= 0) & (source <= size - SPAN):
        whole = tl.arange(0, SPAN)
        tl.store(new_values + start + whole, tl.load(values + source + whole))
        if weights is not None:
            tl.store(new_weights + start + whole, tl.load(weights + source + whole))
    else:
        for first in range(0, count, TILE):
            at = start + first + tl.arange(0, TILE)
            sources = at + _shift_of(bisect(offsets, low, high, at), permute, offsets, segments, chosen)
            exists = (sources >= 0) & (sources < size)
            tl.store(new_values + at, tl.load(values + sources, exists, 0), at < new_size)
            if weights is not None:
                tl.store(new_weights + at, tl.load(weights + sources, exists, 0), at < new_size)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["permute", "inverse"])
def invert_order(permute: tl.tensor, inverse: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    """inverse[permute[i]] = i, for a tile of i."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    place = tl.load(permute + at, at < count, -1)
    tl.store(inverse + place, at, (place >= 0) & (place < count))
