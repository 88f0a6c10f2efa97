"""Launching the sm90 kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.configs import split_count, tile_count
from halfwide.gemm.problem import Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import launch_options
from halfwide.tiling.operands import Matrix
from halfwide.tiling.sm90 import Sm90Tile


@dataclass(frozen=True, kw_only=True)
class Tile(Sm90Tile):
    """The compile-time constants of `kernels.sm90.matmul`."""

    k_chunk: int
    split_k: bool
    vector: int  # output elements in one store


def _describer(matrix: Matrix, block_rows: int, block_columns: int) -> Describer:
    """TMA wants the dense dimension last, whichever of the two that is."""
    if matrix.column_stride != 1:
        matrix = matrix.transposed
        block_rows, block_columns = block_columns, block_rows
    return Describer((block_rows, block_columns), (matrix.rows, matrix.columns), (matrix.row_stride, 1))


def _tile(problem: Problem, config: Config) -> Tile:
    out = problem.out
    has_wide_stores = out.aligned and problem.n % 16 == 0 and out.row_stride % 16 == 0
    return Tile.of(
        config,
        a_k_major=problem.a.column_stride == 1,
        b_k_major=problem.b.column_stride != 1,
        subtile_n=32,  # 128 rows of these fit in the shared memory that the pipeline leaves
        group_m=8,
        k_chunk=config.k_chunk,
        split_k=config.split_k,
        vector=16 // out.dtype.itemsize if has_wide_stores else 1,
    )


def bind(problem: Problem, config: Config) -> Callable[..., None]:
    from halfwide.gemm.kernels import sm90

    tile = _tile(problem, config)
    work_tiles = tile_count(problem, config) * split_count(problem, config)
    fixed = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        "work_tiles": work_tiles,
        "out_row_stride": problem.out.row_stride,
        "bias_stride": problem.bias_stride,
        "TILE": tile,
    }
    describers = [_describer(problem.a, tile.block_m, tile.block_k), _describer(problem.b, tile.block_k, tile.block_n)]
    if tile.edge_n:
        describers.append(_describer(problem.b, tile.block_k, tile.edge_n))
    kernel = make_launcher(sm90.matmul, problem.device, fixed, launch_options(problem.hardware, config), describers)
    programs = min(work_tiles, problem.hardware.compute_units)
    return lambda a, b, *rest: kernel(programs, a, b, b if tile.edge_n else None, *rest)
