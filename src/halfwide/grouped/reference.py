"""The `torch` route: one FP32 product for each expert, on any device. It reads the sizes on the host.

Its buffers come before the first write, so running out of memory leaves the output whole. Neither autocast nor
torch's matmul precision reaches its products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.gemm.widen import add_sgemm
from halfwide.grouped.problem import Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes, row_ranges

_PANEL_ELEMENTS = 2**22  # of an expert's matrix, widened at a time
_PRECISE_ROWS = 256


class _Buffers(NamedTuple):
    """Flat and in FP32, each for the largest piece that it will hold."""

    x: Tensor
    y: Tensor
    matrix: Tensor


def _ranges(sizes: Sizes, tokens: int) -> list[slice]:
    if isinstance(sizes, Tensor) and sizes.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("the torch route reads sizes on the host, which a CUDA graph can't capture; pass a list")
    return row_ranges(sizes, tokens)


def _panel_width(problem: Problem) -> int:
    return max(1, min(problem.y.columns, _PANEL_ELEMENTS // max(1, problem.x.columns)))


def _panels(problem: Problem) -> list[slice]:
    step = _panel_width(problem)
    return [slice(first, first + step) for first in range(0, problem.y.columns, step)]


def _buffers(problem: Problem, ranges: list[slice], x: Tensor) -> _Buffers:
    height, depth, width = max(rows.stop - rows.start for rows in ranges), problem.x.columns, _panel_width(problem)
    return _Buffers(
        *(x.new_empty(size, dtype=torch.float32) for size in (height * depth, height * width, width * depth))
    )


def _like(buffer: Tensor, piece: Tensor) -> Tensor:
    """Laid out as the piece is, so that widening is a straight copy."""
    part = buffer[: piece.numel()]
    return part.view(piece.shape[::-1]).t() if piece.stride(0) < piece.stride(1) else part.view(piece.shape)


def _widened(buffer: Tensor, piece: Tensor) -> Tensor:
    return _like(buffer, piece).copy_(piece)


def _product(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    add_sgemm(out, a, b, 1.0, 0.0)
    return out


def build_mm(problem: Problem, config: None) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        ranges = _ranges(sizes, len(x))
        buffers = _buffers(problem, ranges, x)
        y[ranges[-1].stop :].zero_()
        for expert, rows in enumerate(ranges):
            if rows.start == rows.stop:
                continue
            wide = _widened(buffers.x, x[rows])
            weight = matrices[expert] if problem.transposed else matrices[expert].t()
            for panel in _panels(problem):
                out = y[rows, panel]
                result = _product(wide, _widened(buffers.matrix, weight[:, panel]), _like(buffers.y, out))
                out.copy_(result if bias is None else result.add_(bias[expert, panel]))

    return launch


def build_wgrad(problem: Problem, config: None) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        ranges = _ranges(sizes, len(x))
        buffers = _buffers(problem, ranges, x)
        spare = torch.empty_like(buffers.matrix) if problem.precise else None
        for expert, rows in enumerate(ranges):
            if rows.start == rows.stop and problem.accumulate:
                continue
            right = _widened(buffers.x, x[rows])
            for panel in _panels(problem):
                left, out = _widened(buffers.y, y[rows, panel]), matrices[expert][panel]
                total = _like(buffers.matrix, out)
                if spare is None:
                    _product(left.t(), right, total)
                else:  # short sums, so that the error does not grow with an expert's rows
                    total.zero_()
                    for own, other in zip(left.split(_PRECISE_ROWS), right.split(_PRECISE_ROWS), strict=True):
                        total += _product(own.t(), other, _like(spare, out))
                out.copy_(total.add_(out) if problem.accumulate else total)

    return launch
