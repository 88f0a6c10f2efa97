"""logits[rows, classes] -> keys[rows, 3 * k], among which are those of each row's k largest logits.

A program has one row. The groups' maxima give a bound that little more than k logits pass, and it collects those. Only
if they are over 2 * k does it search for the exact edge. Logits over the edge take the first 2 * k places, and those on
it the last k, lowest ids first. `head.keys` has the format, and the host sorts the few keys.
"""

import triton
import triton.language as tl

from halfwide.head import keys
from halfwide.head.kernels import search
from halfwide.head.kernels.search import GROUP, LANES, SLOTS, Row

NOTHING, LOW_BITS = tl.constexpr(keys.NOTHING), tl.constexpr(keys.LOW_BITS)


@triton.jit
def key_of(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))  # -0 ties with 0
    return tl.where(bits < 0, bits ^ LOW_BITS, bits).to(tl.int64) << 32 | (ids ^ LOW_BITS).to(tl.int64)


@triton.jit
def _write_keys(row: Row, edge: tl.tensor, out: tl.tensor, k: tl.tensor, vocab_start: tl.tensor) -> tl.tuple:
    """Write the keys that fit. Return how many logits are over the edge, and how many on it."""
    count = search.list_groups(row, edge)
    over, on = 0, 0
    for start in range(0, count, SLOTS):
        ids, logits = search.load_groups(row, start, count, SLOTS)
        ids, logits = ids.reshape(SLOTS * GROUP), logits.reshape(SLOTS * GROUP)
        is_over, is_on = logits > edge, logits == edge
        both = is_over.to(tl.int32) + (is_on.to(tl.int32) << 16)  # one scan counts both
        so_far, total = tl.cumsum(both), tl.sum(both)
        place = tl.where(is_over, over + (so_far & 0xFFFF), on + (so_far >> 16)).to(tl.int64) - 1
        fits = tl.where(is_over, place < 2 * k, is_on & (place < k))
        tl.store(out + tl.where(is_over, place, 2 * k + place), key_of(logits, ids + vocab_start), fits)
        over, on = over + (total & 0xFFFF), on + (total >> 16)
    return over, on


@triton.jit
def collect(row: Row, out: tl.tensor, k: tl.tensor, vocab_start: tl.tensor) -> None:
    """Fill out[3 * k]."""
    wide_k = k.to(tl.int64)
    bound, largest = search.bound_by_maxima(row, k, None, None)
    over, on = _write_keys(row, bound, out, wide_k, vocab_start)
    if over > 2 * wide_k:
        edge, _ = search.find_edge(row, search.bracket_from(bound, k), bound, k, False, largest, None)
        over, on = _write_keys(row, edge, out, wide_k, vocab_start)
    tl.debug_barrier()
    for start in range(0, k, LANES):
        place = start + tl.arange(0, LANES).to(tl.int64)
        tl.store(out + place, NOTHING, (place < k) & (place >= over))
        tl.store(out + wide_k + place, NOTHING, (place < k) & (wide_k + place >= over))
        tl.store(out + 2 * wide_k + place, NOTHING, (place < k) & (place >= on))


@triton.jit(do_not_specialize=["classes", "tile_width", "depth", "k", "vocab_start"])
def collect_top(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    lists: tl.tensor,
    classes: tl.tensor,
    tile_width: tl.tensor,
    depth: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    vocab_start: tl.tensor,
) -> None:
    row = search.open_row(logits, tile_sums, lists, classes, tile_width, depth)
    collect(row, out + tl.program_id(0) * 3 * k.to(tl.int64), k, vocab_start)
