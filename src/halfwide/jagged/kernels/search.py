"""Finding the segment in which a position lies: the last whose offset is at most that position.

Kernels divide their work by values and not by segments, so that one long segment costs as much as many short ones. A
program finds the segments of its tile's two ends, and each value then searches only between those.

Whatever the offsets hold, the answer is one of the segments, and nothing else is read.
"""

import triton
import triton.language as tl

from halfwide.jagged import configs

LEVEL_BITS = tl.constexpr(configs.LEVEL_BITS)


@triton.jit
def _narrowed(
    offsets: tl.tensor, segments: tl.tensor, found: tl.tensor, stride: tl.tensor, position: tl.tensor
) -> tl.tensor:
    probes = found + tl.arange(0, 1 << LEVEL_BITS) * stride
    exists = probes < segments
    return tl.max(tl.where(exists & (tl.load(offsets + probes, exists, 0) <= position), probes, found))


@triton.jit
def bracket(offsets: tl.tensor, segments: tl.tensor, levels: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The segments of two positions. Each of the `levels` steps reads 32 offsets at once, to save latency."""
    low = tl.full((), 0, tl.int32)
    high = tl.full((), 0, tl.int32)
    for level in range(levels):
        stride = 1 << (LEVEL_BITS * (levels - 1 - level))
        low = _narrowed(offsets, segments, low, stride, first)
        high = _narrowed(offsets, segments, high, stride, last)
    return low, high


@triton.jit
def bisect(offsets: tl.tensor, low: tl.tensor, high: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The segment of each position, from `low` to `high`. Within one segment this reads nothing."""
    bits = tl.sum((((high - low) >> tl.arange(0, 32)) > 0).to(tl.int32))
    found = low + tl.zeros_like(positions)
    for step in range(bits):
        further = tl.minimum(found + (1 << (bits - 1 - step)), high)
        found = tl.where(tl.load(offsets + further) <= positions, further, found)
    return found
