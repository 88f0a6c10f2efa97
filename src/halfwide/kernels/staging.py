"""Handing a Hopper kernel's result to the copy engine, which writes it or has L2 add it while the next tile starts."""

from collections.abc import Sequence
from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def _add_out(descriptor: Any, cell: Sequence[Any], source: Any, _semantic: Any = None) -> None:
    coordinates = _semantic._convert_to_ir_values(cell, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, source.handle
    )


# Before Triton 3.8 the compiler has the adding copy, but Gluon has no name for it.
add_out = getattr(tma, "async_atomic_add", _add_out)
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def write(
    block: gl.tensor, olds: gl.tuple, outlet: gl.tuple, turn: gl.tensor, cell: gl.tuple, TILE: gl.constexpr
) -> gl.tensor:
    """Send a block out strip by strip, through the staging buffers in turn. `olds` are strips to add, if any."""
    ROWS: gl.constexpr = block.shape[0]
    COLUMNS: gl.constexpr = block.shape[1]
    if TILE.strip < COLUMNS:
        left, right = block.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()  # moves no data
        turn = write(left, olds[: len(olds) // 2], outlet, turn, cell, TILE)
        beside = cell[: len(cell) - 1] + (cell[len(cell) - 1] + COLUMNS // 2,)
        turn = write(right, olds[len(olds) // 2 :], outlet, turn, beside, TILE)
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
def prefetch(
    start: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """Ask L2 for all of a tile's old values at once. Left to the adding copies, they trickle in strip by strip.

    Asking any earlier only pushes operands out of L2.
    """
    LINES: gl.constexpr = TILE.columns // 32
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // LINES, LINES], [gl.num_warps(), 1], [1, 0])
    down = gl.minimum(row + gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT)), rows - 1)
    across = gl.minimum(column + gl.arange(0, LINES, gl.SliceLayout(0, LAYOUT)) * 32, columns - 1)
    lines = start + down.to(gl.int64)[:, None] * row_stride + across[None, :]
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], gl.int32, False, 1)
