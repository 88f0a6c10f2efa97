"""A private copy of the offsets that every later kernel can trust: within the indices, and never falling."""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import count_faults, larger


@triton.jit
def _clamped(given: tl.tensor, lookups: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(given, 0), lookups).to(tl.int32)


@triton.jit(do_not_specialize=["lookups"], do_not_specialize_on_alignment=["given"])
def span_maxima(given: tl.tensor, maxima: tl.tensor, lookups: tl.tensor, SPAN: tl.constexpr) -> None:
    """Runs on every span but the last, so it needs no mask."""
    span = tl.program_id(0)
    tl.store(maxima + span, tl.max(_clamped(tl.load(given + span * SPAN + tl.arange(0, SPAN)), lookups)))


@triton.jit(do_not_specialize=["bags", "lookups"], do_not_specialize_on_alignment=["given"])
def repair_offsets(
    given: tl.tensor,
    offsets: tl.tensor,
    maxima: tl.tensor,
    faults: tl.tensor,
    learning_rate: tl.tensor,
    kept_learning_rate: tl.tensor,
    bags: tl.tensor,
    lookups: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    """It also notes the learning rate for the backward pass, which would otherwise take a launch."""
    span = tl.program_id(0)
    at = span * SPAN + tl.arange(0, SPAN)
    offset = tl.load(given + at, at <= bags, 0)
    earlier = tl.zeros((256,), tl.int32)
    for first in range(0, span, 256):
        before = first + tl.arange(0, 256)
        earlier = tl.maximum(earlier, tl.load(maxima + before, before < span, 0))
    repaired = tl.where(at < bags, tl.maximum(_clamped(offset, lookups), tl.max(earlier)), lookups)
    # The scan crosses lanes a dozen times for each element, and sound offsets don't need it.
    previous = tl.load(given + at - 1, (at > 0) & (at < bags), 0)
    if tl.max((_clamped(previous, lookups) > repaired).to(tl.int32)) > 0:
        repaired = tl.associative_scan(repaired, 0, larger)
    tl.store(offsets + at, repaired, at <= bags)
    count_faults(faults, tl.sum(((repaired != offset) & (at <= bags)).to(tl.int32)))
    if learning_rate is not None:
        tl.store(kept_learning_rate, tl.load(learning_rate), span == 0)
