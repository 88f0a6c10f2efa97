"""What the route refuses, and a plan's launcher."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.dispatch.toolchain import interpreting, probe_triton, refuse_triton
from halfwide.gemm.configs import configure, split_count, tile_count
from halfwide.gemm.launch import hopper, portable
from halfwide.gemm.problem import Launch, Matrix, Problem, Request
from halfwide.gemm.tiles import Config

MAX_DIMENSION = 2**31 - 2**12  # sizes and loop counters are 32-bit, with room to round up to a tile
MAX_AMD_THREADS = 2**32 - 1  # HIP counts a grid in threads, and in 32 bits
SUM_BLOCK = 256  # small, so that a small result still spreads over the card


def refuse(problem: Problem) -> str | None:
    if max(problem.m, problem.n, problem.k) > MAX_DIMENSION:
        return f"a dimension is over {MAX_DIMENSION}; split the call"
    if problem.hardware.vendor == "amd":
        config = configure(problem)
        if tile_count(problem, config) * config.warps * problem.hardware.wave_size > MAX_AMD_THREADS:
            return "the result has more tiles than one grid can hold; split the call"
    return refuse_triton(problem.hardware, problem.device)


def probe(problem: Problem) -> str | None:
    return probe_triton(problem.hardware, problem.device.type)


_KERNELS = {"portable": portable.bind, "hopper": hopper.bind}


def _split(problem: Problem, config: Config) -> Callable[..., None]:
    """Multiply each chunk of K in its own program, then add the products in order."""
    from halfwide.gemm.kernels.portable import sum_chunks

    m, n, chunks, block = problem.m, problem.n, split_count(problem, config), SUM_BLOCK
    partial_problem = replace(problem, out=Matrix(chunks * m, n, n, 1, torch.float32, True), bias_stride=1)
    new_partial = functools.partial(make_allocator(problem.device), (chunks * m, n), (n, 1), torch.float32)
    early = problem.hardware.family == "hopper" and not interpreting()  # programmatic dependent launch
    multiply_chunks = _KERNELS[config.kernel](partial_problem, config)
    fixed = {
        "M": m,
        "N": n,
        "chunks": chunks,
        "out_row_stride": problem.out.row_stride,
        "out_column_stride": problem.out.column_stride,
        "bias_stride": problem.bias_stride,
        "BLOCK": block,
        "EARLY": early,
    }
    options = {"num_warps": 4, "enable_fp_fusion": False} | ({"launch_pdl": True} if early else {})
    add_chunks = make_launcher(sum_chunks, problem.device, fixed, options)

    def multiply(a: Tensor, b: Tensor, *rest: Any) -> None:
        partial = new_partial()
        multiply_chunks(a, b, partial, None, 1.0, None, 1.0, None)
        add_chunks(ceil_div(m * n, block), partial, *rest)

    return multiply


def build(problem: Problem, config: Config) -> Launch:
    multiply = (_split if config.split else _KERNELS[config.kernel])(problem, config)
    m, n = problem.m, problem.n
    new_out = functools.partial(make_allocator(problem.device), (m, n), (max(n, 1), 1), problem.out.dtype)

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            out = new_out()
        else:
            torch.autograd.graph.increment_version(out)  # autograd can't see a kernel's writes
        if m and n:
            multiply(a, b, out, bias, request.alpha, request.beta or None, request.scale, request.softcap)
        return out

    return launch
