"""Updating the rows whose runs were cut by a window's edge, from the partial sums that `update_windows` left."""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import Directory, Table, follow, load_slots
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
from halfwide.kernels.workarounds import widened


@triton.jit
def _windows_after(
    keys: tl.tensor, key: tl.tensor, own: tl.tensor, lookups: tl.tensor, window: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    """How many windows after `own` its last run goes on in. The stride grows until it passes the run, then shrinks."""
    windows, stride, last = 0, 1, (lookups - 1 - REACH) // window
    while stride > 0:
        later = own + windows + stride * (1 + tl.arange(0, 64))
        found = tl.sum((tl.load(keys + later * window + REACH, later <= last, -1) == key).to(tl.int32))
        windows += found * stride
        stride = tl.where(found == 64, stride * 64, stride // 64)
    return windows


@triton.jit
def _finish(
    state: State,
    table: Table,
    key: tl.tensor,
    slots: tl.tensor,
    cut: tl.tensor,
    partials: tl.tensor,
    own: tl.tensor,
    windows: tl.tensor,
    step: Step,
    axes: Axes,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """The run opens in window `own`. Each of the next `windows` has a sum of it, but a whole fold has only one."""
    ROWS: tl.constexpr = axes.row.shape[1]
    each, live = tl.zeros_like(axes.row), axes.row == 0
    tile = make_tile(table, key + each, live, load_slots(slots, cut + each, live), axes)
    old = load_state(state, tile, axes, RULE)
    g = tl.zeros(tile.places.shape, tl.float32)
    to_fold = RULE.fold - own % RULE.fold
    folds = tl.maximum(windows + 1 - to_fold, 0) // RULE.fold
    parts = windows + 1 - folds * (RULE.fold - 1)
    for done in range(0, parts, ROWS * axes.depth.shape[2]):
        part = done + axes.depth * ROWS + axes.row
        at = own + part + tl.minimum(tl.maximum(part - to_fold, 0), folds) * (RULE.fold - 1)
        places = partials + (2 * at + (part == 0).to(tl.int32)).to(tl.int64) * RULE.pitch + axes.column
        g += tl.sum(widened(tl.load(places, (part < parts) & (axes.column < table.width), 0.0)), 2, keep_dims=True)
    apply(state, table, tile, axes, old, tl.broadcast_to(tl.sum(g, 1, keep_dims=True), g.shape), step, RULE, OPTIMIZER)


@triton.jit(do_not_specialize=["lookups", "window", "entries", "tables", "no_key"])
def finish_rows(
    weights: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    lines: tl.tensor,
    dirty: tl.tensor,
    slots: tl.tensor,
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
    EDGES: tl.constexpr,
    RULE: tl.constexpr,
    OPTIMIZER: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Update each row whose run opens in one of this program's windows and goes on past its edge."""
    follow(CHAINED)
    if halt is not None:
        if tl.load(halt) != 0:
            return
    step = None
    if steps is not None:
        step = make_step(settings, learning_rate, tl.load(this_step), seed)
        tl.store(steps, step.number, tl.program_id(0) == 0)
    edge = tl.arange(0, EDGES)
    first = (tl.program_id(0) * EDGES + edge) * window
    cut = first + window + RULE.reach < lookups
    after = tl.load(keys + first + window + RULE.reach, cut, no_key)
    last, before = tl.load(keys + first + window - 1, cut, -1), tl.load(keys + first - 1, cut & (first > 0), -1)
    opens = ((after < no_key) & (after == last) & (after != before)).to(tl.int32)
    places = tl.cumsum(opens)
    for opened in range(0, tl.sum(opens)):
        own = tl.program_id(0) * EDGES + tl.sum((places <= opened).to(tl.int32))
        key = tl.load(keys + (own + 1) * window)
        table = table_of(Directory(fields, entries), tables, key, RULE.vector)
        windows = _windows_after(keys, key, own, lookups, window, RULE.reach)
        for number in tl.static_range(len(TILES)):
            if fits(table, TILES[number].block, RULE.on_host):
                _finish(
                    State(weights, first_moment, second_moment, lines, dirty),
                    table,
                    key,
                    slots,
                    (own + 1) * window,
                    partials,
                    own,
                    windows,
                    step,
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
