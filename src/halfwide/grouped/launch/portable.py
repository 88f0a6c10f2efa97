"""Launching the portable kernels."""

from dataclasses import dataclass
from typing import Any

from halfwide.dispatch.launcher import make_launcher
from halfwide.grouped.configs import most_tiles
from halfwide.grouped.problem import Kernel, Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import index_type, launch_options, stride_arguments, tile_arguments

_DECODE_BLOCK_M = 16  # where the average expert gets this tile, few have rows for a second one


@dataclass(frozen=True)
class Flags:
    """What the Triton kernels know at compile time of how their operands lie."""

    experts: int
    lanes: int  # the length of the vector that holds the sizes: a power of two above `experts`
    sizes_stride: int
    aligned: bool = False  # every matrix starts on a 16-byte boundary
    mixed: bool = False  # the matrices differ in their strides
    # What may be assumed to divide N, K and each stride: 8 or 1. Triton itself notices only multiples of 16.
    n_divisor: int = 1
    k_divisor: int = 1
    x_row_divisor: int = 1
    x_column_divisor: int = 1
    y_row_divisor: int = 1
    expert_divisor: int = 1
    row_divisor: int = 1
    column_divisor: int = 1


def lanes_for(experts: int) -> int:
    return 1 << experts.bit_length()


def layout_arguments(problem: Problem) -> dict[str, Any]:
    """The sizes and strides that a plan fixes. Each kernel, of either backend, gets those of them that it names."""
    experts = problem.experts
    values = {
        "N": problem.y.columns,
        "K": problem.x.columns,
        **stride_arguments(x=problem.x, y=problem.y),
        "expert_stride": experts.stride or 0,
        "row_stride": 1 if experts.mixed else experts.matrix.row_stride,
        "column_stride": 1 if experts.mixed else experts.matrix.column_stride,
        "bias_row_stride": problem.bias.row_stride if problem.bias else 0,
        "bias_column_stride": problem.bias.column_stride if problem.bias else 0,
    }
    hinted = "N", "K", "x_row_stride", "x_column_stride", "y_row_stride", "expert_stride", "row_stride", "column_stride"
    divisors = {f"{name.lower().removesuffix('_stride')}_divisor": 1 if values[name] % 8 else 8 for name in hinted}
    lanes = lanes_for(experts.count)
    flags = Flags(experts.count, lanes, problem.sizes_stride, experts.matrix.aligned, experts.mixed, **divisors)
    return values | {"ACCUMULATE": int(problem.accumulate), "FLAGS": flags}


def streams_weights(problem: Problem, config: Config) -> bool:
    """Whether each weight is read only once, as at decode, and so need not be cached."""
    return config.block_m <= _DECODE_BLOCK_M and not problem.wgrad and problem.experts.matrix.vectorized


def bind(problem: Problem, config: Config) -> Kernel:
    import triton.language as tl

    from halfwide.grouped.kernels import portable

    matrices = problem.x, problem.y, problem.experts.matrix, problem.bias or problem.x
    fixed = layout_arguments(problem) | {
        **tile_arguments(problem.hardware, config, streams_weights(problem, config)),
        "EVEN_K": problem.x.columns % config.block_k == 0,
        "INDEX": tl.int64 if problem.experts.mixed else index_type(matrices, config),
    }
    kernel = portable.grouped_wgrad if problem.wgrad else portable.grouped_matmul
    launch = make_launcher(kernel, problem.device, fixed, launch_options(problem.hardware, config))
    if problem.wgrad:
        tiles = most_tiles(problem, config, problem.x.rows)
        return lambda x, y, base, addresses, sizes, bias, _: launch(tiles, x, y, base, addresses, sizes, x.shape[0])
    return lambda x, y, base, addresses, sizes, bias, _: launch(
        most_tiles(problem, config, tokens := x.shape[0]), x, y, base, addresses, sizes, bias, tokens
    )
