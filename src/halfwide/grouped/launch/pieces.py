"""Launching a weight gradient in pieces."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.grouped.configs import InPieces
from halfwide.grouped.launch.portable import layout_arguments
from halfwide.grouped.problem import Experts, Kernel, Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import Matrix

_ROWS, _COLUMNS, _THREADS = 8, 128, 128


def bind(problem: Problem, config: InPieces, bind_product: Callable[[Problem, Config], Kernel]) -> Kernel:
    from halfwide.grouped.kernels.pieces import add_pieces, cut_sizes

    pieces, rows, columns = config.pieces, problem.y.columns, problem.x.columns
    pitch, new = ceil_div(columns, 16) * 16, make_allocator(problem.device)
    scratch = Experts(pieces, (Matrix(rows, columns, pitch, 1, torch.float32, True),), rows * pitch)
    multiply = bind_product(replace(problem, experts=scratch, sizes_stride=1, accumulate=False), config)
    fixed = layout_arguments(problem) | {"pitch": pitch, "ROWS": _ROWS, "COLUMNS": _COLUMNS, "PIECES": pieces}
    cut = make_launcher(cut_sizes, problem.device, fixed, {"num_warps": 1})
    add = make_launcher(add_pieces, problem.device, fixed, {"num_warps": _THREADS // problem.hardware.wave_size})
    programs = problem.experts.count * ceil_div(rows, _ROWS) * ceil_div(columns, _COLUMNS)

    def in_pieces(
        x: Tensor, y: Tensor, lowest: Tensor, table: Tensor | None, sizes: Tensor, tickets: Tensor | None
    ) -> None:
        own_sizes, partial = new((pieces,), (1,), torch.int32), new((pieces * rows * pitch,), (1,), torch.float32)
        cut(pieces, sizes, own_sizes, x.shape[0])
        multiply(x, y, partial, None, own_sizes, tickets)
        add(programs, partial, lowest, table, sizes, x.shape[0])

    return in_pieces
