"""Moving rows between host memory and the cache's lines.

What limits scattered rows is translating their addresses, and not the bus. So fetches and writes are merged into one
sweep over the tables, in which neighbours share a translation and both directions of the bus are busy. A line's old row
and its new one lie far apart, so the old one waits for its turn in a staging buffer.
"""

import triton
import triton.language as tl

from halfwide.embedding.host import settings
from halfwide.embedding.kernels.admit import FETCHES, MISSES, REGIONS, WRITES
from halfwide.embedding.kernels.common import Directory, follow, start_of, tables_of
from halfwide.embedding.kernels.rounding import for_host
from halfwide.embedding.layout import MAX_WIDTH

BATCHES, MISSED, UNPLACED, WITH_MISSES, WRITTEN = (
    tl.constexpr(settings.COUNTER[name])
    for name in ("batches", "missed_rows", "unplaced_rows", "batches_with_misses", "written_rows")
)
WIDTH_BITS = tl.constexpr(MAX_WIDTH.bit_length())  # a span is a row's start in host memory, above its width


@triton.jit
def _add(counter: tl.tensor, amount: tl.tensor) -> None:
    tl.atomic_add(counter, tl.cast(amount, counter.dtype.element_ty), sem="relaxed")


@triton.jit(do_not_specialize=["batches", "regions"])
def start_regions(
    tally: tl.tensor,
    clock: tl.tensor,
    counters: tl.tensor,
    batches: tl.tensor,
    regions: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program turns each region's count of moves into its first place in the sweep, and counts the batch."""
    follow(CHAINED)
    before = 0
    for first in range(0, regions, BLOCK):
        region = first + tl.arange(0, BLOCK)
        moves = tl.load(tally + REGIONS + region, region < regions, 0)
        tl.store(tally + REGIONS + region, before + tl.cumsum(moves) - moves, region < regions)
        before += tl.sum(moves)
    _add(clock, batches)
    _add(counters + BATCHES, batches)
    misses = tl.load(tally + MISSES)
    _add(counters + MISSED, misses)
    _add(counters + WITH_MISSES, misses > 0)
    _add(counters + UNPLACED, misses - tl.load(tally + FETCHES))
    _add(counters + WRITTEN, tl.load(tally + WRITES))


@triton.jit(do_not_specialize=["shift", "entries", "tables"])
def order_moves(
    move_keys: tl.tensor,
    move_lines: tl.tensor,
    tally: tl.tensor,
    spans: tl.tensor,
    slots: tl.tensor,
    fields: tl.tensor,
    shift: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    MOVES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A counting sort by region. A fetch's slot is its line, and that of the n-th write is -1 - n."""
    follow(CHAINED)
    at = tl.program_id(0).to(tl.int64) * MOVES + tl.arange(0, MOVES)
    fetches, writes = tl.load(tally + FETCHES), tl.load(tally + WRITES)
    if tl.program_id(0) * (MOVES // 2) >= tl.maximum(fetches, writes):
        return
    number, is_write = (at >> 1).to(tl.int32), at & 1 == 1
    live = number < tl.where(is_write, writes, fetches)
    key = tl.load(move_keys + at, live, 0)
    place = tl.atomic_add(tally + REGIONS + (key >> shift), 1, live, "relaxed")
    table = tables_of(Directory(fields, entries), tables, key, 1)
    tl.store(spans + place, start_of(table, key) << WIDTH_BITS | table.width, live)
    tl.store(slots + place, tl.where(is_write, -1 - number, tl.load(move_lines + at, live, 0)), live)


@triton.jit
def _elements(span: tl.tensor, column: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The offsets of rows' elements in host memory, and which of them exist."""
    start, width = (span >> WIDTH_BITS) // VECTOR * VECTOR, (span & (1 << WIDTH_BITS) - 1).to(tl.int32)
    return start + column, column < width // VECTOR * VECTOR


@triton.jit(do_not_specialize=["capacity"])
def evict_rows(
    host: tl.tensor,
    lines: tl.tensor,
    staging: tl.tensor,
    spans: tl.tensor,
    slots: tl.tensor,
    dirty: tl.tensor,
    move_keys: tl.tensor,
    move_lines: tl.tensor,
    tally: tl.tensor,
    seed: tl.tensor,
    capacity: tl.tensor,
    PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Copy each row that is to be written from its line: to the staging buffer, or to the host if that is full."""
    follow(CHAINED)
    moves, column = tl.load(tally + FETCHES) + tl.load(tally + WRITES), tl.arange(0, BLOCK)[None, :]
    for done in range(0, moves - tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS):
        at = done + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        number = (-1 - tl.load(slots + at, at < moves, 0)).to(tl.int64)
        places, inside = _elements(tl.load(spans + at, number >= 0, 0), column, VECTOR)
        line = tl.load(move_lines + 2 * number + 1, number >= 0, 0).to(tl.int64)
        key, mark = tl.load(move_keys + 2 * number + 1, number >= 0, 0), tl.load(dirty + line, number >= 0, 0)
        rows = for_host(tl.load(lines + line * PITCH + column, inside), key, mark, column, seed, host.dtype.element_ty)
        tl.store(staging + number * PITCH + column, rows, inside & (number < capacity))
        tl.store(host + places, rows, inside & (number >= capacity))
        tl.debug_barrier()  # all lanes have read the marks
        tl.store(dirty + line, -mark, number >= 0)


@triton.jit(do_not_specialize=["capacity"])
def exchange_rows(
    host: tl.tensor,
    lines: tl.tensor,
    staging: tl.tensor,
    spans: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    capacity: tl.tensor,
    PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The sweep: fill the lines, and write the staged rows."""
    follow(CHAINED)
    moves, column = tl.load(tally + FETCHES) + tl.load(tally + WRITES), tl.arange(0, BLOCK)[None, :]
    stride, at = tl.num_programs(0) * ROWS, tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    span, slot = tl.load(spans + at, at < moves, 0), tl.load(slots + at, at < moves, 0)
    for _ in range(0, moves - tl.program_id(0) * ROWS, stride):
        places, inside = _elements(span, column, VECTOR)
        fetched, written = inside & (slot >= 0), inside & (slot < 0) & (-1 - slot < capacity)
        near = tl.where(slot < 0, -1 - slot, slot).to(tl.int64) * PITCH + column
        new, old = tl.load(host + places, fetched), tl.load(staging + near, written)
        at += stride
        span, slot = tl.load(spans + at, at < moves, 0), tl.load(slots + at, at < moves, 0)
        tl.store(host + places, old, written)
        tl.store(lines + near, new if new.dtype == lines.dtype.element_ty else new.to(tl.float32), fetched)


@triton.jit(do_not_specialize=["first_line", "count", "entries", "tables"])
def settle_lines(
    host: tl.tensor,
    lines: tl.tensor,
    dirty: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    counters: tl.tensor,
    seed: tl.tensor,
    fields: tl.tensor,
    first_line: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    REREAD: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A flush, in the order of the sorted tags. With REREAD, clean lines take what was written to their rows."""
    follow(CHAINED)
    column, written = tl.arange(0, BLOCK)[None, :], 0
    for done in range(0, count - tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS):
        at = done + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        key, line = tl.load(keys + at, at < count, -1), first_line + tl.load(order + at, at < count, 0)
        mark = tl.load(dirty + line, key >= 0, 0)
        is_dirty = mark > 0
        table = tables_of(Directory(fields, entries), tables, key, VECTOR)
        places, inside = host + start_of(table, key) + column, (key >= 0) & (column < table.width)
        cached = tl.load(lines + line * PITCH + column, inside & (is_dirty | REREAD), 0.0)
        rows = for_host(cached, key, mark, column, seed, host.dtype.element_ty)
        tl.store(places, rows, inside & is_dirty)
        if REREAD:  # an element that was not written keeps what its line has beyond the table's precision
            stored = tl.load(places, inside & ~is_dirty, 0.0).to(tl.float32)
            same = stored.to(tl.int32, bitcast=True) == rows.to(tl.float32).to(tl.int32, bitcast=True)
            cached = tl.where(same, cached.to(tl.float32), stored).to(cached.dtype)
        written += tl.sum(is_dirty.to(tl.int32))
        tl.debug_barrier()  # all lanes have read what some now write
        if REREAD:
            tl.store(lines + line * PITCH + column, cached, inside & ~is_dirty)
        tl.store(dirty + line, -mark, is_dirty)
    _add(counters + WRITTEN, written)
