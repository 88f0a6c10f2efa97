"""Launching the portable kernels."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.grouped.problem import Kernel, Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import index_type, launch_options


@dataclass(frozen=True)
class Form:
    """What the portable kernels know at compile time of how their operands lie."""

    experts: int
    lanes: int
    sizes_stride: int
    aligned: bool
    mixed: bool
    # A divisor, 8 or 1, of each size and stride.
    n: int
    k: int
    x_row: int
    x_column: int
    y_row: int
    stride: int
    row: int
    column: int


def layout_arguments(problem: Problem) -> dict[str, Any]:
    """A kernel gets those of them that it names."""
    x, y, experts, matrix, bias = problem.x, problem.y, problem.experts, problem.experts.matrix, problem.bias
    strides = (1, 1) if experts.mixed else (matrix.row_stride, matrix.column_stride)
    values = (y.columns, x.columns, x.row_stride, x.column_stride, y.row_stride, experts.stride or 0, *strides)
    divisors = [8 if value % 8 == 0 else 1 for value in values]
    lanes = 1 << experts.count.bit_length()
    return {
        "N": y.columns,
        "K": x.columns,
        "x_row_stride": x.row_stride,
        "x_column_stride": x.column_stride,
        "y_row_stride": y.row_stride,
        "y_column_stride": y.column_stride,
        "stride": experts.stride or 0,
        "row_stride": strides[0],
        "column_stride": strides[1],
        "bias_row_stride": bias.row_stride if bias else 0,
        "bias_column_stride": bias.column_stride if bias else 0,
        "ACCUMULATE": int(problem.accumulate),
        "FORM": Form(experts.count, lanes, problem.sizes_stride, matrix.aligned, experts.mixed, *divisors),
    }


def programs(problem: Problem, config: Config, tokens: int) -> int:
    experts = problem.experts.count
    if problem.wgrad:
        return experts * ceil_div(problem.y.columns, config.block_m) * ceil_div(problem.x.columns, config.block_n)
    # Each expert may end in a part-empty tile, but no tile is empty.
    return min(ceil_div(tokens, config.block_m) + experts, tokens) * ceil_div(problem.y.columns, config.block_n)


def bind(problem: Problem, config: Config) -> Kernel:
    import triton.language as tl

    from halfwide.grouped.kernels import portable

    x, y, experts, matrix, bias = problem.x, problem.y, problem.experts, problem.experts.matrix, problem.bias
    fixed = layout_arguments(problem) | {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "CHUNK": config.k_chunk,
        "SWAP": config.swap_ab,
        "EVEN_K": x.columns % config.block_k == 0,
        "INDEX": tl.int64 if experts.mixed else index_type((x, y, matrix, bias or x), config),
        "NUM_XCDS": problem.hardware.xcds,
    }
    kernel = portable.grouped_wgrad if problem.wgrad else portable.grouped_matmul
    launch = make_launcher(kernel, problem.device, fixed, launch_options(problem.hardware, config))
    if problem.wgrad:
        count = programs(problem, config, 0)
        return lambda x, y, first, table, sizes, bias: launch(count, x, y, first, table, sizes, x.shape[0])

    def multiply(x: Tensor, *rest: Any) -> None:
        tokens = x.shape[0]
        launch(programs(problem, config, tokens), x, *rest, tokens)

    return multiply
