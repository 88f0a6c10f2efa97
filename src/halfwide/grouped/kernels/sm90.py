"""The grouped GEMMs for Hopper, in Gluon. For each expert e, and the rows r that `sizes` gives it:

    grouped_matmul    y[r, N] = x[r, K] @ weight[e][N, K].T + bias[e][N]
    grouped_wgrad     out[e][N, K] (+)= y[r, N].T @ x[r, K]

Both are persistent, with one program on each multiprocessor, since only the device knows how many tiles there are. A
work tile is [block_m, block_n] of one expert's result. The warp in `producer` picks each, announces it on the
`work_queue`, and loads its operands through `ragged_tma` descriptors. The consumer warps, here, are the same for both
kernels. They multiply, and hand the result to TMA, which writes it or has L2 add it while they start on the next tile.
`TILE` is a `launch.sm90.Tile`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide.grouped.kernels.producer import Matrices, Problem, matmul_producer, wgrad_producer
from halfwide.grouped.kernels.ragged_tma import Coordinates, matrix_pointer
from halfwide.grouped.kernels.work_queue import Queue, WorkTile, new_queue, pop
from halfwide.kernels.sm90.epilogue import Output, prefetch_old_values, store_tile
from halfwide.kernels.sm90.pipeline import (
    Operands,
    Pipeline,
    allocate_blocks,
    consumer_start,
    mma_tile,
    new_accumulator,
    new_barriers,
)


class Addend(NamedTuple):
    """What the epilogue may add: the bias, with a row for each expert, or the old values of the gradients."""

    base: gl.tensor  # the bias, or the lowest of the gradients
    rows: gl.tensor
    columns: gl.tensor  # the result has as many
    row_stride: gl.tensor
    column_stride: gl.tensor


@gluon.jit
def _load_old_subtile(at: Coordinates, first_column: gl.tensor, old: Addend, TILE: gl.constexpr) -> gl.tensor:
    """Old values of 16 bits are added in registers: for L2 to add it, the accumulator would be rounded first."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    rows = (at.row + gl.arange(0, TILE.block_m, gl.SliceLayout(1, LAYOUT)))[:, None]
    # `// 8 * 8` changes none of these values, but shows the compiler that the loads can be 16 bytes wide.
    columns = ((at.column + first_column) // 8 * 8 + gl.arange(0, TILE.subtile_n, gl.SliceLayout(0, LAYOUT)))[None, :]
    pointers = matrix_pointer(old.base, at) + rows.to(gl.int64) * (old.row_stride // 8 * 8) + columns
    return gl.load(pointers, (rows < old.rows) & (columns < old.columns // 8 * 8))


@gluon.jit
def _compute_tile(
    work: WorkTile, state: gl.tuple, pipeline: Pipeline, output: Output, addend: Addend, TILE: gl.constexpr
) -> gl.tuple:
    """`state` is the pipeline's stage and phase, and the epilogue's next buffer. Returns it as this tile leaves it."""
    stage, phase, turn = state
    acc = new_accumulator(TILE.block_m, TILE.block_n)
    old_subtiles = ()
    # The addend's loads are issued now, and arrive during the main loop.
    if TILE.has_bias:
        columns = work.out.column + gl.arange(0, TILE.block_n, gl.SliceLayout(0, acc.type.layout))
        bias_row = addend.base + work.expert.to(gl.int64) * addend.row_stride
        pointers = bias_row + columns.to(gl.int64) * addend.column_stride
        bias = gl.load(pointers, (columns < addend.columns) & (work.expert >= 0), other=0.0)
    if TILE.add_in_registers:
        for subtile in gl.static_range(gl.constexpr(TILE.block_n // TILE.subtile_n)):
            old_subtiles += (_load_old_subtile(work.out, subtile * TILE.subtile_n, addend, TILE),)
    if TILE.k_chunk:  # accumulator promotion
        for k in range(0, work.k_length, TILE.k_chunk):
            chunk, _, stage, phase = mma_tile(pipeline, stage, phase, gl.minimum(work.k_length - k, TILE.k_chunk), TILE)
            acc += chunk
    else:
        acc, _, stage, phase = mma_tile(pipeline, stage, phase, work.k_length, TILE)
    if TILE.has_bias:
        acc += bias.to(gl.float32)[None, :]
    if TILE.add_in_l2:
        old = matrix_pointer(addend.base, work.out)
        prefetch_old_values(old, work.out.row, work.out.column, addend.rows, addend.columns, addend.row_stride, TILE)
    return stage, phase, store_tile(acc, old_subtiles, output, turn, work.out, TILE)


@gluon.jit
def consumer(
    pipeline: Pipeline, queue: Queue, output: Output, addend: Addend, TILE: gl.constexpr, LAST_TILE: gl.constexpr
) -> None:
    """LAST_TILE ends each row of tiles. It is TILE, narrowed to the columns that are left."""
    state = consumer_start() + (gl.to_tensor(0),)
    popped = gl.to_tensor(0)
    work = pop(queue, popped, TILE)
    while work.k_length > 0:
        if LAST_TILE.block_n == TILE.block_n:  # decided at compile time, unlike the next condition
            state = _compute_tile(work, state, pipeline, output, addend, TILE)
        elif work.out.column + TILE.block_n > addend.columns:
            state = _compute_tile(work, state, pipeline, output, addend, LAST_TILE)
        else:
            state = _compute_tile(work, state, pipeline, output, addend, TILE)
        popped += 1
        work = pop(queue, popped, TILE)
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def allocate_b(dtype: gl.constexpr, TILE: gl.constexpr) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = TILE.num_stages
    BLOCK: gl.constexpr = [TILE.block_n, TILE.block_k] if TILE.b_k_major else [TILE.block_k, TILE.block_n]
    return gl.allocate_shared_memory(dtype, [STAGES, BLOCK[0], BLOCK[1]], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def allocate(a: gl.tensor, b: gl.tensor, out: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """All shared memory. A stage holds plain matrices for WGMMA, where a ragged block is [1, 1, rows, columns]."""
    STAGES: gl.constexpr = TILE.num_stages
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    a_stages = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_type.shape[-2], a.block_type.shape[-1]], LAYOUT)
    b_stages = allocate_b(b.dtype, TILE)
    full, empty = new_barriers(STAGES, 1 + 32 * TILE.gather_warps)
    pipeline = Pipeline(a_stages, b_stages, (), full, empty)
    return pipeline, new_queue(), Output(out, allocate_blocks(out, gl.constexpr(TILE.epilogue_stages)))


@gluon.jit(do_not_specialize=["tokens"])
def grouped_matmul(
    x: gl.tensor,
    weights: gl.tensor,
    y: gl.tensor,
    base: gl.tensor,
    addresses: gl.tensor,
    sizes: gl.tensor,
    bias: gl.tensor,
    tokens: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    expert_stride: gl.tensor,
    bias_row_stride: gl.tensor,
    bias_column_stride: gl.tensor,
    TILE: gl.constexpr,
    LAST_TILE: gl.constexpr,
) -> None:
    """`x`, `weights` and `y` are ragged TMA descriptors. K must not be 0."""
    pipeline, queue, output = allocate(x, weights, y, TILE)
    addend = Addend(bias, TILE.experts, N, bias_row_stride, bias_column_stride)
    matrices = Matrices(base, addresses, expert_stride)
    problem = Problem(sizes, None, tokens, N, K)
    gl.warp_specialize(
        [
            (consumer, (pipeline, queue, output, addend, TILE, LAST_TILE)),
            (matmul_producer, (Operands(x, weights, None), pipeline, queue, matrices, problem, TILE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )


@gluon.jit(do_not_specialize=["tokens"])
def grouped_wgrad(
    y: gl.tensor,
    x: gl.tensor,
    out: gl.tensor,
    base: gl.tensor,
    addresses: gl.tensor,
    sizes: gl.tensor,
    tile_counter: gl.tensor,
    tokens: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    expert_stride: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
    LAST_TILE: gl.constexpr,
) -> None:
    """`y`, `x` and `out` are ragged TMA descriptors, and `tile_counter` points at a zero."""
    pipeline, queue, output = allocate(y, x, out, TILE)
    matrices = Matrices(base, addresses, expert_stride)
    problem = Problem(sizes, tile_counter, tokens, N, K)
    gl.warp_specialize(
        [
            (consumer, (pipeline, queue, output, Addend(base, N, K, row_stride, 1), TILE, LAST_TILE)),
            (wgrad_producer, (Operands(y, x, None), pipeline, queue, matrices, problem, TILE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )
