"""Launching the update."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator, make_scratch
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding import configs
from halfwide.embedding.configs import UpdateConfig
from halfwide.embedding.launch.cache import make_finder
from halfwide.embedding.launch.common import launcher, side_filter
from halfwide.embedding.layout import block_of
from halfwide.embedding.optimizers import MOMENTS, ROW, Rule
from halfwide.embedding.problem import Lookups, Problem, State

BUFFERS = 5  # of scratch


@dataclass(frozen=True)
class _Compiled:
    """What the update kernels know at compile time."""

    first_by_row: bool
    second_by_row: bool
    stochastic: bool
    vector: int
    pitch: int  # of a partial sum
    reach: int
    fold: int
    line: int  # the pitch of the cache's
    on_host: bool | None


@functools.lru_cache(maxsize=256)
def _settings(rule: Rule) -> tuple[float, ...]:
    import triton.language as tl

    from halfwide.embedding.kernels.optimizers import Settings

    first, second = ((beta, 1 - beta, math.log(max(beta, 1e-300))) for beta in (rule.beta1, rule.beta2))
    # As constants, the usual zeros take their arithmetic out of the kernel.
    decay, l2, max_norm = (value or tl.constexpr(0.0) for value in (rule.decay, rule.l2, rule.max_norm))
    return Settings(rule.eps, *first, *second, decay, l2, max_norm, rule.eta)


def _sides(state: State, slots: Tensor | None) -> tuple[tuple[Tensor | None, ...], ...]:
    """For the device and for the host: the weights, the two moments, the lines, their dirty marks, and the slots."""
    near, host = (*state[:3], None, None, None), state.host
    if host is None:
        return (near,)
    moments = (own if far is None else far for own, far in zip(state[1:3], host[1:3], strict=True))
    cache = (host.cache.lines, host.cache.dirty) if host.cache else (None, None)
    return near, (host.weights, *moments, *cache, slots)


def _pitch(problem: Problem) -> int:
    return ceil_div(problem.layout.widths[-1], 8) * 8


def scratch_bytes(problem: Problem) -> tuple[int, int]:
    """At least an update's scratch: for any batch, and for each lookup."""
    window_bytes = 2 * 4 * _pitch(problem)
    return window_bytes, 16 + ceil_div(window_bytes, configs.for_update(problem).window)


def build_update(problem: Problem, config: UpdateConfig) -> Callable[..., Callable[[Tensor], None]]:
    from halfwide.embedding.kernels.finish import finish_rows
    from halfwide.embedding.kernels.fold import fold_partials
    from halfwide.embedding.kernels.optimizers import BY_RULE
    from halfwide.embedding.kernels.update import update_windows

    layout, name, window = problem.layout, problem.rule or "gradient", config.window
    first, second = MOMENTS[name]
    pitch, find = _pitch(problem), make_finder(problem)
    lengths = layout.vector, pitch, config.reach, config.fold, layout.line_width
    facts = first == ROW, second == ROW, problem.stochastic, *lengths
    edges = 1 if configs.is_small(problem) else 4  # that a program looks at: most cut no run
    openers, closers, scratch = [], [], make_scratch(problem.device)
    for group in config.groups:
        compiled = _Compiled(*facts, side_filter(layout, group.on_host))
        fixed: dict[str, Any] = {"window": window, "RULE": compiled, "OPTIMIZER": BY_RULE[name]}
        sizes: dict[str, Any] = {
            "TILES": group.tiles,
            "WINDOW": block_of(window + config.reach),
            "most_programs": group.most_programs,
        }
        opener = launcher(update_windows, problem, group.threads, registers=group.registers, **fixed, **sizes)
        deeper = tuple(replace(tile, depth=4) for tile in group.tiles)
        closer = launcher(finish_rows, problem, group.threads, **fixed, TILES=deeper, EDGES=edges)
        openers.append((opener, group.on_host))
        closers.append((closer, group.on_host))
    # Folding only adds, so one binary serves every optimizer.
    adding = _Compiled(False, False, False, *lengths, None)
    fold = launcher(fold_partials, problem, 128, brief=True, window=window, COLUMNS=128, RULE=adding)

    def prepare(
        state: State, directory: Tensor, lookups: Lookups, rule: Rule, new: Allocator | None
    ) -> Callable[[Tensor], None]:
        """All scratch comes before the first launch, so running out of memory leaves the tables whole."""
        keys, order, sources, scales, rate, halt = lookups
        count, sides = order.numel(), _sides(state, find(state.host, directory, keys))
        windows = max(1, ceil_div(count, window))
        each, sums = (count,), 2 * windows * pitch
        new = new or scratch(4 * sums + count * (4 + sources.dtype.itemsize + 4 * (scales is not None)), BUFFERS)
        partials, runs = new((sums,), (1,), torch.float32), new(each, (1,), torch.int32)
        sorted_sources = new(each, (1,), sources.dtype)
        sorted_scales = None if scales is None else new(each, (1,), torch.float32)
        this_step = None if state.steps is None else new((), (), torch.int64)
        shared = partials, directory, rate, state.steps, this_step, state.seed, halt, _settings(rule)
        opening = keys, order, sources, scales, sorted_sources, sorted_scales, runs, *shared, rule.max_gradient, count
        closing, closed = (keys, *shared, count), ceil_div(windows, edges)

        def update(gradient: Tensor) -> None:
            for launch, on_host in openers:
                launch(windows, *sides[on_host], gradient, *opening)
            if config.fold > 1:
                fold(max(0, windows // config.fold - 1), keys, partials, directory, halt, count)
            for launch, on_host in closers:
                launch(closed, *sides[on_host], *closing)

        return update

    return prepare
