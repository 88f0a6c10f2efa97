"""The `blas` route: the vendor's GEMM, through `torch.mm` and `torch.addmm`.

Every call here passes `out=` or `out_dtype=`, forms that autocast leaves alone.
"""

import functools

import torch
from torch import Tensor

from halfwide.gemm.epilogue import finish, inner_scale
from halfwide.gemm.problem import Launch, Problem, Request
from halfwide.tiling import vendor
from halfwide.tiling.operands import Matrix

MAX_DIMENSION = 2**31 - 1
STAGE_ELEMENTS = 128 * 2**20 // 4


def _has_whole_vectors(matrix: Matrix) -> bool:
    return matrix.vectorized and (matrix.columns if matrix.column_stride == 1 else matrix.rows) % 8 == 0


def _rounds_once(problem: Problem) -> bool:
    """Of the vendor's 16-bit results, only those of its aligned kernels are rounded once, with no old value to add.

    torch gives those kernels the bias only if it and the result are dense. Otherwise it becomes an old value.
    """
    out = problem.out
    if problem.accumulate or not all(map(_has_whole_vectors, (problem.a, problem.b, out))):
        return False
    is_dense = (out.row_stride, out.column_stride, problem.bias_stride) == (out.columns, 1, 1)
    return problem.bias_dtype is None or (is_dense and problem.bias_aligned)


def stays_narrow(problem: Problem) -> bool:
    """The stock 16-bit GEMM does it all."""
    bias_fits = problem.bias_dtype is None or (problem.bias_dtype == problem.a.dtype and not problem.accumulate)
    fits = problem.out.dtype == problem.a.dtype and bias_fits and not problem.capped
    return fits and (not problem.hardware.is_gpu or _rounds_once(problem))


def is_one_pass(problem: Problem) -> bool:
    """The vendor's kernel alone gives the result, with no further pass over it."""
    bare = problem.out.dtype == torch.float32 and problem.bias_dtype is None and not problem.capped
    return bare or stays_narrow(problem)


def refuse(problem: Problem) -> str | None:
    if problem.batch_invariant:
        return "the vendor picks its kernel by batch size, so it can't keep batch_invariant"
    if problem.precise:
        return "the vendor may keep one tensor-core accumulator for all of K, so it can't keep precise"
    if not problem.hardware.has_bf16_blas and problem.a.dtype == torch.bfloat16:
        return "the vendor's BF16 GEMM needs sm_80 or newer; use float16"
    if problem.a.far_apart or problem.b.far_apart or problem.out.far_apart:
        return "the vendor's GEMM can fault on rows that lie millions of elements apart; make them contiguous"
    if max(problem.m, problem.n, problem.k) > MAX_DIMENSION:
        return f"a dimension is over {MAX_DIMENSION}; split the call"
    if not problem.hardware.is_gpu and not stays_narrow(problem):
        return probe_out_dtype(torch.device(problem.hardware.vendor), problem.a.dtype)
    return vendor.refuse_switches(problem.hardware, problem.a.dtype)


@functools.cache
def probe_out_dtype(device: torch.device, dtype: torch.dtype) -> str | None:
    """Some ROCm builds lack `out_dtype`, whatever their version says."""
    operand = torch.zeros(16, 16, dtype=dtype, device=device)
    try:
        wide = torch.mm(operand, operand, out_dtype=torch.float32)
        torch.addmm(wide, operand, operand, out_dtype=torch.float32, out=wide)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # these say nothing about the build, so they must not be cached
    except (RuntimeError, TypeError) as error:
        if device.type != "cuda":
            return f"torch.mm(out_dtype=) has no kernel for {device.type} tensors"
        cause = str(error).partition("\n")[0][:120]
        return f"this torch build refuses torch.mm(out_dtype=) ({cause}); upgrade torch"
    return None


def probe(problem: Problem) -> str | None:
    if problem.device.type == "meta" or stays_narrow(problem):
        return None
    if problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None  # a failure here could be the capture's
    return probe_out_dtype(problem.device, problem.a.dtype)


def _narrow(problem: Problem) -> Launch:
    m, n, dtype, device = problem.m, problem.n, problem.out.dtype, problem.device
    on_cpu = device.type == "cpu"
    has_lone_row = 1 in (m, problem.k)

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            target = out = torch.empty(m, n, dtype=dtype, device=device)
        else:
            target = vendor.with_valid_pitch(out)
        b = b.t() if problem.transpose_b else b
        alpha = request.alpha * request.scale
        if on_cpu:
            a, b = vendor.without_gaps(a, b)
        if has_lone_row:
            a, b = vendor.with_valid_pitch(a), vendor.with_valid_pitch(b)
        if bias is None:
            torch.addmm(target, a, b, beta=request.beta * request.scale, alpha=alpha, out=target)
        else:
            torch.addmm(bias, a, b, beta=request.scale, alpha=alpha, out=target)
        return out

    return launch


def _write_wide(wide: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> None:
    """The whole result, in place in an FP32 matrix."""
    alpha, beta = request.alpha * inner_scale(request), request.beta * inner_scale(request)
    if a.numel() and b.numel():
        wide, a = vendor.with_valid_pitch(wide), vendor.with_valid_pitch(a)
        torch.addmm(wide, a, b, beta=beta, alpha=alpha, out_dtype=torch.float32, out=wide)
    elif beta:
        wide.mul_(beta)
    else:
        wide.zero_()
    finish(wide, bias, request)


def _write_staged(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> None:
    """The same through a dense FP32 buffer, a slice of rows at a time, so that a 16-bit result is rounded once."""
    rows, columns = out.shape
    height = max(1, STAGE_ELEMENTS // max(columns, 1))
    stage = out.new_empty(min(rows, height), columns, dtype=torch.float32)
    for target, part in [(out, a)] if rows <= height else zip(out.split(height), a.split(height), strict=True):
        wide = stage if rows <= height else stage[: len(target)]
        if request.beta:
            wide.copy_(target)
        _write_wide(wide, part, b, bias, request)
        target.copy_(wide)


def _wide(problem: Problem) -> Launch:
    m, n, k, dtype, device = problem.m, problem.n, problem.k, problem.out.dtype, problem.device
    bare = is_one_pass(problem) and k > 0
    is_strided_row = m == 1 and problem.out.column_stride != 1  # the vendor then sees an ordinary dense row
    write = _write_wide if dtype == torch.float32 and not is_strided_row else _write_staged

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        b = b.t() if problem.transpose_b else b
        if k == 1:
            b = vendor.with_valid_pitch(b)
        if bare and out is None and request.alpha * request.scale == 1:
            return torch.mm(vendor.with_valid_pitch(a) if m == 1 else a, b, out_dtype=torch.float32)
        if out is None:
            out = torch.empty(m, n, dtype=dtype, device=device)
        write(out, a, b, bias, request)
        return out

    return launch


def build(problem: Problem, config: None) -> Launch:
    return _narrow(problem) if stays_narrow(problem) else _wide(problem)
