"""Summing each row's gradient in a fixed order, and applying the optimizer to it once.

The sorted lookups are cut into windows of nearly equal size, so a hot row costs no program more than a cold one. The
lookups of one row are a *run*. Short runs go many to a tile, and a long run has the whole tile to itself. A run that
a window's edge cuts leaves a partial sum, and `finish_rows` adds those up in order. No atomics are used.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import (
    Directory,
    Table,
    clipped,
    follow,
    larger,
    load_slots,
    program_after,
    unsigned,
)
from halfwide.embedding.kernels.optimizers import Settings, Step
from halfwide.embedding.kernels.rows import (
    Axes,
    State,
    apply,
    fits,
    load_state,
    make_axes,
    make_step,
    make_tile,
    table_of,
)

SHORT = tl.constexpr(8)  # a tile of runs takes as long as its longest
FIELD = tl.constexpr(10)  # bits for a place or a count within a window
MASK = tl.constexpr(2**10 - 1)


class Window(NamedTuple):
    """A program's sorted lookups, and the gradient that they point into."""

    keys: tl.tensor
    slots: tl.tensor | None
    sources: tl.tensor  # in vectors, which shows the compiler that they are aligned
    scales: tl.tensor | None
    gradient: tl.tensor
    limit: tl.tensor | None


class Runs(NamedTuple):
    """What `_list_runs` made."""

    listed: tl.tensor
    not_long: tl.tensor
    count: tl.tensor


