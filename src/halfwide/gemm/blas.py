"""The `blas` route: the vendor's GEMM, through `torch.mm` and `torch.addmm`.

Every call here passes `out=` or `out_dtype=`, forms that autocast leaves alone.
"""

import functools

import torch
from torch import Tensor

from halfwide.gemm.epilogue import finish, gain
from halfwide.gemm.problem import Launch, Problem, Request


def stays_narrow(problem: Problem) -> bool:
    """The stock 16-bit GEMM does it all. Some of its kernels round the product before they add to it."""
    bias_fits = problem.bias_dtype is None or (problem.bias_dtype == problem.a.dtype and not problem.accumulate)
    return problem.out.dtype == problem.a.dtype and bias_fits and not problem.capped


def is_one_pass(problem: Problem) -> bool:
    """The vendor's kernel alone gives the result, with no further pass over it."""
    bare = problem.out.dtype == torch.float32 and problem.bias_dtype is None and not problem.capped
    return bare or stays_narrow(problem)


def refuse(problem: Problem) -> str | None:
    if problem.batch_invariant:
        return "the vendor picks its kernel by batch size, so it can't keep batch_invariant"
    if problem.precise:
        return "the vendor may keep one tensor-core accumulator for all of K, so it can't keep precise"
    if problem.hardware.family == "turing" and problem.a.dtype == torch.bfloat16:
        return "the vendor's BF16 GEMM needs sm_80 or newer; use float16"
    if problem.a.far_apart or problem.b.far_apart or problem.out.far_apart:
        return "the vendor's GEMM can fault on rows that lie millions of elements apart; make them contiguous"
    if not problem.hardware.is_gpu and not stays_narrow(problem):
        return probe_out_dtype(torch.device(problem.hardware.vendor), problem.a.dtype)
    return None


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


def build(problem: Problem, config: None) -> Launch:
    m, n, dtype, device = problem.m, problem.n, problem.out.dtype, problem.device
    transpose_b, narrow = problem.transpose_b, stays_narrow(problem)
    bare = is_one_pass(problem) and dtype == torch.float32 and problem.k > 0

    def launch_narrow(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            out = torch.empty(m, n, dtype=dtype, device=device)
        b, alpha = b.t() if transpose_b else b, request.alpha * request.scale
        if bias is not None:
            return torch.addmm(bias, a, b, beta=request.scale, alpha=alpha, out=out)
        return torch.addmm(out, a, b, beta=request.beta * request.scale, alpha=alpha, out=out)

    def launch_wide(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        b = b.t() if transpose_b else b
        if bare and out is None and request.alpha * request.scale == 1:
            return torch.mm(a, b, out_dtype=torch.float32)
        if out is None:
            out = torch.empty(m, n, dtype=dtype, device=device)
        keeps = problem.accumulate or dtype == torch.float32
        wide = out.float() if keeps else out.new_empty(out.shape, dtype=torch.float32)
        alpha, beta = request.alpha * gain(request), request.beta * gain(request)
        if m and n and problem.k:
            torch.addmm(wide, a, b, beta=beta, alpha=alpha, out_dtype=torch.float32, out=wide)
        elif beta:
            wide.mul_(beta)
        else:
            wide.zero_()
        finish(wide, bias, request)
        return out if wide is out else out.copy_(wide)

    return launch_narrow if narrow else launch_wide
