"""Launching the Hopper kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.configs import split_count, tile_count
from halfwide.gemm.launch.common import launch_options
from halfwide.gemm.problem import Matrix, Problem
from halfwide.gemm.tiles import Config


@dataclass(frozen=True)
class Tile:
    """The compile-time constants of `kernels.hopper.matmul`."""

    rows: int
    columns: int
    edge: int
    depth: int
    stages: int
    chunk: int
    split: bool
    a_along_k: bool
    b_along_k: bool
    vector: int  # output elements in one store


def _describer(matrix: Matrix, block_rows: int, block_columns: int) -> Describer:
    """The copy engine wants the dense dimension last, whichever of the two that is."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    order = 1 if matrix.column_stride == 1 else -1
    block = [block_rows, block_columns][::order]
    return functools.partial(
        TensorDescriptor,
        shape=[matrix.rows, matrix.columns][::order],
        strides=[matrix.row_stride, matrix.column_stride][::order],
        block_shape=block,
        layout=gl.NVMMASharedLayout.get_default_for(block, gl.float16),
    )


def bind(problem: Problem, config: Config) -> Callable[..., None]:
    from halfwide.gemm.kernels import hopper

    out = problem.out
    columns = 1 << config.block_n.bit_length() - 1
    wide_stores = out.aligned and problem.n % 16 == 0 and out.row_stride % 16 == 0
    tile = Tile(
        rows=config.block_m,
        columns=columns,
        edge=config.block_n - columns,
        depth=config.block_k,
        stages=config.stages,
        chunk=config.chunk,
        split=config.split,
        a_along_k=problem.a.column_stride == 1,
        b_along_k=problem.b.column_stride != 1,
        vector=16 // out.dtype.itemsize if wide_stores else 1,
    )
    items = tile_count(problem, config) * split_count(problem, config)
    fixed = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        "items": items,
        "out_row_stride": out.row_stride,
        "bias_stride": problem.bias_stride,
        "TILE": tile,
    }
    programs = min(items, problem.hardware.compute_units)
    describers = [_describer(problem.a, tile.rows, tile.depth), _describer(problem.b, tile.depth, tile.columns)]
    if tile.edge:
        describers.append(_describer(problem.b, tile.depth, tile.edge))
    kernel = make_launcher(hopper.matmul, problem.device, fixed, launch_options(problem.hardware, config), describers)
    return lambda a, b, *rest: kernel(programs, a, b, b if tile.edge else None, *rest)
