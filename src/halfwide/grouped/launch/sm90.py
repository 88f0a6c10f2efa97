"""Launching the sm90 kernels."""

from dataclasses import dataclass, replace

import torch

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.grouped.launch.portable import layout_arguments
from halfwide.grouped.problem import Kernel, Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import launch_options
from halfwide.tiling.sm90 import Sm90Tile

_SWIZZLE_BYTES = 128
_RESERVED_BYTES = 1024  # of shared memory, for the barriers and the work-tile queue
_ROW_MAJOR_COLUMNS = 3072  # up to here a gradient's tiles in flight are about as many across as down with GROUP_M = 1


@dataclass(frozen=True, kw_only=True)
class Tile(Sm90Tile):
    """The compile-time constants of the kernels in `kernels.sm90`."""

    k_chunk: int
    has_bias: bool
    experts: int
    sizes_stride: int
    min_rows: int  # an expert with fewer has no work: 1 when adding to its gradient, and 0 when overwriting it
    last_n: int  # `block_n` of the last tile in each row of tiles
    b_run: int  # columns of B in one TMA copy
    zeroes_rest: bool = True  # the rows past the last group are written too
    # For `moe`: the operand, "a" or "b", that TMA does not load, and the warps that do.
    gathered: str = ""
    gather_warps: int = 0


def tile_for(problem: Problem, config: Config, narrowest: int = 64) -> Tile:
    """The last tile is the narrowest that holds what is left at the end of a row: 2880 columns are 11 x 256 + 64."""
    out = problem.written
    swizzle_n = _SWIZZLE_BYTES // out.dtype.itemsize
    add_in_l2 = problem.accumulate and out.dtype == torch.float32
    # Memory serves runs of 256 bytes faster than runs of 128. That shows when it has both to read and to write them.
    has_wide_subtiles = add_in_l2 and out.columns % swizzle_n == 0
    subtile_n = 2 * swizzle_n if has_wide_subtiles else swizzle_n
    pipeline_bytes = config.num_stages * (config.block_m + config.block_n) * config.block_k * 2
    free_bytes = problem.hardware.shared_memory - _RESERVED_BYTES - pipeline_bytes
    left = (out.columns - 1) % config.block_n + 1
    last_n = max(narrowest, 1 << (left - 1).bit_length())
    b_k_major = not problem.wgrad and problem.experts.matrix.column_stride == 1
    runs_lie_apart = not b_k_major or config.block_k <= 64  # shared memory holds 64 steps of K of all columns together
    return Tile.of(
        config,
        k_chunk=config.k_chunk,
        a_k_major=not problem.wgrad,
        b_k_major=b_k_major,
        last_n=last_n,
        b_run=last_n if runs_lie_apart else config.block_n,
        group_m=8 if not problem.wgrad else 1 if out.columns <= _ROW_MAJOR_COLUMNS else 16,
        subtile_n=subtile_n,
        swizzle_n=swizzle_n if has_wide_subtiles else 0,
        epilogue_stages=min(2, free_bytes // (config.block_m * subtile_n * out.dtype.itemsize)),
        add_in_l2=add_in_l2,
        add_in_registers=problem.accumulate and not add_in_l2,
        has_bias=problem.bias is not None,
        experts=problem.experts.count,
        sizes_stride=problem.sizes_stride,
        min_rows=int(problem.accumulate),
    )


def describers(problem: Problem, tile: Tile) -> tuple[Describer, Describer, Describer]:
    """Of A, of B and of the result."""
    from halfwide.grouped.kernels.ragged_tma import matrices_describer, rows_describer

    matrix = problem.experts.matrix
    if problem.wgrad:
        a = rows_describer(problem.y, (tile.block_k, tile.block_m))
        b = rows_describer(problem.x, (tile.block_k, tile.b_run))
        return a, b, matrices_describer(matrix, (tile.block_m, tile.subtile_n), tile.swizzle_n)
    a = rows_describer(problem.x, (tile.block_m, tile.block_k))
    if tile.b_k_major:
        b = matrices_describer(matrix, (tile.b_run, tile.block_k))
    else:
        b = matrices_describer(matrix.transposed, (tile.block_k, tile.b_run))
    return a, b, rows_describer(problem.y, (tile.block_m, tile.subtile_n), tile.swizzle_n)


def bind(problem: Problem, config: Config) -> Kernel:
    from halfwide.grouped.kernels import sm90

    tile = tile_for(problem, config)
    fixed = layout_arguments(problem) | {"TILE": tile, "LAST_TILE": replace(tile, block_n=tile.last_n)}
    options = launch_options(problem.hardware, config)
    programs = problem.hardware.compute_units
    if problem.wgrad:
        wgrad = make_launcher(sm90.grouped_wgrad, problem.device, fixed, options, describers(problem, tile))
        # `base` goes in twice: to become the output's descriptor, and as a plain pointer.
        return lambda x, y, base, addresses, sizes, bias, tile_counter: wgrad(
            programs, y, x, base, base, addresses, sizes, tile_counter, x.shape[0]
        )
    matmul = make_launcher(sm90.grouped_matmul, problem.device, fixed, options, describers(problem, tile))
    return lambda x, y, base, addresses, sizes, bias, tile_counter: matmul(
        programs, x, base, y, base, addresses, sizes, bias, x.shape[0]
    )
