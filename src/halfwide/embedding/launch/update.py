"""Launching the update: `update_blocks`, in a large batch `reduce_superblocks`, and then `update_hot_rows`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator, make_scratch
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.configs.common import is_small
from halfwide.embedding.configs.update import UpdateConfig, for_update
from halfwide.embedding.launch.cache import make_line_finder
from halfwide.embedding.launch.common import Binder, side_filter
from halfwide.embedding.layout import next_power_of_2
from halfwide.embedding.optimizers import MOMENTS, ROW, Rule
from halfwide.embedding.problem import Lookups, Problem, State

BUFFERS = 5  # of scratch


@dataclass(frozen=True)
class KernelFlags:
    """What the update kernels know at compile time."""

    vector: int  # every row of the tables and of the gradient starts at a multiple of this many elements
    partial_stride: int  # from one partial sum to the next
    reach: int
    superblock: int
    line_width: int
    first_by_row: bool = False  # the moment has one value for each row
    second_by_row: bool = False
    stochastic: bool = False
    on_host: bool | None = None  # see `side_filter`


@functools.lru_cache(maxsize=256)
def _settings(rule: Rule) -> tuple[float, ...]:
    import triton.language as tl

    from halfwide.embedding.kernels.optimizers import Settings

    first, second = ((beta, 1 - beta, math.log(max(beta, 1e-300))) for beta in (rule.beta1, rule.beta2))
    # As constants, the usual zeros take their arithmetic out of the kernel.
    decay, l2, max_norm = (value or tl.constexpr(0.0) for value in (rule.decay, rule.l2, rule.max_norm))
    return Settings(rule.eps, *first, *second, decay, l2, max_norm, rule.eta)


def _sides(state: State, line_ids: Tensor | None) -> tuple[tuple[Tensor | None, ...], ...]:
    """The kernels' first arguments, indexed by `on_host`: weights, two moments, lines, dirty marks and line ids."""
    on_device = state.weights, state.first_moment, state.second_moment, None, None, None
    if (host := state.host) is None:
        return (on_device,)
    # Row-wise moments are on the device for all tables.
    first = state.first_moment if host.first_moment is None else host.first_moment
    second = state.second_moment if host.second_moment is None else host.second_moment
    lines, dirty = (host.cache.lines, host.cache.dirty) if host.cache else (None, None)
    return on_device, (host.weights, first, second, lines, dirty, line_ids)


def _partial_stride(problem: Problem) -> int:
    return ceil_div(problem.layout.widths[-1], 8) * 8


def scratch_bytes(problem: Problem, backend: str) -> tuple[int, int]:
    """A bound on an update's scratch: the bytes that any batch needs, and those that each lookup adds."""
    block_bytes = 2 * 4 * _partial_stride(problem)
    return block_bytes, 16 + ceil_div(block_bytes, for_update(problem, backend).block_size)


def build_update(problem: Problem, config: UpdateConfig) -> Callable[..., Callable[[Tensor], None]]:
    from halfwide.embedding.kernels.hot_rows import reduce_superblocks, update_hot_rows
    from halfwide.embedding.kernels.optimizers import BY_RULE
    from halfwide.embedding.kernels.update import update_blocks

    layout, name, block_size = problem.layout, problem.rule or "gradient", config.block_size
    bind = Binder(problem, config.backend)
    stride = _partial_stride(problem)
    # The second level only adds, so one binary serves every optimizer.
    flags = KernelFlags(layout.vector, stride, config.reach, config.superblock, layout.line_width)
    second_level = bind(reduce_superblocks, 128, brief=True, block_size=block_size, COLUMNS=128, FLAGS=flags)
    first, second = MOMENTS[name]
    flags = replace(flags, first_by_row=first == ROW, second_by_row=second == ROW, stochastic=problem.stochastic)
    searched = 1 if is_small(problem) else 4  # blocks in which one program looks for hot rows; most have none
    padded_size = next_power_of_2(block_size + config.reach)
    block_launches, hot_launches = [], []
    for group in config.groups:
        own_flags = replace(flags, on_host=side_filter(layout, group.on_host))
        fixed = {"block_size": block_size, "FLAGS": own_flags, "OPTIMIZER": BY_RULE[name]}
        launch = bind.for_group(update_blocks, group, TILES=group.tiles, BLOCK=padded_size, **fixed)
        block_launches.append((launch, group.on_host))
        tiles = tuple(replace(tile, unroll=4) for tile in group.tiles)
        hot_launches.append(
            (bind(update_hot_rows, group.threads, TILES=tiles, BLOCKS=searched, **fixed), group.on_host)
        )
    find_lines, scratch = make_line_finder(bind), make_scratch(problem.device)

    def prepare(
        state: State, metadata: Tensor, lookups: Lookups, rule: Rule, new: Allocator | None
    ) -> Callable[[Tensor], None]:
        """All scratch comes before the first launch, so running out of memory leaves the tables whole."""
        keys, order, sources, scales, rate, halt = lookups
        count = keys.shape[0]
        sides = _sides(state, find_lines(state.host, metadata, keys))
        blocks = ceil_div(count, block_size) or 1
        sums = 2 * blocks * stride
        new = new or scratch(4 * sums + count * (4 + sources.dtype.itemsize + 4 * (scales is not None)), BUFFERS)
        partials = new((sums,), (1,), torch.float32)
        segments = new((count,), (1,), torch.int32)
        sorted_sources = new((count,), (1,), sources.dtype)
        sorted_scales = None if scales is None else new((count,), (1,), torch.float32)
        this_step = None if state.steps is None else new((), (), torch.int64)
        shared = partials, metadata, rate, state.steps, this_step, state.seed, halt, _settings(rule)
        by_lookup = keys, order, sources, scales, sorted_sources, sorted_scales, segments
        # Packed here, since `update` runs on autograd's thread, where Python is slower.
        for_blocks = (*by_lookup, *shared, rule.max_gradient, count)
        for_hot_rows = (keys, *shared, count)
        hot_programs = ceil_div(blocks, searched)

        def update(gradient: Tensor) -> None:
            for launch, on_host in block_launches:
                launch(blocks, *sides[on_host], gradient, *for_blocks)
            if config.superblock > 1:
                second_level(max(0, blocks // config.superblock - 1), keys, partials, metadata, halt, count)
            for launch, on_host in hot_launches:
                launch(hot_programs, *sides[on_host], *for_hot_rows)

        return update

    return prepare
