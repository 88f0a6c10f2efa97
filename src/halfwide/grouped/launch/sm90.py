"""Launching the sm90 kernels."""

from dataclasses import dataclass, replace

import torch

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


def _tile(problem: Problem, config: Config) -> Tile:
    out = problem.written
    swizzle_n = _SWIZZLE_BYTES // out.dtype.itemsize
    add_in_l2 = problem.accumulate and out.dtype == torch.float32
    # Memory serves runs of 256 bytes faster than runs of 128. That shows when it has both to read and to write them.
    has_wide_subtiles = add_in_l2 and out.columns % swizzle_n == 0
    subtile_n = 2 * swizzle_n if has_wide_subtiles else swizzle_n
    pipeline_bytes = config.num_stages * (config.block_m + config.block_n) * config.block_k * 2
    free_bytes = problem.hardware.shared_memory - _RESERVED_BYTES - pipeline_bytes
    return Tile.of(
        config,
        k_chunk=config.k_chunk,
        a_k_major=not problem.wgrad,
        b_k_major=not problem.wgrad and problem.experts.matrix.column_stride == 1,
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


def _last_tile(tile: Tile, columns: int) -> Tile:
    """The narrowest tile that holds what is left at the end of a row: 2880 columns are 11 x 256 + 64."""
    left = (columns - 1) % tile.block_n + 1
    return replace(tile, block_n=max(64, 1 << (left - 1).bit_length()))


def bind(problem: Problem, config: Config) -> Kernel:
    from halfwide.grouped.kernels import sm90
    from halfwide.grouped.kernels.ragged_tma import matrices_describer, rows_describer

    tile = _tile(problem, config)
    matrix = problem.experts.matrix
    fixed = layout_arguments(problem) | {"TILE": tile, "LAST_TILE": _last_tile(tile, problem.written.columns)}
    options = launch_options(problem.hardware, config)
    programs = problem.hardware.compute_units
    if problem.wgrad:
        a = rows_describer(problem.y, (tile.block_k, tile.block_m))
        b = rows_describer(problem.x, (tile.block_k, tile.block_n))
        out = matrices_describer(matrix, (tile.block_m, tile.subtile_n), tile.swizzle_n)
        wgrad = make_launcher(sm90.grouped_wgrad, problem.device, fixed, options, (a, b, out))
        # `base` goes in twice: to become the output's descriptor, and as a plain pointer.
        return lambda x, y, base, addresses, sizes, bias, tile_counter: wgrad(
            programs, y, x, base, base, addresses, sizes, tile_counter, x.shape[0]
        )
    a = rows_describer(problem.x, (tile.block_m, tile.block_k))
    if tile.b_k_major:
        b = matrices_describer(matrix, (tile.block_n, tile.block_k))
    else:
        b = matrices_describer(matrix.transposed, (tile.block_k, tile.block_n))
    out = rows_describer(problem.y, (tile.block_m, tile.subtile_n), tile.swizzle_n)
    matmul = make_launcher(sm90.grouped_matmul, problem.device, fixed, options, (a, b, out))
    return lambda x, y, base, addresses, sizes, bias, tile_counter: matmul(
        programs, x, base, y, base, addresses, sizes, bias, x.shape[0]
    )
