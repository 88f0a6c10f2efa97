"""Finding the edge of top-p in a long row with one pass over it, where `search` alone would take several.

As in Floyd and Rivest's selection (1975), a sample of the row gives a narrow bracket that probably holds the edge. One
cheap pass weighs the logits under, in and over that bracket, and sets those in it aside. `search` then reads only
those. If the bracket has missed, `search` goes on from what the pass found. So the sample never decides the edge.
"""

import triton
import triton.language as tl

from halfwide.head.kernels import search
from halfwide.head.kernels.epilogues import MASKED, MIN_ROW_MAX
from halfwide.head.kernels.per_token import INFINITY
from halfwide.head.kernels.search import GROUP, LANES, LOADS, Bracket, Row

RUN = tl.constexpr(4)  # logits in a lane's 16-byte load
SAMPLED_RUNS = tl.constexpr(LOADS * LANES)
LONG_ROW = tl.constexpr(2 * SAMPLED_RUNS * RUN)  # classes
MARGIN = tl.constexpr(0.0275)  # on each side, as a share of the mass, over sqrt(p * (1 - p)): about 4 standard errors


@triton.jit
def _guess(row: Row, top_p: tl.tensor, row_max: tl.tensor, sum_exp: tl.tensor, exp2_scale: tl.tensor) -> tl.tuple:
    """The bracket's two ends. They follow the mass that is dropped, since that has no outliers for a sample to miss."""
    stride = row.groups * GROUP // (SAMPLED_RUNS * RUN)
    logits = tl.load(row.logits + (tl.arange(0, SAMPLED_RUNS) * stride * RUN)[:, None] + tl.arange(0, RUN)[None, :])
    weights = tl.exp2((logits - row_max) * exp2_scale) * (row.groups * GROUP / (SAMPLED_RUNS * RUN))
    least = tl.min(tl.where(logits >= MIN_ROW_MAX, logits, row_max))
    # The last bits of sum_exp follow the tile of the logits, so they are dropped.
    total = (sum_exp.to(tl.int32, bitcast=True) & -(2**15)).to(tl.float32, bitcast=True)
    margin = MARGIN * tl.sqrt(top_p * (1 - top_p))
    # Negated, the lowest logits are the largest values.
    _, low = search.bisect(-logits, weights, (1 - top_p - margin) * total, -row_max, -least)
    high, _ = search.bisect(-logits, weights, (1 - top_p + margin) * total, -row_max, -least)
    return -low, -high


@triton.jit
def _load_trip(row: Row, start: tl.tensor) -> tl.tuple:
    vectors = ()
    for load in tl.static_range(LOADS):
        run = tl.arange(0, LANES)[:, None] + (start + load * LANES)
        logits = tl.load(row.logits + run * RUN + tl.arange(0, RUN)[None, :], run < row.groups * (GROUP // RUN), MASKED)
        vectors += search.by_lane(logits)
    return vectors


@triton.jit
def _sift(row: Row, low: tl.tensor, high: tl.tensor, row_max: tl.tensor, exp2_scale: tl.tensor) -> tl.tuple:
    """The mass of the row, that from `low` on, and that from `high` on; and how many logits between each lane met."""
    total, from_low = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    from_high = tl.zeros((LANES,), tl.float32)
    first = row.groups * GROUP + tl.arange(0, LANES)
    place, end = first, row.groups * GROUP + row.depth * LANES
    ahead = _load_trip(row, 0)
    for start in range(0, row.groups * (GROUP // RUN), LOADS * LANES):
        vectors, ahead = ahead, _load_trip(row, start + LOADS * LANES)
        for vector in tl.static_range(len(vectors)):
            logits = vectors[vector]
            weights = tl.exp2((logits - row_max) * exp2_scale)
            total += weights
            from_low = tl.where(logits >= low, from_low + weights, from_low)
            from_high = tl.where(logits >= high, from_high + weights, from_high)
            is_inside = (logits >= low) & (logits < high)
            tl.store(row.logits + place, logits, is_inside & (place < end))
            place = tl.where(is_inside, place + LANES, place)
    return tl.sum(total), tl.sum(from_low), tl.sum(from_high), (place - first) // LANES


@triton.jit
def narrow(row: Row, top_p: tl.tensor, row_max: tl.tensor, sum_exp: tl.tensor, exp2_scale: tl.tensor) -> tl.tuple:
    """For a long row that no other filter has cut: a Bracket that holds the edge, and the mass that is to be kept."""
    low, high = _guess(row, top_p, row_max, sum_exp, exp2_scale)
    total, from_low, from_high, met = _sift(row, low, high, row_max, exp2_scale)
    goal, most = top_p * total, tl.max(met)
    is_over, is_under = from_high >= goal, from_low < goal
    above = tl.where(is_over, 0.0, tl.where(is_under, from_low, from_high))
    low, high = (
        tl.where(is_over, high, tl.where(is_under, MIN_ROW_MAX, low)),
        tl.where(is_over, INFINITY, tl.where(is_under, low, high)),
    )
    spilled = 0
    if is_over | is_under | (most > row.depth):  # as on a peaked row, where the groups' maxima hold most of the mass
        bound, _ = search.bound_by_maxima(row, goal, row_max, exp2_scale)
        low = tl.maximum(low, bound)
    else:
        spilled = search.list_spilled(row, met, most)
    return Bracket(low, high, above, spilled), goal
