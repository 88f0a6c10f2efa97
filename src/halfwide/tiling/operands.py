"""The operands of a GEMM, as a plan sees them: their types, and where their elements lie."""

from dataclasses import dataclass

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)
OUTPUT_TYPES = (torch.float32, *HALF_TYPES)

DECODE_ROWS = 64  # up to here a GEMM's time is that of reading the weight


@dataclass(frozen=True)
class Matrix:
    """Where a matrix's elements lie."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    dtype: torch.dtype
    aligned: bool  # its first element is on a 16-byte boundary

    @property
    def span(self) -> int:
        """Elements from its first to its last."""
        if not (self.rows and self.columns):
            return 0
        return (self.rows - 1) * self.row_stride + (self.columns - 1) * self.column_stride + 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.columns, self.rows, self.column_stride, self.row_stride, self.dtype, self.aligned)

    @property
    def vectorized(self) -> bool:
        """Its rows, or its columns, are runs that start on 16-byte boundaries."""
        inner, outer = sorted((self.row_stride, self.column_stride))
        return self.aligned and inner == 1 and outer * self.dtype.itemsize % 16 == 0

    @property
    def suits_tma(self) -> bool:
        """TMA can read and write it by rows."""
        return self.vectorized and self.column_stride == 1 and self.span > 0 and self.columns % 8 == 0

    @property
    def far_apart(self) -> bool:
        """Its rows lie so far apart that an offset within one of the vendor's tiles can pass 32 bits."""
        return max(self.row_stride, self.column_stride) >= 2**22 and self.span >= 2**29


def check_half(name: str, operand: Tensor) -> None:
    if operand.dtype not in HALF_TYPES:
        raise TypeError(f"{name} must be float16 or bfloat16, got {operand.dtype}; cast it, or use torch.autocast")


def check_parameter_dtype(name: str, dtype: torch.dtype | None) -> None:
    """A layer in FP32 or FP64 is left to torch."""
    if dtype not in (None, *OUTPUT_TYPES, torch.float64):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype!r}")


def is_aligned(tensor: Tensor) -> bool:
    start = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return start % 16 == 0


def matrix_of(tensor: Tensor, transpose: bool = False) -> Matrix:
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    # The stride of a lone row means nothing. Give it a dense one, so that it compiles like a longer batch.
    if rows == 1:
        row_stride = columns * column_stride
    if transpose:
        rows, columns, row_stride, column_stride = columns, rows, column_stride, row_stride
    return Matrix(rows, columns, row_stride, column_stride, tensor.dtype, is_aligned(tensor))


def rounded_rows(rows: int) -> int:
    """Up to a power of two, so that batches of about one size share a plan."""
    return rows and 1 << (rows - 1).bit_length()
