"""The `blas` route: the vendor's grouped call where that is one kernel, or else a GEMM for each expert."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.buffers import upload
from halfwide.gemm import blas, rocm
from halfwide.gemm import problem as gemm
from halfwide.grouped.problem import Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes, row_ranges
from halfwide.tiling.operands import Matrix
from halfwide.tiling.vendor import with_valid_pitch, without_gaps

STREAMS = 4  # one expert's last wave of tiles overlaps the next one's first
_MAX_GROUPS = 1023  # the vendor's kernel is prepared by one block, with a thread for each
_ONE_KERNEL_TARGETS = {"sm_90", "sm_100"}  # elsewhere torch's grouped call reads the sizes on the host, and loops


@dataclass(frozen=True)
class Config:
    grouped: bool

    def __str__(self) -> str:
        return "one grouped call" if self.grouped else f"a call for each expert, on {STREAMS} streams"


def configure(problem: Problem) -> Config:
    """The grouped call is one kernel only for BF16, with no bias, and for stacked weights that TMA can read."""
    x, y, experts = problem.x, problem.y, problem.experts
    one_kernel = problem.hardware.arch in _ONE_KERNEL_TARGETS and problem.device.type != "cpu"
    plain = not problem.wgrad and problem.bias is None and x.dtype == y.dtype == torch.bfloat16
    dense = x.column_stride == 1 and x.span and y.span and x.columns % 8 == y.columns % 8 == 0
    aligned = x.vectorized and experts.matrix.vectorized and not (x.far_apart or experts.matrix.far_apart)
    stacked = experts.stride is not None and experts.count <= _MAX_GROUPS
    return Config(grouped=bool(one_kernel and plain and dense and aligned and stacked and not problem.batch_invariant))


def _one_gemm(problem: Problem, matrix: Matrix) -> gemm.Problem:
    """An expert's GEMM, as `mm` would see it. Its count of rows is left open: the vendor's launch never asks."""
    x, y = (replace(rows, rows=max(rows.rows, 1)) for rows in (problem.x, problem.y))
    a, b, out = (y.transposed, x, matrix) if problem.wgrad else (x, matrix.transposed, y)
    return gemm.Problem(
        a=a,
        b=b,
        out=out,
        transpose_b=not (problem.wgrad or problem.transposed),
        bias_dtype=problem.bias.dtype if problem.bias else None,
        bias_stride=1,
        accumulate=problem.accumulate,
        capped=False,
        precise=problem.precise,
        batch_invariant=problem.batch_invariant,
        hardware=problem.hardware,
        device=problem.device,
    )


def _is_staged(problem: Problem) -> bool:
    """Whether each expert's result goes through a dense FP32 buffer."""
    if not problem.hardware.is_gpu:
        return False
    if problem.written.dtype == torch.float32:  # an expert may have one row, and the vendor refuses some strided ones
        return not problem.wgrad and problem.y.column_stride != 1
    # The vendor may round twice unless all is aligned. An expert's share of a bias, or of a column, starts anywhere.
    starts_anywhere = problem.bias is not None or problem.x.column_stride != 1 or problem.y.column_stride != 1
    return starts_anywhere or not all(blas.stays_narrow(_one_gemm(problem, one)) for one in problem.experts.layouts)


def _as_launched(problem: Problem) -> gemm.Problem:
    one = _one_gemm(problem, problem.experts.matrix)
    return replace(one, out=Matrix(one.m, one.n, one.n, 1, torch.float32, aligned=True)) if _is_staged(problem) else one


def refuse(problem: Problem) -> str | None:
    if configure(problem).grouped:
        return None
    if problem.batch_invariant:
        return blas.refuse(_one_gemm(problem, problem.experts.matrix))
    if problem.sizes_on_device and problem.hardware.is_gpu and problem.device.type != "cpu":
        return "the vendor has no grouped kernel for this, and a call for each expert needs the sizes as a list"
    return next(filter(None, (blas.refuse(_one_gemm(problem, one)) for one in problem.experts.layouts)), None)


