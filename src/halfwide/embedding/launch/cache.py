"""Launching the cache's kernels: finding lines, bringing a batch's rows in, and flushing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch
from halfwide.embedding.configs.cache import CacheConfig
from halfwide.embedding.configs.common import wave_size
from halfwide.embedding.launch.common import Binder, Launch
from halfwide.embedding.launch.listing import make_key_lister
from halfwide.embedding.launch.sorting import make_sort
from halfwide.embedding.layout import next_power_of_2
from halfwide.embedding.problem import HostTables, Inputs, Problem, cache_of

KEYS = 256  # that a program probes
SETS = 8  # that a program admits rows to
TRANSFERS = 512  # that a program orders
LOOKUPS_PER_REGION = 32  # so that the sweep is in order down to a few rows
PAGE_BYTES = 2**16  # of host memory, that share an address translation
STAGED_BYTES = 64  # for each lookup; a quarter of the lookups may then each evict a row of 256 bytes
FLUSHED_LINES = 2**22  # are sorted at a time


def make_line_finder(
    bind: Binder, counts: bool = False
) -> Callable[[HostTables | None, Tensor, Tensor], Tensor | None]:
    """The result gives each key's line, or None if there is no cache. With `counts`, keys without one are counted."""
    from halfwide.embedding.kernels.cache_admission import find_lines

    if bind.problem.layout.cache is None:
        return lambda host, metadata, keys: None
    launch, new = bind(find_lines, KEYS, KEYS=KEYS), make_allocator(bind.problem.device)

    def find(host: HostTables | None, metadata: Tensor, keys: Tensor) -> Tensor:
        cache = cache_of(host)
        line_ids = new((keys.numel(),), (1,), torch.int32)
        counters = cache.counters if counts else None
        launch(ceil_div(keys.numel(), KEYS), keys, line_ids, cache.tags, counters, metadata, keys.numel())
        return line_ids

    return find


def _bind_copier(kernel: Any, problem: Problem, config: CacheConfig, **fixed: Any) -> Launch:
    layout = problem.layout
    fixed |= {"LINE_WIDTH": layout.line_width, "BLOCK_D": config.block_d, "ROWS": config.rows, "VECTOR": layout.vector}
    return Binder(problem, config.backend)(kernel, config.threads, **fixed)


class _Regions(NamedTuple):
    """How keys fall into the regions that order the sweep, and into the pages that are flagged for early writes."""

    shift: int
    regions: int
    page_shift: int
    page_mask: int  # -1 without early writes; past one flag for each lookup, pages share flags


