"""Copy-engine windows onto one expert's part of memory. Reads past a window give zeros, and writes are dropped.

A descriptor has one base and one shape, but its outer dimensions can be spent on address arithmetic. So a single one
serves all experts, whatever their sizes and addresses, and none is ever made on the device.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(2**30)
FAR_BITS, NEAR_BITS = gl.constexpr(30), gl.constexpr(4)


def rows_layout(columns: int, row_stride: int) -> tuple[list[int], list[int]]:
    """The shape and strides for `rows_at`. ROWS steps of the first stride wrap around to ROWS rows back."""
    return [2**31 - 1, 2**31 - 1, ROWS.value, columns], [2**34 - row_stride, row_stride, row_stride, 1]


@gluon.jit
def rows_at(start: gl.tensor, count: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """A cell of the `count` rows from `start` on. The window is slid back until it ends where they do."""
    return gl.to_tensor(ROWS), start + count, ROWS - count + row, column


def matrices_layout(rows: int, columns: int, row_stride: int, itemsize: int) -> tuple[list[int], list[int]]:
    """The shape and strides for `matrix_at`. The base must be real memory, so it is the lowest of the matrices."""
    far, near = 2**FAR_BITS.value, 2**NEAR_BITS.value
    return [2**27, far // near, rows, columns], [far // itemsize, near // itemsize, row_stride, 1]


@gluon.jit
def matrix_at(offset: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """A cell of the matrix that lies `offset` bytes above the base. Any negative offset is outside the window."""
    near = (offset & (2**FAR_BITS - 1)) >> NEAR_BITS
    return (offset >> FAR_BITS).to(gl.int32), near.to(gl.int32), row, column


@gluon.jit
def matrix_start(base: gl.tensor, cell: gl.tuple) -> gl.tensor:
    """A pointer to the matrix that a cell from `matrix_at` is in."""
    offset = (cell[0].to(gl.int64) << FAR_BITS) + (cell[1].to(gl.int64) << NEAR_BITS)
    return gl.multiple_of((base.to(gl.int64) + offset).to(base.dtype), 16)
