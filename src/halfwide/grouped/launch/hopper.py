"""Launching the Hopper kernels."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.launch.common import launch_options
from halfwide.gemm.problem import Matrix
from halfwide.gemm.tiles import Config, StagedTile
from halfwide.grouped.problem import Kernel, Problem

_LINE_BYTES = 128  # what shared memory is swizzled in
_SMALL_BUFFERS = 1024  # bytes of barriers and notes
_ROW_BY_ROW_COLUMNS = 3072  # up to here the tiles in flight are about as many across as down, with no bands


@dataclass(frozen=True, kw_only=True)
class Tile(StagedTile):
    """The compile-time constants of the Hopper kernels."""

    chunk: int
    biased: bool
    experts: int
    sizes_stride: int
    fewest_rows: int  # with fewer, an expert has no work


def _describer(layout: tuple[list[int], list[int]], block: list[int], dtype: torch.dtype, line: int = 0) -> Describer:
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    shape, strides = layout
    if line:
        shape, strides = [*shape[:-1], shape[-1] // line, line], [*strides[:-1], line, 1]
        block = [block[0], block[1] // line, line]
    swizzle = gl.NVMMASharedLayout(_LINE_BYTES, 8 * dtype.itemsize, len(shape))
    return functools.partial(TensorDescriptor, shape=shape, strides=strides, block_shape=[1, 1, *block], layout=swizzle)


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
    ring_bytes = config.stages * (config.block_m + config.block_n) * config.block_k * 2
    strip_bytes = config.block_m * strip * out.dtype.itemsize
    return Tile(
        rows=config.block_m,
        columns=config.block_n,
        depth=config.block_k,
        stages=config.stages,
        chunk=config.chunk,
        a_along_k=not problem.wgrad,
        b_along_k=not problem.wgrad and problem.experts.matrix.column_stride == 1,
        band=8 if not problem.wgrad else 1 if out.columns <= _ROW_BY_ROW_COLUMNS else 16,
        strip=strip,
        line=line if paired else 0,
        buffers=min(2, (problem.hardware.shared_memory - _SMALL_BUFFERS - ring_bytes) // strip_bytes),
        add_in_l2=add_in_l2,
        add_in_registers=problem.accumulate and not add_in_l2,
        biased=problem.bias is not None,
        experts=problem.experts.count,
        sizes_stride=problem.sizes_stride,
        fewest_rows=int(problem.accumulate),
    )


def _last(tile: Tile, columns: int) -> Tile:
    """The narrowest tile that holds what is left at the end of a row: 2880 columns are 11 x 256 + 64."""
    left = (columns - 1) % tile.columns + 1
    return replace(tile, columns=max(64, 1 << (left - 1).bit_length()))


def bind(problem: Problem, config: Config) -> Kernel:
    from halfwide.grouped.kernels import hopper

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
    options, strip = launch_options(problem.hardware, config), [tile.rows, tile.strip]
    if problem.wgrad:
        describers = [_rows(y, [tile.depth, tile.rows]), _rows(x, [tile.depth, tile.columns])]
        describers.append(_matrices(matrix, strip, tile.line))
    else:
        block = [tile.columns, tile.depth]
        weights = _matrices(matrix, block) if tile.b_along_k else _matrices(matrix.transposed, block[::-1])
        describers = [_rows(x, [tile.rows, tile.depth]), weights, _rows(y, strip, tile.line)]
    kernel = hopper.grouped_wgrad if problem.wgrad else hopper.grouped_matmul
    launch, programs = make_launcher(kernel, problem.device, fixed, options, describers), problem.hardware.compute_units

    def multiply(
        x: Tensor, y: Tensor, lowest: Tensor, table: Tensor | None, sizes: Tensor, last: Tensor | None
    ) -> None:
        launch(programs, *((y, x, lowest) if problem.wgrad else (x, lowest, y)), lowest, table, sizes, last, x.shape[0])

    return multiply
