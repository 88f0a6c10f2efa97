"""out[M, N] = cap(scale * (alpha * A[M, K] @ B[K, N] + beta * out + bias[N])) for Hopper, in Gluon.

The kernel is persistent: one program on each multiprocessor takes every `num_programs`-th work tile. A work tile is a
[block_m, block_n + edge_n] tile of the output, or under split-K one chunk of K of such a tile. The producer warp and
the consumer warps each walk the same work tiles, on the two sides of `kernels.sm90.pipeline`.

Widths with an edge, such as 128 + 32, are what fills 132 multiprocessors evenly on a 2560-wide weight. The epilogue
uses plain stores, so the output may have any alignment. K is summed in the same order as in `portable.matmul`, and the
two give the same bits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfwide.kernels.common import store_result, tile_position
from halfwide.kernels.sm90.pipeline import (
    Operands,
    Pipeline,
    consumer_start,
    load_tile,
    mma_tile,
    new_accumulator,
    new_pipeline,
    producer_start,
)


class Shape(NamedTuple):
    m: gl.tensor
    n: gl.tensor
    k: gl.tensor
    work_tiles: gl.tensor


class WorkTile(NamedTuple):
    m_start: gl.tensor
    n_start: gl.tensor
    k_start: gl.tensor
    k_end: gl.tensor


class Epilogue(NamedTuple):
    out: gl.tensor
    out_row_stride: gl.tensor
    bias: gl.tensor
    bias_stride: gl.tensor
    alpha: gl.tensor
    beta: gl.tensor
    scale: gl.tensor
    softcap: gl.tensor


@gluon.jit
def _work_tile(index: gl.tensor, shape: Shape, TILE: gl.constexpr) -> WorkTile:
    WIDTH: gl.constexpr = TILE.block_n + TILE.edge_n
    k_start = 0
    k_end = shape.k
    if TILE.split_k:
        splits = gl.cdiv(shape.k, TILE.k_chunk)
        k_start = index % splits * TILE.k_chunk
        k_end = gl.minimum(k_start + TILE.k_chunk, shape.k)
        index = index // splits
    tile_m, tile_n = tile_position(index, gl.cdiv(shape.m, TILE.block_m), gl.cdiv(shape.n, WIDTH), TILE.group_m)
    return WorkTile(tile_m * TILE.block_m, tile_n * WIDTH, k_start, k_end)


@gluon.jit
def _producer(operands: Operands, pipeline: Pipeline, shape: Shape, TILE: gl.constexpr) -> None:
    stage, phase = producer_start()
    for index in range(gl.program_id(0), shape.work_tiles, gl.num_programs(0)):
        work = _work_tile(index, shape, TILE)
        stage, phase = load_tile(
            operands, pipeline, stage, phase, work.m_start, work.n_start, work.k_start, work.k_end, TILE
        )


@gluon.jit
def _store(
    acc: gl.tensor,
    m_start: gl.tensor,
    n_start: gl.tensor,
    m_end: gl.tensor,
    n_end: gl.tensor,
    epilogue: Epilogue,
    TILE: gl.constexpr,
) -> None:
    """Store `acc` by subtiles, each regrouped through shared memory so that a warp writes whole cache lines."""
    ROWS: gl.constexpr = acc.shape[0]
    COLUMNS: gl.constexpr = acc.shape[1]
    if TILE.subtile_n < COLUMNS:
        left, right = acc.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()  # moves no data
        _store(left, m_start, n_start, m_end, n_end, epilogue, TILE)
        _store(right, m_start, n_start + COLUMNS // 2, m_end, n_end, epilogue, TILE)
    else:
        LANES: gl.constexpr = COLUMNS // TILE.vector  # along a row
        layout: gl.constexpr = gl.BlockedLayout([1, TILE.vector], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
        rows = (m_start + gl.arange(0, ROWS, gl.SliceLayout(1, layout)))[:, None]
        columns = (n_start + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout)))[None, :]
        pointers = epilogue.out + rows.to(gl.int64) * epilogue.out_row_stride + columns
        bias_offsets = columns.to(gl.int64) * epilogue.bias_stride
        store_result(
            gl.convert_layout(acc, layout),
            pointers,
            epilogue.bias,
            rows < m_end,
            columns < n_end,
            bias_offsets,
            epilogue.alpha,
            epilogue.beta,
            epilogue.scale,
            epilogue.softcap,
        )


@gluon.jit
def _consumer(pipeline: Pipeline, shape: Shape, epilogue: Epilogue, TILE: gl.constexpr) -> None:
    stage, phase = consumer_start()
    for index in range(gl.program_id(0), shape.work_tiles, gl.num_programs(0)):
        work = _work_tile(index, shape, TILE)
        if TILE.k_chunk and not TILE.split_k:  # accumulator promotion
            acc = new_accumulator(TILE.block_m, TILE.block_n)
            edge_acc = new_accumulator(TILE.block_m, TILE.edge_n or 16)
            for k in range(0, shape.k, TILE.k_chunk):
                k_length = gl.minimum(shape.k - k, TILE.k_chunk)
                chunk, edge_chunk, stage, phase = mma_tile(pipeline, stage, phase, k_length, TILE)
                acc += chunk
                edge_acc += edge_chunk
        else:
            acc, edge_acc, stage, phase = mma_tile(pipeline, stage, phase, work.k_end - work.k_start, TILE)
        # Under split-K the output is [splits * M, N], and each split has M rows to itself.
        offset = work.k_start // TILE.k_chunk * shape.m if TILE.split_k else 0
        m_start = offset + work.m_start
        m_end = offset + shape.m
        _store(acc, m_start, work.n_start, m_end, shape.n, epilogue, TILE)
        if TILE.edge_n:
            _store(edge_acc, m_start, work.n_start + TILE.block_n, m_end, shape.n, epilogue, TILE)


@gluon.jit(do_not_specialize=["M", "work_tiles"])
def matmul(
    a: gl.tensor,
    b: gl.tensor,
    b_edge: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    work_tiles: gl.tensor,
    out_row_stride: gl.tensor,
    bias_stride: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """`a`, `b` and `b_edge` are TMA descriptors, which read zeros past the ends. K must not be 0."""
    operands = Operands(a, b, b_edge)
    pipeline = new_pipeline(operands, TILE)
    shape = Shape(M, gl.to_tensor(N), gl.to_tensor(K), work_tiles)
    epilogue = Epilogue(out, out_row_stride, bias, bias_stride, alpha, beta, scale, softcap)
    # The producer is one warp with the fewest registers allowed. That leaves 240 for each consumer thread.
    gl.warp_specialize(
        [(_consumer, (pipeline, shape, epilogue, TILE)), (_producer, (operands, pipeline, shape, TILE))],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
