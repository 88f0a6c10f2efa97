"""Lengths [count] to offsets [count + 1], as a reduce-then-scan: offsets[i] = sum(lengths[:i]).

One program scans a *span* of whole tiles, and starts from the sum of all earlier spans. Where there are few lengths it
reads them all, which saves a launch. Otherwise `sum_spans` runs first. No program waits for another.

A permutation needs the offsets of both its result and its input. So with `permute` [chosen], the scan runs over
`lengths[permute]` and then goes on over `lengths`, and `count` includes both.
"""

import triton
import triton.language as tl


@triton.jit
def _load_lengths(
    lengths: tl.tensor, permute: tl.tensor, at: tl.tensor, count: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    """Zero past the end, and for a chosen segment that doesn't exist."""
    exists = at < count
    if permute is not None:
        segment = tl.where(at < chosen, tl.load(permute + at, at < chosen, 0), at - chosen)
        exists = (segment >= 0) & (segment < count - chosen)
        at = segment.to(tl.int32)
    return tl.load(lengths + at, exists, 0)


@triton.jit(
    do_not_specialize=["count", "chosen", "span"], do_not_specialize_on_alignment=["lengths", "permute", "span_sums"]
)
def sum_spans(
    lengths: tl.tensor,
    permute: tl.tensor,
    span_sums: tl.tensor,
    count: tl.tensor,
    chosen: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0) * span
    sums = tl.zeros((TILE,), span_sums.dtype.element_ty)
    for first in range(0, span, TILE):
        sums += _load_lengths(lengths, permute, start + first + tl.arange(0, TILE), count, chosen).to(sums.dtype)
    tl.store(span_sums + tl.program_id(0), tl.sum(sums))


@triton.jit(
    do_not_specialize=["count", "chosen", "span", "is_summed"],
    do_not_specialize_on_alignment=["lengths", "permute", "span_sums", "offsets", "new_lengths"],
)
def scan_lengths(
    lengths: tl.tensor,
    permute: tl.tensor,
    span_sums: tl.tensor,
    offsets: tl.tensor,
    new_lengths: tl.tensor,
    count: tl.tensor,
    chosen: tl.tensor,
    span: tl.tensor,
    is_summed: tl.tensor,
    TILE: tl.constexpr,
    MOST_SPANS: tl.constexpr,
) -> None:
    """`span_sums` is read only if `is_summed`. With `permute`, `new_lengths` gets `lengths[permute]`."""
    SUM: tl.constexpr = offsets.dtype.element_ty
    start = tl.program_id(0) * span
    if is_summed != 0:
        spans = tl.arange(0, MOST_SPANS)
        carry = tl.sum(tl.load(span_sums + spans, spans < tl.program_id(0), 0))
    else:
        sums = tl.zeros((TILE,), SUM)
        for first in range(0, start, TILE):
            sums += _load_lengths(lengths, permute, first + tl.arange(0, TILE), count, chosen).to(SUM)
        carry = tl.sum(sums)
    for first in range(0, span, TILE):
        at = start + first + tl.arange(0, TILE)
        own = _load_lengths(lengths, permute, at, count, chosen)
        if permute is not None:
            tl.store(new_lengths + at, own, at < chosen)
        own = own.to(SUM)
        tl.store(offsets + at, carry + tl.cumsum(own, 0) - own, at <= count)
        carry += tl.sum(own)
