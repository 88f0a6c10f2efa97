"""The `triton` route: which kernels each op launches, in what order, and with what scratch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.launcher import make_open_launcher, make_vector_allocator
from halfwide.embedding import configs
from halfwide.embedding.batch import Batch, blocks
from halfwide.embedding.configs import ForwardConfig, Group, Tile, UpdateConfig
from halfwide.embedding.optimizers import MOMENTS, ROW, Rule
from halfwide.embedding.problem import Gradient, Inputs, Lookups, Problem, State

SPAN = 8192  # offsets that one program repairs
LISTED_LEVELS = 6  # one program lists the lookups of 2^6 bags
SORTED_LEVELS = 9  # a small batch is sorted in tiles of 2^9
MERGED_PAIRS = 64

Launch = Callable[..., None]


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _launcher(kernel: Any, problem: Problem, threads: int, **fixed: Any) -> Launch:
    warps = max(1, threads // configs.lanes(problem))
    return make_open_launcher(kernel, problem.device, fixed, {"num_warps": warps, "num_stages": 1})


def _directory_arguments(problem: Problem) -> dict[str, int]:
    layout = problem.layout
    return {
        "entries": len(layout.features) + len(layout.tables),
        "tables": len(layout.tables),
        "out_width": layout.columns[-1],
        "no_key": layout.no_key,
    }


def _tiles(group: Group) -> tuple[Tile, ...]:
    """Without the count of features that the kernel doesn't read, which would only multiply its binaries."""
    return *group.tiles[:-1], replace(group.tiles[-1], features=0)


def _bag_walker(kernel: Any, problem: Problem, config: ForwardConfig) -> Launch:
    """Launch a kernel that goes through every bag, once for each group of widths."""
    import triton.language as tl

    layout, first_entry, launches = problem.layout, 0, []
    fixed = _directory_arguments(problem) | {"VECTOR": layout.vector, "MEAN": layout.pooling == "mean"}
    key = tl.int32 if layout.key_dtype == torch.int32 else tl.int64
    for group in config.groups:
        threads = group.warps * configs.lanes(problem)
        launch = _launcher(kernel, problem, threads, **fixed, first_entry=first_entry, TILES=_tiles(group), KEY=key)
        launches.append((launch, group.tiles))
        first_entry += sum(tile.features for tile in group.tiles)

    def walk(batch: Batch, *arguments: Any) -> None:
        for launch, tiles in launches:
            programs = batch.ranks * sum(tile.features * _cdiv(batch.size, tile.rows) for tile in tiles)
            launch(programs, *arguments, batch.size, batch.ranks)

    return walk


def _offset_repairer(problem: Problem) -> Callable[[Inputs, Batch, Tensor | None], tuple[Tensor, Tensor | None]]:
    from halfwide.embedding.kernels.offsets import repair_offsets, span_maxima

    find_maxima, repair = (_launcher(kernel, problem, 512, SPAN=SPAN) for kernel in (span_maxima, repair_offsets))
    new = make_vector_allocator(problem.device)

    def repaired(inputs: Inputs, batch: Batch, faults: Tensor | None) -> tuple[Tensor, Tensor | None]:
        given, spans = inputs.offsets.contiguous(), batch.bags // SPAN + 1
        offsets = maxima = new((batch.bags + 1,), torch.int32)
        if spans > 1:
            maxima = new((spans,), torch.int32)
            find_maxima(spans - 1, given, maxima, batch.lookups)
        rate = None if inputs.learning_rate is None else new((), torch.float32)
        repair(spans, given, offsets, maxima, faults, inputs.learning_rate, rate, batch.bags, batch.lookups)
        return offsets, rate

    return repaired


@functools.cache
def _sorting_stream(device: torch.device) -> torch.cuda.Stream:
    """Its priority is high, or the forward pass's small programs would never leave room for the sort's large ones."""
    return torch.cuda.Stream(device, priority=-1)


