"""The TMA epilogue: out[block_m, block_n] = acc, or += acc, without waiting for memory.

The consumers copy the accumulator to shared memory a subtile at a time, through `epilogue_stages` buffers in turn. TMA
then stores each, or has L2 add it, while the next tile's main loop starts. `TILE` is a `tiling.sm90.Sm90Tile`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide import _compat

tma_reduce_add = _compat.gluon_reduce_add()
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # renamed in Triton 3.8


class Output(NamedTuple):
    descriptor: gl.tensor
    buffers: gl.shared_memory_descriptor  # one subtile for each of `epilogue_stages`


@gluon.jit
def store_tile(
    acc: gl.tensor, old_subtiles: gl.tuple, output: Output, turn: gl.tensor, coordinates: gl.tuple, TILE: gl.constexpr
) -> gl.tensor:
    """Store `acc` at the descriptor's `coordinates`, of which the last is its first column.

    `turn` is the buffer to use next, and the new one is returned. `old_subtiles` are for `add_in_registers`.
    """
    ROWS: gl.constexpr = acc.shape[0]
    COLUMNS: gl.constexpr = acc.shape[1]
    outer = coordinates[: len(coordinates) - 1]
    n_start = coordinates[len(coordinates) - 1]
    if TILE.subtile_n < COLUMNS:
        left, right = acc.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()  # moves no data
        HALF: gl.constexpr = len(old_subtiles) // 2
        turn = store_tile(left, old_subtiles[:HALF], output, turn, coordinates, TILE)
        turn = store_tile(right, old_subtiles[HALF:], output, turn, outer + (n_start + COLUMNS // 2,), TILE)
    else:
        buffer = output.buffers.index(turn)
        tma.store_wait(TILE.epilogue_stages - 1)
        if TILE.add_in_registers:  # the buffer also turns rows of memory into WGMMA's layout
            (old,) = old_subtiles
            buffer.reshape([ROWS, COLUMNS]).store(old)
            acc += buffer.reshape([ROWS, COLUMNS]).load(acc.type.layout).to(gl.float32)
        if TILE.swizzle_n:
            RUNS: gl.constexpr = ROWS * COLUMNS // TILE.swizzle_n
            buffer.reshape([RUNS, TILE.swizzle_n]).store(acc.reshape(RUNS, TILE.swizzle_n))
            target = outer + (n_start // TILE.swizzle_n, 0)
        else:
            buffer.reshape([ROWS, COLUMNS]).store(acc.to(output.descriptor.dtype))
            target = coordinates
        hopper.fence_async_shared()
        if TILE.add_in_l2:
            tma_reduce_add(output.descriptor, target, buffer)
        else:
            tma_store(output.descriptor, target, buffer)
        turn = gl.where(turn == TILE.epilogue_stages - 1, 0, turn + 1)
    return turn


@gluon.jit
def prefetch_old_values(
    out: gl.tensor,
    m_start: gl.tensor,
    n_start: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """Bring a whole tile of the FP32 matrix `out` into L2. Left to the TMA reductions, it trickles in by subtiles.

    Call it just before `store_tile`: any earlier, it only pushes operands out of L2.
    """
    CACHE_LINES: gl.constexpr = TILE.block_n // 32  # in a row of the tile
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // CACHE_LINES, CACHE_LINES], [gl.num_warps(), 1], [1, 0])
    rows = gl.minimum(m_start + gl.arange(0, TILE.block_m, gl.SliceLayout(1, LAYOUT)), M - 1)
    columns = gl.minimum(n_start + gl.arange(0, CACHE_LINES, gl.SliceLayout(0, LAYOUT)) * 32, N - 1)
    pointers = out + rows.to(gl.int64)[:, None] * row_stride + columns[None, :]
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)
