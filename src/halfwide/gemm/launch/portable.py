"""Launching the portable kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.configs import split_count, tile_count
from halfwide.gemm.problem import Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import index_type, launch_options, stride_arguments, tile_arguments
from halfwide.tiling.operands import DECODE_ROWS, Matrix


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

    def divisor(value: int) -> int:
        return 8 if value % 16 == 8 else 1

    return Divisors(
        m=8 if runs_along_m and problem.m % 8 == 0 else 1,
        n=divisor(problem.n),
        k=divisor(problem.k),
        a_row=divisor(a.row_stride),
        a_column=divisor(a.column_stride),
        b_row=divisor(b.row_stride),
        b_column=divisor(b.column_stride),
    )


def bind(problem: Problem, config: Config) -> Callable[..., None]:
    from halfwide.gemm.kernels import portable

    a, b, out = problem.a, problem.b, problem.out
    bias = Matrix(1, problem.n, row_stride=0, column_stride=problem.bias_stride, dtype=out.dtype, aligned=True)
    is_decode = problem.m <= min(config.block_m, DECODE_ROWS)
    fixed = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        **stride_arguments(a=a, b=b, out=out),
        "bias_stride": problem.bias_stride,
        **tile_arguments(problem.hardware, config, reads_b_once=is_decode and b.vectorized),
        "EVEN_K": problem.k % config.block_k == 0,
        "MULTIPLE_OF": _divisors(problem),
        "INDEX": index_type((a, b, out, bias), config),
    }
    options = launch_options(problem.hardware, config)
    kernel = make_launcher(portable.matmul, problem.device, fixed, options, grid_rows=split_count(problem, config))
    return functools.partial(kernel, tile_count(problem, config))