def _regions(problem: Problem, config: CacheConfig) -> _Regions:
    keys = problem.layout.no_key
    shift = max(0, keys.bit_length() - (problem.most_lookups // LOOKUPS_PER_REGION).bit_length() + 1)
    page_shift = (PAGE_BYTES // (problem.layout.line_width * problem.dtype.itemsize)).bit_length() - 1
    pages = min(next_power_of_2((keys >> page_shift) + 1), problem.most_lookups) if config.writes_early else 0
    return _Regions(shift=shift, regions=(keys >> shift) + 1, page_shift=page_shift, page_mask=pages - 1)


class _Misses(NamedTuple):
    """Scratch for the missing rows, which `probe_rows` writes and `admit_rows` reads. Both take it in this order."""

    links: Tensor  # by sorted position: the next row of the chain, or -1
    missed_counts: Tensor | None  # by sorted position: LFU's count of the row
    chained_sets: Tensor  # the sets that have a chain
    tally: Tensor
    pages: Tensor | None  # a flag for each page that is fetched from


class _Transfers(NamedTuple):
    """Scratch for the transfers: as `admit_rows` lists them, and in the order of the sweep."""

    listed_keys: Tensor
    listed_lines: Tensor
    host_rows: Tensor
    targets: Tensor
    staging: Tensor


def _make_scratch(problem: Problem, regions: _Regions, lookups: int) -> tuple[_Misses, _Transfers]:
    from halfwide.embedding.kernels.cache_admission import REGIONS

    def new(count: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(count, dtype=dtype, device=problem.device)

    shape, width = problem.layout.cache, problem.layout.line_width
    assert shape is not None
    counts = ceil_div(REGIONS.value + regions.regions, 4) * 4  # the pages' flags that follow stay aligned
    tally = new(counts + regions.page_mask + 1).zero_()
    missed_counts = new(lookups) if shape.algorithm == "lfu" else None
    pages = tally[counts:] if regions.page_mask >= 0 else None
    fetches = min(lookups, shape.lines)  # at most, and as many write-backs
    return _Misses(new(lookups), missed_counts, new(min(lookups, shape.sets)), tally, pages), _Transfers(
        listed_keys=new(2 * fetches, problem.layout.key_dtype),
        listed_lines=new(2 * fetches),
        host_rows=new(2 * fetches, torch.int64),
        targets=new(2 * fetches),
        staging=new(min(fetches, STAGED_BYTES * lookups // (width * problem.dtype.itemsize)) * width, problem.dtype),
    )


def build_prefetch(problem: Problem, config: CacheConfig) -> Callable[[Inputs, Batch, Tensor | None], None]:
    from halfwide.embedding.kernels.cache_admission import admit_rows, count_lookups, probe_rows
    from halfwide.embedding.kernels.cache_transfers import evict_rows, order_transfers, scan_regions, sweep_host

    bind = Binder(problem, config.backend)
    regions = _regions(problem, config)
    sizes: dict[str, Any] = regions._asdict()
    list_keys, sort, new = make_key_lister(bind), make_sort(bind, config.sort), make_allocator(problem.device)
    count, probe = (bind(kernel, KEYS, brief=True, KEYS=KEYS, **sizes) for kernel in (count_lookups, probe_rows))
    admit = bind(admit_rows, wave_size(problem), SETS=SETS, **sizes)
    scan = bind(scan_regions, 512, brief=True, CHUNK=4096, **sizes)
    order = bind(order_transfers, TRANSFERS // 2, brief=True, TRANSFERS=TRANSFERS, **sizes)
    evict, sweep = (_bind_copier(kernel, problem, config) for kernel in (evict_rows, sweep_host))
    is_compiled = False

    def admit_and_transfer(inputs: Inputs, keys: Tensor, misses: _Misses, own: _Transfers, batches: int) -> None:
        host, cache = inputs.host, cache_of(inputs.host)
        assert host is not None
        most = own.targets.numel()
        listed = own.listed_keys, own.listed_lines
        by_line = cache.tags, cache.dirty, cache.stamps, cache.line_counts, cache.heads, cache.clock
        admit(ceil_div(misses.chained_sets.numel(), SETS), keys, *misses, *listed, *by_line, inputs.held, most // 2)
        scan(1, misses.tally, cache.clock, cache.counters, batches)
        order(ceil_div(most, TRANSFERS), *listed, misses.tally, own.host_rows, own.targets, inputs.metadata)
        rows = host.weights, cache.lines, own.staging, own.host_rows, own.targets
        tiles = ceil_div(most, config.rows)
        seed = host.seed if problem.stochastic else None
        capacity = own.staging.numel() // problem.layout.line_width
        evict(min(tiles, config.evicting), *rows, cache.dirty, *listed, misses.tally, seed, capacity)
        sweep(min(tiles, config.sweeping), *rows, misses.tally, capacity)

    def prefetch(inputs: Inputs, batch: Batch, keys: Tensor | None) -> None:
        """All scratch comes before the first change, so running out of memory leaves the cache whole."""
        nonlocal is_compiled
        cache, lookups = cache_of(inputs.host), batch.lookups
        if keys is None:
            keys, _, run_sort = sort(list_keys(inputs, batch), new)
            run_sort()
        misses, transfers = _make_scratch(problem, regions, lookups)
        if lookups and not is_compiled:  # a first round with no misses, so no compiler comes between a tag and its row
            admit_and_transfer(inputs, keys, misses, transfers, batches=0)
            is_compiled = True
        if cache.row_counts is not None:
            count(ceil_div(lookups, KEYS), keys, cache.row_counts, inputs.metadata, lookups)
        state = cache.tags, cache.stamps, cache.line_counts, cache.row_counts, cache.heads, cache.clock, cache.counters
        probe(ceil_div(lookups, KEYS), keys, *misses, *state, inputs.metadata, lookups)
        admit_and_transfer(inputs, keys, misses, transfers, batches=1)

    return prefetch


def build_flush(problem: Problem, config: CacheConfig) -> Callable[[HostTables, Tensor, bool], None]:
    from halfwide.embedding.kernels.cache_transfers import flush_lines

    launches = {reread: _bind_copier(flush_lines, problem, config, REREAD=reread) for reread in (False, True)}

    def flush(host: HostTables, metadata: Tensor, reread: bool) -> None:
        cache = cache_of(host)
        seed = host.seed if problem.stochastic else None
        for first in range(0, cache.tags.numel(), FLUSHED_LINES):
            keys, order = cache.tags.view(-1)[first : first + FLUSHED_LINES].sort()
            programs = min(ceil_div(len(keys), config.rows), 4 * config.sweeping)
            lines = cache.lines, cache.dirty, keys, order, cache.counters
            launches[reread](programs, host.weights, *lines, seed, metadata, first, len(keys))

    return flush
