"""The `widen` route: widen both operands to FP32, which is exact, and run a true SGEMM."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from halfwide import hardware
from halfwide.dispatch.plans import OutOfScratch
from halfwide.gemm.epilogue import finish, inner_scale
from halfwide.gemm.problem import Launch, Problem, Request
from halfwide.tiling.operands import Matrix
from halfwide.tiling.vendor import with_valid_pitch

BUFFER_ELEMENTS = 128 * 2**20 // 4
CPU_PANEL_ELEMENTS = 4 * 2**20 // 4  # still in cache when the SGEMM reads it
# An FP32 sum's error grows as the root of its length: 1.1e-6 at this one.
SUM_LENGTH = 4096
# Past this K a buffer holds too few whole rows for a fast SGEMM. A head's input gradient has K = its vocabulary.
LONG_K = 16384
# TF32 holds every 16-bit number, but tensor cores truncate as they add. This many steps cost what `precise` allows.
TF32_SUM_LENGTH = 128
FP64_BLOCK = 1024  # rows and columns multiplied at a time in float64: 72 MiB in all


@dataclass(frozen=True)
class Blocking:
    slice_rows: int  # of the activations, widened at a time
    panel_columns: int  # of the weight, widened at a time
    block_k: int  # steps of K widened at a time; less than K only when one slice holds all the rows
    staged: bool  # the SGEMM writes to an FP32 buffer, not to the output itself

    def __str__(self) -> str:
        return f"slices of {self.slice_rows} rows, panels of {self.panel_columns} columns, {self.block_k} deep"


def configure(problem: Problem) -> Blocking:
    m, n, k = max(problem.m, 1), max(problem.n, 1), max(problem.k, 1)
    out = problem.out
    cut_k = k > LONG_K and m * SUM_LENGTH <= BUFFER_ELEMENTS and not problem.batch_invariant
    block_k = SUM_LENGTH if cut_k else k
    # One row at a time, every row goes through the very same SGEMM, whatever batch it came in.
    rows = 1 if problem.batch_invariant else min(m, max(1, BUFFER_ELEMENTS // block_k))
    panel = BUFFER_ELEMENTS if problem.hardware.is_gpu else max(CPU_PANEL_ELEMENTS, rows * block_k)
    writable = out.dtype == torch.float32 and out.column_stride == 1 and not out.far_apart
    staged = problem.batch_invariant or not writable
    fitting = max(1, min(panel // block_k, BUFFER_ELEMENTS // rows if staged and cut_k else n))
    columns = n if n <= fitting else fitting // 128 * 128 or fitting
    return Blocking(min(rows, BUFFER_ELEMENTS // columns) if staged else rows, columns, block_k, staged)


def _is_lowered(device: torch.device) -> bool:
    """Whether torch is set to run this device's SGEMM in TF32 or BF16.

    All threads share the setting, so it is read before each SGEMM, and never changed.
    """
    if device.type == "cuda":
        lowered = torch.backends.cuda.matmul.fp32_precision not in ("ieee", "none")
        return lowered and hardware.from_device(device).has_tf32
    return device.type == "cpu" and torch.backends.mkldnn.matmul.fp32_precision not in ("ieee", "none")  # type: ignore[attr-defined]


def _buffer(rows: int, columns: int, like: Matrix | None, device: torch.device) -> Tensor:
    """An FP32 buffer in the layout of what it will hold, so that widening is a straight copy."""
    if like is not None and like.row_stride < like.column_stride:
        return torch.empty(columns, rows, dtype=torch.float32, device=device).t()
    return torch.empty(rows, columns, dtype=torch.float32, device=device)


def _add_in_fp64(wide: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> None:
    for rows, columns in itertools.product(_ranges(len(a), FP64_BLOCK), _ranges(b.shape[1], FP64_BLOCK)):
        old = wide[rows, columns]
        old.copy_(torch.addmm(old.double(), a[rows].double(), b[:, columns].double(), alpha=alpha, beta=beta))


def add_sgemm(wide: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> None:
    """`wide = alpha * a @ b + beta * wide`, with FP32's accuracy whatever torch's matmul precision is."""
    wide = with_valid_pitch(wide)
    k = len(b)
    start = 0
    while start < max(k, 1):
        lowered = _is_lowered(wide.device)
        length = TF32_SUM_LENGTH if lowered and wide.is_cuda else SUM_LENGTH
        a_part, b_part = (a, b) if k <= length else (a[:, start : start + length], b[start : start + length])
        if lowered and wide.is_cpu:  # BF16 would round FP16 operands
            _add_in_fp64(wide, a_part, b_part, alpha, beta)
        else:  # with `out=`, autocast leaves it alone
            torch.addmm(wide, with_valid_pitch(a_part), with_valid_pitch(b_part), alpha=alpha, beta=beta, out=wide)
        start += length
        beta = 1.0


def _ranges(size: int, step: int) -> list[slice]:
    """Cover `size`. Nothing is one empty range, so that K = 0 still applies beta."""
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


def _corner(buffer: Tensor, rows: slice, columns: slice) -> Tensor:
    return buffer[: rows.stop - rows.start, : columns.stop - columns.start]


def build(problem: Problem, blocking: Blocking) -> Launch:
    m, n, k, device = problem.m, problem.n, problem.k, problem.device
    height, width, block_k = blocking.slice_rows, blocking.panel_columns, blocking.block_k
    a_fits = height >= m and block_k >= k  # then it stays widened for every panel

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            out = torch.empty(m, n, dtype=problem.out.dtype, device=device)
        if not (m and n):
            return out
        try:
            wide_a = _buffer(height, block_k, problem.a if height > 1 else None, device)
            wide_b = _buffer(block_k, width, problem.b, device)
            stage = _buffer(height, width, None, device) if blocking.staged else None
        except torch.OutOfMemoryError as error:
            raise OutOfScratch("its FP32 buffers could not be allocated; free some device memory") from error

        b = b.t() if problem.transpose_b else b
        alpha, beta = request.alpha * inner_scale(request), request.beta * inner_scale(request)
        for columns, rows in itertools.product(_ranges(n, width), _ranges(m, height)):
            target = out[rows, columns]
            wide = target if stage is None else _corner(stage, rows, columns)
            if stage is not None and problem.accumulate:
                wide.copy_(target)
            for steps in _ranges(k, block_k):
                a_block, b_block = _corner(wide_a, rows, steps), _corner(wide_b, steps, columns)
                if rows.start == 0:
                    b_block.copy_(b[steps, columns])
                if columns.start == 0 or not a_fits:
                    a_block.copy_(a[rows, steps])
                add_sgemm(wide, a_block, b_block, alpha, 1.0 if steps.start else beta)
            finish(wide, None if bias is None else bias[columns], request)
            if stage is not None:
                target.copy_(wide)
        return out

    return launch
