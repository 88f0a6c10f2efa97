"""How the feeding warp tells the others of each tile: how deep it is, where its result goes, and whose it is.

Notes go through a small ring of their own, so the warps that multiply can read one before its operands arrive. The ring
is guarded by named barriers, at which every thread that touched a note takes part. That is an order that racecheck can
follow, unlike an mbarrier's, where one thread signals for many.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_PLACES = gl.constexpr(4)
_FIELDS = gl.constexpr(6)
# The first of each place's two barriers. Of a program's 16, Triton takes the lowest three.
_WRITTEN = gl.constexpr(8)
_READ = gl.constexpr(12)


@gluon.jit
def new_notes() -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [_PLACES * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _barrier(ACTION: gl.constexpr, number: gl.tensor, TILE: gl.constexpr) -> None:
    """A warp multiplies 16 rows, and one more feeds."""
    threads = gl.to_tensor((TILE.block_m // 16 + 1) * 32)
    code: gl.constexpr = "bar." + ACTION + " $1, $2; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r,r,r,~{memory}", [number, threads], gl.int32, False, 1)


@gluon.jit
def write_note(notes: gl.shared_memory_descriptor, count: gl.tensor, fields: gl.tuple, TILE: gl.constexpr) -> gl.tensor:
    """`count` notes have been written before. Returns the new count."""
    place = count & (_PLACES - 1)
    if count >= _PLACES:
        _barrier("sync", _READ + place, TILE)
    for field in gl.static_range(len(fields)):
        notes.index(place * _FIELDS + field).store(gl.full([1], fields[field], gl.int32, ONE_WARP))
    _barrier("arrive", _WRITTEN + place, TILE)
    return count + 1


@gluon.jit
def write_last_note(notes: gl.shared_memory_descriptor, count: gl.tensor, TILE: gl.constexpr) -> None:
    """A depth of 0 ends the work. No barrier is left half reached."""
    count = write_note(notes, count, (0, 0, 0, 0, 0, 0), TILE)
    for unread in range(gl.maximum(count - _PLACES, 0), count):
        _barrier("sync", _READ + (unread & (_PLACES - 1)), TILE)


@gluon.jit
def _field(notes: gl.shared_memory_descriptor, at: gl.tensor) -> gl.tensor:
    return gl.sum(notes.index(at).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def read_note(notes: gl.shared_memory_descriptor, count: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """After `count` tiles: the next one's depth; its result's first cell; and its expert, or -1."""
    place = count & (_PLACES - 1)
    at = place * _FIELDS
    _barrier("sync", _WRITTEN + place, TILE)
    cell = _field(notes, at + 1), _field(notes, at + 2), _field(notes, at + 3), _field(notes, at + 4)
    note = _field(notes, at), cell, _field(notes, at + 5)
    _barrier("arrive", _READ + place, TILE)
    return note