def loses_to_widening(problem: Problem) -> bool:
    """Whether the experts are large, and each would get one of ROCm's generic kernels."""
    tokens_per_expert = problem.x.rows // max(problem.experts.count, 1)
    return rocm.widening_pays(tokens_per_expert, problem.y.columns) and bool(rocm.why_untuned(_as_launched(problem)))


def probe(problem: Problem) -> str | None:
    return blas.probe(_as_launched(problem))


@functools.cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(STREAMS)]


def _side_by_side(calls: Sequence[Callable[[], object]], device: torch.device) -> None:
    """The caller's stream waits for all the others, so the allocator need not know of them."""
    if device.type != "cuda" or len(calls) < 2:
        for call in calls:
            call()
        return
    main = torch.cuda.current_stream(device)
    streams = _side_streams(device)[: len(calls)]
    for stream in streams:
        stream.wait_stream(main)
    try:
        for turn, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                for call in calls[turn::STREAMS]:
                    call()
    finally:
        for stream in streams:
            main.wait_stream(stream)


def _each_expert(problem: Problem) -> Launch:
    each = _as_launched(problem)
    staged = _is_staged(problem)
    multiply = blas.build(each, None)
    request = gemm.Request(each.out.dtype, beta=float(problem.accumulate))

    def dense(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        a, b = without_gaps(a, b.t() if each.transpose_b else b)
        return a, b.t() if each.transpose_b else b

    def one(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, staging: Tensor | None) -> None:
        # The plan could not know which experts have a lone row.
        a, b = with_valid_pitch(a), with_valid_pitch(b)
        if staging is None:
            multiply(a, b, bias, out, request)
        else:
            wide = staging[: out.numel()].view(out.shape)
            out.copy_(multiply(a, b, bias, wide.copy_(out) if problem.accumulate else wide, request))

    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        ranges = row_ranges(sizes, len(x))
        busy = [(expert, rows) for expert, rows in enumerate(ranges) if rows.start < rows.stop]
        gemms = [
            (y[rows].t(), x[rows], None, matrices[expert])
            if problem.wgrad
            else (x[rows], matrices[expert], None if bias is None else bias[expert], y[rows])
            for expert, rows in busy
        ]
        # All memory is taken before the first write, so that running out of it leaves the output whole.
        if x.is_cpu:
            gemms = [(*dense(a, b), expert_bias, out) for a, b, expert_bias, out in gemms]
        stagings: list[Tensor | None] = [None] * STREAMS
        for turn in range(min(STREAMS, len(gemms)) if staged else 0):
            stagings[turn] = x.new_empty(max(out.numel() for *_, out in gemms[turn::STREAMS]), dtype=torch.float32)
        if not problem.wgrad and ranges[-1].stop < len(y):
            y[ranges[-1].stop :].zero_()
        for expert, rows in enumerate(ranges) if problem.wgrad and not problem.accumulate else ():
            if rows.start == rows.stop:
                matrices[expert].zero_()
        calls = [functools.partial(one, *own, stagings[turn % STREAMS]) for turn, own in enumerate(gemms)]
        _side_by_side(calls, problem.device)

    return launch


def _grouped(problem: Problem) -> Launch:
    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        assert isinstance(matrices, Tensor)
        # The vendor trusts its offsets, and leaves the rows past the last one unwritten.
        counts = sizes.clamp(0, len(x)) if isinstance(sizes, Tensor) else upload(sizes, x.device)
        ends = counts.cumsum(0).clamp_(max=len(x)).int()
        factor = matrices if problem.transposed else matrices.transpose(1, 2)
        result = _compat.grouped_mm(with_valid_pitch(x), factor, ends)
        torch.where(torch.arange(len(x), device=x.device)[:, None] < ends[-1], result, result.new_zeros(()), out=y)

    return launch


def build(problem: Problem, config: Config) -> Launch:
    return _grouped(problem) if config.grouped else _each_expert(problem)
