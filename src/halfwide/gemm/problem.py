"""The description of one GEMM, and the checks that its arguments must pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.hardware import Hardware
from halfwide.tiling.operands import OUTPUT_TYPES, Matrix, check_half, is_aligned, matrix_of

HEAD_COLUMNS = 16000  # from here a weight has tiles for two waves, even in a batch of one


class Request(NamedTuple):
    """A call's arguments besides its tensors: out = cap(scale * (alpha * a @ b + beta * out + bias))."""

    out_dtype: torch.dtype
    transpose_b: bool = False  # b is given as a weight, [n, k]; a view of its transpose would cost a microsecond
    precise: bool = False
    batch_invariant: bool = False
    options: str = ""  # the options key. Only the choice of a plan reads it.
    alpha: float = 1.0
    beta: float = 0.0
    scale: float = 1.0
    softcap: float | None = None


# What a route builds: (a, b, bias, out, request) -> the result, in `out` or in a new tensor.
Launch = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Request], Tensor]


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
    n, b_k = b.shape if request.transpose_b else b.shape[::-1]
    if k != b_k:
        raise ValueError(f"{left} has {k} features, but {right} of shape {tuple(b.shape)} takes {b_k}")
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
        bias_aligned=bias is None or is_aligned(bias),
    )
