"""A problem as it is stored: its key in a tuning table, and its record in a saved trace. Both are file formats."""

from dataclasses import asdict

import torch

from halfwide.dispatch.records import Record, read_dtype, read_flag, read_size, type_name
from halfwide.gemm.problem import Problem
from halfwide.hardware import Hardware
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES, Matrix

_FLAGS = ("accumulate", "capped", "precise", "batch_invariant")


def _row_class(rows: int) -> int:
    """Round up to a power of two, and past 64 also to one and a half times one."""
    power = 1 << max(rows - 1, 0).bit_length()
    return power * 3 // 4 if power > 64 and rows <= power * 3 // 4 else power


def layout_name(matrix: Matrix) -> str:
    dense = "rows" if matrix.column_stride == 1 else "columns" if matrix.row_stride == 1 else "strided"
    return dense if matrix.vectorized or dense == "strided" else f"unaligned-{dense}"


def matrix_record(matrix: Matrix) -> Record:
    return asdict(matrix) | {"dtype": type_name(matrix.dtype)}


def read_matrix(fields: Record, dtypes: tuple[torch.dtype, ...]) -> Matrix:
    sizes = {name: read_size(fields, name) for name in ("rows", "columns", "row_stride", "column_stride")}
    return Matrix(**sizes, dtype=read_dtype(fields["dtype"], dtypes), aligned=read_flag(fields, "aligned"))


def tuning_key(problem: Problem) -> str:
    """Problems with one key are alike enough to share a route and a tile."""
    shape = f"{_row_class(problem.m)}x{problem.n}x{problem.k}"
    layouts = ",".join(layout_name(matrix) for matrix in (problem.a, problem.b, problem.out))
    bias = [f"bias={type_name(problem.bias_dtype)}"] if problem.bias_dtype else []
    flags = [flag for flag in _FLAGS if getattr(problem, flag)]
    return " ".join([shape, f"{type_name(problem.a.dtype)}->{type_name(problem.out.dtype)}", layouts, *bias, *flags])


def to_record(problem: Problem) -> Record:
    matrices = {name: getattr(problem, name) for name in ("a", "b", "out")}
    return {
        **{name: matrix_record(matrix) for name, matrix in matrices.items()},
        "bias": problem.bias_dtype and type_name(problem.bias_dtype),
        **{flag: bool(getattr(problem, flag)) for flag in _FLAGS},
    }


def from_record(record: Record, hardware: Hardware, device: torch.device) -> Problem:
    """The recorded problem on this device. Raises `KeyError`, `TypeError` or `ValueError` on a damaged record."""
    a = read_matrix(record["a"], HALF_TYPES)
    b = read_matrix(record["b"], (a.dtype,))
    out = read_matrix(record["out"], OUTPUT_TYPES)
    if (a.columns, a.rows, b.columns) != (b.rows, out.rows, out.columns):
        raise ValueError("the shapes of a, b and out do not make a GEMM")
    bias = None if record["bias"] is None else read_dtype(record["bias"], OUTPUT_TYPES)
    flags = {flag: read_flag(record, flag) for flag in _FLAGS}
    return Problem(
        a, b, out, transpose_b=False, bias_dtype=bias, bias_stride=1, hardware=hardware, device=device, **flags
    )
