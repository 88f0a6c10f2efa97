"""Launching the portable kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.configs import split_count, tile_count
from halfwide.gemm.launch.common import index_type, launch_options
from halfwide.gemm.problem import Matrix, Problem
from halfwide.gemm.tiles import Config


@dataclass(frozen=True)
class Divisors:
    """What `kernels.portable.matmul` may assume of its sizes and strides, beyond what Triton sees: each is 8 or 1."""

    m: int
    n: int
    k: int
    a_row: int
    a_column: int
    b_row: int
    b_column: int


def _divisors(problem: Problem) -> Divisors:
    a, b = problem.a, problem.b
    runs_along_m = 1 in (a.row_stride, problem.out.row_stride)
    others = (problem.n, problem.k, a.row_stride, a.column_stride, b.row_stride, b.column_stride)
    return Divisors(8 if runs_along_m and problem.m % 8 == 0 else 1, *(8 if value % 16 == 8 else 1 for value in others))


def bind(problem: Problem, config: Config) -> Callable[..., None]:
    from halfwide.gemm.kernels import portable

    a, b, out = problem.a, problem.b, problem.out
    bias = Matrix(1, problem.n, 0, problem.bias_stride, out.dtype, True)
    fixed = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        "a_row_stride": a.row_stride,
        "a_column_stride": a.column_stride,
        "b_row_stride": b.row_stride,
        "b_column_stride": b.column_stride,
        "out_row_stride": out.row_stride,
        "out_column_stride": out.column_stride,
        "bias_stride": problem.bias_stride,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "CHUNK": config.chunk,
        "SPLIT": config.split,
        "SWAP": config.swap,
        "EVEN_K": problem.k % config.block_k == 0,
        "MULTIPLE_OF": _divisors(problem),
        "INDEX": index_type((a, b, out, bias), config),
        "DIES": problem.hardware.dies,
    }
    options, chunks = launch_options(problem.hardware, config), split_count(problem, config)
    kernel = make_launcher(portable.matmul, problem.device, fixed, options, grid_rows=chunks)
    return functools.partial(kernel, tile_count(problem, config))
