"""Ragged TMA descriptors with one more dimension, which picks the gate's half of the features or the up's.

Each half then has bounds of its own, so the last tile of gates never runs into the ups. And one copy can bring 64 gates
with their 64 ups, which puts each pair in one thread. A matrix that is not in halves is a single one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfwide.dispatch.descriptors import Describer
from halfwide.grouped.kernels.ragged_tma import Coordinates


def in_halves(whole: Describer, block: tuple[int, int, int], halves: int, axis: int) -> Describer:
    """Cut `axis` of a ragged descriptor, -2 for its rows or -1 for its columns. `block` is [halves, rows, columns]."""
    shape, strides = list(whole.shape), list(whole.strides)
    shape[axis] //= halves
    half_stride = shape[axis] * strides[axis]
    return Describer([1, 1, *block], [*shape[:2], halves, *shape[2:]], [*strides[:2], half_stride, *strides[2:]])


@gluon.jit
def half_at(at: Coordinates, HALF: gl.constexpr, column: gl.tensor) -> gl.tuple:
    """The row of `at`, and this column of one half."""
    return at.high, at.low, gl.to_tensor(HALF), at.row, column
