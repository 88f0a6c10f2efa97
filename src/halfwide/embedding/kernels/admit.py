"""Deciding which rows a cache keeps. No row moves here: `traffic.py` carries out the moves that these kernels list.

A batch's missing rows are chained to their sets with an atomic exchange, which saves sorting them by set. The order of
a chain varies from run to run, but a set keeps the best of its lines and its chain, so what it keeps does not.
"""

import triton
import triton.language as tl

from halfwide.embedding.host import settings
from halfwide.embedding.kernels.common import CACHED, Directory, Table, follow, number_of, set_of, tables_of
from halfwide.kernels.workarounds import exchange

KEY_BITS = tl.constexpr(settings.KEY_BITS)
MAX_PRIORITY = tl.constexpr(settings.MAX_PRIORITY)
MAX_COUNT = tl.constexpr(settings.MAX_COUNT)
LOOKUPS, ROWS, UNPLACED_LOOKUPS, MISSED_BY_TABLE = (
    tl.constexpr(settings.COUNTER[name]) for name in ("lookups", "rows", "unplaced_lookups", "missed_by_table")
)
# A call's tally starts at zero: these four counts, and after a gap the moves in each region of the keys.
CHAINS, MISSES, FETCHES, WRITES, REGIONS = (tl.constexpr(place) for place in (0, 1, 2, 3, 32))


@triton.jit
def _keys_at(keys: tl.tensor, at: tl.tensor, lookups: tl.tensor, no_key: tl.tensor) -> tl.tensor:
    return tl.load(keys + at, (at >= 0) & (at < lookups), no_key)


