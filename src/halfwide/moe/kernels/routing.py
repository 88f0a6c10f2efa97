"""Sorting the slots by expert: a stable counting sort, so that every sum over an expert's rows has a fixed order.

The result is one int32 array, the *routing*, with these parts in this order:

    sizes    [experts]  each expert's count of rows. So the routing can stand for the `sizes` of a grouped GEMM.
    starts   [experts]  its first row
    slot_of  [slots]    each row's slot. Those with a foreign id come last, past the last group.
    row_of   [slots]    each slot's row, or -1 for a foreign id
    weights  [slots]    each row's router weight, as the bits of a float32

A program takes a span of `chunks` times CHUNK slots. `count_slots` writes each span's histogram. `place_slots` adds
those up to find where its own slots of each expert begin, and sorts a chunk at a time. One span needs no histograms.
`LAYER` is a `launch.common.Layer`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Routing(NamedTuple):
    """Pointers to the parts after `sizes`."""

    starts: tl.tensor
    slot_of: tl.tensor
    row_of: tl.tensor
    weights: tl.tensor


@triton.jit
def parts_of(routing: tl.tensor, slots: tl.tensor, LAYER: tl.constexpr) -> Routing:
    slot_of = routing + 2 * LAYER.experts
    row_of = slot_of + slots
    return Routing(routing + LAYER.experts, slot_of, row_of, (row_of + slots).to(tl.pointer_type(tl.float32)))


@triton.jit
def load_slots(sizes: tl.tensor, rows: tl.tensor, mask: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """The slots of these rows. In `grouped_mlp`, which has no routing, each row is a slot and a token of its own."""
    return tl.load(sizes + 2 * LAYER.experts + rows, mask, other=0) if LAYER.routed else rows


@triton.jit
def load_weights(
    sizes: tl.tensor, weights: tl.tensor, slots: tl.tensor, rows: tl.tensor, mask: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """The router weights of these rows, in FP32. The routing's sorted copy spares a load that waits for another."""
    by_row = parts_of(sizes, slots, LAYER).weights if LAYER.routed else weights
    return tl.load(by_row + rows, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_groups(ids: tl.tensor, at: tl.tensor, slots: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Foreign ids, and the padding after the last slot, form one more group after the experts."""
    chosen = tl.load(ids + at, at < slots, other=-1)
    return tl.where((chosen >= 0) & (chosen < LAYER.experts), chosen, LAYER.experts).to(tl.int32)


@triton.jit(do_not_specialize=["slots", "chunks"])
def count_slots(
    ids: tl.tensor,
    histograms: tl.tensor,
    slots: tl.tensor,
    chunks: tl.tensor,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """`histograms` is [programs, BINS]."""
    counts = tl.zeros((BINS,), tl.int32)
    for chunk in range(chunks):
        at = (tl.program_id(0) * chunks + chunk) * CHUNK + tl.arange(0, CHUNK)
        counts += tl.histogram(_load_groups(ids, at, slots, LAYER), BINS)
    tl.store(histograms + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _add_histograms(histograms: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """The counts of all spans, and of those before this program's."""
    SPANS: tl.constexpr = max(8192 // BINS, 1)  # read at once
    total = tl.zeros((BINS,), tl.int32)
    before = tl.zeros((BINS,), tl.int32)
    for first in range(0, tl.num_programs(0), SPANS):
        spans = first + tl.arange(0, SPANS)[:, None]
        counts = tl.load(histograms + spans * BINS + tl.arange(0, BINS)[None, :], spans < tl.num_programs(0), other=0)
        total += tl.sum(counts, 0)
        before += tl.sum(tl.where(spans < tl.program_id(0), counts, 0), 0)
    return total, before


@triton.jit(do_not_specialize=["slots", "chunks"])
def place_slots(
    ids: tl.tensor,
    weights: tl.tensor,
    histograms: tl.tensor,
    routing: tl.tensor,
    slots: tl.tensor,
    chunks: tl.tensor,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Write the routing. Without `histograms` there is one program, and one chunk."""
    parts = parts_of(routing, slots, LAYER)
    places = tl.arange(0, CHUNK)
    if histograms is None:
        total = tl.histogram(_load_groups(ids, places, slots, LAYER), BINS)
        before = tl.zeros_like(total)
    else:
        total, before = _add_histograms(histograms, BINS)
    starts = tl.cumsum(total, 0) - total
    if tl.program_id(0) == 0:
        bins = tl.arange(0, BINS)
        tl.store(routing + bins, total, bins < LAYER.experts)
        tl.store(parts.starts + bins, starts, bins < LAYER.experts)

    next_rows = starts + before  # of each group
    for chunk in range(chunks):
        first = (tl.program_id(0) * chunks + chunk) * CHUNK
        groups = _load_groups(ids, first + places, slots, LAYER)
        counts = total if histograms is None else tl.histogram(groups, BINS)
        keys = tl.sort(groups * CHUNK + places)
        group = keys // CHUNK
        slot = first + keys % CHUNK
        # Sorted, a group's slots are a run that begins after those of the groups before it.
        row = places + tl.gather(next_rows - (tl.cumsum(counts, 0) - counts), group, 0)
        exists = slot < slots
        tl.store(parts.slot_of + row, slot, exists)
        tl.store(parts.row_of + slot, tl.where(group < LAYER.experts, row, -1), exists)
        if weights is not None:
            tl.store(parts.weights + row, tl.load(weights + slot, exists).to(tl.float32), exists)
        next_rows += counts
