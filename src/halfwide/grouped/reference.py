"""The `torch` route: one FP32 GEMM for each expert, on any device. It reads the sizes on the host.

Its buffers come before the first write, so running out of memory leaves the output whole. Neither autocast nor
torch's matmul precision reaches its GEMMs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.gemm.widen import add_sgemm
from halfwide.grouped.problem import Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes, row_ranges
from halfwide.tiling.configs import PRECISE_CHUNK

_PANEL_ELEMENTS = 2**22  # of an expert's matrix, widened at a time


class _Buffers(NamedTuple):
    """Flat and in FP32, each for the largest part that it will hold."""

    x: Tensor
    y: Tensor
    matrix: Tensor


def _panel_width(problem: Problem) -> int:
    return max(1, min(problem.y.columns, _PANEL_ELEMENTS // max(1, problem.x.columns)))


def _panels(problem: Problem) -> list[slice]:
    step = _panel_width(problem)
    return [slice(first, first + step) for first in range(0, problem.y.columns, step)]


def _prepare(problem: Problem, sizes: Sizes, x: Tensor) -> tuple[list[slice], _Buffers]:
    """Each expert's rows, and buffers for the most."""
    if isinstance(sizes, Tensor) and sizes.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("the torch route reads sizes on the host, which a CUDA graph can't capture; pass a list")
    ranges = row_ranges(sizes, len(x))
    m = 1 if problem.batch_invariant else max(rows.stop - rows.start for rows in ranges)
    n, k = _panel_width(problem), problem.x.columns
    return ranges, _Buffers(*(x.new_empty(size, dtype=torch.float32) for size in (m * k, m * n, n * k)))


def _like(buffer: Tensor, part: Tensor) -> Tensor:
    """Laid out as the part is, so that widening is a straight copy."""
    flat = buffer[: part.numel()]
    return flat.view(part.shape[::-1]).t() if part.stride(0) < part.stride(1) else flat.view(part.shape)


def _widened(buffer: Tensor, part: Tensor) -> Tensor:
    return _like(buffer, part).copy_(part)


def _matmul(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    add_sgemm(out, a, b, 1.0, 0.0)
    return out


def _batches(problem: Problem, ranges: list[slice]) -> list[tuple[int, slice]]:
    """The expert and rows of each GEMM. One at a time, every row goes through the same SGEMM, whatever its batch."""
    if problem.batch_invariant:
        return [(e, slice(row, row + 1)) for e, rows in enumerate(ranges) for row in range(rows.start, rows.stop)]
    return [(expert, rows) for expert, rows in enumerate(ranges) if rows.start < rows.stop]


def build_mm(problem: Problem, config: None) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        ranges, buffers = _prepare(problem, sizes, x)
        y[ranges[-1].stop :].zero_()
        for expert, rows in _batches(problem, ranges):
            wide = _widened(buffers.x, x[rows])
            weight = matrices[expert] if problem.transposed else matrices[expert].t()
            for panel in _panels(problem):
                out = y[rows, panel]
                result = _matmul(wide, _widened(buffers.matrix, weight[:, panel]), _like(buffers.y, out))
                out.copy_(result if bias is None else result.add_(bias[expert, panel]))

    return launch


def build_wgrad(problem: Problem, config: None) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        ranges, buffers = _prepare(problem, sizes, x)
        chunk_buffer = torch.empty_like(buffers.matrix) if problem.precise else None
        for expert, rows in enumerate(ranges):
            if rows.start == rows.stop and problem.accumulate:
                continue
            right = _widened(buffers.x, x[rows])
            for panel in _panels(problem):
                left = _widened(buffers.y, y[rows, panel])
                out = matrices[expert][panel]
                total = _like(buffers.matrix, out)
                if chunk_buffer is None:
                    _matmul(left.t(), right, total)
                else:  # short sums, so that the error does not grow with an expert's rows
                    total.zero_()
                    for a, b in zip(left.split(PRECISE_CHUNK), right.split(PRECISE_CHUNK), strict=True):
                        total += _matmul(a.t(), b, _like(chunk_buffer, out))
                out.copy_(total.add_(out) if problem.accumulate else total)

    return launch
