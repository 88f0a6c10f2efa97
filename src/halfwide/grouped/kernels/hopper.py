"""The grouped kernels for Hopper, in Gluon: persistent and warp-specialised.

One warp picks tiles and fetches their operands (`feeding`). The others multiply, and hand each result to the copy
engine, which writes it or has L2 add it while they start on the next tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide.gemm.kernels.ring import new_barriers, product, zeros
from halfwide.grouped.kernels.feeding import NOTE_FIELDS, feed_products, feed_weight_gradients, read_note
from halfwide.grouped.kernels.windows import add_out, copy_out, matrix_start


@gluon.jit
def _write(
    block: gl.tensor, olds: gl.tuple, outlet: gl.tuple, turn: gl.tensor, cell: gl.tuple, TILE: gl.constexpr
) -> gl.tensor:
    """Send a block out strip by strip, through the staging buffers in turn. `olds` are strips to add, if any."""
    ROWS: gl.constexpr = block.shape[0]
    COLUMNS: gl.constexpr = block.shape[1]
    if TILE.strip < COLUMNS:
        left, right = block.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()  # moves no data
        turn = _write(left, olds[: len(olds) // 2], outlet, turn, cell, TILE)
        beside = cell[0], cell[1], cell[2], cell[3] + COLUMNS // 2
        turn = _write(right, olds[len(olds) // 2 :], outlet, turn, beside, TILE)
    else:
        out, buffer = outlet[0], outlet[1].index(turn)
        tma.store_wait(TILE.buffers - 1)
        if TILE.add_in_registers:  # the buffer also turns rows of memory into the matrix instruction's layout
            buffer.reshape([ROWS, COLUMNS]).store(olds[0])
            block += buffer.reshape([ROWS, COLUMNS]).load(block.type.layout).to(gl.float32)
        if TILE.line:
            LINES: gl.constexpr = ROWS * COLUMNS // TILE.line
            buffer.reshape([LINES, TILE.line]).store(block.reshape(LINES, TILE.line))
            at = [cell[0], cell[1], cell[2], cell[3] // TILE.line, 0]
        else:
            buffer.reshape([ROWS, COLUMNS]).store(block.to(out.dtype))
            at = cell
        hopper.fence_async_shared()
        if TILE.add_in_l2:
            add_out(out, at, buffer)
        else:
            copy_out(out, at, buffer)
        turn = gl.where(turn == TILE.buffers - 1, 0, turn + 1)
    return turn


@gluon.jit
def _prefetch(cell: gl.tuple, addend: gl.tuple, TILE: gl.constexpr) -> None:
    """Ask L2 for all of a tile's old values at once. Left to the adding copies, they trickle in strip by strip.

    Asking any earlier only pushes operands out of L2.
    """
    lowest, rows, columns, row_stride, _ = addend
    LINES: gl.constexpr = TILE.columns // 32
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // LINES, LINES], [gl.num_warps(), 1], [1, 0])
    row = gl.minimum(cell[2] + gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT)), rows - 1)
    column = gl.minimum(cell[3] + gl.arange(0, LINES, gl.SliceLayout(0, LAYOUT)) * 32, columns - 1)
    lines = matrix_start(lowest, cell) + row.to(gl.int64)[:, None] * row_stride + column[None, :]
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], gl.int32, False, 1)


@gluon.jit
def _old_strip(cell: gl.tuple, first: gl.tensor, addend: gl.tuple, TILE: gl.constexpr) -> gl.tensor:
    """Old values of 16 bits are added in registers. In L2 the product would be rounded before the sum is."""
    lowest, rows, columns, row_stride, _ = addend
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    row = (cell[2] + gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT)))[:, None]
    column = ((cell[3] + first) // 8 * 8 + gl.arange(0, TILE.strip, gl.SliceLayout(0, LAYOUT)))[None, :]
    cells = matrix_start(lowest, cell) + row.to(gl.int64) * (row_stride // 8 * 8) + column
    return gl.load(cells, (row < rows) & (column < columns // 8 * 8))


@gluon.jit
def _tile(
    note: gl.tuple, state: gl.tuple, pipe: gl.tuple, outlet: gl.tuple, addend: gl.tuple, TILE: gl.constexpr
) -> gl.tuple:
    depth, cell, expert = note
    slot, phase, turn = state
    total, olds = zeros(TILE.rows, TILE.columns), ()
    # What is to be added is asked for now, and arrives during the products.
    if TILE.biased:
        column = cell[3] + gl.arange(0, TILE.columns, gl.SliceLayout(0, total.type.layout))
        own = addend[0] + expert.to(gl.int64) * addend[3] + column.to(gl.int64) * addend[4]
        bias = gl.load(own, (column < addend[2]) & (expert >= 0), other=0.0)
    if TILE.add_in_registers:
        for strip in gl.static_range(gl.constexpr(TILE.columns // TILE.strip)):
            olds += (_old_strip(cell, strip * TILE.strip, addend, TILE),)
    if TILE.chunk:
        for done in range(0, depth, TILE.chunk):
            part, _, slot, phase = product(pipe[0], pipe[1], slot, phase, gl.minimum(depth - done, TILE.chunk), TILE)
            total += part
    else:
        total, _, slot, phase = product(pipe[0], pipe[1], slot, phase, depth, TILE)
    if TILE.biased:
        total += bias.to(gl.float32)[None, :]
    if TILE.add_in_l2:
        _prefetch(cell, addend, TILE)
    return slot, phase, _write(total, olds, outlet, turn, cell, TILE)


@gluon.jit
def _compute(pipe: gl.tuple, outlet: gl.tuple, addend: gl.tuple, TILE: gl.constexpr, LAST: gl.constexpr) -> None:
    """`addend` is the bias or the lowest matrix, then its rows, columns and strides. LAST ends each row of tiles."""
    state = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)  # the ring's slot and phase, and a staging buffer
    note = read_note(pipe, state[0], state[1])
    while note[0] > 0:
        if LAST.columns == TILE.columns:  # decided at compile time, unlike the next line
            state = _tile(note, state, pipe, outlet, addend, TILE)
        elif note[1][3] + TILE.columns > addend[2]:
            state = _tile(note, state, pipe, outlet, addend, LAST)
        else:
            state = _tile(note, state, pipe, outlet, addend, TILE)
        note = read_note(pipe, state[0], state[1])
    tma.store_wait(0)  # shared memory must outlive the copies that read it


@gluon.jit
def _buffers(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def _new_pipe(a: gl.tensor, b: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    left = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_type.shape[2], a.block_type.shape[3]], LAYOUT)
    right = gl.allocate_shared_memory(b.dtype, [STAGES, b.block_type.shape[2], b.block_type.shape[3]], LAYOUT)
    notes = gl.allocate_shared_memory(gl.int32, [STAGES * NOTE_FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return (left, right), new_barriers(STAGES), notes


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
    pipe, staging = _new_pipe(x, weights, gl.constexpr(TILE.stages)), _buffers(y, gl.constexpr(TILE.buffers))
    gl.warp_specialize(
        [
            (_compute, (pipe, (y, staging), (bias, 1, N, bias_row_stride, bias_column_stride), TILE, LAST)),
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
    pipe, staging = _new_pipe(y, x, gl.constexpr(TILE.stages)), _buffers(out, gl.constexpr(TILE.buffers))
    gl.warp_specialize(
        [
            (_compute, (pipe, (out, staging), (lowest, N, K, row_stride, 1), TILE, LAST)),
            (feed_weight_gradients, ((y, x), pipe, (lowest, table, stride), sizes, tickets, tokens, N, K, TILE)),
        ],
        [1],
        [40],
    )
