"""Launching the cache's kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding import configs
from halfwide.embedding.batch import Batch
from halfwide.embedding.configs import CacheConfig
from halfwide.embedding.launch.common import Launch, launcher
from halfwide.embedding.launch.listing import make_key_lister
from halfwide.embedding.launch.sorting import make_sort
from halfwide.embedding.layout import Geometry, block_of
from halfwide.embedding.problem import Host, Inputs, Problem, cache_of

KEYS = 256  # that a program probes
MOVES = 512  # that a program orders
LOOKUPS_PER_REGION = 32  # so that the sweep is in order down to a few rows
STAGED_BYTES = 64  # for each lookup; a quarter of the lookups may then each evict a row of 256 bytes
FLUSHED_LINES = 2**22  # are sorted at a time


def make_finder(problem: Problem, counts: bool = False) -> Callable[[Host | None, Tensor, Tensor], Tensor | None]:
    """The result gives each key's line, or None if there is no cache. With `counts`, keys without one are counted."""
    from halfwide.embedding.kernels.admit import find_lines

    if problem.layout.cache is None:
        return lambda host, directory, keys: None
    launch, new = launcher(find_lines, problem, KEYS, KEYS=KEYS), make_allocator(problem.device)

    def find(host: Host | None, directory: Tensor, keys: Tensor) -> Tensor:
        cache, slots = cache_of(host), new((keys.numel(),), (1,), torch.int32)
        counters = cache.counters if counts else None
        launch(ceil_div(keys.numel(), KEYS), keys, slots, cache.tags, counters, directory, keys.numel())
        return slots

    return find


def _mover(kernel: Any, problem: Problem, config: CacheConfig, **fixed: Any) -> Launch:
    sizes: dict[str, Any] = {"BLOCK": config.block, "ROWS": config.rows, "VECTOR": problem.layout.vector}
    return launcher(kernel, problem, config.threads, PITCH=problem.layout.line_width, **sizes, **fixed)


class _Grain(NamedTuple):
    """How keys fall into the regions that order the sweep, and into the pages that it marks for early writes."""

    shift: int
    regions: int
    page_shift: int
    page_mask: int  # -1 without early writes; past one mark for each lookup, pages share them


