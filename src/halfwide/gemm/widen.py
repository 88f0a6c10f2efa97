"""The `widen` route: widen both operands to FP32, which is exact, and run a true SGEMM."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.plans import OutOfScratch
from halfwide.gemm.epilogue import finish, gain
from halfwide.gemm.problem import Launch, Matrix, Problem, Request

BUFFER_ELEMENTS = 128 * 2**20 // 4
CPU_PANEL_ELEMENTS = 4 * 2**20 // 4  # still in cache when the SGEMM reads it
# An FP32 sum's error grows as the root of its length: 1.1e-6 at this one.
SUM_LENGTH = 4096


@dataclass(frozen=True)
class Blocking:
    slice_rows: int  # of the activations, widened at a time
    panel_columns: int  # of the weight, widened at a time
    staged: bool  # the SGEMM writes to an FP32 buffer, not to the output itself

    def __str__(self) -> str:
        return f"slices of {self.slice_rows} rows, panels of {self.panel_columns} columns"


def configure(problem: Problem) -> Blocking:
    m, n, k, out = max(problem.m, 1), max(problem.n, 1), max(problem.k, 1), problem.out
    # One row at a time, every row goes through the very same SGEMM, whatever batch it came in.
    rows = 1 if problem.batch_invariant else min(m, max(1, BUFFER_ELEMENTS // k))
    panel = BUFFER_ELEMENTS if problem.hardware.is_gpu else max(CPU_PANEL_ELEMENTS, rows * k)
    fitting = max(1, panel // k)
    columns = n if n <= fitting else fitting // 128 * 128 or fitting
    writable = out.dtype == torch.float32 and out.column_stride == 1 and not out.far_apart
    staged = problem.batch_invariant or not writable
    return Blocking(min(rows, BUFFER_ELEMENTS // columns) if staged else rows, columns, staged)


_precision_lock = threading.Lock()
_precision_holds: dict[str, tuple[int, str]] = {}  # device type: (calls in progress, the user's setting)


@contextlib.contextmanager
def _true_fp32(device_type: str) -> Iterator[None]:
    """Turn TF32 and its like off. The setting is process-wide, so the last call to leave restores it."""
    backend: Any = torch.backends.cuda.matmul if device_type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _precision_lock:
        holders, setting = _precision_holds.get(device_type) or (0, backend.fp32_precision)
        lowered = setting not in ("ieee", "none")
        if lowered and not holders:
            backend.fp32_precision = "ieee"
        _precision_holds[device_type] = holders + 1, setting
    try:
        yield
    finally:
        with _precision_lock:
            holders = _precision_holds.pop(device_type)[0] - 1
            if holders:
                _precision_holds[device_type] = holders, setting
            elif lowered:
                backend.fp32_precision = "none"  # a setting that was inherited stays inherited
                if backend.fp32_precision != setting:
                    backend.fp32_precision = setting


def _buffer(rows: int, columns: int, like: Matrix | None, device: torch.device) -> Tensor:
    """An FP32 buffer in the layout of what it will hold, so that widening is a straight copy."""
    if like is not None and like.row_stride < like.column_stride:
        return torch.empty(columns, rows, dtype=torch.float32, device=device).t()
    return torch.empty(rows, columns, dtype=torch.float32, device=device)


def _multiply(wide: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> None:
    # With `out=`, autocast leaves addmm alone.
    alpha, beta = request.alpha * gain(request), request.beta * gain(request)
    parts = [(a, b)] if len(b) <= SUM_LENGTH else zip(a.split(SUM_LENGTH, 1), b.split(SUM_LENGTH, 0), strict=True)
    for a_part, b_part in parts:
        torch.addmm(wide, a_part, b_part, alpha=alpha, beta=beta, out=wide)
        beta = 1.0
    finish(wide, bias, request)


def build(problem: Problem, blocking: Blocking) -> Launch:
    m, n, k, device = problem.m, problem.n, problem.k, problem.device
    rows, columns = blocking.slice_rows, blocking.panel_columns

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            out = torch.empty(m, n, dtype=problem.out.dtype, device=device)
        if not (m and n):
            return out
        try:
            slices = _buffer(rows, k, problem.a if rows > 1 else None, device)
            panels = _buffer(k, columns, problem.b, device)
            stage = _buffer(rows, columns, None, device) if blocking.staged else None
        except torch.OutOfMemoryError as error:
            raise OutOfScratch("its FP32 buffers could not be allocated; free some device memory") from error

        b = b.t() if problem.transpose_b else b
        with _true_fp32(device.type):
            for left in range(0, n, columns):
                width = min(columns, n - left)
                panel = panels[:, :width].copy_(b[:, left : left + width])
                panel_bias = None if bias is None else bias[left : left + width]
                for top in range(0, m, rows):
                    height = min(rows, m - top)
                    if left == 0 or rows < m:  # a lone slice stays widened for every panel
                        slices[:height].copy_(a[top : top + height])
                    target = out[top : top + height, left : left + width]
                    wide = target if stage is None else stage[:height, :width]
                    if stage is not None and problem.accumulate:
                        wide.copy_(target)
                    _multiply(wide, slices[:height], panel, panel_bias, request)
                    if stage is not None:
                        target.copy_(wide)
        return out

    return launch
