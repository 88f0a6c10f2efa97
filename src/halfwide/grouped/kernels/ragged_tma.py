"""Ragged TMA descriptors: each access sees one expert's part of memory. Past it, reads give zeros and writes drop.

A descriptor has one base and one shape, but TMA checks bounds for each dimension apart, so two extra outer dimensions
can be spent on address arithmetic. One descriptor then serves all experts, whatever their sizes and addresses, and none
is made on the device. For groups of rows this is the technique of `triton.tools.ragged_tma`. The matrices extend it to
separate allocations.

Each kind has a describer for the host, and a function that gives its coordinates on the device.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfwide.dispatch.descriptors import Describer
from halfwide.tiling.operands import Matrix

_MAX_ROWS = gl.constexpr(2**30)
_HIGH_SHIFT = gl.constexpr(30)  # a matrix lies `(high << 30) + (low << 4)` bytes above the base
_LOW_SHIFT = gl.constexpr(4)


class Coordinates(NamedTuple):
    """A place in a ragged descriptor. `high` and `low` select the matrix, or the group of rows."""

    high: gl.tensor
    low: gl.tensor
    row: gl.tensor
    column: gl.tensor


def _describer(block: tuple[int, int], shape: list[int], strides: list[int], columns: int, swizzle_n: int) -> Describer:
    """`shape` and `strides` are those of `high`, `low` and `row`. `swizzle_n` cuts each row into runs of that width."""
    block_rows, block_columns = block
    if not swizzle_n:
        return Describer([1, 1, *block], [*shape, columns], [*strides, 1])
    runs = [1, 1, block_rows, block_columns // swizzle_n, swizzle_n]
    return Describer(runs, [*shape, columns // swizzle_n, swizzle_n], [*strides, swizzle_n, 1])


def rows_describer(rows: Matrix, block: tuple[int, int], swizzle_n: int = 0) -> Describer:
    """For `rows_at`. Addresses wrap at 2^64, so _MAX_ROWS steps of `high` lead _MAX_ROWS rows back."""
    strides = [2**64 // _MAX_ROWS.value - rows.row_stride, rows.row_stride, rows.row_stride]
    return _describer(block, [2**31 - 1, 2**31 - 1, _MAX_ROWS.value], strides, rows.columns, swizzle_n)


@gluon.jit
def rows_at(start: gl.tensor, count: gl.tensor, row: gl.tensor, column: gl.tensor) -> Coordinates:
    """[row, column] of the `count` rows from `start` on. The descriptor's rows are shifted to end where those do."""
    return Coordinates(gl.to_tensor(_MAX_ROWS), start + count, _MAX_ROWS - count + row, column)


@gluon.jit
def row_range(at: Coordinates) -> gl.tuple:
    """For coordinates from `rows_at`: their row among all rows, and the row after their group's last."""
    return at.low + (at.row - _MAX_ROWS), at.low


def matrices_describer(matrix: Matrix, block: tuple[int, int], swizzle_n: int = 0) -> Describer:
    """For `matrix_at`. The base must be real memory, and offsets can't be negative, so it is the lowest matrix."""
    high, low = (2**shift.value // matrix.dtype.itemsize for shift in (_HIGH_SHIFT, _LOW_SHIFT))
    strides = [high, low, matrix.row_stride]
    return _describer(block, [2**27, high // low, matrix.rows], strides, matrix.columns, swizzle_n)


@gluon.jit
def matrix_at(offset: gl.tensor, row: gl.tensor, column: gl.tensor) -> Coordinates:
    """[row, column] of the matrix that lies `offset` bytes above the base. Any negative offset is out of bounds."""
    low = (offset & (2**_HIGH_SHIFT - 1)) >> _LOW_SHIFT
    return Coordinates((offset >> _HIGH_SHIFT).to(gl.int32), low.to(gl.int32), row, column)


@gluon.jit
def matrix_pointer(base: gl.tensor, at: Coordinates) -> gl.tensor:
    """A pointer to the first element of the matrix that coordinates from `matrix_at` are in."""
    offset = (at.high.to(gl.int64) << _HIGH_SHIFT) + (at.low.to(gl.int64) << _LOW_SHIFT)
    return gl.multiple_of((base.to(gl.int64) + offset).to(base.dtype), 16)
