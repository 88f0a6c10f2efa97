"""Cache transfers: fetching rows from host memory into lines, and writing dirty lines back.

What limits scattered rows is translating their addresses, and not the bus. So the fetches and write-backs that
`admit_rows` listed are merged into one *sweep* over the tables, in which neighbours share a translation and both
directions of the bus are busy. The kernels run in this order:

    scan_regions      one program turns the count of transfers in each region of keys into its first place
    order_transfers   one program moves TRANSFERS of them to their regions' in_host: a counting sort
    evict_rows        a persistent program copies ROWS outgoing lines at a time to `staging` [capacity, LINE_WIDTH]
    sweep_host        a persistent program makes ROWS transfers at a time

A line's old row and its new one lie far apart in host memory, which is why the old one waits for its turn in `staging`.
In the sweep's order, `host_rows` has each row's start in host memory above its width, and `targets` has the line for a
fetch, or -1 - n for the n-th write-back. `flush_lines` is apart from these, and serves `flush()`.
"""

import triton
import triton.language as tl

from halfwide.embedding.host import settings
from halfwide.embedding.kernels.cache_admission import FETCHES, MISSES, REGIONS, WRITES
from halfwide.embedding.kernels.common import pdl_wait
from halfwide.embedding.kernels.metadata import Metadata, row_start, tables_of
from halfwide.embedding.kernels.rounding import to_table_type
from halfwide.embedding.layout import MAX_WIDTH

BATCHES, MISSED, UNPLACED, WITH_MISSES, WRITTEN = (
    tl.constexpr(settings.COUNTER[name])
    for name in ("batches", "missed_rows", "unplaced_rows", "batches_with_misses", "written_rows")
)
WIDTH_BITS = tl.constexpr(MAX_WIDTH.bit_length())  # of an entry of `host_rows`


@triton.jit
def _add(counter: tl.tensor, amount: tl.tensor) -> None:
    tl.atomic_add(counter, tl.cast(amount, counter.dtype.element_ty), sem="relaxed")