def _sorter(problem: Problem, config: ForwardConfig) -> Callable[[Tensor, Callable[[], None]], tuple[Tensor, Tensor]]:
    """The result sorts keys, and runs another job that needs nothing of the sort."""
    from halfwide.embedding.kernels.lookups import merge_tiles, sort_tiles

    tile, new = 2**SORTED_LEVELS, make_vector_allocator(problem.device)
    sort = _launcher(sort_tiles, problem, 256, TILE=tile)
    sizes = {"LEVELS": SORTED_LEVELS, "MOST_TILES": configs.MOST_MERGED // tile, "PAIRS": MERGED_PAIRS, "FAN": 16}
    merge = _launcher(merge_tiles, problem, 128, **sizes)

    def by_merging(keys: Tensor, job: Callable[[], None]) -> tuple[Tensor, Tensor]:
        count, padded = keys.numel(), _cdiv(keys.numel(), tile) * tile
        tiles, sorted_keys, order = new((padded,), torch.int64), new((count,), keys.dtype), new((count,), torch.int64)
        sort(padded // tile, keys, tiles, count)
        merge(padded // MERGED_PAIRS, keys, tiles, sorted_keys, order, count)
        job()
        return sorted_keys, order

    def by_radix(keys: Tensor, job: Callable[[], None]) -> tuple[Tensor, Tensor]:
        results = new(keys.shape, keys.dtype), new(keys.shape, torch.int64)
        if not keys.is_cuda:
            job()
            return torch.sort(keys, stable=True, out=results)
        # The streams join before this returns, so the allocator needs to know of only one.
        main, side = torch.cuda.current_stream(keys.device), _sorting_stream(keys.device)
        side.wait_stream(main)
        try:
            with side:
                torch.sort(keys, stable=True, out=results)
            job()
        finally:
            main.wait_stream(side)
        return results

    return by_merging if config.sort == "merge" else by_radix


def build_forward(problem: Problem, config: ForwardConfig) -> Callable[..., tuple[Tensor, Lookups | None]]:
    from halfwide.embedding.kernels.forward import copy_rows, pool_bags
    from halfwide.embedding.kernels.lookups import list_lookups

    layout, training, pooled = problem.layout, problem.training, problem.layout.pooling != "none"
    fixed, group = _directory_arguments(problem), config.groups[0]
    repaired, pool, sort = _offset_repairer(problem), _bag_walker(pool_bags, problem, config), _sorter(problem, config)
    note = _launcher(list_lookups, problem, 128, **fixed, POOLING=layout.pooling, LEVELS=LISTED_LEVELS, CHUNK=256)
    block, rows = group.tiles[0].block, group.tiles[0].rows
    threads = group.warps * configs.lanes(problem)
    copy = _launcher(copy_rows, problem, threads, **fixed, WIDTH=layout.widths[0], BLOCK=block, ROWS=rows)
    new = make_vector_allocator(problem.device)

    def forward(inputs: Inputs, batch: Batch, faults: Tensor | None) -> tuple[Tensor, Lookups | None]:
        weights, directory, each = inputs.weights, inputs.directory, (batch.lookups,)
        indices, variable = inputs.indices.contiguous(), blocks(layout, batch, problem.device)
        sample_weights = None if inputs.sample_weights is None else inputs.sample_weights.contiguous()
        out = new(batch.out_shape, layout.out_dtype)
        offsets, rate = repaired(inputs, batch, faults)

        def fill() -> None:
            if pooled:
                pool(batch, weights, indices, offsets, sample_weights, out, faults, directory, variable)
            else:
                copy(_cdiv(batch.lookups, rows), weights, keys, out, batch.lookups)

        if training or not pooled:
            keys = new(each, layout.key_dtype)
            sources = new(each, batch.source_dtype) if training else None
            scales = new(each, torch.float32) if sample_weights is not None or layout.pooling == "mean" else None
            programs = len(layout.features) * batch.ranks * _cdiv(batch.size, 2**LISTED_LEVELS) + 1
            noted = keys, sources, scales, None if pooled else faults
            note(programs, indices, offsets, sample_weights, *noted, directory, variable, batch.size, batch.ranks)
            if sources is not None:
                return out, Lookups(*sort(keys, fill), sources, scales, rate, None, keys, offsets)
        fill()
        return out, None

    return forward


def build_sample_grad(problem: Problem, config: ForwardConfig) -> Callable[..., Tensor]:
    from halfwide.embedding.kernels.forward import dot_bags

    walk = _bag_walker(dot_bags, problem, config)

    def sample_grad(
        weights: Tensor, directory: Tensor, values: Tensor, keys: Tensor, offsets: Tensor, batch: Batch, rule: Rule
    ) -> Tensor:
        dots = torch.zeros(batch.lookups, dtype=torch.float32, device=problem.device)
        variable = blocks(problem.layout, batch, problem.device)
        walk(batch, weights, keys, offsets, values, dots, rule.max_gradient, directory, variable)
        return dots

    return sample_grad


@dataclass(frozen=True)
class _Compiled:
    """What the update kernels know at compile time."""

    first_by_row: bool
    second_by_row: bool
    stochastic: bool
    vector: int
    pitch: int  # of a partial sum


@functools.lru_cache(maxsize=256)
def _settings(rule: Rule) -> tuple[float, ...]:
    from halfwide.embedding.kernels.optimizers import Settings

    betas = ((beta, 1 - beta, math.log(max(beta, 1e-300))) for beta in (rule.beta1, rule.beta2))
    return Settings(rule.eps, *next(betas), *next(betas), rule.decay, rule.l2, rule.max_norm, rule.eta)


def build_update(problem: Problem, config: UpdateConfig) -> Launch:
    from halfwide.embedding.kernels.optimizers import BY_RULE
    from halfwide.embedding.kernels.update import finish_rows, update_windows

    layout, name, window = problem.layout, problem.rule or "gradient", config.window
    pitch = _cdiv(layout.widths[-1], 8) * 8
    first, second = MOMENTS[name]
    compiled = _Compiled(
        first == ROW, second == ROW, problem.stochastic and problem.dtype.itemsize < 4, layout.vector, pitch
    )
    fixed = _directory_arguments(problem) | {"window": window, "WINDOW": configs.MAX_WINDOW, "RULE": compiled}

    def launchers(kernel: Any) -> list[Launch]:
        tiles = (
            (g.warps * configs.lanes(problem), tuple(replace(tile, features=0) for tile in g.tiles))
            for g in config.groups
        )
        return [_launcher(kernel, problem, n, **fixed, TILES=shapes, OPTIMIZER=BY_RULE[name]) for n, shapes in tiles]

    firsts, seconds, new = launchers(update_windows), launchers(finish_rows), make_vector_allocator(problem.device)

    def update(state: State, directory: Tensor, gradient: Gradient, rule: Rule) -> None:
        values, keys, order, sources, scales, rate, halt = gradient
        each, lookups = order.shape, order.numel()
        windows = max(1, _cdiv(lookups, window))
        # All scratch comes before the first launch: running out of memory leaves the tables whole.
        partials = new((2 * windows * pitch,), torch.float32)
        scratch = new(each, sources.dtype), None if scales is None else new(each, torch.float32), new(each, torch.int32)
        this_step = None if state.steps is None else new((), torch.int64)
        shared = partials, directory, rate, state.steps, this_step, state.seed, halt, _settings(rule)
        for launch in firsts:
            launch(
                windows, *state[:3], values, keys, order, sources, scales, *scratch, *shared, rule.max_gradient, lookups
            )
        for launch in seconds:
            launch(windows, *state[:3], keys, *shared, lookups)

    return update