@triton.jit
def _line(tags: tl.tensor, own_set: tl.tensor, key: tl.tensor, live: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    """The line that holds each key, or -1."""
    lines = own_set[:, None] * WAYS + tl.arange(0, WAYS)[None, :]
    return tl.max(tl.where(tl.load(tags + lines, live[:, None], -1) == key[:, None], lines, -1), 1)


@triton.jit
def _is_cached(table: Table, key: tl.tensor, no_key: tl.tensor) -> tl.tensor:
    return (key < no_key) & (table.location == CACHED)


@triton.jit
def _count(counter: tl.tensor, mask: tl.tensor) -> tl.tensor:
    total = tl.sum(mask.to(tl.int32))
    return tl.atomic_add(counter, total.to(counter.dtype.element_ty), total > 0, sem="relaxed")


@triton.jit
def _append(counter: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A place in a shared list for each masked element, for one atomic."""
    return _count(counter, mask) + tl.cumsum(mask.to(tl.int32)) - 1


@triton.jit(do_not_specialize=["lookups", "sets", "entries", "tables", "no_key"])
def find_lines(
    keys: tl.tensor,
    slots: tl.tensor,
    tags: tl.tensor,
    counters: tl.tensor,
    fields: tl.tensor,
    lookups: tl.tensor,
    sets: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    WAYS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each lookup's line, or -1."""
    follow(CHAINED)
    at = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key = _keys_at(keys, at, lookups, no_key)
    table = tables_of(Directory(fields, entries), tables, key, 1)
    cached = _is_cached(table, key, no_key)
    line = _line(tags, set_of(number_of(table, key), sets), key, cached, WAYS)
    tl.store(slots + at, line, at < lookups)
    if counters is not None:
        _count(counters + UNPLACED_LOOKUPS, cached & (line < 0))


@triton.jit(do_not_specialize=["lookups", "entries", "tables", "no_key"])
def count_lookups(
    keys: tl.tensor,
    row_counts: tl.tensor,
    fields: tl.tensor,
    lookups: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A run of sorted keys adds where it ends, less where it starts: two atomics, however hot the row is."""
    follow(CHAINED)
    at = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key = _keys_at(keys, at, lookups, no_key)
    opens, closes = key != _keys_at(keys, at - 1, lookups, no_key), key != _keys_at(keys, at + 1, lookups, no_key)
    table = tables_of(Directory(fields, entries), tables, key, 1)
    change = tl.where(closes, at + 1, 0) - tl.where(opens, at, 0)
    tl.atomic_add(
        row_counts + number_of(table, key), change, _is_cached(table, key, no_key) & (opens | closes), "relaxed"
    )


@triton.jit
def _count_by_table(counters: tl.tensor, table: Table, missed: tl.tensor) -> None:
    """Keys are sorted, so few programs see more than one table."""
    first, last = tl.min(tl.where(missed, table.number, 2**31 - 1)), tl.max(tl.where(missed, table.number, -1))
    for later in range(0, last + 1 - first):  # gfx1201 miscompiles a `while` whose test is a reduction across waves
        _count(counters + MISSED_BY_TABLE + first + later, missed & (table.number == first + later))


@triton.jit
def _page(pages: tl.tensor, key: tl.tensor, page_shift: tl.tensor, page_mask: tl.tensor) -> tl.tensor:
    return pages + (key >> page_shift & page_mask)


@triton.jit(do_not_specialize=["lookups", "page_shift", "page_mask", "sets", "entries", "tables", "no_key"])
def probe_rows(
    keys: tl.tensor,
    links: tl.tensor,
    offered_counts: tl.tensor,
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
    fields: tl.tensor,
    lookups: tl.tensor,
    page_shift: tl.tensor,
    page_mask: tl.tensor,
    sets: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    WAYS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Stamp the lines that the sorted keys hit. Chain each missing row to its set, and mark its page."""
    follow(CHAINED)
    at = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key = _keys_at(keys, at, lookups, no_key)
    table = tables_of(Directory(fields, entries), tables, key, 1)
    cached, number = _is_cached(table, key, no_key), number_of(table, key)
    first, own_set = cached & (key != _keys_at(keys, at - 1, lookups, no_key)), set_of(number, sets)
    line = _line(tags, own_set, key, first, WAYS)
    hit, missed = line >= 0, first & (line < 0)
    tl.store(stamps + line, 2 * tl.load(clock) + 3, hit)
    if row_counts is not None:
        count = tl.minimum(tl.load(row_counts + number, first, 0).to(tl.uint32), MAX_COUNT)
        tl.store(row_counts + number, count, first & (count == MAX_COUNT))
        tl.store(line_counts + line, count, hit)
        tl.store(offered_counts + at, count, missed)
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
def _list_moves(
    move_keys: tl.tensor,
    move_lines: tl.tensor,
    tally: tl.tensor,
    shift: tl.tensor,
    key: tl.tensor,
    line: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    """Fetches take the lists' even places, and writes the odd ones."""
    ones = mask.to(tl.int32)
    in_set = tl.sum(ones, 1)
    total = tl.sum(in_set)
    first = tl.atomic_add(tally + KIND, total, total > 0, sem="relaxed") + tl.cumsum(in_set) - in_set
    place = 2 * (first[:, None] + tl.cumsum(ones, 1) - 1).to(tl.int64) + (KIND - FETCHES)
    tl.store(move_keys + place, key, mask)
    tl.store(move_lines + place, line, mask)
    tl.atomic_add(tally + REGIONS + (key >> shift), ones, mask, "relaxed")


@triton.jit
def _due(page: tl.tensor, age: tl.tensor, full: tl.tensor, dirty: tl.tensor, room: tl.tensor) -> tl.tensor:
    """Dirty lines to write before their eviction: a full set's oldest quarter, where the sweep passes anyway.

    A write on a page that is being fetched from costs no translation. Few lines are hit again at that age.
    """
    due = dirty & (tl.min(full.to(tl.int32), 1, keep_dims=True) > 0) & (4 * age >= 3 * tl.max(age, 1, keep_dims=True))
    due &= tl.load(page, due, 0) != 0
    return due & (tl.cumsum(due.to(tl.int32), 1) <= room)


@triton.jit(do_not_specialize=["held", "most_writes", "shift", "page_shift", "page_mask"])
def admit_rows(
    keys: tl.tensor,
    links: tl.tensor,
    offered_counts: tl.tensor,
    chained_sets: tl.tensor,
    tally: tl.tensor,
    pages: tl.tensor,
    move_keys: tl.tensor,
    move_lines: tl.tensor,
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
    CHAINED: tl.constexpr,
) -> None:
    """Each row of a set's chain takes the place of the worst line, if it is better. A lane stands for a way."""
    follow(CHAINED)
    at, chains = tl.program_id(0) * SETS + tl.arange(0, SETS), tl.load(tally + CHAINS)
    if tl.program_id(0) * SETS >= chains:
        return
    live, way = at < chains, tl.arange(0, WAYS)[None, :]
    own_set = tl.load(chained_sets + at, live, 0)
    line, now = own_set[:, None] * WAYS + way, 2 * tl.load(clock) + 2
    node, old_key = tl.load(heads + own_set, live, -1), tl.load(tags + line, live[:, None], -1)
    was_dirty = tl.load(dirty + line, live[:, None], 0) > 0
    age = tl.minimum((now + 1 - tl.load(stamps + line, live[:, None], 0)).to(tl.uint32), MAX_PRIORITY).to(tl.int32)
    priority = MAX_PRIORITY - age if line_counts is None else 2 * tl.load(line_counts + line, live[:, None], 0)
    old = tl.where(age < 2 * (held + 1), 2**63 - 1, priority.to(tl.int64) << KEY_BITS | old_key)
    old = tl.where(old_key < 0, -1 - way.to(tl.int64), old)
    scores = old
    while tl.max(node) >= 0:
        wish = tl.full((SETS,), MAX_PRIORITY - 1, tl.int32)
        if line_counts is not None:
            wish = 2 * tl.load(offered_counts + node, node >= 0, 0) + 1
        offer = (wish.to(tl.int64) << KEY_BITS | tl.load(keys + node, node >= 0, 0))[:, None]
        wins = (node >= 0)[:, None] & (scores == tl.min(scores, 1, keep_dims=True)) & (offer > scores)
        scores = tl.where(wins, offer, scores)
        node = tl.load(links + node, node >= 0, -1)
    taken, new_key = scores != old, (scores & (1 << KEY_BITS) - 1).to(old_key.dtype)
    written = taken & was_dirty
    if pages is not None:  # each new row brings an equal share of the room in the list of writes
        share = tl.maximum(most_writes // tl.load(tally + MISSES), 1)
        room = tl.sum(tl.where(taken, tl.minimum(share, WAYS), 0) - written.to(tl.int32), 1, keep_dims=True)
        idle = was_dirty & ~taken & (age >= 2 * (held + 1))
        written |= _due(_page(pages, old_key, page_shift, page_mask), age, old_key >= 0, idle, room)
    tl.debug_barrier()  # all lanes have read what some now write
    tl.store(heads + own_set, -1, live)
    tl.store(tags + line, new_key, taken)
    tl.store(stamps + line, now, taken)
    if line_counts is not None:
        tl.store(line_counts + line, scores >> KEY_BITS + 1, taken)
    _list_moves(move_keys, move_lines, tally, shift, new_key, line, taken, FETCHES)
    _list_moves(move_keys, move_lines, tally, shift, old_key, line, written, WRITES)
