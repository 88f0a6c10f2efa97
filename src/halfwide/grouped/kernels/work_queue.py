"""The work-tile queue, by which the producer warp tells the consumer warps of each tile that it has picked.

It is a circular buffer in shared memory, apart from the pipeline, so the consumers can read an entry before its
operands arrive. Each entry is guarded by two named barriers, at which every thread that touched it takes part. That is
an order that racecheck can follow, unlike an mbarrier's, where one thread signals for many.
"""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfwide.grouped.kernels.ragged_tma import Coordinates

Queue: TypeAlias = gl.shared_memory_descriptor

ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_ENTRIES = gl.constexpr(4)
_K_LENGTH, _HIGH, _LOW, _ROW, _COLUMN, _EXPERT, _WORDS = map(gl.constexpr, range(7))  # within an entry
# The named barriers of entry 0; entry i has these plus i. Of a program's 16, Triton takes the lowest four.
_FULL = gl.constexpr(8)
_EMPTY = gl.constexpr(12)


class WorkTile(NamedTuple):
    k_length: gl.tensor  # the length of its sum; 0 ends the work
    out: Coordinates  # of its first element
    expert: gl.tensor  # -1 for the rows past the last group


@gluon.jit
def new_queue() -> Queue:
    return gl.allocate_shared_memory(gl.int32, [_ENTRIES * _WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _barrier(ACTION: gl.constexpr, number: gl.tensor, TILE: gl.constexpr) -> None:
    """All warps take part: a consumer for each 16 rows, the producer, and any that gather. "arrive" doesn't wait."""
    threads = gl.to_tensor((TILE.block_m // 16 + 1 + TILE.gather_warps) * 32)
    code: gl.constexpr = "bar." + ACTION + " $1, $2; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r,r,r,~{memory}", [number, threads], gl.int32, False, 1)


@gluon.jit
def _write(queue: Queue, entry: gl.tensor, WORD: gl.constexpr, value: gl.tensor) -> None:
    queue.index(entry * _WORDS + WORD).store(gl.full([1], value, gl.int32, ONE_WARP))


@gluon.jit
def push(queue: Queue, pushed: gl.tensor, work: WorkTile, TILE: gl.constexpr) -> gl.tensor:
    """`pushed` counts the tiles before this one. Returns the new count."""
    entry = pushed & (_ENTRIES - 1)
    if pushed >= _ENTRIES:
        _barrier("sync", _EMPTY + entry, TILE)
    _write(queue, entry, _K_LENGTH, work.k_length)
    _write(queue, entry, _HIGH, work.out.high)
    _write(queue, entry, _LOW, work.out.low)
    _write(queue, entry, _ROW, work.out.row)
    _write(queue, entry, _COLUMN, work.out.column)
    _write(queue, entry, _EXPERT, work.expert)
    _barrier("arrive", _FULL + entry, TILE)
    return pushed + 1


@gluon.jit
def close(queue: Queue, pushed: gl.tensor, TILE: gl.constexpr) -> None:
    """End the consumers' work, and wait until they have read every entry, so that no barrier is left half reached."""
    pushed = push(queue, pushed, WorkTile(0, Coordinates(0, 0, 0, 0), 0), TILE)
    for unread in range(gl.maximum(pushed - _ENTRIES, 0), pushed):
        _barrier("sync", _EMPTY + (unread & (_ENTRIES - 1)), TILE)


@gluon.jit
def _read(queue: Queue, word: gl.tensor) -> gl.tensor:
    return gl.sum(queue.index(word).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)  # as a scalar


@gluon.jit
def pop(queue: Queue, popped: gl.tensor, TILE: gl.constexpr) -> WorkTile:
    """Wait for the next tile. `popped` counts those before it."""
    entry = popped & (_ENTRIES - 1)
    at = entry * _WORDS
    _barrier("sync", _FULL + entry, TILE)
    high, low = _read(queue, at + _HIGH), _read(queue, at + _LOW)
    out = Coordinates(high, low, _read(queue, at + _ROW), _read(queue, at + _COLUMN))
    work = WorkTile(_read(queue, at + _K_LENGTH), out, _read(queue, at + _EXPERT))
    _barrier("arrive", _EMPTY + entry, TILE)
    return work
