"""Launching the Hopper kernels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.grouped.problem import Kernel, Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import launch_options
from halfwide.tiling.operands import Matrix
from halfwide.tiling.sm90 import Sm90Tile

_LINE_BYTES = 128  # what shared memory is swizzled in
_SMALL_BUFFERS = 1024  # bytes of barriers and notes
_ROW_BY_ROW_COLUMNS = 3072  # up to here the tiles in flight are about as many across as down, with no bands


@dataclass(frozen=True, kw_only=True)
class Tile(Sm90Tile):
    """The compile-time constants of the Hopper kernels."""

    chunk: int
    biased: bool
    experts: int
    sizes_stride: int
    fewest_rows: int  # with fewer, an expert has no work


def _describer(layout: tuple[list[int], list[int]], block: list[int], dtype: torch.dtype, line: int = 0) -> Describer:
    shape, strides = layout
    if line:
        shape, strides = [*shape[:-1], shape[-1] // line, line], [*strides[:-1], line, 1]
        block = [block[0], block[1] // line, line]
    return Describer([1, 1, *block], shape, strides)


def _rows(rows: Matrix, block: list[int], line: int = 0) -> Describer:
    from halfwide.grouped.kernels.windows import rows_layout

    return _describer(rows_layout(rows.columns, rows.row_stride), block, rows.dtype, line)


def _matrices(matrix: Matrix, block: list[int], line: int = 0) -> Describer:
    from halfwide.grouped.kernels.windows import matrices_layout

    layout = matrices_layout(matrix.rows, matrix.columns, matrix.row_stride, matrix.dtype.itemsize)
    return _describer(layout, block, matrix.dtype, line)


def _tile(problem: Problem, config: Config) -> Tile:
    out = problem.written
    line, add_in_l2 = _LINE_BYTES // out.dtype.itemsize, problem.accumulate and out.dtype == torch.float32
    # Memory serves runs of 256 bytes faster than single lines. That shows when it has to read them and write them.
    paired = add_in_l2 and out.columns % line == 0
    strip = 2 * line if paired else line
    ring_bytes = config.num_stages * (config.block_m + config.block_n) * config.block_k * 2
    strip_bytes = config.block_m * strip * out.dtype.itemsize
    return Tile(
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        num_stages=config.num_stages,
        chunk=config.k_chunk,
        a_k_major=not problem.wgrad,
        b_k_major=not problem.wgrad and problem.experts.matrix.column_stride == 1,
        group_m=8 if not problem.wgrad else 1 if out.columns <= _ROW_BY_ROW_COLUMNS else 16,
        subtile_n=strip,
        swizzle_n=line if paired else 0,
        epilogue_stages=min(2, (problem.hardware.shared_memory - _SMALL_BUFFERS - ring_bytes) // strip_bytes),
        add_in_l2=add_in_l2,
        add_in_registers=problem.accumulate and not add_in_l2,
        biased=problem.bias is not None,
        experts=problem.experts.count,
        sizes_stride=problem.sizes_stride,
        fewest_rows=int(problem.accumulate),
    )


def _last(tile: Tile, columns: int) -> Tile:
    """The narrowest tile that holds what is left at the end of a row: 2880 columns are 11 x 256 + 64."""
    left = (columns - 1) % tile.block_n + 1
    return replace(tile, block_n=max(64, 1 << (left - 1).bit_length()))


def bind(problem: Problem, config: Config) -> Kernel:
    from halfwide.grouped.kernels import sm90

    x, y, matrix, bias, tile = problem.x, problem.y, problem.experts.matrix, problem.bias, _tile(problem, config)
    fixed = {
        "N": y.columns,
        "K": x.columns,
        "stride": problem.experts.stride or 0,
        "row_stride": matrix.row_stride,
        "bias_row_stride": bias.row_stride if bias else 0,
        "bias_column_stride": bias.column_stride if bias else 0,
        "TILE": tile,
        "LAST": _last(tile, problem.written.columns),
    }
    options, strip = launch_options(problem.hardware, config), [tile.block_m, tile.subtile_n]
    if problem.wgrad:
        describers = [_rows(y, [tile.block_k, tile.block_m]), _rows(x, [tile.block_k, tile.block_n])]
        describers.append(_matrices(matrix, strip, tile.swizzle_n))
    else:
        block = [tile.block_n, tile.block_k]
        weights = _matrices(matrix, block) if tile.b_k_major else _matrices(matrix.transposed, block[::-1])
        describers = [_rows(x, [tile.block_m, tile.block_k]), weights, _rows(y, strip, tile.swizzle_n)]
    kernel = sm90.grouped_wgrad if problem.wgrad else sm90.grouped_matmul
    launch, programs = make_launcher(kernel, problem.device, fixed, options, describers), problem.hardware.compute_units

    def multiply(
        x: Tensor, y: Tensor, lowest: Tensor, table: Tensor | None, sizes: Tensor, last: Tensor | None
    ) -> None:
        launch(programs, *((y, x, lowest) if problem.wgrad else (x, lowest, y)), lowest, table, sizes, last, x.shape[0])

    return multiply
