"""Listing each lookup's key and the source of its gradient."""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import Directory, Shape, checked, find_bags, follow, report_faults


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
    do_not_specialize=["spans", "levels", "size", "ranks", "entries", "out_width", "no_key"],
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
    alarm: tl.tensor,
    halt: tl.tensor,
    fields: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    levels: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    entries: tl.tensor,
    out_width: tl.tensor,
    no_key: tl.tensor,
    POOLING: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program walks the positions of 2^levels bags, so its loads are dense whatever their lengths.

    `halt` comes with the bad offsets of each of the `spans`. Its first entry leaves nonzero if the batch has any fault.
    """
    follow(CHAINED)
    most = tl.full((), 1, tl.int32) << levels
    lane = tl.arange(0, CHUNK)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # one more program, for what comes before the first bag
        orphans = tl.load(offsets)
        for done in range(0, orphans, CHUNK):
            _note(keys, sources, scales, done + lane, done + lane < orphans, no_key, 0, 0.0)
        if halt is not None:
            bad_offsets = tl.zeros((CHUNK,), tl.int32)
            for done in range(1, spans, CHUNK):
                bad_offsets |= tl.load(halt + done + lane, done + lane < spans, 0)
            tl.store(halt, 1, tl.max(bad_offsets) > 0)
        return
    table, bags = find_bags(
        Directory(fields, entries), Shape(blocks, size, ranks, out_width), 0, tl.program_id(0), most, 1
    )
    if bags.count <= 0:
        return
    bounds, count = offsets + bags.first, tl.minimum(bags.count, most)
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
            for level in range(levels):
                later = tl.minimum(bag + (most >> (level + 1)), count - 1)
                bag = tl.where(tl.load(bounds + later) <= at, later, bag)
            source = bags.source + bag.to(tl.int64) * bags.pitch
            if sample_weights is not None:
                scale = tl.load(sample_weights + at, at < end, 0.0)
            if POOLING == "mean":
                length = tl.maximum(tl.load(bounds + bag + 1) - tl.load(bounds + bag), 1).to(tl.float32)
                scale = tl.div_rn(scale + tl.zeros_like(length), length)
        _note(keys, sources, scales, at, at < end, tl.where(live, table.first_key + row, no_key), source, scale)
    if faults is not None:
        bad_indices = tl.sum(bad)
        report_faults(faults, alarm, bad_indices, table.number + 1)
        if halt is not None:
            tl.store(halt, 1, bad_indices > 0)
