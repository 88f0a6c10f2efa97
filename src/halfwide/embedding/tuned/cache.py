"""Launching the cache's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch
from halfwide.embedding.layout import block_of
from halfwide.embedding.problem import Host, Inputs, Problem, cache_of
from halfwide.embedding.tuned import configs
from halfwide.embedding.tuned.configs import CacheConfig
from halfwide.embedding.tuned.launching import Launch, launcher
from halfwide.embedding.tuned.listing import make_key_lister
from halfwide.embedding.tuned.sorting import make_sort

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


def build_prefetch(problem: Problem, config: CacheConfig) -> Callable[[Inputs, Batch, Tensor | None], None]:
    from halfwide.embedding.kernels import admit, traffic

    layout, shape, new = problem.layout, problem.layout.cache, make_allocator(problem.device)
    assert shape is not None
    list_keys, sort = make_key_lister(problem), make_sort(problem, config.sort)
    shift = max(0, layout.no_key.bit_length() - (problem.most_lookups // LOOKUPS_PER_REGION).bit_length() + 1)
    regions, brief = (layout.no_key >> shift) + 1, functools.partial(launcher, problem=problem, brief=True)
    row_bytes, compiled = layout.line_width * problem.dtype.itemsize, False
    page_shift = (configs.PAGE_BYTES // row_bytes).bit_length() - 1
    # Past one mark for each lookup, pages share them.
    marks = min(block_of((layout.no_key >> page_shift) + 1), problem.most_lookups) if config.writes_early else 0
    counts = ceil_div(admit.REGIONS.value + regions, 4) * 4  # the marks that follow stay aligned
    paging: dict[str, Any] = {"page_shift": page_shift, "page_mask": marks - 1}
    count_lookups = brief(admit.count_lookups, threads=KEYS, KEYS=KEYS)
    probe = brief(admit.probe_rows, threads=KEYS, KEYS=KEYS, **paging)
    choose = launcher(admit.admit_rows, problem, configs.wave_size(problem), shift=shift, SETS=config.sets, **paging)
    start = brief(traffic.start_regions, threads=512, regions=regions, BLOCK=4096)
    order = brief(traffic.order_moves, threads=MOVES // 2, shift=shift, MOVES=MOVES)
    evict, exchange = (_mover(kernel, problem, config) for kernel in (traffic.evict_rows, traffic.exchange_rows))

    def prefetch(inputs: Inputs, batch: Batch, keys: Tensor | None) -> None:
        """All scratch comes before the first change, so running out of memory leaves the cache whole."""
        nonlocal compiled
        host, cache, directory, lookups = inputs.host, cache_of(inputs.host), inputs.directory, batch.lookups
        assert host is not None
        keys = sort(list_keys(inputs, batch))[0] if keys is None else keys
        most, chains = min(lookups, shape.lines), min(lookups, shape.sets)
        capacity = min(most, STAGED_BYTES * lookups // row_bytes)
        tally = torch.zeros(counts + marks, dtype=torch.int32, device=problem.device)
        links, chained_sets = new((lookups,), (1,), torch.int32), new((chains,), (1,), torch.int32)
        offered_counts = None if cache.row_counts is None else new((lookups,), (1,), torch.int32)
        move_keys, move_lines, spans, slots = (
            new((2 * most,), (1,), dtype) for dtype in (layout.key_dtype, torch.int32, torch.int64, torch.int32)
        )
        staging = new((capacity * layout.line_width,), (1,), problem.dtype)

        chaining = keys, links, offered_counts, chained_sets, tally, tally[counts:] if marks else None
        sweep, tiles = (host.weights, cache.lines, staging, spans, slots), ceil_div(2 * most, config.rows)
        seed = host.seed if problem.stochastic else None

        def carry_out(batches: int) -> None:
            lines = cache.tags, cache.dirty, cache.stamps, cache.line_counts, cache.heads, cache.clock
            choose(ceil_div(chains, config.sets), *chaining, move_keys, move_lines, *lines, inputs.held, most)
            start(1, tally, cache.clock, cache.counters, batches)
            order(ceil_div(2 * most, MOVES), move_keys, move_lines, tally, spans, slots, directory)
            evict(min(tiles, config.evicting), *sweep, cache.dirty, move_keys, move_lines, tally, seed, capacity)
            exchange(min(tiles, config.sweeping), *sweep, tally, capacity)

        if lookups and not compiled:  # on an empty tally, so that no slow compiler comes between a tag and its row
            carry_out(0)
            compiled = True
        if cache.row_counts is not None:
            count_lookups(ceil_div(lookups, KEYS), keys, cache.row_counts, directory, lookups)
        probe(ceil_div(lookups, KEYS), *chaining, cache.tags, *cache[3:], directory, lookups)
        carry_out(1)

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
