"""The grouped kernels for Hopper, in Gluon: persistent and warp-specialised.

One warp picks tiles and fetches their operands (`feeding`). The others multiply, and hand each result to the copy
engine, which writes it or has L2 add it while they start on the next tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide.grouped.kernels.feeding import feed_products, feed_weight_gradients
from halfwide.grouped.kernels.notes import new_notes, read_note
from halfwide.grouped.kernels.windows import matrix_start
from halfwide.kernels.sm90.epilogue import Output, prefetch_old_values, store_tile
from halfwide.kernels.sm90.pipeline import (
    Pipeline,
    allocate_blocks,
    mma_tile,
    new_accumulator,
    new_barriers,
)


@gluon.jit
def _old_strip(cell: gl.tuple, first: gl.tensor, addend: gl.tuple, TILE: gl.constexpr) -> gl.tensor:
    """Old values of 16 bits are added in registers. In L2 the product would be rounded before the sum is."""
    lowest, rows, columns, row_stride, _ = addend
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    row = (cell[2] + gl.arange(0, TILE.block_m, gl.SliceLayout(1, LAYOUT)))[:, None]
    column = ((cell[3] + first) // 8 * 8 + gl.arange(0, TILE.subtile_n, gl.SliceLayout(0, LAYOUT)))[None, :]
    cells = matrix_start(lowest, cell) + row.to(gl.int64) * (row_stride // 8 * 8) + column
    return gl.load(cells, (row < rows) & (column < columns // 8 * 8))


@gluon.jit
def _tile(
    note: gl.tuple, state: gl.tuple, pipe: gl.tuple, outlet: gl.tuple, addend: gl.tuple, TILE: gl.constexpr
) -> gl.tuple:
    depth, cell, expert = note
    slot, phase, turn = state
    total, olds = new_accumulator(TILE.block_m, TILE.block_n), ()
    # What is to be added is asked for now, and arrives during the products.
    if TILE.biased:
        column = cell[3] + gl.arange(0, TILE.block_n, gl.SliceLayout(0, total.type.layout))
        own = addend[0] + expert.to(gl.int64) * addend[3] + column.to(gl.int64) * addend[4]
        bias = gl.load(own, (column < addend[2]) & (expert >= 0), other=0.0)
    if TILE.add_in_registers:
        for strip in gl.static_range(gl.constexpr(TILE.block_n // TILE.subtile_n)):
            olds += (_old_strip(cell, strip * TILE.subtile_n, addend, TILE),)
    if TILE.chunk:
        for done in range(0, depth, TILE.chunk):
            part, _, slot, phase = mma_tile(pipe[0], slot, phase, gl.minimum(depth - done, TILE.chunk), TILE)
            total += part
    else:
        total, _, slot, phase = mma_tile(pipe[0], slot, phase, depth, TILE)
    if TILE.biased:
        total += bias.to(gl.float32)[None, :]
    if TILE.add_in_l2:
        prefetch_old_values(matrix_start(addend[0], cell), cell[2], cell[3], addend[1], addend[2], addend[3], TILE)
    return slot, phase, store_tile(total, olds, outlet, turn, cell, TILE)


@gluon.jit
def _compute(pipe: gl.tuple, outlet: gl.tuple, addend: gl.tuple, TILE: gl.constexpr, LAST: gl.constexpr) -> None:
    """`addend` is the bias or the lowest matrix, then its rows, columns and strides. LAST ends each row of tiles."""
    state = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)  # the ring's slot and phase, and a staging buffer
    done = gl.to_tensor(0)
    note = read_note(pipe[1], done, TILE)
    while note[0] > 0:
        if LAST.block_n == TILE.block_n:  # decided at compile time, unlike the next line
            state = _tile(note, state, pipe, outlet, addend, TILE)
        elif note[1][3] + TILE.block_n > addend[2]:
            state = _tile(note, state, pipe, outlet, addend, LAST)
        else:
            state = _tile(note, state, pipe, outlet, addend, TILE)
        done += 1
        note = read_note(pipe[1], done, TILE)
    tma.store_wait(0)  # shared memory must outlive the copies that read it


@gluon.jit
def _new_pipe(a: gl.tensor, b: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    left = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_type.shape[2], a.block_type.shape[3]], LAYOUT)
    right = gl.allocate_shared_memory(b.dtype, [STAGES, b.block_type.shape[2], b.block_type.shape[3]], LAYOUT)
    full, empty = new_barriers(STAGES)
    return Pipeline(left, right, (), full, empty), new_notes()


@gluon.jit(do_not_specialize=["tokens"])
def grouped_matmul(
    x: gl.tensor,
    weights: gl.tensor,
    y: gl.tensor,
    lowest: gl.tensor,
    table: gl.tensor,
    sizes: gl.tensor,
    bias: gl.tensor,
    tokens: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    stride: gl.tensor,
    bias_row_stride: gl.tensor,
    bias_column_stride: gl.tensor,
    TILE: gl.constexpr,
    LAST: gl.constexpr,
) -> None:
    """y = x @ weight.T + bias. The first three arguments are descriptors from `windows`. K must not be 0."""
    pipe, staging = (
        _new_pipe(x, weights, gl.constexpr(TILE.num_stages)),
        allocate_blocks(y, gl.constexpr(TILE.epilogue_stages)),
    )
    gl.warp_specialize(
        [
            (_compute, (pipe, Output(y, staging), (bias, 1, N, bias_row_stride, bias_column_stride), TILE, LAST)),
            (feed_products, ((x, weights), pipe, (lowest, table, stride), sizes, tokens, N, K, TILE)),
        ],
        [1],
        [40],
    )


@gluon.jit(do_not_specialize=["tokens"])
def grouped_wgrad(
    y: gl.tensor,
    x: gl.tensor,
    out: gl.tensor,
    lowest: gl.tensor,
    table: gl.tensor,
    sizes: gl.tensor,
    tickets: gl.tensor,
    tokens: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    stride: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
    LAST: gl.constexpr,
) -> None:
    """out (+)= y.T @ x. The first three arguments are descriptors from `windows`, and `tickets` points at a zero."""
    pipe, staging = (
        _new_pipe(y, x, gl.constexpr(TILE.num_stages)),
        allocate_blocks(out, gl.constexpr(TILE.epilogue_stages)),
    )
    gl.warp_specialize(
        [
            (_compute, (pipe, Output(out, staging), (lowest, N, K, row_stride, 1), TILE, LAST)),
            (feed_weight_gradients, ((y, x), pipe, (lowest, table, stride), sizes, tickets, tokens, N, K, TILE)),
        ],
        [1],
        [40],
    )
