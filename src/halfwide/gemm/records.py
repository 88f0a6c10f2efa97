"""A problem as it is stored: its key in a tuning table, and its record in a saved trace. Both are file formats."""

from dataclasses import asdict
from typing import Any

import torch

from halfwide.gemm.problem import Problem
from halfwide.hardware import Hardware
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES, Matrix

_FLAGS = ("accumulate", "capped", "precise", "batch_invariant")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _row_class(rows: int) -> int:
    """Round up to a power of two, and past 64 also to one and a half times one."""
    power = 1 << max(rows - 1, 0).bit_length()
    return power * 3 // 4 if power > 64 and rows <= power * 3 // 4 else power


def _layout(matrix: Matrix) -> str:
    dense = "rows" if matrix.column_stride == 1 else "columns" if matrix.row_stride == 1 else "strided"
    return dense if matrix.vectorized or dense == "strided" else f"unaligned-{dense}"


def tuning_key(problem: Problem) -> str:
    """Problems with one key are alike enough to share a route and a tile."""
    shape = f"{_row_class(problem.m)}x{problem.n}x{problem.k}"
    layouts = ",".join(_layout(matrix) for matrix in (problem.a, problem.b, problem.out))
    bias = [f"bias={type_name(problem.bias_dtype)}"] if problem.bias_dtype else []
    flags = [flag for flag in _FLAGS if getattr(problem, flag)]
    return " ".join([shape, f"{type_name(problem.a.dtype)}->{type_name(problem.out.dtype)}", layouts, *bias, *flags])


def to_record(problem: Problem) -> dict[str, Any]:
    matrices = {name: getattr(problem, name) for name in ("a", "b", "out")}
    return {
        **{name: asdict(matrix) | {"dtype": type_name(matrix.dtype)} for name, matrix in matrices.items()},
        "bias": problem.bias_dtype and type_name(problem.bias_dtype),
        **{flag: bool(getattr(problem, flag)) for flag in _FLAGS},
    }


def _dtype(name: Any, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    for dtype in allowed:
        if type_name(dtype) == name:
            return dtype
    raise ValueError(f"dtype {name!r} is not one of {', '.join(map(type_name, allowed))}")


def _flag(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(fields[name], bool):
        raise ValueError(f"{name} must be true or false, got {fields[name]!r}")
    return bool(fields[name])


def _matrix(fields: dict[str, Any], dtypes: tuple[torch.dtype, ...]) -> Matrix:
    sizes = {name: fields[name] for name in ("rows", "columns", "row_stride", "column_stride")}
    for name, size in sizes.items():
        if type(size) is not int or size < 0:
            raise ValueError(f"{name} must be a whole number, got {size!r}")
        if size >= 2**63:
            raise ValueError(f"{name} must fit in 64 bits, got {size}")
    return Matrix(**sizes, dtype=_dtype(fields["dtype"], dtypes), aligned=_flag(fields, "aligned"))


def from_record(record: dict[str, Any], hardware: Hardware, device: torch.device) -> Problem:
    """The recorded problem on this device. Raises `KeyError`, `TypeError` or `ValueError` on a damaged record."""
    a = _matrix(record["a"], HALF_TYPES)
    b = _matrix(record["b"], (a.dtype,))
    out = _matrix(record["out"], OUTPUT_TYPES)
    if (a.columns, a.rows, b.columns) != (b.rows, out.rows, out.columns):
        raise ValueError("the shapes of a, b and out do not make a GEMM")
    bias = None if record["bias"] is None else _dtype(record["bias"], OUTPUT_TYPES)
    flags = {flag: _flag(record, flag) for flag in _FLAGS}
    return Problem(
        a, b, out, transpose_b=False, bias_dtype=bias, bias_stride=1, hardware=hardware, device=device, **flags
    )
