"""The description of one matrix product, and the checks that its arguments must pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.hardware import Hardware

HALF_TYPES = (torch.float16, torch.bfloat16)
OUTPUT_TYPES = (torch.float32, *HALF_TYPES)

DECODE_ROWS = 64  # up to here a product's time is that of reading the weight
HEAD_COLUMNS = 16000  # from here a weight has tiles for two waves, even in a batch of one


class Request(NamedTuple):
    """A call's arguments besides its tensors: out = cap(scale * (alpha * a @ b + beta * out + bias))."""

    out_dtype: torch.dtype
    transpose_b: bool  # b is given as a weight, [n, k]; a view of its transpose would cost a microsecond
    precise: bool
    batch_invariant: bool
    options: str
    alpha: float = 1.0
    beta: float = 0.0
    scale: float = 1.0
    softcap: float | None = None


# What a route builds: (a, b, bias, out, request) -> the result, in `out` or in a new tensor.
Launch = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Request], Tensor]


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
    def suits_copy_engine(self) -> bool:
        """Hopper's copy engine can read and write it by rows."""
        return self.vectorized and self.column_stride == 1 and self.span > 0 and self.columns % 8 == 0

    @property
    def far_apart(self) -> bool:
        """Its rows lie so far apart that an offset within one of the vendor's tiles can pass 32 bits."""
        return max(self.row_stride, self.column_stride) >= 2**22 and self.span >= 2**29


@dataclass(frozen=True)
class Problem:
    a: Matrix  # [m, k]
    b: Matrix  # [k, n]
    out: Matrix  # [m, n]
    transpose_b: bool
    bias_dtype: torch.dtype | None
    bias_stride: int
    accumulate: bool
    capped: bool
    precise: bool
    batch_invariant: bool
    hardware: Hardware
    device: torch.device  # meta when the plan is only being explained
    bias_aligned: bool = True  # its first element is on a 16-byte boundary

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.columns

    @property
    def k(self) -> int:
        return self.a.columns

    def __str__(self) -> str:
        flags = {
            "bias": self.bias_dtype is not None,
            "beta": self.accumulate,
            "softcap": self.capped,
            "precise": self.precise,
            "batch_invariant": self.batch_invariant,
        }
        types = f"{self.a.dtype} -> {self.out.dtype}".replace("torch.", "")
        parts = [f"{self.m} x {self.n} x {self.k}", types, *(name for name, on in flags.items() if on)]
        return f"{', '.join(parts)} on {self.hardware.arch}"


def check_half(name: str, operand: Tensor) -> None:
    if operand.dtype not in HALF_TYPES:
        raise TypeError(f"{name} must be float16 or bfloat16, got {operand.dtype}; cast it, or use torch.autocast")


def check_parameter_dtype(name: str, dtype: torch.dtype | None) -> None:
    """A layer in FP32 or FP64 is left to torch."""
    if dtype not in (None, *OUTPUT_TYPES, torch.float64):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype!r}")


def validate(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> tuple[int, int]:
    """Raise on arguments that no route could take, and return the result's shape. Sizes may be symbolic."""
    left, right = ("the input", "weight") if request.transpose_b else ("a", "b")
    for name, operand in ((left, a), (right, b)):
        if operand.dim() != 2:
            raise ValueError(f"{name} must have 2 dimensions, got shape {tuple(operand.shape)}")
        check_half(name, operand)
    if a.dtype != b.dtype:
        raise TypeError(f"{left} and {right} must have the same dtype, got {a.dtype} and {b.dtype}")
    if request.out_dtype not in OUTPUT_TYPES:
        name = "out_dtype" if out is None else "out"
        raise TypeError(f"{name} must be float32, float16 or bfloat16, got {request.out_dtype!r}")
    for name, tensor in ((right, b), ("bias", bias), ("out", out)):
        if tensor is not None and tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device}, but {left} is on {a.device}")

    m, k = a.shape
    n, depth = b.shape if request.transpose_b else b.shape[::-1]
    if k != depth:
        raise ValueError(f"{left} has {k} features, but {right} of shape {tuple(b.shape)} takes {depth}")
    if bias is not None:
        if bias.dtype not in OUTPUT_TYPES:
            raise TypeError(f"bias must be float32, float16 or bfloat16, got {bias.dtype}")
        if bias.shape != (n,):
            raise ValueError(f"bias must have shape ({n},), got {tuple(bias.shape)}; {right} is {tuple(b.shape)}")
    if out is None:
        if request.beta:
            raise ValueError(f"beta={request.beta} scales the old value of out, so out must be given")
    elif out.shape != (m, n):
        raise ValueError(f"out must have shape ({m}, {n}), got {tuple(out.shape)}")
    return m, n


def _is_aligned(tensor: Tensor) -> bool:
    start = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return start % 16 == 0


def matrix_of(tensor: Tensor, transpose: bool = False) -> Matrix:
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    # The stride of a lone row means nothing. Give it a dense one, so that it compiles like a longer batch.
    if rows == 1:
        row_stride = columns * column_stride
    if transpose:
        rows, columns, row_stride, column_stride = columns, rows, column_stride, row_stride
    return Matrix(rows, columns, row_stride, column_stride, tensor.dtype, _is_aligned(tensor))


def rounded_rows(rows: int) -> int:
    return rows and 1 << (rows - 1).bit_length()


def describe(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request, hardware: Hardware
) -> Problem:
    m, n = validate(a, b, bias, out, request)
    result = Matrix(m, n, n, 1, request.out_dtype, True) if out is None else matrix_of(out)
    return Problem(
        a=matrix_of(a),
        b=matrix_of(b, request.transpose_b),
        out=result,
        transpose_b=request.transpose_b,
        bias_dtype=None if bias is None else bias.dtype,
        bias_stride=1 if bias is None else bias.stride(0),
        accumulate=request.beta != 0,
        capped=request.softcap is not None,
        precise=request.precise,
        batch_invariant=request.batch_invariant,
        hardware=hardware,
        device=a.device,
        bias_aligned=bias is None or _is_aligned(bias),
    )
