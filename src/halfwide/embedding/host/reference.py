"""The cache on the `torch` route. It leaves the same rows in each set as the kernels do."""

from collections.abc import Iterator

import torch
from torch import Tensor

from halfwide.embedding.batch import Batch
from halfwide.embedding.bounds import Faults
from halfwide.embedding.host.settings import COUNTER, GUEST_SHARE, KEY_BITS, MAX_COUNT, MAX_PRIORITY, CacheTensors
from halfwide.embedding.layout import Layout
from halfwide.embedding.problem import HostTables, Inputs, Problem, cache_of
from halfwide.embedding.reference import bags, formulas, row_placement
from halfwide.embedding.reference.masked_gather import Selection, put, read, select, without_autocast, write

FLUSHED_ELEMENTS = 2**24  # at a time
_HELD = 2**63 - 1  # the score of a line that must stay


def _by_width(layout: Layout, rows: row_placement.Rows, mask: Tensor) -> Iterator[tuple[int, Selection]]:
    tables = zip(layout.tables, layout.locations, strict=True)
    for width in sorted({width for (count, width), location in tables if count and location == "cached"}):
        yield width, select(mask & (rows.width == width))


def _to_table_type(problem: Problem, host: HostTables, values: Tensor, lines: Tensor) -> Tensor:
    cache, bits = cache_of(host), None
    if problem.stochastic and problem.dtype not in (torch.float32, cache.lines.dtype):
        marks = -cache.dirty.view(-1)[lines].abs()
        bits = formulas.noise(host.seed, marks, cache.tags.view(-1)[lines], values.shape[1])
    return formulas.rounded(values, problem.dtype, bits)


def _write_back(problem: Problem, host: HostTables, metadata: Tensor, lines: Tensor, mask: Tensor) -> None:
    """Write those of the masked lines that are dirty."""
    cache, layout = cache_of(host), problem.layout
    marks = cache.dirty.view(-1)[lines]
    rows = row_placement.find(layout, metadata, cache.tags.view(-1)[lines], None)
    mask = mask & (marks > 0)
    for width, own in _by_width(layout, rows, mask):
        values = _to_table_type(
            problem, host, read(cache.lines, own.of(lines) * layout.line_width, width), lines[own.at]
        )
        write(host.weights, own.of(rows.start), values, own.real.any())
    put(cache.dirty, lines, -marks, mask)
    cache.counters[COUNTER["written_rows"]] += mask.sum()


def _scores(cache: CacheTensors, sets: Tensor, now: Tensor, held: int) -> Tensor:
    """Of each way of these sets: -1 if it is empty, and above any row's if it is held."""
    tags = cache.tags[sets].long()
    ages = (now + 1 - cache.stamps[sets]).long() & 0xFFFFFFFF
    if cache.line_counts is None:
        priorities = MAX_PRIORITY - ages.clamp(max=MAX_PRIORITY)
    else:
        priorities = 2 * cache.line_counts[sets].long()
    scores = torch.where(ages < 2 * (held + 1), _HELD, priorities << KEY_BITS | tags)
    return torch.where(tags < 0, -1, scores)


