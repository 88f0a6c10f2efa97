"""Deciding which rows the cache keeps. No row moves here: `cache_transfers.py` makes the transfers listed here.

The cache is set-associative. A *line* holds one row, and `tags` [sets, WAYS] has each line's key; `CacheTensors` in
`host/settings.py` describes the rest. These kernels run in this order, on a batch's sorted keys [lookups]:

    count_lookups   under LFU only: one program adds KEYS lookups to their rows' counts
    probe_rows      one program stamps the lines that KEYS lookups hit, and chains each missing row to its set
    admit_rows      one program takes SETS sets that have a chain, picks what each keeps, and lists the transfers

`find_lines` then gives any keys their lines, for the forward pass or the update.

A *chain* is a linked list through `heads` and `links`, built with an atomic exchange, which saves sorting the missing
rows by set. Its order varies from launch to launch, but a set keeps the best of its lines and its chain, so what it
keeps does not.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.host import settings
from halfwide.embedding.kernels.axes import TIES_GO_TO_LAST_AXIS
from halfwide.embedding.kernels.common import mix, pdl_wait
from halfwide.embedding.kernels.metadata import Metadata, Table, tables_of
from halfwide.embedding.layout import LOCATIONS
from halfwide.kernels.workarounds import exchange

CACHED = tl.constexpr(LOCATIONS.index("cached"))
KEY_BITS = tl.constexpr(settings.KEY_BITS)
MAX_PRIORITY = tl.constexpr(settings.MAX_PRIORITY)
MAX_COUNT = tl.constexpr(settings.MAX_COUNT)
GUEST_SHARE = tl.constexpr(settings.GUEST_SHARE)
HELD = tl.constexpr(2**63 - 1)  # the score of a line that must stay
LOOKUPS, ROWS, UNPLACED_LOOKUPS, MISSED_BY_TABLE = (
    tl.constexpr(settings.COUNTER[name]) for name in ("lookups", "rows", "unplaced_lookups", "missed_by_table")
)
# Places in a call's `tally`, which starts at zero: the counts of chains, missing rows, fetches and write-backs, and
# from REGIONS on the count of transfers in each region of 2^shift keys.
CHAINS, MISSES, FETCHES, WRITES, REGIONS = (tl.constexpr(place) for place in (0, 1, 2, 3, 32))


class Transfers(NamedTuple):
    """The lists that `admit_rows` writes. Fetches take their even places, and write-backs the odd ones."""

    keys: tl.tensor
    lines: tl.tensor
    tally: tl.tensor
    shift: tl.tensor


@triton.jit
def _cached_row(table: Table, key: tl.tensor) -> tl.tensor:
    """A key's number among the rows of the cached tables."""
    return key + (table.first_cached - table.first_key).to(key.dtype)


@triton.jit
def _set_of(row: tl.tensor, sets: tl.tensor) -> tl.tensor:
    """Each stretch of `sets` cached rows goes once round the sets, from a random start.

    So every set serves as many rows as any other, which a plain hash would not, and strided ids spread all the same.
    """
    stretch = row // sets
    count = sets.to(tl.uint32)
    return (((row - stretch * sets).to(tl.uint32) + mix(stretch) % count) % count).to(tl.int32)


@triton.jit
def _keys_at(keys: tl.tensor, at: tl.tensor, lookups: tl.tensor, no_key: tl.tensor) -> tl.tensor:
    return tl.load(keys + at, (at >= 0) & (at < lookups), no_key)