@triton.jit(do_not_specialize=["batches", "regions"])
def scan_regions(
    tally: tl.tensor,
    clock: tl.tensor,
    counters: tl.tensor,
    batches: tl.tensor,
    regions: tl.tensor,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """It also advances the cache's clock by `batches`, and adds the batch to the statistics."""
    pdl_wait(USE_PDL)
    before = 0
    for first in range(0, regions, CHUNK):
        region = first + tl.arange(0, CHUNK)
        transfers = tl.load(tally + REGIONS + region, region < regions, 0)
        tl.store(tally + REGIONS + region, before + tl.cumsum(transfers) - transfers, region < regions)
        before += tl.sum(transfers)
    _add(clock, batches)
    _add(counters + BATCHES, batches)
    misses = tl.load(tally + MISSES)
    _add(counters + MISSED, misses)
    _add(counters + WITH_MISSES, misses > 0)
    _add(counters + UNPLACED, misses - tl.load(tally + FETCHES))
    _add(counters + WRITTEN, tl.load(tally + WRITES))


@triton.jit(do_not_specialize=["shift", "entries", "tables"])
def order_transfers(
    listed_keys: tl.tensor,
    listed_lines: tl.tensor,
    tally: tl.tensor,
    host_rows: tl.tensor,
    targets: tl.tensor,
    metadata: tl.tensor,
    shift: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    TRANSFERS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    at = tl.program_id(0).to(tl.int64) * TRANSFERS + tl.arange(0, TRANSFERS)
    at = tl.max_contiguous(at, 1)  # the loads then have the layout of the scattered stores, and nothing crosses lanes
    fetches, writes = tl.load(tally + FETCHES), tl.load(tally + WRITES)
    if tl.program_id(0) * (TRANSFERS // 2) >= tl.maximum(fetches, writes):
        return
    number, is_write = (at >> 1).to(tl.int32), at & 1 == 1
    live = number < tl.where(is_write, writes, fetches)
    key = tl.load(listed_keys + at, live, 0)
    place = tl.atomic_add(tally + REGIONS + (key >> shift), 1, live, "relaxed")
    table = tables_of(Metadata(metadata, entries), tables, key, 1)
    tl.store(host_rows + place, row_start(table, key) << WIDTH_BITS | table.width, live)
    tl.store(targets + place, tl.where(is_write, -1 - number, tl.load(listed_lines + at, live, 0)), live)


@triton.jit
def _elements(host_row: tl.tensor, column: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The offsets of rows' elements in host memory, and which of them exist."""
    start = (host_row >> WIDTH_BITS) // VECTOR * VECTOR
    width = (host_row & (1 << WIDTH_BITS) - 1).to(tl.int32)
    return start + column, column < width // VECTOR * VECTOR


@triton.jit(do_not_specialize=["capacity"])
def evict_rows(
    host_weights: tl.tensor,
    lines: tl.tensor,
    staging: tl.tensor,
    host_rows: tl.tensor,
    targets: tl.tensor,
    dirty: tl.tensor,
    listed_keys: tl.tensor,
    listed_lines: tl.tensor,
    tally: tl.tensor,
    seed: tl.tensor,
    capacity: tl.tensor,
    LINE_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Once `staging` is full, rows go straight to host memory. A negated dirty mark says that a line is clean."""
    pdl_wait(USE_PDL)
    transfers = tl.load(tally + FETCHES) + tl.load(tally + WRITES)
    column = tl.arange(0, BLOCK_D)[None, :]
    for done in range(0, transfers - tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS):
        at = done + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        number = (-1 - tl.load(targets + at, at < transfers, 0)).to(tl.int64)
        in_host, inside = _elements(tl.load(host_rows + at, number >= 0, 0), column, VECTOR)
        line = tl.load(listed_lines + 2 * number + 1, number >= 0, 0).to(tl.int64)
        key = tl.load(listed_keys + 2 * number + 1, number >= 0, 0)
        mark = tl.load(dirty + line, number >= 0, 0)
        cached = tl.load(lines + line * LINE_WIDTH + column, inside)
        rows = to_table_type(cached, key, mark, column, seed, host_weights.dtype.element_ty)
        tl.store(staging + number * LINE_WIDTH + column, rows, inside & (number < capacity))
        tl.store(host_weights + in_host, rows, inside & (number >= capacity))
        tl.debug_barrier()  # all lanes have read the marks
        tl.store(dirty + line, -mark, number >= 0)


@triton.jit(do_not_specialize=["capacity"])
def sweep_host(
    host_weights: tl.tensor,
    lines: tl.tensor,
    staging: tl.tensor,
    host_rows: tl.tensor,
    targets: tl.tensor,
    tally: tl.tensor,
    capacity: tl.tensor,
    LINE_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Fill the lines, and write the staged rows back. The next transfers are loaded while these are in flight."""
    pdl_wait(USE_PDL)
    transfers = tl.load(tally + FETCHES) + tl.load(tally + WRITES)
    column = tl.arange(0, BLOCK_D)[None, :]
    stride = tl.num_programs(0) * ROWS
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    host_row, target = tl.load(host_rows + at, at < transfers, 0), tl.load(targets + at, at < transfers, 0)
    for _ in range(0, transfers - tl.program_id(0) * ROWS, stride):
        in_host, inside = _elements(host_row, column, VECTOR)
        fetched = inside & (target >= 0)
        written = inside & (target < 0) & (-1 - target < capacity)
        on_device = tl.where(target < 0, -1 - target, target).to(tl.int64) * LINE_WIDTH + column
        new = tl.load(host_weights + in_host, fetched)
        old = tl.load(staging + on_device, written)
        at += stride
        host_row, target = tl.load(host_rows + at, at < transfers, 0), tl.load(targets + at, at < transfers, 0)
        tl.store(host_weights + in_host, old, written)
        tl.store(lines + on_device, new if new.dtype == lines.dtype.element_ty else new.to(tl.float32), fetched)


@triton.jit(do_not_specialize=["first_line", "count", "entries", "tables"])
def flush_lines(
    host_weights: tl.tensor,
    lines: tl.tensor,
    dirty: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    counters: tl.tensor,
    seed: tl.tensor,
    metadata: tl.tensor,
    first_line: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    REREAD: tl.constexpr,
    LINE_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write dirty lines back, ROWS at a time in the order of their sorted tags, which are `keys`.

    With REREAD, clean lines also take what the user has written to their rows in host memory.
    """
    pdl_wait(USE_PDL)
    column = tl.arange(0, BLOCK_D)[None, :]
    written = 0
    for done in range(0, count - tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS):
        at = done + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        key = tl.load(keys + at, at < count, -1)
        line = first_line + tl.load(order + at, at < count, 0)
        mark = tl.load(dirty + line, key >= 0, 0)
        is_dirty = mark > 0
        table = tables_of(Metadata(metadata, entries), tables, key, VECTOR)
        in_host = host_weights + row_start(table, key) + column
        inside = (key >= 0) & (column < table.width)
        cached = tl.load(lines + line * LINE_WIDTH + column, inside & (is_dirty | REREAD), 0.0)
        rows = to_table_type(cached, key, mark, column, seed, host_weights.dtype.element_ty)
        tl.store(in_host, rows, inside & is_dirty)
        if REREAD:  # an element that was not written keeps its line's extra precision
            stored = tl.load(in_host, inside & ~is_dirty, 0.0).to(tl.float32)
            same = stored.to(tl.int32, bitcast=True) == rows.to(tl.float32).to(tl.int32, bitcast=True)
            cached = tl.where(same, cached.to(tl.float32), stored).to(cached.dtype)
        written += tl.sum(is_dirty.to(tl.int32))
        tl.debug_barrier()  # all lanes have read what some now write
        if REREAD:
            tl.store(lines + line * LINE_WIDTH + column, cached, inside & ~is_dirty)
        tl.store(dirty + line, -mark, is_dirty)
    _add(counters + WRITTEN, written)
