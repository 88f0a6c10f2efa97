"""A stable radix sort of a large batch's keys [lookups], for NVIDIA GPUs.

It gives the sorted keys, and beside each its *value*: its position, or a word that the caller has for that position.
On the way a key travels above its value in one int64, a *pair*. Unlike `torch.sort` it passes over only the bits that
differ within a partition (`partitions.py`), from the lowest: twice for tables of up to four million rows. A pass is
the classic reduce-then-scan, so no program ever waits for another:

    count_digits     one program counts the digits of one tile of pairs
    scan_counts      one program sums a few digits' counts over the tiles
    scatter_digits   one program moves a tile's pairs to their places

The largest digit is kept for `no_key`. Those pairs end up last in their partition, and the last pass moves them to the
end of the batch. Pairs are ranked by warp votes, as in CUB's match-based radix rank. Tensors have one element for each
thread, and tuples of them are arrays in registers. SIZES is a `configs.sorting.RadixSizes` of constexprs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels import ptx
from halfwide.embedding.kernels.common import pdl_wait
from halfwide.embedding.kernels.metadata import BatchShape, Metadata
from halfwide.embedding.kernels.partitions import Partitions, Tile, find_tile, load_tile, store_tile


class Digits(NamedTuple):
    """How a pass gets a key's digit."""

    first_key: tl.tensor
    shift: tl.tensor
    mask: tl.tensor
    no_key: tl.tensor


@triton.jit
def _digits_of(tile: Tile, number: tl.tensor, no_key: tl.tensor) -> Digits:
    return Digits(tile.first_key, number * tile.bits, (1 << tile.bits) - 1, no_key)


@triton.jit
def _digit(pair: tl.tensor, digits: Digits, SIZES: tl.constexpr) -> tl.tensor:
    key = (pair >> 32).to(tl.int32)
    return tl.where(key < digits.no_key, key - digits.first_key >> digits.shift & digits.mask, SIZES.digits - 1)


@triton.jit
def _load_pairs(
    pairs: tl.tensor, values: tl.tensor, at: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, ITEMS: tl.constexpr
) -> tl.tuple:
    """The first pass gets bare keys, and `values` unless those are positions. Past `end` the key is the largest."""
    held, left = (), end - at
    for step in tl.static_range(0, ITEMS * STRIDE, STRIDE):
        if pairs.dtype.element_ty == tl.int32:
            value = at + step if values is None else tl.load(values + at + step, left > step)
            held += (tl.load(pairs + at + step, left > step, 2**31 - 1).to(tl.int64) << 32 | value.to(tl.uint32),)
        else:
            held += (tl.load(pairs + at + step, left > step, 2**63 - 1),)
    return held