@triton.jit
def _edge(keys: tl.tensor, nominal: tl.tensor, lookups: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    """An edge moves to the end of the run that it falls in, if that is within reach. So only hot rows are cut."""
    at = nominal + tl.arange(0, 32)
    last = tl.load(keys + nominal - 1, (nominal > 0) & (nominal < lookups), -1)
    rest = tl.sum((tl.load(keys + at, (at < lookups) & (at <= nominal + REACH), -2) == last).to(tl.int32))
    return tl.minimum(nominal + tl.where(rest > REACH, 0, rest), lookups)


@triton.jit
def _list_runs(
    keys: tl.tensor,
    runs: tl.tensor,
    table: Table,
    first: tl.tensor,
    size: tl.tensor,
    lookups: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Write a table's runs in this window to `runs`: single lookups, then short runs, then long or cut ones.

    A run is its start, its length, and two flags: cut at its start, cut at its end. Returns how many are not
    long, how many there are, and how many lookups they hold.
    """
    lane = tl.arange(0, WINDOW)
    at, inside = first + lane, lane < size
    key = tl.load(keys + at, inside, -1)
    continues = key == tl.load(keys + at - 1, inside & (at > 0), -1)
    goes_on = key == tl.load(keys + at + 1, inside & (at + 1 < lookups), -1)
    mine = (key >= table.first_key) & (key < table.first_key + table.rows)
    # -1 is the start of a run that began in an earlier window.
    start = tl.associative_scan(tl.where(continues, -1, lane), 0, larger)
    length = lane + 1 - tl.maximum(start, 0)
    ends = mine & (~goes_on | (lane == size - 1))
    kind = tl.where((start < 0) | goes_on | (length > SHORT), 2, tl.where(length > 1, 1, 0))
    # One scan counts all three kinds, each in its own bits.
    ticket = tl.where(ends, tl.full((WINDOW,), 1, tl.int32) << kind * FIELD, 0)
    totals = tl.sum(ticket)
    singles, not_long = totals & MASK, (totals & MASK) + (totals >> FIELD & MASK)
    place = ((tl.cumsum(ticket) - ticket) >> kind * FIELD) & MASK
    place += tl.where(kind == 2, not_long, tl.where(kind == 1, singles, 0))
    cuts = (start < 0).to(tl.int32) + 2 * goes_on.to(tl.int32)
    tl.store(runs + place, tl.maximum(start, 0) | length << FIELD | cuts << 2 * FIELD, ends)
    return not_long, not_long + (totals >> 2 * FIELD), tl.sum(mine.to(tl.int32))


@triton.jit
def _load_gradient(
    own: Window, table: Table, source: tl.tensor, live: tl.tensor, axes: Axes, VECTOR: tl.constexpr
) -> tl.tensor:
    return tl.load(own.gradient + unsigned(source) * VECTOR + axes.column, live & (axes.column < table.width), 0.0)


@triton.jit
def _weighted_sum(own: Window, rows: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    rows = clipped(rows, own.limit)
    if own.scales is not None:
        rows *= tl.load(own.scales + at, live, 0.0)
    return tl.sum(rows, 2, keep_dims=True)


@triton.jit
def _next_tile(own: Window, runs: Runs, number: tl.tensor, row: tl.tensor) -> tl.tuple:
    """For each row of a tile: its run, key and line, and its first lookup's source. A long run is dealt to all rows."""
    beyond = number - tl.cdiv(runs.not_long, row.shape[1])
    at = tl.where(beyond < 0, number * row.shape[1] + row, runs.not_long + beyond)
    run = tl.load(runs.listed + at, at < tl.where(beyond < 0, runs.not_long, runs.count), 0)
    skipped = tl.where(beyond < 0, 0, row)
    source = tl.load(own.sources + (run & MASK) + skipped, skipped < (run >> FIELD & MASK), 0)
    return run, tl.load(own.keys + (run & MASK)), load_slots(own.slots, run & MASK, run > 0), source


@triton.jit
def _update_runs(
    state: State,
    own: Window,
    step: Step,
    table: Table,
    runs: Runs,
    partials: tl.tensor,
    axes: Axes,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = axes.row.shape[1]
    DEPTH: tl.constexpr = axes.depth.shape[2]
    short_tiles = tl.cdiv(runs.not_long, ROWS)
    run, key, slot, source = _next_tile(own, runs, 0, axes.row)
    for number in range(0, short_tiles + runs.count - runs.not_long):
        is_long = number >= short_tiles
        skipped, stride = tl.where(is_long, axes.row, 0), tl.where(is_long, ROWS, 1)
        start, length = (run & MASK) + skipped, (run >> FIELD & MASK) - skipped
        tile = make_tile(table, key, (run > 0) & (run >> 2 * FIELD == 0) & (skipped == 0), slot, axes)
        old = load_state(state, tile, axes, RULE)
        rows = _load_gradient(own, table, source, length > 0, axes, RULE.vector)
        largest = tl.max(run)
        longest, cuts = largest >> FIELD & MASK, largest >> 2 * FIELD
        # The next tile's chain of small loads hides behind these. The barrier keeps them all ahead of their uses.
        run, key, slot, source = _next_tile(own, runs, number + 1, axes.row)
        tl.debug_barrier()
        g = _weighted_sum(own, rows, start, length > 0)
        if longest > stride:
            seen = (1 + axes.depth) * stride
            sources = tl.load(own.sources + start + seen, seen < length, 0)
            for _ in range(0, longest - stride, stride * DEPTH):
                more = _load_gradient(own, table, sources, seen < length, axes, RULE.vector)
                later = seen + stride * DEPTH
                sources = tl.load(own.sources + start + later, later < length, 0)
                tl.debug_barrier()
                g += _weighted_sum(own, more, start + seen, seen < length)
                seen += stride * DEPTH
        if is_long:
            g = tl.broadcast_to(tl.sum(g, 1, keep_dims=True), g.shape)
        if cuts == 0:
            apply(state, table, tile, axes, old, g, step, RULE, OPTIMIZER)
        else:  # a window's first partial sum goes on from the window before, and its second opens a run
            places = partials + (1 - cuts % 2 + axes.row) * RULE.pitch + axes.column
            tl.store(places, g, (axes.row == 0) & (axes.column < table.width))


@triton.jit(do_not_specialize=["lookups", "first_program", "window", "entries", "tables", "no_key"])
def update_windows(
    weights: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    lines: tl.tensor,
    dirty: tl.tensor,
    slots: tl.tensor,
    gradient: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_scales: tl.tensor,
    runs: tl.tensor,
    partials: tl.tensor,
    fields: tl.tensor,
    learning_rate: tl.tensor,
    steps: tl.tensor,
    this_step: tl.tensor,
    seed: tl.tensor,
    halt: tl.tensor,
    settings: Settings,
    limit: tl.tensor,
    lookups: tl.tensor,
    first_program: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    TILES: tl.constexpr,
    WINDOW: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    if halt is not None:
        if tl.load(halt) != 0:
            return
    program = program_after(first_program)
    step = None
    if steps is not None:
        step = make_step(settings, learning_rate, tl.load(steps) + 1, seed)
        # `steps` can't change while programs read it. The second kernel reads this copy, and writes `steps`.
        tl.store(this_step, step.number, program == 0)
    nominal = program * window
    at = nominal + tl.arange(0, WINDOW)
    position = tl.load(order + at, at < lookups, 0)
    first = _edge(keys, nominal, lookups, RULE.reach)
    size = _edge(keys, nominal + window, lookups, RULE.reach) - first
    inside = (at >= first) & (at < first + size)
    tl.store(sorted_sources + at, tl.load(sources + position, inside) // RULE.vector, inside)
    own_scales = None
    if scales is not None:
        own_scales = sorted_scales + first
        tl.store(sorted_scales + at, tl.load(scales + position, inside), inside)
    own_slots = None
    if slots is not None:
        own_slots = slots + first
    own_partials = partials + program.to(tl.int64) * (2 * RULE.pitch)

    done = 0
    key = tl.load(keys + first, size > 0, no_key)
    while key < no_key:  # once for each table in the window
        table = table_of(Directory(fields, entries), tables, key, RULE.vector)
        listed = runs + first + done
        not_long, count, held = _list_runs(keys, listed, table, first, size, lookups, WINDOW)
        tl.debug_barrier()  # lanes now read what other lanes listed
        for number in tl.static_range(len(TILES)):
            if fits(table, TILES[number].block, RULE.on_host):
                _update_runs(
                    State(weights, first_moment, second_moment, lines, dirty),
                    Window(keys + first, own_slots, sorted_sources + first, own_scales, gradient, limit),
                    step,
                    table,
                    Runs(listed, not_long, count),
                    own_partials,
                    make_axes(
                        TILES[number].block,
                        TILES[number].lanes,
                        TILES[number].rows,
                        TILES[number].depth,
                        TILES[number].vector,
                    ),
                    RULE,
                    OPTIMIZER,
                )
        done += held
        key = tl.load(keys + first + done, done < size, no_key)
