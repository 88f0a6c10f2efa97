"""Launching a weight gradient under split-K: the two kernels of `kernels.split_k`, around either backend's."""

from dataclasses import replace

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.grouped.configs import SplitKConfig
from halfwide.grouped.launch.portable import layout_arguments
from halfwide.grouped.problem import Bind, Experts, Kernel, Problem
from halfwide.tiling.operands import Matrix

_BLOCK_M, _BLOCK_N = 8, 128  # the reduction's tile
_THREADS = 128


def bind(problem: Problem, config: SplitKConfig, bind_wgrad: Bind) -> Kernel:
    from halfwide.grouped.kernels.split_k import grouped_reduce_splits, grouped_split_sizes

    splits = config.splits
    n, k = problem.y.columns, problem.x.columns
    pitch = ceil_div(k, 16) * 16
    partial = Matrix(rows=n, columns=k, row_stride=pitch, column_stride=1, dtype=torch.float32, aligned=True)
    as_experts = Experts(count=splits, layouts=(partial,), stride=n * pitch)
    wgrad = bind_wgrad(replace(problem, experts=as_experts, sizes_stride=1, accumulate=False), config)
    fixed = layout_arguments(problem) | {"pitch": pitch, "BLOCK_M": _BLOCK_M, "BLOCK_N": _BLOCK_N, "SPLITS": splits}
    cut = make_launcher(grouped_split_sizes, problem.device, fixed, {"num_warps": 1})
    options = {"num_warps": _THREADS // problem.hardware.wave_size}
    reduce = make_launcher(grouped_reduce_splits, problem.device, fixed, options)
    programs = problem.experts.count * ceil_div(n, _BLOCK_M) * ceil_div(k, _BLOCK_N)
    new = make_allocator(problem.device)

    def launch(
        x: Tensor, y: Tensor, base: Tensor, addresses: Tensor | None, sizes: Tensor, bias: None, counter: Tensor | None
    ) -> None:
        split_sizes = new((splits,), (1,), torch.int32)
        partials = new((splits * n * pitch,), (1,), torch.float32)
        cut(splits, sizes, split_sizes, x.shape[0])
        wgrad(x, y, partials, None, split_sizes, bias, counter)
        reduce(programs, partials, base, addresses, sizes, x.shape[0])

    return launch