def _places(cache: CacheTensors, sets: Tensor, offers: Tensor, now: Tensor, held: int) -> Tensor:
    """The line that each offer wins, or -1. A set's n-th best offer meets its n-th worst line."""
    count, ways = cache.tags.shape
    by_offer = offers.argsort(descending=True)
    grouped, by_set = torch.where(offers < 0, count, sets)[by_offer].sort(stable=True)
    ranks = torch.arange(len(sets), device=sets.device) - torch.searchsorted(grouped, grouped)
    ranks = torch.empty_like(ranks).scatter_(0, by_offer[by_set], ranks)
    worst_first = _scores(cache, sets, now, held).sort(dim=1, stable=True)
    if cache.line_counts is not None:
        guests = worst_first.values[:, : ways // GUEST_SHARE]
        guests.masked_fill_(guests < _HELD, -1)
    worst, way = (part.gather(1, ranks.clamp(max=ways - 1)[:, None])[:, 0] for part in worst_first)
    return torch.where((ranks < ways) & (offers > worst), sets * ways + way, -1)


@without_autocast
def prefetch(problem: Problem, inputs: Inputs, batch: Batch, keys: Tensor | None) -> None:
    """`keys` are sorted, if the caller has them."""
    layout, host, cache = problem.layout, inputs.host, cache_of(inputs.host)
    assert host is not None
    keys = (bags.list_keys(layout, inputs, batch, Faults()).keys.sort().values if keys is None else keys).long()
    rows = row_placement.find(layout, inputs.metadata, keys, cache)
    now = 2 * (cache.clock + 1)
    is_first = (rows.number >= 0) & (keys.diff(prepend=keys[:1] - 1) != 0)
    hits, misses = is_first & (rows.line >= 0), is_first & (rows.line < 0)

    put(cache.stamps, rows.line, now + 1, hits)
    priorities = counts = torch.full_like(keys, MAX_PRIORITY - 1)
    if cache.line_counts is not None and cache.row_counts is not None and len(cache.row_counts):
        lookups = torch.searchsorted(keys, keys, right=True) - torch.searchsorted(keys, keys)
        counts = (cache.row_counts[rows.number.clamp(min=0)] + lookups).clamp(max=MAX_COUNT)
        priorities = 2 * counts + 1
        put(cache.row_counts, rows.number, counts, is_first)
        put(cache.line_counts, rows.line, counts, hits)
    offers = torch.where(misses, priorities << KEY_BITS | keys, -1)
    lines = _places(cache, row_placement.set_of(rows.number, len(cache.tags)), offers, now, inputs.held or 0)
    placed = lines >= 0

    # At each point every row is right where its tag says it is, so running out of memory loses nothing.
    _write_back(problem, host, inputs.metadata, lines, placed)
    put(cache.tags, lines, keys.new_full((), -1), placed)
    for width, own in _by_width(layout, rows, placed):
        values = formulas.rounded(read(host.weights, own.of(rows.start), width), cache.lines.dtype, None)
        write(cache.lines, own.of(lines) * layout.line_width, values, own.real.any())
    put(cache.tags, lines, keys, placed)
    put(cache.stamps, lines, now, placed)
    if cache.line_counts is not None:
        put(cache.line_counts, lines, counts, placed)

    cache.clock.add_(1)
    cache.counters[COUNTER["batches"]] += 1
    tallies = {"lookups": rows.number >= 0, "rows": is_first, "missed_rows": misses, "unplaced_rows": misses & ~placed}
    for name, mask in (tallies | {"batches_with_misses": misses.any()}).items():
        cache.counters[COUNTER[name]] += mask.sum()
    cache.counters.index_add_(0, COUNTER["missed_by_table"] + rows.table, misses.long())


def _reread(problem: Problem, host: HostTables, metadata: Tensor, lines: Tensor) -> None:
    """Take what was written to the tables. An element that was not keeps its line's extra precision."""
    cache, layout = cache_of(host), problem.layout
    rows = row_placement.find(layout, metadata, cache.tags.view(-1)[lines], None)
    for width, own in _by_width(layout, rows, cache.dirty.view(-1)[lines] <= 0):
        starts = own.of(lines) * layout.line_width
        cached, stored = read(cache.lines, starts, width), read(host.weights, own.of(rows.start), width)
        same = _to_table_type(problem, host, cached, lines[own.at]).float().view(torch.int32) == stored.view(
            torch.int32
        )
        values = formulas.rounded(torch.where(same, cached, stored), cache.lines.dtype, None)
        write(cache.lines, starts, values, own.real.any())


@without_autocast
def flush(problem: Problem, host: HostTables, metadata: Tensor, reread: bool) -> None:
    count = cache_of(host).tags.numel()
    at_once = max(1, FLUSHED_ELEMENTS // problem.layout.line_width)
    for first in range(0, count, at_once):
        lines = torch.arange(first, min(count, first + at_once), device=metadata.device)
        if reread:
            _reread(problem, host, metadata, lines)
        _write_back(problem, host, metadata, lines, lines >= 0)
