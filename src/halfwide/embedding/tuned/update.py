"""Launching the update."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.layout import block_of
from halfwide.embedding.optimizers import MOMENTS, ROW, Rule
from halfwide.embedding.problem import Lookups, Problem, State
from halfwide.embedding.tuned import configs
from halfwide.embedding.tuned.configs import UpdateConfig
from halfwide.embedding.tuned.launching import launcher


@dataclass(frozen=True)
class _Compiled:
    """What the update kernels know at compile time."""

    first_by_row: bool
    second_by_row: bool
    stochastic: bool
    vector: int
    pitch: int  # of a partial sum
    reach: int


@functools.lru_cache(maxsize=256)
def _settings(rule: Rule) -> tuple[float, ...]:
    import triton.language as tl

    from halfwide.embedding.kernels.optimizers import Settings

    first, second = ((beta, 1 - beta, math.log(max(beta, 1e-300))) for beta in (rule.beta1, rule.beta2))
    # As constants, the usual zeros take their arithmetic out of the kernel.
    decay, l2, max_norm = (value or tl.constexpr(0.0) for value in (rule.decay, rule.l2, rule.max_norm))
    return Settings(rule.eps, *first, *second, decay, l2, max_norm, rule.eta)


def build_update(problem: Problem, config: UpdateConfig) -> Callable[..., Callable[[Tensor], None]]:
    from halfwide.embedding.kernels.finish import finish_rows
    from halfwide.embedding.kernels.optimizers import BY_RULE
    from halfwide.embedding.kernels.update import update_windows

    layout, name, window = problem.layout, problem.rule or "gradient", config.window
    first, second = MOMENTS[name]
    stochastic, pitch = problem.stochastic and problem.dtype.itemsize < 4, ceil_div(layout.widths[-1], 8) * 8
    compiled = _Compiled(first == ROW, second == ROW, stochastic, layout.vector, pitch, config.reach)
    fixed: dict[str, Any] = {"window": window, "RULE": compiled, "OPTIMIZER": BY_RULE[name]}
    edges = 1 if configs.is_small(problem) else 4  # that a program looks at: most cut no run
    openers, closers, new = [], [], make_allocator(problem.device)
    for group in config.groups:
        sizes: dict[str, Any] = {"TILES": group.tiles, "WINDOW": block_of(window + config.reach)}
        openers.append(launcher(update_windows, problem, group.threads, registers=config.registers, **fixed, **sizes))
        deeper = tuple(replace(tile, depth=4) for tile in group.tiles)
        closers.append(launcher(finish_rows, problem, group.threads, **fixed, TILES=deeper, EDGES=edges))

    def prepare(state: State, directory: Tensor, lookups: Lookups, rule: Rule) -> Callable[[Tensor], None]:
        """All scratch comes before the first launch, so running out of memory leaves the tables whole."""
        keys, order, sources, scales, rate, halt = lookups
        count, tables = order.numel(), state[:3]
        windows = max(1, ceil_div(count, window))
        partials, runs = new((2 * windows * pitch,), (1,), torch.float32), new((count,), (1,), torch.int32)
        sorted_sources = new((count,), (1,), sources.dtype)
        sorted_scales = None if scales is None else new((count,), (1,), torch.float32)
        this_step = None if state.steps is None else new((), (), torch.int64)
        shared = partials, directory, rate, state.steps, this_step, state.seed, halt, _settings(rule)
        opening = keys, order, sources, scales, sorted_sources, sorted_scales, runs, *shared, rule.max_gradient, count
        closing = ceil_div(windows, edges), *tables, keys, *shared, count

        def update(gradient: Tensor) -> None:
            for launch in openers:
                launch(windows, *tables, gradient, *opening)
            for launch in closers:
                launch(*closing)

        return update

    return prepare
