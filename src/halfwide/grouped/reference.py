"""The `torch` route: one FP32 product for each expert, on any device. It reads the sizes on the host."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from halfwide.grouped.problem import Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes, row_ranges

_PANEL_ELEMENTS = 2**22  # of an expert's matrix, widened at a time
_PRECISE_ROWS = 256


def _in_fp32(device: torch.device, sizes: Sizes) -> AbstractContextManager[Any]:
    if isinstance(sizes, Tensor) and sizes.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("the torch route reads sizes on the host, which a CUDA graph can't capture; pass a list")
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext()


def _panels(problem: Problem) -> list[slice]:
    step = max(1, _PANEL_ELEMENTS // max(1, problem.x.columns))
    return [slice(first, first + step) for first in range(0, problem.y.columns, step)]


def build_mm(problem: Problem, config: None) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        with _in_fp32(x.device, sizes):
            ranges = row_ranges(sizes, len(x))
            y[ranges[-1].stop :].zero_()
            for expert, rows in enumerate(ranges):
                if rows.start == rows.stop:
                    continue
                wide, weight = x[rows].float(), matrices[expert] if problem.transposed else matrices[expert].t()
                for panel in _panels(problem):
                    result = wide @ weight[:, panel].float()
                    y[rows, panel] = result if bias is None else result.add_(bias[expert, panel])

    return launch


def _summed(y: Tensor, x: Tensor, precise: bool) -> Tensor:
    """With TF32 allowed, an FP32 product runs on tensor cores, which truncate."""
    if not precise:
        return y.t() @ x
    total = x.new_zeros(y.shape[1], x.shape[1])
    for left, right in zip(y.split(_PRECISE_ROWS), x.split(_PRECISE_ROWS), strict=True):
        total += left.t() @ right
    return total


def build_wgrad(problem: Problem, config: None) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        with _in_fp32(x.device, sizes):
            for expert, rows in enumerate(row_ranges(sizes, len(x))):
                if rows.start == rows.stop and problem.accumulate:
                    continue
                wide, out = x[rows].float(), matrices[expert]
                for panel in _panels(problem):
                    result = _summed(y[rows, panel].float(), wide, problem.precise)
                    out[panel] = result.add_(out[panel]) if problem.accumulate else result

    return launch