@triton.jit
def _line(tags: tl.tensor, own_set: tl.tensor, key: tl.tensor, live: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    """The line that holds each key, or -1."""
    ways = tl.arange(0, WAYS)[None, :]
    held = tl.load((tags + own_set * WAYS)[:, None] + ways, live[:, None], -1)
    way = tl.max(tl.where(held == key[:, None], ways, -1), 1)
    # This gather moves nothing but the layout, back to that of the keys. Without it Triton keeps what follows in the
    # tile's layout, where every lane of a set repeats it.
    way = tl.gather(way, tl.arange(0, way.shape[0]), 0)
    return tl.where(way < 0, -1, own_set * WAYS + way)


@triton.jit
def _is_cached(table: Table, key: tl.tensor, no_key: tl.tensor) -> tl.tensor:
    return (key < no_key) & (table.location == CACHED)


@triton.jit
def _count(counter: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Add the masked elements to a counter, and return its old value."""
    total = tl.sum(mask.to(tl.int32))
    return tl.atomic_add(counter, total.to(counter.dtype.element_ty), total > 0, sem="relaxed")


@triton.jit
def _append(counter: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A place in a shared list for each masked element, at the cost of one atomic."""
    return _count(counter, mask) + tl.cumsum(mask.to(tl.int32)) - 1


@triton.jit(do_not_specialize=["lookups", "sets", "entries", "tables", "no_key"])
def find_lines(
    keys: tl.tensor,
    line_ids: tl.tensor,
    tags: tl.tensor,
    counters: tl.tensor,
    metadata: tl.tensor,
    lookups: tl.tensor,
    sets: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    WAYS: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each lookup's line, or -1."""
    pdl_wait(USE_PDL)
    at = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key = _keys_at(keys, at, lookups, no_key)
    table = tables_of(Metadata(metadata, entries), tables, key, 1)
    cached = _is_cached(table, key, no_key)
    line = _line(tags, _set_of(_cached_row(table, key), sets), key, cached, WAYS)
    tl.store(line_ids + at, line, at < lookups)
    if counters is not None:
        _count(counters + UNPLACED_LOOKUPS, cached & (line < 0))


@triton.jit(do_not_specialize=["lookups", "entries", "tables", "no_key"])
def count_lookups(
    keys: tl.tensor,
    row_counts: tl.tensor,
    metadata: tl.tensor,
    lookups: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A segment of equal keys adds the position of its end, less that of its start: two atomics for any length."""
    pdl_wait(USE_PDL)
    at = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key = _keys_at(keys, at, lookups, no_key)
    opens = key != _keys_at(keys, at - 1, lookups, no_key)
    closes = key != _keys_at(keys, at + 1, lookups, no_key)
    table = tables_of(Metadata(metadata, entries), tables, key, 1)
    change = tl.where(closes, at + 1, 0) - tl.where(opens, at, 0)
    counts = row_counts + _cached_row(table, key)
    tl.atomic_add(counts, change, _is_cached(table, key, no_key) & (opens | closes), "relaxed")


@triton.jit
def _count_by_table(counters: tl.tensor, table: Table, missed: tl.tensor) -> None:
    """Keys are sorted, so few programs see more than one table."""
    first, last = tl.min(tl.where(missed, table.number, 2**31 - 1)), tl.max(tl.where(missed, table.number, -1))
    for later in range(0, last + 1 - first):  # gfx1201 miscompiles a `while` whose test is a reduction across waves
        _count(counters + MISSED_BY_TABLE + first + later, missed & (table.number == first + later))


@triton.jit
def _page(pages: tl.tensor, key: tl.tensor, page_shift: tl.tensor, page_mask: tl.tensor) -> tl.tensor:
    """The flag which says that this batch fetches a row from the key's page of host memory."""
    return pages + (key >> page_shift & page_mask)


@triton.jit(do_not_specialize=["lookups", "page_shift", "page_mask", "sets", "entries", "tables", "no_key"])
def probe_rows(
    keys: tl.tensor,
    links: tl.tensor,
    missed_counts: tl.tensor,
    chained_sets: tl.tensor,
    tally: tl.tensor,
    pages: tl.tensor,
    tags: tl.tensor,
    stamps: tl.tensor,
    line_counts: tl.tensor,
    row_counts: tl.tensor,
    heads: tl.tensor,
    clock: tl.tensor,
    counters: tl.tensor,
    metadata: tl.tensor,
    lookups: tl.tensor,
    page_shift: tl.tensor,
    page_mask: tl.tensor,
    sets: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    WAYS: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Stamp the lines that the sorted keys hit. Chain each missing row to its set, and mark its page."""
    pdl_wait(USE_PDL)
    at = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key = _keys_at(keys, at, lookups, no_key)
    table = tables_of(Metadata(metadata, entries), tables, key, 1)
    cached = _is_cached(table, key, no_key)
    row = _cached_row(table, key)
    first = cached & (key != _keys_at(keys, at - 1, lookups, no_key))
    own_set = _set_of(row, sets)
    line = _line(tags, own_set, key, first, WAYS)
    hit, missed = line >= 0, first & (line < 0)
    tl.store(stamps + line, 2 * tl.load(clock) + 3, hit)
    if row_counts is not None:
        count = tl.minimum(tl.load(row_counts + row, first, 0).to(tl.uint32), MAX_COUNT)
        tl.store(row_counts + row, count, first & (count == MAX_COUNT))
        tl.store(line_counts + line, count, hit)
        tl.store(missed_counts + at, count, missed)
    link = exchange(heads, own_set, at, missed)
    tl.store(links + at, link, missed)
    opens = missed & (link < 0)
    tl.store(chained_sets + _append(tally + CHAINS, opens), own_set, opens)
    if pages is not None:
        tl.store(_page(pages, key, page_shift, page_mask), 1, missed)
    _count(tally + MISSES, missed)
    _count(counters + LOOKUPS, cached)
    _count(counters + ROWS, first)
    _count_by_table(counters, table, missed)


@triton.jit
def _for_scatter(tile: tl.tensor) -> tl.tensor:
    """[sets, ways] on three axes, so that a scattered store finds each element in the lane that loaded it.

    A lane loads four neighbouring ways. Threads must then go along a set's lanes, and next across sets: see `axes.py`.
    """
    by_lane = tile.reshape(tile.shape[0], tile.shape[1] // 4, 4)
    return by_lane.permute(2, 0, 1) if TIES_GO_TO_LAST_AXIS else by_lane.permute(1, 0, 2)


@triton.jit
def _list_transfers(listed: Transfers, key: tl.tensor, line: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> None:
    ones = mask.to(tl.int32)
    in_set = tl.sum(ones, 1)
    total = tl.sum(in_set)
    first = tl.atomic_add(listed.tally + KIND, total, total > 0, sem="relaxed") + tl.cumsum(in_set) - in_set
    place = 2 * (first[:, None] + tl.cumsum(ones, 1) - 1).to(tl.int64) + (KIND - FETCHES)
    place, key, line, mask = _for_scatter(place), _for_scatter(key), _for_scatter(line), _for_scatter(mask)
    tl.store(listed.keys + place, key, mask)
    tl.store(listed.lines + place, line, mask)
    tl.atomic_add(listed.tally + REGIONS + (key >> listed.shift), 1, mask, "relaxed")


@triton.jit
def _worst_lines(scores: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each set's COUNT lowest scores, but for those that are held."""
    bar = tl.min(scores, 1, keep_dims=True)
    for _ in range(COUNT - 1):
        bar = tl.min(tl.where(scores > bar, scores, HELD), 1, keep_dims=True)
    return (scores <= bar) & (scores < HELD)


@triton.jit
def _early_writes(page: tl.tensor, leaving: tl.tensor, full: tl.tensor, room: tl.tensor) -> tl.tensor:
    """Up to `room` of a full set's dirty lines that are `leaving` soon, on pages that the sweep visits.

    A write to a page that is being fetched from costs no address translation. Few such lines are hit again.
    """
    due = leaving & (tl.min(full.to(tl.int32), 1, keep_dims=True) > 0)
    due &= tl.load(page, due, 0) != 0
    return due & (tl.cumsum(due.to(tl.int32), 1) <= room)


@triton.jit(do_not_specialize=["held", "most_writes", "shift", "page_shift", "page_mask"])
def admit_rows(
    keys: tl.tensor,
    links: tl.tensor,
    missed_counts: tl.tensor,
    chained_sets: tl.tensor,
    tally: tl.tensor,
    pages: tl.tensor,
    listed_keys: tl.tensor,
    listed_lines: tl.tensor,
    tags: tl.tensor,
    dirty: tl.tensor,
    stamps: tl.tensor,
    line_counts: tl.tensor,
    heads: tl.tensor,
    clock: tl.tensor,
    held: tl.tensor,
    most_writes: tl.tensor,
    shift: tl.tensor,
    page_shift: tl.tensor,
    page_mask: tl.tensor,
    WAYS: tl.constexpr,
    SETS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each row of a set's chain takes the place of the worst line, if it is better. A lane holds a few ways.

    A score is a priority above a key. An empty line has the lowest. A line that this batch or one of the `held` before
    it has used has the highest, and stays. Under LFU the worst few lines of a set score below any row, so a rare row
    gets a line as a *guest*. Without one it would be read twice and written once over the bus, outside the sweep.
    """
    pdl_wait(USE_PDL)
    at = tl.program_id(0) * SETS + tl.arange(0, SETS)
    chains = tl.load(tally + CHAINS)
    if tl.program_id(0) * SETS >= chains:
        return
    live = at < chains
    way = tl.arange(0, WAYS)[None, :]
    own_set = tl.load(chained_sets + at, live, 0)
    line = own_set[:, None] * WAYS + way
    now = 2 * tl.load(clock) + 2
    node = tl.load(heads + own_set, live, -1)
    old_key = tl.load(tags + line, live[:, None], -1)
    was_dirty = tl.load(dirty + line, live[:, None], 0) > 0
    age = tl.minimum((now + 1 - tl.load(stamps + line, live[:, None], 0)).to(tl.uint32), MAX_PRIORITY).to(tl.int32)
    priority = MAX_PRIORITY - age if line_counts is None else 2 * tl.load(line_counts + line, live[:, None], 0)
    old = tl.where(age < 2 * (held + 1), HELD, priority.to(tl.int64) << KEY_BITS | old_key)
    old = tl.where(old_key < 0, -1 - way.to(tl.int64), old)
    if line_counts is None:
        leaving = 4 * age >= 3 * tl.max(age, 1, keep_dims=True)
    else:
        leaving = _worst_lines(old, WAYS // GUEST_SHARE)
        old = tl.where(leaving, old - 2**62, old)
    scores = old
    while tl.max(node) >= 0:
        new_priority = tl.full((SETS,), MAX_PRIORITY - 1, tl.int32)
        if line_counts is not None:
            new_priority = 2 * tl.load(missed_counts + node, node >= 0, 0) + 1
        offer = (new_priority.to(tl.int64) << KEY_BITS | tl.load(keys + node, node >= 0, 0))[:, None]
        wins = (node >= 0)[:, None] & (scores == tl.min(scores, 1, keep_dims=True)) & (offer > scores)
        scores = tl.where(wins, offer, scores)
        node = tl.load(links + node, node >= 0, -1)
    taken = scores != old
    new_key = (scores & (1 << KEY_BITS) - 1).to(old_key.dtype)
    written = taken & was_dirty
    if pages is not None:  # each new row brings an equal share of the room in the list of write-backs
        share = tl.maximum(most_writes // tl.load(tally + MISSES), 1)
        room = tl.sum(tl.where(taken, tl.minimum(share, WAYS), 0) - written.to(tl.int32), 1, keep_dims=True)
        idle = was_dirty & ~taken & (age >= 2 * (held + 1))
        written |= _early_writes(_page(pages, old_key, page_shift, page_mask), idle & leaving, old_key >= 0, room)
    tl.debug_barrier()  # all lanes have read what some now write
    tl.store(heads + own_set, -1, live)
    tl.store(tags + line, new_key, taken)
    tl.store(stamps + line, now, taken)
    if line_counts is not None:
        tl.store(line_counts + line, scores >> KEY_BITS + 1, taken)
    listed = Transfers(listed_keys, listed_lines, tally, shift)
    _list_transfers(listed, new_key, line, taken, FETCHES)
    _list_transfers(listed, old_key, line, written, WRITES)