def _grain(problem: Problem, config: CacheConfig) -> _Grain:
    keys, row_bytes = problem.layout.no_key, problem.layout.line_width * problem.dtype.itemsize
    shift = max(0, keys.bit_length() - (problem.most_lookups // LOOKUPS_PER_REGION).bit_length() + 1)
    page_shift = (configs.PAGE_BYTES // row_bytes).bit_length() - 1
    pages = min(block_of((keys >> page_shift) + 1), problem.most_lookups) if config.writes_early else 0
    return _Grain(shift, (keys >> shift) + 1, page_shift, pages - 1)


class _Scratch(NamedTuple):
    # The missing rows, chained to their sets.
    links: Tensor
    offered_counts: Tensor | None
    chained_sets: Tensor
    tally: Tensor
    pages: Tensor | None
    # The moves as they are listed, and then in order.
    move_keys: Tensor
    move_lines: Tensor
    spans: Tensor
    slots: Tensor
    staging: Tensor


def _make_scratch(problem: Problem, shape: Geometry, grain: _Grain, lookups: int) -> _Scratch:
    from halfwide.embedding.kernels.admit import REGIONS

    def new(count: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(count, dtype=dtype, device=problem.device)

    width, fetches = problem.layout.line_width, min(lookups, shape.lines)  # at most, and as many writes
    counts = ceil_div(REGIONS.value + grain.regions, 4) * 4  # the marks that follow stay aligned
    zeros = new(counts + grain.page_mask + 1).zero_()
    return _Scratch(
        links=new(lookups),
        offered_counts=new(lookups) if shape.algorithm == "lfu" else None,
        chained_sets=new(min(lookups, shape.sets)),
        tally=zeros,
        pages=zeros[counts:] if grain.page_mask >= 0 else None,
        move_keys=new(2 * fetches, problem.layout.key_dtype),
        move_lines=new(2 * fetches),
        spans=new(2 * fetches, torch.int64),
        slots=new(2 * fetches),
        staging=new(min(fetches, STAGED_BYTES * lookups // (width * problem.dtype.itemsize)) * width, problem.dtype),
    )


def build_prefetch(problem: Problem, config: CacheConfig) -> Callable[[Inputs, Batch, Tensor | None], None]:
    from halfwide.embedding.kernels import admit, traffic

    shape, grain, compiled = problem.layout.cache, _grain(problem, config), False
    assert shape is not None
    list_keys, sort, new = make_key_lister(problem), make_sort(problem, config.sort), make_allocator(problem.device)
    sizes: dict[str, Any] = grain._asdict()
    brief: Callable[..., Launch] = functools.partial(launcher, problem=problem, brief=True, **sizes)
    count_lookups, probe = (
        brief(kernel, threads=KEYS, KEYS=KEYS) for kernel in (admit.count_lookups, admit.probe_rows)
    )
    choose = launcher(admit.admit_rows, problem, configs.wave_size(problem), SETS=config.sets, **sizes)
    start = brief(traffic.start_regions, threads=512, BLOCK=4096)
    order = brief(traffic.order_moves, threads=MOVES // 2, MOVES=MOVES)
    evict, exchange = (_mover(kernel, problem, config) for kernel in (traffic.evict_rows, traffic.exchange_rows))

    def carry_out(host: Host, directory: Tensor, keys: Tensor, own: _Scratch, held: int | None, batches: int) -> None:
        """Admit the chained rows, and move them."""
        cache, moves, listed = cache_of(host), own.slots.numel(), (own.move_keys, own.move_lines)
        lines = cache.tags, cache.dirty, cache.stamps, cache.line_counts, cache.heads, cache.clock
        choose(ceil_div(own.chained_sets.numel(), config.sets), keys, *own[:5], *listed, *lines, held, moves // 2)
        start(1, own.tally, cache.clock, cache.counters, batches)
        order(ceil_div(moves, MOVES), *listed, own.tally, own.spans, own.slots, directory)
        sweep, tiles = (host.weights, cache.lines, own.staging, own.spans, own.slots), ceil_div(moves, config.rows)
        seed, capacity = host.seed if problem.stochastic else None, own.staging.numel() // problem.layout.line_width
        evict(min(tiles, config.evicting), *sweep, cache.dirty, *listed, own.tally, seed, capacity)
        exchange(min(tiles, config.sweeping), *sweep, own.tally, capacity)

    def prefetch(inputs: Inputs, batch: Batch, keys: Tensor | None) -> None:
        """All scratch comes before the first change, so running out of memory leaves the cache whole."""
        nonlocal compiled
        host, cache, directory, lookups = inputs.host, cache_of(inputs.host), inputs.directory, batch.lookups
        assert host is not None
        keys = sort(list_keys(inputs, batch), new)[0] if keys is None else keys
        own = _make_scratch(problem, shape, grain, lookups)
        if lookups and not compiled:  # on an empty tally, so that no slow compiler comes between a tag and its row
            carry_out(host, directory, keys, own, inputs.held, 0)
            compiled = True
        if cache.row_counts is not None:
            count_lookups(ceil_div(lookups, KEYS), keys, cache.row_counts, directory, lookups)
        books = cache.tags, cache.stamps, cache.line_counts, cache.row_counts, cache.heads, cache.clock, cache.counters
        probe(ceil_div(lookups, KEYS), keys, *own[:5], *books, directory, lookups)
        carry_out(host, directory, keys, own, inputs.held, 1)

    return prefetch


def build_flush(problem: Problem, config: CacheConfig) -> Callable[[Host, Tensor, bool], None]:
    from halfwide.embedding.kernels.traffic import settle_lines

    launches = [_mover(settle_lines, problem, config, REREAD=reread) for reread in (False, True)]

    def flush(host: Host, directory: Tensor, reread: bool) -> None:
        cache, seed = cache_of(host), host.seed if problem.stochastic else None
        for first in range(0, cache.tags.numel(), FLUSHED_LINES):
            keys, order = cache.tags.view(-1)[first : first + FLUSHED_LINES].sort()
            programs = min(ceil_div(len(keys), config.rows), 4 * config.sweeping)
            lines = cache.lines, cache.dirty, keys, order, cache.counters
            launches[reread](programs, host.weights, *lines, seed, directory, first, len(keys))

    return flush
