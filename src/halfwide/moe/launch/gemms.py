"""Binding each GEMM of a pass to the kernel that its step names."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfwide.grouped import problem as grouped
from halfwide.grouped.configs import oriented
from halfwide.grouped.launch import portable as grouped_portable
from halfwide.moe.configs import LayerConfig, Step
from halfwide.moe.launch import portable, sm90
from halfwide.moe.launch.common import Matmul, Wgrad, layer_of
from halfwide.moe.problem import Problem
from halfwide.moe.steps import WGRADS, gemms_of


def _bind_wgrad(problem: Problem, gemm: grouped.Problem, step: Step) -> Wgrad:
    as_launched = oriented(gemm)
    if step.tile.backend == "sm90":
        kernel = sm90.bind_wgrad(problem, as_launched, step, layer_of(problem))
    else:
        kernel = grouped_portable.bind(as_launched, step.tile)
    return kernel if as_launched is gemm else lambda x, y, *rest: kernel(y, x, *rest)


def _bind_matmul(problem: Problem, gemm: grouped.Problem, step: Step) -> Matmul:
    if step.tile.backend == "sm90":
        return sm90.bind_matmul(problem, gemm, step, layer_of(problem))
    return portable.bind_matmul(gemm, step, layer_of(problem))


def bind_gemms(problem: Problem, config: LayerConfig) -> dict[str, Matmul | Wgrad]:
    gemms = gemms_of(problem)
    return {
        step.name: (_bind_wgrad if step.name in WGRADS else _bind_matmul)(problem, gemms[step.name], step)
        for step in config.steps
    }


def bind_counters(problem: Problem, config: LayerConfig) -> Callable[[], dict[str, Tensor | None]]:
    """Gives a function that makes a zeroed tile counter for each step that needs one, all by one launch."""
    static: dict[str, Tensor | None] = {step.name: None for step in config.steps}
    dynamic = [step.name for step in config.steps if step.dynamic]

    def new_counters() -> dict[str, Tensor | None]:
        # Each is on a 16-byte boundary, as its kernel is compiled for.
        counters = torch.zeros(len(dynamic), 2, dtype=torch.int64, device=problem.device)
        return static | dict(zip(dynamic, counters.unbind(), strict=True))

    return new_counters if dynamic else lambda: static
