"""Flattening a batch of bags into a list of lookups, for the sort, the cache and the update. For each position i:

    keys[i] = the table's first key + indices[i], or `no_key` if the lookup reads no row
    sources[i] = where the row of the output that it adds to starts, and so where its gradient does
    scales[i] = its per-sample weight, over the bag's length under mean pooling

One program takes 2^levels neighbouring bags of one feature. It goes through their positions CHUNK at a time, and finds
each position's bag by binary search, so its loads and stores are dense whatever the bags' lengths. Bags of
one length need no search. The grid's last programs write `no_key` where no bag reaches: before the first, and in the
padding after the last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.bounds import check_index, report_faults
from halfwide.embedding.kernels.common import pdl_wait
from halfwide.embedding.kernels.metadata import BatchShape, Metadata, find_bags


class Listed(NamedTuple):
    keys: tl.tensor
    sources: tl.tensor | None
    scales: tl.tensor | None


@triton.jit
def _store(out: Listed, at: tl.tensor, mask: tl.tensor, key: tl.tensor, source: tl.tensor, scale: tl.tensor) -> None:
    tl.store(out.keys + at, key, mask)
    if out.sources is not None:
        tl.store(out.sources + at, source, mask)
    if out.scales is not None:
        tl.store(out.scales + at, scale, mask)


@triton.jit
def _store_unused(
    out: Listed,
    first: tl.tensor,
    end: tl.tensor,
    spare: tl.tensor,
    spares: tl.tensor,
    no_key: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Program `spare` of `spares` does its share of the positions from `first` to `end`."""
    for done in range(0, end - first - spare * CHUNK, spares * CHUNK):
        at = first + spare * CHUNK + done + tl.arange(0, CHUNK)
        _store(out, at, at < end, no_key, 0, 0.0)


@triton.jit(
    do_not_specialize=[
        "spans",
        "spares",
        "room",
        "all_bags",
        "levels",
        "size",
        "ranks",
        "entries",
        "out_width",
        "no_key",
    ],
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
    metadata: tl.tensor,
    variable_batch: tl.tensor,
    spans: tl.tensor,
    spares: tl.tensor,
    room: tl.tensor,
    all_bags: tl.tensor,
    levels: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    entries: tl.tensor,
    out_width: tl.tensor,
    no_key: tl.tensor,
    POOLING: tl.constexpr,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The lists have `room` for lookups and padding, and the last `spares` programs take no bags.

    `halt` comes with each of the `spans`' count of bad offsets. Its first entry ends up nonzero after any fault.
    """
    pdl_wait(USE_PDL)
    out = Listed(keys, sources, scales)
    per_program = tl.full((), 1, tl.int32) << levels
    lane = tl.arange(0, CHUNK)
    spare = tl.program_id(0) - (tl.num_programs(0) - spares)
    if spare >= 0:
        _store_unused(out, 0, tl.load(offsets), spare, spares, no_key, CHUNK)
        _store_unused(out, tl.load(offsets + all_bags), room, spare, spares, no_key, CHUNK)
        if halt is not None:
            bad_offsets = tl.zeros((CHUNK,), tl.int32)
            for done in range(1, tl.where(spare == 0, spans, 0), CHUNK):
                bad_offsets |= tl.load(halt + done + lane, done + lane < spans, 0)
            tl.store(halt, 1, tl.max(bad_offsets) > 0)
        return
    shape = BatchShape(variable_batch, size, ranks, out_width)
    table, bags = find_bags(Metadata(metadata, entries), shape, 0, tl.program_id(0), per_program, 1)
    if bags.count <= 0:
        return
    own_offsets = offsets + bags.first
    count = tl.minimum(bags.count, per_program)
    first, end = tl.load(own_offsets), tl.load(own_offsets + count)
    even_length = (end - first) // count
    uneven = (lane <= count) & (tl.load(own_offsets + lane, lane <= count) != first + lane * even_length)
    is_even = (tl.max(uneven.to(tl.int32)) == 0) & (end - first == count * even_length)
    bad = tl.zeros((CHUNK,), tl.int32)
    for done in range(0, end - first, CHUNK):
        at = first + done + lane
        row, live, fault = check_index(tl.load(indices + at, at < end, -1), table.rows, keys.dtype.element_ty)
        bad += fault.to(tl.int32)
        scale = 1.0
        if POOLING == "none":
            source = at.to(tl.int64) * table.width
        else:
            bag = tl.zeros((CHUNK,), tl.int32)
            if is_even:
                bag = tl.minimum((done + lane) // even_length, count - 1)
            else:
                for level in range(levels):
                    later = tl.minimum(bag + (per_program >> (level + 1)), count - 1)
                    bag = tl.where(tl.load(own_offsets + later) <= at, later, bag)
            source = bags.out_start + bag.to(tl.int64) * bags.out_stride
            if sample_weights is not None:
                scale = tl.load(sample_weights + at, at < end, 0.0)
            if POOLING == "mean":
                length = tl.maximum(tl.load(own_offsets + bag + 1) - tl.load(own_offsets + bag), 1).to(tl.float32)
                scale = tl.div_rn(scale + tl.zeros_like(length), length)
        _store(out, at, at < end, tl.where(live, table.first_key + row, no_key), source, scale)
    if faults is not None:
        bad_indices = tl.sum(bad)
        report_faults(faults, alarm, bad_indices, table.number + 1)
        if halt is not None:
            tl.store(halt, 1, bad_indices > 0)
