"""Summing each row's gradient in a fixed order, and applying the optimizer to it once.

The sorted lookups are cut into equal windows, so a hot row costs no program more than a cold one. Within a window,
the lookups of one row are a *run*. Short runs go many to a tile, and a long run has the whole tile to itself. A run
that a window's edge cuts leaves a partial sum, and `finish_rows` adds those up in order. No atomics are used.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import Directory, Table, clipped, larger, mix, rounded_at_random, table_at
from halfwide.embedding.kernels.optimizers import Settings, Step

SHORT = tl.constexpr(8)  # a tile of runs takes as long as its longest
FIELD = tl.constexpr(10)  # bits for a place or a count within a window
MASK = tl.constexpr(2**10 - 1)


class State(NamedTuple):
    weights: tl.tensor
    first: tl.tensor | None
    second: tl.tensor | None


class Window(NamedTuple):
    """A program's sorted lookups, and the gradient that they point into."""

    keys: tl.tensor
    sources: tl.tensor
    scales: tl.tensor | None
    gradient: tl.tensor
    limit: tl.tensor | None


class Tile(NamedTuple):
    """Rows that are being updated."""

    key: tl.tensor
    live: tl.tensor
    places: tl.tensor  # offsets of their elements
    inside: tl.tensor


@triton.jit
def _tile(table: Table, key: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    starts = table.base + (key - table.first_key.to(key.dtype)).to(tl.int64) * table.width
    return Tile(key, live, starts[:, None] + column, live[:, None] & (column < table.width))


@triton.jit
def _load_moment(moment: tl.tensor, tile: Tile, BY_ROW: tl.constexpr) -> tl.tensor:
    if moment is None:
        value = 0.0
    elif BY_ROW:
        value = tl.load(moment + tile.key[:, None], tile.live[:, None], 0.0)
    else:
        value = tl.load(moment + tile.places, tile.inside, 0.0)
    return value


@triton.jit
def _store_moment(moment: tl.tensor, tile: Tile, value: tl.tensor, BY_ROW: tl.constexpr) -> None:
    if BY_ROW:
        tl.store(moment + tile.key[:, None], value, tile.live[:, None])
    elif moment is not None:
        tl.store(moment + tile.places, value, tile.inside)


@triton.jit
def _load_state(state: State, tile: Tile, RULE: tl.constexpr) -> tl.tensor:
    w = tl.load(state.weights + tile.places, tile.inside, 0.0)
    return w, _load_moment(state.first, tile, RULE.first_by_row), _load_moment(state.second, tile, RULE.second_by_row)


@triton.jit
def _apply(
    state: State,
    table: Table,
    tile: Tile,
    old: tl.tuple,
    g: tl.tensor,
    step: Step,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    w, m, v = OPTIMIZER(old[0].to(tl.float32), g, old[1], old[2], table.width.to(tl.float32), step)
    if RULE.stochastic:
        w = rounded_at_random(w, tile.key, step.salt, state.weights.dtype.element_ty)
    tl.store(state.weights + tile.places, w, tile.inside)
    _store_moment(state.first, tile, m, RULE.first_by_row)
    _store_moment(state.second, tile, v, RULE.second_by_row)


@triton.jit
def _step(settings: Settings, learning_rate: tl.tensor, number: tl.tensor, seed: tl.tensor) -> tl.tensor:
    whole = tl.load(seed)
    return Step(settings, tl.load(learning_rate), number, mix(mix(whole ^ whole >> 32) + number.to(tl.uint32)))


@triton.jit
def _table_of(directory: Directory, tables: tl.tensor, key: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The last table that starts at or before a key."""
    first_keys = directory.fields + 3 * directory.entries - tables
    passed = tl.zeros((64,), tl.int32)
    for first in range(0, tables, 64):
        table = first + tl.arange(0, 64)
        passed += ((table < tables) & (tl.load(first_keys + table, table < tables, 0) <= key)).to(tl.int32)
    return table_at(directory, directory.entries - tables + tl.sum(passed) - 1, VECTOR)


@triton.jit
def _fits(table: Table, BLOCK: tl.constexpr) -> tl.tensor:
    return (table.width <= BLOCK) & (table.width > BLOCK // 2)


@triton.jit
def _gradient_rows(
    own: Window, table: Table, at: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    source = tl.multiple_of(tl.load(own.sources + at, live, 0), VECTOR)
    rows = clipped(
        tl.load(own.gradient + source[:, None] + column, live[:, None] & (column < table.width), 0.0), own.limit
    )
    if own.scales is not None:
        rows *= tl.load(own.scales + at, live, 0.0)[:, None]
    return rows


@triton.jit
def _list_runs(
    keys: tl.tensor,
    runs: tl.tensor,
    table: Table,
    first: tl.tensor,
    size: tl.tensor,
    lookups: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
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
def _short_runs(
    state: State,
    own: Window,
    step: Step,
    table: Table,
    runs: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    for done in range(0, count, ROWS):
        number = done + tl.arange(0, ROWS)
        run = tl.load(runs + number, number < count, 0)
        start, length = run & MASK, run >> FIELD
        tile = _tile(table, tl.load(own.keys + start), length > 0, BLOCK)
        old = _load_state(state, tile, RULE)  # from memory, while the gradient comes from L2
        g = _gradient_rows(own, table, start, length > 0, BLOCK, RULE.vector)
        for seen in range(0, tl.max(length) - 1):
            g += _gradient_rows(own, table, start + seen + 1, length > seen + 1, BLOCK, RULE.vector)
        _apply(state, table, tile, old, g, step, RULE, OPTIMIZER)


@triton.jit
def _long_run(
    state: State,
    own: Window,
    step: Step,
    table: Table,
    run: tl.tensor,
    partials: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    start, length, cuts = run & MASK, run >> FIELD & MASK, run >> 2 * FIELD
    only = tl.zeros((1,), tl.int32)
    tile = _tile(table, tl.load(own.keys + start + only), only == cuts, BLOCK)
    old = _load_state(state, tile, RULE)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for done in range(0, length, DEPTH * ROWS):
        for level in tl.static_range(DEPTH):
            seen = done + level * ROWS + tl.arange(0, ROWS)
            sums += _gradient_rows(own, table, start + seen, seen < length, BLOCK, RULE.vector)
    g = tl.sum(sums, 0, keep_dims=True)
    if cuts == 0:
        _apply(state, table, tile, old, g, step, RULE, OPTIMIZER)
    else:  # a window's first partial sum goes on from the window before, and its second opens a run
        column = tl.arange(0, BLOCK)[None, :]
        tl.store(partials + (1 - cuts % 2) * RULE.pitch + column, g, column < table.width)


@triton.jit
def _update_runs(
    state: State,
    own: Window,
    step: Step,
    table: Table,
    runs: tl.tensor,
    not_long: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    _short_runs(state, own, step, table, runs, not_long, BLOCK, ROWS, RULE, OPTIMIZER)
    for number in range(0, count - not_long):
        _long_run(
            state, own, step, table, tl.load(runs + not_long + number), partials, BLOCK, ROWS, DEPTH, RULE, OPTIMIZER
        )


@triton.jit(do_not_specialize=["lookups", "window", "entries", "tables", "no_key"])
def update_windows(
    weights: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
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
    window: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    TILES: tl.constexpr,
    WINDOW: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    if halt is not None:
        if tl.load(halt) != 0:
            return
    step = None
    if steps is not None:
        step = _step(settings, learning_rate, tl.load(steps) + 1, seed)
        # `steps` can't change while programs read it. The second kernel reads this copy, and writes `steps`.
        tl.store(this_step, step.number, tl.program_id(0) == 0)
    first = tl.program_id(0) * window
    size = tl.minimum(window, lookups - first)
    lane = tl.arange(0, WINDOW)
    position = tl.load(order + first + lane, lane < size, 0)
    tl.store(sorted_sources + first + lane, tl.load(sources + position, lane < size), lane < size)
    own_scales = None
    if scales is not None:
        own_scales = sorted_scales + first
        tl.store(own_scales + lane, tl.load(scales + position, lane < size), lane < size)
    own_partials = partials + tl.program_id(0).to(tl.int64) * (2 * RULE.pitch)

    done = 0
    key = tl.load(keys + first, size > 0, no_key)
    while key < no_key:  # once for each table in the window
        table = _table_of(Directory(fields, entries), tables, key, RULE.vector)
        listed = runs + first + done
        not_long, count, held = _list_runs(keys, listed, table, first, size, lookups, WINDOW)
        tl.debug_barrier()  # lanes now read what other lanes listed
        for number in tl.static_range(len(TILES)):
            if _fits(table, TILES[number].block):
                _update_runs(
                    State(weights, first_moment, second_moment),
                    Window(keys + first, sorted_sources + first, own_scales, gradient, limit),
                    step,
                    table,
                    listed,
                    not_long,
                    count,
                    own_partials,
                    TILES[number].block,
                    TILES[number].rows,
                    TILES[number].depth,
                    RULE,
                    OPTIMIZER,
                )
        done += held
        key = tl.load(keys + first + done, done < size, no_key)


@triton.jit
def _finish(
    state: State,
    table: Table,
    key: tl.tensor,
    partials: tl.tensor,
    windows: tl.tensor,
    step: Step,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """`partials` starts at the run's opening sum. One follows in each of the next `windows` windows."""
    only, column = tl.zeros((1,), tl.int32), tl.arange(0, BLOCK)[None, :]
    tile = _tile(table, key + only, only == 0, BLOCK)
    old = _load_state(state, tile, RULE)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for done in range(0, windows + 1, ROWS):
        part = done + tl.arange(0, ROWS)[:, None]
        slot = tl.maximum(2 * part - 1, 0).to(tl.int64)
        sums += tl.load(partials + slot * RULE.pitch + column, (part <= windows) & (column < table.width), 0.0)
    _apply(state, table, tile, old, tl.sum(sums, 0, keep_dims=True), step, RULE, OPTIMIZER)


@triton.jit(do_not_specialize=["lookups", "window", "entries", "tables", "no_key"])
def finish_rows(
    weights: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    keys: tl.tensor,
    partials: tl.tensor,
    fields: tl.tensor,
    learning_rate: tl.tensor,
    steps: tl.tensor,
    this_step: tl.tensor,
    seed: tl.tensor,
    halt: tl.tensor,
    settings: Settings,
    lookups: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    TILES: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """Each program updates the row, if there is one, whose run opens in its window and goes on past it."""
    if halt is not None:
        if tl.load(halt) != 0:
            return
    own = tl.program_id(0)
    if steps is not None:
        if own == 0:
            tl.store(steps, tl.load(this_step))
    first = own * window
    cut = first + window < lookups
    key = tl.load(keys + first + window, cut, no_key)
    last, before = tl.load(keys + first + window - 1, cut, -1), tl.load(keys + first - 1, cut & (own > 0), -1)
    if (key == no_key) | (key != last) | (key == before):
        return
    step = None
    if steps is not None:
        step = _step(settings, learning_rate, tl.load(this_step), seed)
    table = _table_of(Directory(fields, entries), tables, key, RULE.vector)
    windows, found = 0, 64
    while found == 64:
        later = own + 1 + windows + tl.arange(0, 64)
        found = tl.sum((tl.load(keys + later * window, later < tl.num_programs(0), -1) == key).to(tl.int32))
        windows += found
    opening = partials + (2 * own.to(tl.int64) + 1) * RULE.pitch
    for number in tl.static_range(len(TILES)):
        if _fits(table, TILES[number].block):
            _finish(
                State(weights, first_moment, second_moment),
                table,
                key,
                opening,
                windows,
                step,
                TILES[number].block,
                TILES[number].rows,
                RULE,
                OPTIMIZER,
            )
