"""Checking a batch's bounds. Kernels check each index as they read it, but the offsets are repaired beforehand.

`repair_offsets` makes a private copy that every later kernel can trust: within the indices, and never falling.

    offsets[i] = max over j <= i of clamp(given[j], 0, lookups), for i < bags; offsets[bags] = lookups

One program repairs a *span* of SPAN offsets. It needs the maximum of all earlier spans. With few spans it reads them
all, which saves a launch; with many, `span_maxima` runs first. No program waits for another.
"""

import triton
import triton.language as tl

from halfwide.embedding import bounds
from halfwide.embedding.kernels.common import larger, pdl_wait

BAD_OFFSETS = tl.constexpr(bounds.BAD_OFFSETS)


@triton.jit
def check_index(index: tl.tensor, rows: tl.tensor, KEY: tl.constexpr) -> tl.tuple:
    """The row to read, whether to read it, and whether the index is a fault. -1 asks for no row; a fault gets row 0."""
    inside = index.to(tl.int64).to(tl.uint64) < rows.to(tl.uint64)  # a negative index becomes a huge one
    wanted = index != -1
    return tl.where(inside, index, 0).to(KEY), wanted & (rows > 0), wanted & ~inside


@triton.jit
def report_faults(faults: tl.tensor, alarm: tl.tensor, count: tl.tensor, code: tl.tensor) -> None:
    """Add to the module's count, and leave `code` in its alarm (a `bounds.Alarm`). A sound batch writes nothing."""
    tl.atomic_add(faults, count.to(tl.int64), count > 0, sem="relaxed")
    tl.store(alarm, code, count > 0)


@triton.jit
def _clamped(given: tl.tensor, lookups: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(given, 0), lookups).to(tl.int32)


@triton.jit(do_not_specialize=["lookups"], do_not_specialize_on_alignment=["given"])
def span_maxima(
    given: tl.tensor, maxima: tl.tensor, lookups: tl.tensor, SPAN: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Runs on every span but the last, so it needs no mask."""
    pdl_wait(USE_PDL)
    span = tl.program_id(0)
    tl.store(maxima + span, tl.max(_clamped(tl.load(given + span * SPAN + tl.arange(0, SPAN)), lookups)))


@triton.jit(do_not_specialize=["per_span", "bags", "lookups"], do_not_specialize_on_alignment=["given", "maxima"])
def repair_offsets(
    given: tl.tensor,
    offsets: tl.tensor,
    maxima: tl.tensor,
    faults: tl.tensor,
    alarm: tl.tensor,
    halt: tl.tensor,
    learning_rate: tl.tensor,
    kept_learning_rate: tl.tensor,
    per_span: tl.tensor,
    bags: tl.tensor,
    lookups: tl.tensor,
    SPAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`maxima` stands for the earlier spans, with `per_span` values for each: their maxima, or the offsets themselves.

    Two more jobs would otherwise take a launch each. It copies the learning rate for the backward pass, and
    writes each span's count of faults to `halt`, which `list_lookups` reduces to one flag.
    """
    pdl_wait(USE_PDL)
    span = tl.program_id(0)
    at = span * SPAN + tl.arange(0, SPAN)
    offset = tl.load(given + at, at <= bags, 0)
    previous = tl.load(given + at - 1, (at > 0) & (at < bags), 0)
    earlier = tl.zeros((SPAN,), tl.int32)
    for first in range(0, span * per_span, SPAN):
        before = first + tl.arange(0, SPAN)
        earlier = tl.maximum(earlier, _clamped(tl.load(maxima + before, before < span * per_span, 0), lookups))
    repaired = tl.where(at < bags, tl.maximum(_clamped(offset, lookups), tl.max(earlier)), lookups)
    # The scan crosses lanes a dozen times for each element, and sound offsets don't need it.
    if tl.max((_clamped(previous, lookups) > repaired).to(tl.int32)) > 0:
        repaired = tl.associative_scan(repaired, 0, larger)
    tl.store(offsets + at, repaired, at <= bags)
    if faults is not None:
        count = tl.sum(((repaired != offset) & (at <= bags)).to(tl.int32))
        report_faults(faults, alarm, count, BAD_OFFSETS)
        if halt is not None:
            tl.store(halt + span, count)
    if learning_rate is not None:
        tl.store(kept_learning_rate, tl.load(learning_rate), span == 0)
