"""The keys of each row's k largest logits. `head.keys` has their format, and the host sorts the few that are found.

    collect_top  logits[rows, classes] -> keys[rows, 3 * k], among which are the k largest
    update_top   a chunk of logits, and keys[rows, k] of the classes before it -> the same with this chunk
    take_listed  a chunk of logits -> those of its classes that each row lists

`collect_top` is for a few whole rows, and gives each a large program. The groups' maxima give a bound that little more
than k logits pass, and it collects those. Only if they are over 2 * k does it search for the exact edge. Logits over
the edge take the first 2 * k places, and those on it the last k, lowest ids first.

`update_top` is for thousands of rows, and gives each one wave. A row's k-th logit so far is the floor for storing the
next chunk, so of n tiles only about k * (1 + ln(n / k)) are ever stored or read.
"""

import triton
import triton.language as tl

from halfwide.head import keys
from halfwide.head.kernels import search
from halfwide.head.kernels.epilogues import MASKED, MIN_ROW_MAX
from halfwide.head.kernels.search import GROUP, LANES, SLOTS, Row
from halfwide.kernels.common import assume_multiple

NOTHING, LOW_BITS = tl.constexpr(keys.NOTHING), tl.constexpr(keys.LOW_BITS)
NO_RANK = tl.constexpr(keys.NOTHING >> 32)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits < 0, bits ^ LOW_BITS, bits)


@triton.jit
def _rank(logits: tl.tensor) -> tl.tensor:
    return _ordered(tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True)))  # -0 ties with 0


@triton.jit
def _key(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return _rank(logits).to(tl.int64) << 32 | (ids ^ LOW_BITS).to(tl.int64)


@triton.jit
def _collect(row: Row, edge: tl.tensor, out: tl.tensor, k: tl.tensor, vocab_start: tl.tensor) -> tl.tuple:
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
        tl.store(out + tl.where(is_over, place, 2 * k + place), _key(logits, ids + vocab_start), fits)
        over, on = over + (total & 0xFFFF), on + (total >> 16)
    return over, on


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
    wide_k = k.to(tl.int64)
    out += tl.program_id(0) * 3 * wide_k
    bound, largest = search.bound_by_maxima(row, k, None, None)
    over, on = _collect(row, bound, out, wide_k, vocab_start)
    if over > 2 * wide_k:
        edge, _ = search.find_edge(row, search.bracket_from(bound, k), bound, k, False, largest, None)
        over, on = _collect(row, edge, out, wide_k, vocab_start)
    tl.debug_barrier()
    for start in range(0, k, LANES):
        place = start + tl.arange(0, LANES).to(tl.int64)
        tl.store(out + place, NOTHING, (place < k) & (place >= over))
        tl.store(out + wide_k + place, NOTHING, (place < k) & (wide_k + place >= over))
        tl.store(out + 2 * wide_k + place, NOTHING, (place < k) & (place >= on))


@triton.jit(
    do_not_specialize=["classes", "vocab_start", "row_stride", "k"],
    do_not_specialize_on_alignment=["top_keys", "floors"],
)
def update_top(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    top_keys: tl.tensor,
    floors: tl.tensor,
    classes: tl.tensor,
    vocab_start: tl.tensor,
    row_stride: tl.tensor,
    k: tl.tensor,
    TILE_N: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """A tile's largest logits evict the row's least, one by one. A key is held as its two words: rank and tag."""
    row, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(classes, TILE_N)
    logits, tile_sums = logits + row * assume_multiple(row_stride, GROUP), tile_sums + row * tiles * 2
    place, columns = tl.arange(0, PLACES), tl.arange(0, TILE_N)
    held = tl.load(top_keys + row * k + place, place < k, other=NOTHING)
    ranks = tl.where(place < k, (held >> 32).to(tl.int32), LOW_BITS)  # a place past k is never the least
    tags = tl.where(held == NOTHING, place, held.to(tl.int32))  # no two places with one rank have one tag
    least = tl.min(ranks)
    for tile in range(tiles):
        if _rank(tl.load(tile_sums + 2 * tile)) > least:
            values = tl.load(logits + tile * TILE_N + columns)
            entrants = tl.where(values >= MIN_ROW_MAX, _rank(values), NO_RANK)
            largest = tl.max(entrants)
            for _ in range(tl.minimum(tl.sum((entrants > least).to(tl.int32)), k)):
                if largest > least:
                    column = tl.min(tl.where(entrants == largest, columns, TILE_N))
                    evicted = (ranks == least) & (tags == tl.min(tl.where(ranks == least, tags, LOW_BITS)))
                    ranks = tl.where(evicted, largest, ranks)
                    tags = tl.where(evicted, (vocab_start + tile * TILE_N + column) ^ LOW_BITS, tags)
                    entrants = tl.where(columns == column, NO_RANK, entrants)
                    largest, least = tl.max(entrants), tl.min(ranks)
    held = tl.where(ranks == NO_RANK, NOTHING, ranks.to(tl.int64) << 32 | tags.to(tl.int64))
    tl.store(top_keys + row * k + place, held, place < k)
    tl.store(floors + row, tl.where(least == NO_RANK, MASKED, _ordered(least).to(tl.float32, bitcast=True)))


@triton.jit(
    do_not_specialize=["classes", "first", "row_stride", "rows", "count"],
    do_not_specialize_on_alignment=["columns", "out"],
)
def take_listed(
    logits: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    row_stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`columns` and `out` are [rows, count]. The chunk starts at column `first`, and other entries are left alone."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + entry, entry < rows.to(tl.int64) * count, other=-1) - first
    is_here = (column >= 0) & (column < classes)
    tl.store(out + entry, tl.load(logits + entry // count * row_stride + column, is_here), is_here)
