"""The `triton` route: launching our kernels. Triton is imported when the first plan for it is built."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.dispatch.toolchain import interpreting, probe_triton, refuse_triton
from halfwide.gemm.configs import split_count, tile_count
from halfwide.gemm.problem import Launch, Matrix, Problem, Request
from halfwide.gemm.tiles import Config
from halfwide.hardware import Hardware

MAX_DIMENSION = 2**31 - 2**12  # sizes and loop counters are 32-bit, with room to round up to a tile
SUM_BLOCK = 256  # small, so that a small result still spreads over the card


@dataclass(frozen=True)
class HopperTile:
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


def refuse(problem: Problem) -> str | None:
    if max(problem.m, problem.n, problem.k) > MAX_DIMENSION:
        return f"a dimension is over {MAX_DIMENSION}; split the call"
    return refuse_triton(problem.hardware, problem.device)


def probe(problem: Problem) -> str | None:
    return probe_triton(problem.hardware, problem.device.type)


def launch_options(hardware: Hardware, config: Config) -> dict[str, Any]:
    # Left to fuse multiplies and adds, the compiler could round the epilogue differently in each tile's binary.
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}
    if hardware.family == "cdna":
        options["matrix_instr_nonkdim"] = 16  # one instruction for every tile, or a row's bits would depend on it
        options["waves_per_eu"] = 2  # caps a wave at 256 registers, so that a second can hide its loads
    return options


def index_type(matrices: Iterable[Matrix], config: Config) -> Any:
    """32-bit offsets save registers, and on AMD they are what allows buffer loads. Masked lanes reach past the end."""
    import triton.language as tl

    padding = max(config.block_m, config.block_n, config.block_k)
    reach = max(matrix.span + padding * (matrix.row_stride + matrix.column_stride) for matrix in matrices)
    return tl.int32 if reach < 2**31 else tl.int64


def _portable(problem: Problem, config: Config) -> Callable[..., None]:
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


def _hopper(problem: Problem, config: Config) -> Callable[..., None]:
    from halfwide.gemm.kernels import hopper

    out = problem.out
    columns = 1 << config.block_n.bit_length() - 1
    wide_stores = out.aligned and problem.n % 16 == 0 and out.row_stride % 16 == 0
    tile = HopperTile(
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


_KERNELS = {"portable": _portable, "hopper": _hopper}


def _split(problem: Problem, config: Config) -> Callable[..., None]:
    """Multiply each chunk of K in its own program, then add the products in order."""
    from halfwide.gemm.kernels import portable

    m, n, chunks, block = problem.m, problem.n, split_count(problem, config), SUM_BLOCK
    partial_problem = replace(problem, out=Matrix(chunks * m, n, n, 1, torch.float32, True), bias_stride=1)
    new_partial = functools.partial(make_allocator(problem.device), (chunks * m, n), (n, 1), torch.float32)
    early = problem.hardware.family == "hopper" and not interpreting()  # programmatic dependent launch
    multiply_chunks = _KERNELS[config.kernel](partial_problem, config)
    fixed = {
        "M": m,
        "N": n,
        "chunks": chunks,
        "out_row_stride": problem.out.row_stride,
        "out_column_stride": problem.out.column_stride,
        "bias_stride": problem.bias_stride,
        "BLOCK": block,
        "EARLY": early,
    }
    options = {"num_warps": 4, "enable_fp_fusion": False} | ({"launch_pdl": True} if early else {})
    add_chunks = make_launcher(portable.sum_chunks, problem.device, fixed, options)

    def multiply(a: Tensor, b: Tensor, *rest: Any) -> None:
        partial = new_partial()
        multiply_chunks(a, b, partial, None, 1.0, None, 1.0, None)
        add_chunks(ceil_div(m * n, block), partial, *rest)

    return multiply


def build(problem: Problem, config: Config) -> Launch:
    multiply = (_split if config.split else _KERNELS[config.kernel])(problem, config)
    m, n = problem.m, problem.n
    new_out = functools.partial(make_allocator(problem.device), (m, n), (max(n, 1), 1), problem.out.dtype)

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            out = new_out()
        else:
            torch.autograd.graph.increment_version(out)  # autograd can't see a kernel's writes
        if m and n:
            multiply(a, b, out, bias, request.alpha, request.beta or None, request.scale, request.softcap)
        return out

    return launch