@triton.jit(
    do_not_specialize=["lookups", "size", "ranks", "number", "tables_each", "entries", "tables", "no_key"],
)
def count_digits(
    pairs: tl.tensor,
    counts: tl.tensor,
    records: tl.tensor,
    metadata: tl.tensor,
    offsets: tl.tensor,
    variable_batch: tl.tensor,
    lookups: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    number: tl.tensor,
    tables_each: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    SIZES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`counts` is [tiles, digits], and `number` the pass's. The first pass leaves each tile's record for the rest."""
    pdl_wait(USE_PDL)
    thread = tl.arange(0, SIZES.threads)
    if pairs.dtype.element_ty == tl.int32:
        shape = BatchShape(variable_batch, size, ranks, None)
        parts = Partitions(Metadata(metadata, entries), shape, offsets, tables, tables_each, lookups, no_key)
        tile = find_tile(parts, SIZES.passes, SIZES.tile, SIZES.threads)
        store_tile(records, tile)
    else:
        tile = load_tile(records)
    histogram = ptx.allocate(4 * SIZES.digits)
    held = _load_pairs(pairs, None, tile.first + thread, tile.end, SIZES.threads, SIZES.items)
    for first in tl.static_range(0, SIZES.digits, SIZES.threads):
        ptx.write_words(histogram + 4 * (first + thread), (tl.zeros_like(thread),))
    tl.debug_barrier()
    for item in tl.static_range(SIZES.items):
        if tile.first + item * SIZES.threads < tile.end:  # padding would queue at one counter
            is_real = tile.first + item * SIZES.threads + thread < tile.end
            ptx.add(histogram + 4 * _digit(held[item], _digits_of(tile, number, no_key), SIZES), is_real.to(tl.int32))
    tl.debug_barrier()
    for first in tl.static_range(0, SIZES.digits, SIZES.threads):
        (count,) = ptx.read_words(histogram + 4 * (first + thread), 1)
        tl.store(counts + tl.program_id(0) * SIZES.digits + first + thread, count)


@triton.jit(do_not_specialize=["tiles"])
def scan_counts(
    counts: tl.tensor,
    tiles: tl.tensor,
    DIGITS: tl.constexpr,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Replace each count by the sum of those in earlier tiles, of any partition, and add a row of totals.

    That row also carries the sums from one trip to the next, which saves a reduction across warps.
    """
    pdl_wait(USE_PDL)
    digit = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.arange(0, TILES)[:, None]
    totals = tl.broadcast_to(counts + tiles * DIGITS + digit, (TILES, COLUMNS))
    for first in range(0, tiles, TILES):
        tile = first + row
        own = tl.load(counts + tile * DIGITS + digit, tile < tiles, 0)
        through = tl.load(totals, first > 0, 0) + tl.cumsum(own, 0)
        tl.store(counts + tile * DIGITS + digit, through - own, tile < tiles)
        tl.debug_barrier()  # every thread has loaded the totals
        tl.store(totals, through, row == TILES - 1)
        tl.debug_barrier()  # the next trip loads what one thread has stored


@triton.jit
def _own_counts(counts: tl.tensor, row: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """A row of `counts`, of which each thread looks after a few neighbouring digits."""
    OWN: tl.constexpr = SIZES.digits // SIZES.threads
    own = ()
    for digit in tl.static_range(OWN):
        own += (tl.load(counts + row * SIZES.digits + OWN * tl.arange(0, SIZES.threads) + digit),)
    return own


@triton.jit
def _counters_of(counters: tl.tensor, warp: tl.constexpr, SIZES: tl.constexpr) -> tl.tensor:
    """The address of a warp's 16-bit counters of this thread's digits."""
    return counters + 2 * (warp * SIZES.digits + SIZES.digits // SIZES.threads * tl.arange(0, SIZES.threads))


@triton.jit
def _added(words: tl.tuple, others: tl.tuple) -> tl.tuple:
    sums = ()
    for word in tl.static_range(len(words)):
        sums += (words[word] + others[word],)
    return sums


@triton.jit
def _place_digits(
    counters: tl.tensor, moves: tl.tensor, counts: tl.tensor, tile: Tile, lookups: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Turn each warp's counts into its first places in the ordered tile, and find how far a digit moves on leaving it.

    `lookups` is None, except in the last pass.
    """
    WORDS: tl.constexpr = SIZES.digits // SIZES.threads // 2  # a word has the counters of two digits
    thread = tl.arange(0, SIZES.threads)
    before_partition, before_tile = (
        _own_counts(counts, tile.first_tile, SIZES),
        _own_counts(counts, tl.program_id(0), SIZES),
    )
    after_partition = _own_counts(counts, tile.end_tile, SIZES)
    in_tile = ptx.read_words(_counters_of(counters, 0, SIZES), WORDS)
    for warp in tl.static_range(1, SIZES.threads // 32):
        in_tile = _added(in_tile, ptx.read_words(_counters_of(counters, warp, SIZES), WORDS))
    # One scan serves the partition, in the high half of a size, and the tile, in the low half.
    sizes, total = (), tl.zeros(thread.shape, tl.int64)
    for digit in tl.static_range(2 * WORDS):
        in_partition = (after_partition[digit] - before_partition[digit]).to(tl.int64)
        sizes += (in_partition << 32 | in_tile[digit // 2] >> digit % 2 * 16 & 0xFFFF,)
        total += sizes[digit]
    starts = tl.cumsum(total) - total

    places, own_moves = (), ()
    first_target = tile.start
    if lookups is not None:  # the earlier partitions' pairs of `no_key` make room
        first_target -= tl.load(counts + (tile.first_tile + 1) * SIZES.digits - 1)
    for digit in tl.static_range(2 * WORDS):
        target = first_target + (starts >> 32).to(tl.int32) + before_tile[digit] - before_partition[digit]
        if lookups is not None and digit == 2 * WORDS - 1:
            first_unused = lookups - tl.load(counts + (tl.num_programs(0) + 1) * SIZES.digits - 1)
            target = tl.where(thread == SIZES.threads - 1, first_unused + before_tile[digit], target)
        places += (starts.to(tl.int32),)
        own_moves += (target - places[digit],)
        starts += sizes[digit]
    firsts = ()
    for word in tl.static_range(WORDS):
        firsts += (places[2 * word] | places[2 * word + 1] << 16,)
        ptx.write_words(moves + 8 * (WORDS * thread + word), (own_moves[2 * word], own_moves[2 * word + 1]))
    for warp in tl.static_range(SIZES.threads // 32):
        in_warp = ptx.read_words(_counters_of(counters, warp, SIZES), WORDS)
        ptx.write_words(_counters_of(counters, warp, SIZES), firsts)
        firsts = _added(firsts, in_warp)


@triton.jit(do_not_specialize=["lookups", "number", "no_key"])
def scatter_digits(
    pairs: tl.tensor,
    values: tl.tensor,
    counts: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    out_keys: tl.tensor,
    lookups: tl.tensor,
    number: tl.tensor,
    no_key: tl.tensor,
    SIZES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Order a tile in shared memory first, so that each digit leaves as neighbouring stores.

    The last pass is given `out_keys`, and writes bare values to `out`.
    """
    pdl_wait(USE_PDL)
    thread = tl.arange(0, SIZES.threads)
    tile = load_tile(records)
    if tile.first >= tile.end:
        return
    digits = _digits_of(tile, number, no_key)
    counters = ptx.allocate(8 * SIZES.tile)  # uint16 [warps, digits], and later the ordered tile
    moves = ptx.allocate(4 * SIZES.digits)  # int32 [digits]: a pair's target, less its place in the ordered tile
    own_counters = counters + thread // 32 * (2 * SIZES.digits)
    # A warp takes one stretch of the tile, so its ranks follow the positions.
    at = tile.first + thread // 32 * (32 * SIZES.items) + thread % 32
    held = _load_pairs(pairs, values, at, tile.end, 32, SIZES.items)
    zero = tl.zeros_like(thread)
    for first in tl.static_range(0, 2 * SIZES.threads // 32 * SIZES.digits, 16 * SIZES.threads):
        ptx.write_words(counters + first + 16 * thread, (zero, zero, zero, zero))
    tl.debug_barrier()
    ranks = ()
    for item in tl.static_range(SIZES.items):
        digit = _digit(held[item], digits, SIZES)
        ranks += (ptx.take_rank(own_counters + 2 * digit, ptx.peers_of(digit, SIZES.bits), digit << 17),)
    tl.debug_barrier()
    _place_digits(counters, moves, counts, tile, None if out_keys is None else lookups, SIZES)
    tl.debug_barrier()
    places = ()
    for item in tl.static_range(SIZES.items):
        places += (ptx.read_count(own_counters + (ranks[item] >> 16)) + (ranks[item] & 0xFFFF),)
    tl.debug_barrier()  # all threads have read the counters that the pairs replace
    for item in tl.static_range(SIZES.items):
        ptx.write_pair(counters + 8 * places[item], held[item])
    tl.debug_barrier()
    for done in tl.static_range(0, SIZES.tile, SIZES.threads):
        pair = ptx.read_pair(counters + 8 * (done + thread))
        (move,) = ptx.read_words(moves + 4 * _digit(pair, digits, SIZES), 1)
        target = move + (done + thread)
        is_real = tile.end - tile.first - thread > done
        if out_keys is None:
            tl.store(out + target, pair, is_real)
        else:
            tl.store(out_keys + target, pair >> 32, is_real)
            tl.store(out + target, pair.to(tl.int32), is_real)
