"""GEMMs to run, and how to judge their results. The tests, `check`, `bench` and `tune` share them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.gemm.problem import Problem, Request, describe
from halfwide.hardware import Hardware
from halfwide.testing import judging
from halfwide.testing.judging import Verdict

FP32_ACCURACY = 1.8e-6  # relative L2: what an FP32 sum over 10,000 terms gives
CHECKED_ROWS = 256

# Dense rows; dense columns; aligned rows with gaps between; a start that is not aligned; no dense dimension.
Layout = Literal["rows", "columns", "padded", "shifted", "strided"]


@dataclass(frozen=True)
class Case:
    """An [m, k] @ [k, n] GEMM. A weight is `b` in the "columns" layout."""

    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.float32
    a: Layout = "rows"
    b: Layout = "columns"
    out: Layout | None = None
    bias: torch.dtype | None = None
    alpha: float = 1.0
    beta: float = 0.0
    softcap: float | None = None  # makes it a call of `logits`, with alpha as the scale
    precise: bool = False
    batch_invariant: bool = False

    @property
    def promises(self) -> dict[str, Any]:
        return {"precise": self.precise, "batch_invariant": self.batch_invariant}

    def __str__(self) -> str:
        usual = vars(Case(self.m, self.n, self.k))
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != usual[name]]
        return " ".join([f"{self.m}x{self.n}x{self.k}", *changed]).replace("torch.", "")


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None
    out: Tensor | None


_FP16, _BF16, _FP32 = torch.float16, torch.bfloat16, torch.float32

CASES = (
    # Each size class of tile, whole and ragged.
    Case(1, 256, 128),
    Case(16, 192, 512, _FP16),
    Case(31, 257, 200),
    Case(64, 128, 64, _FP16),
    Case(130, 272, 136),
    Case(67, 65, 33, _FP16),
    Case(1, 1, 1),
    Case(40, 1, 72),
    Case(40, 48, 1),
    # Layouts.
    Case(72, 80, 96, a="columns"),
    Case(72, 80, 96, _FP16, b="rows"),
    Case(136, 144, 104, a="columns", b="rows", out="rows"),
    Case(9, 80, 96, b="rows", out="columns"),
    Case(70, 81, 90, a="padded", b="padded", out="padded"),
    Case(33, 48, 64, a="shifted", b="shifted", out="shifted"),
    Case(19, 23, 29, _FP16, a="strided", b="strided", out="strided"),
    Case(1, 48, 72, a="columns", b="padded", out="columns", beta=1.0),  # a lone row has any stride
    # Epilogues.
    Case(48, 96, 64, bias=_BF16),
    Case(5, 96, 64, _FP16, bias=_FP32, alpha=-0.5),
    Case(80, 96, 64, out="padded", beta=1.0),
    Case(80, 70, 64, _FP16, out="columns", bias=_FP16, alpha=2.0, beta=-0.75),
    Case(48, 96, 64, out_dtype=_BF16),
    Case(48, 96, 64, _FP16, _FP16, bias=_FP16, alpha=0.25),
    Case(48, 96, 64, out_dtype=_FP16, bias=_FP32),
    Case(48, 90, 64, out_dtype=_BF16, out="padded", beta=1.0),
    Case(48, 90, 64, out_dtype=_BF16, out="padded", bias=_BF16, beta=0.5),
    Case(7, 200, 64, bias=_BF16, alpha=8.0, softcap=5.0),
    Case(100, 208, 64, _FP16, softcap=30.0),
    # Long sums: accumulator promotion, and split-K.
    Case(20, 400, 2104, precise=True),
    Case(70, 400, 2104, _FP16, precise=True, batch_invariant=True),
    Case(3, 40, 5000, bias=_FP32, out="padded", beta=1.0),
    Case(70, 32, 17 * 1024 + 8, _FP16, precise=True),
    Case(9, 130, 72, batch_invariant=True),
    # Empty sizes.
    Case(0, 16, 32),
    Case(16, 0, 32, bias=_BF16),
    Case(8, 16, 0),
    Case(8, 16, 0, _FP16, _FP16, bias=_FP16),
    Case(8, 16, 0, bias=_FP32, out="padded", beta=2.0),
)

# Sizes that fill a GPU: every class of tile over several waves, and the binaries for very large tensors.
GPU_CASES = (
    *(Case(rows, 32000, 2048, batch_invariant=True) for rows in (1, 24, 64, 200, 600)),
    *(Case(rows, 2560, 6144, _FP16, batch_invariant=True) for rows in (8, 32, 130, 520)),
    Case(8, 50257, 768, _FP16),
    Case(1100, 50257, 768, bias=_BF16, softcap=30.0),
    Case(4100, 4096, 4096),
    Case(2048, 4096, 1000, _FP16, _FP16, b="rows"),
    Case(4096, 2048, 3000, a="columns", b="rows", out="rows", beta=1.0),
    Case(3300, 320, 10240, _FP16, out="padded", beta=1.0),
    Case(1, 2560, 4104, b="padded", out="columns", beta=1.0),
    Case(512, 320, 10240, batch_invariant=True),
    Case(1000, 1024, 131072, precise=True),
    Case(8, 270000, 4096),  # a weight over 2 GiB
)


def pattern(rows: int, columns: int, layout: Layout) -> tuple[tuple[int, int], int, int]:
    """The strides of a matrix in a layout, its offset, and the elements that it spans after that."""
    padded = (columns + 15) // 8 * 8
    row_stride, column_stride, offset = {
        "rows": (columns, 1, 0),
        "columns": (1, rows, 0),
        "padded": (padded, 1, 0),
        "shifted": (columns, 1, 1),
        "strided": (3 * columns + 1, 3, 2),
    }[layout]
    return (row_stride, column_stride), offset, max(rows * row_stride, columns * column_stride)


def _laid_out(rows: int, columns: int, layout: Layout, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """A matrix of NaN inside a storage of NaN, so that a stray read shows in the result."""
    strides, offset, span = pattern(rows, columns, layout)
    storage = torch.full((offset + span,), torch.nan, dtype=dtype, device=device)
    return storage.as_strided((rows, columns), strides, offset)


def randomise(tensor: Tensor, deviation: float = 1.0, generator: torch.Generator | None = None) -> Tensor:
    """Fill with normal values. There are no denormals among them, since gfx90a's matrix cores flush those to zero."""
    tensor.normal_(0, deviation, generator=generator)
    return tensor.masked_fill_(tensor.abs() < 2**-14, 0) if tensor.dtype == torch.float16 else tensor


def make(case: Case, device: torch.device | str, seed: int = 0) -> Operands:
    """Random operands whose GEMM has unit variance."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    a = randomise(_laid_out(case.m, case.k, case.a, case.dtype, device), 1.0, generator)
    b = randomise(_laid_out(case.k, case.n, case.b, case.dtype, device), max(case.k, 1) ** -0.5, generator)
    bias = torch.randn(case.n, dtype=case.bias, device=device, generator=generator) if case.bias else None
    out = _laid_out(case.m, case.n, case.out, case.out_dtype, device) if case.out else None
    if out is not None and case.beta:
        out.normal_(generator=generator)
    return Operands(a, b, bias, out)


def request(case: Case) -> Request:
    """The case's arguments as the planner and a route's launcher take them, with no scale and no options."""
    return Request(case.out_dtype, transpose_b=False, options="", beta=case.beta, softcap=case.softcap, **case.promises)


def problem(case: Case, card: Hardware, device: torch.device) -> Problem:
    """The case as the planner sees it on `card`, with its tensors on `device`. Nothing is allocated."""
    return replace(describe(*make(case, "meta"), request(case), card), device=device)


def spread_rows(rows: int, device: torch.device) -> Tensor:
    """Up to CHECKED_ROWS rows from the first to the last, where checking them all would take too long."""
    return torch.linspace(0, rows - 1, min(rows, CHECKED_ROWS), dtype=torch.float64, device=device).round().long()


def run(case: Case, operands: Operands) -> Tensor:
    """The case through the public API."""
    a, b, bias, out = operands
    if case.softcap:
        return hw.logits(a, b.t(), bias, scale=case.alpha, softcap=case.softcap, **case.promises)
    return hw.mm(a, b, bias=bias, out=out, alpha=case.alpha, beta=case.beta, out_dtype=case.out_dtype, **case.promises)


def exact(case: Case, operands: Operands) -> Tensor:
    """The float64 result. Call it before `run`, which overwrites `out`."""
    a, b, bias, out = operands
    sums = judging.exact_matmul(a, b)
    offset = 0.0 if bias is None else bias.double()
    if case.softcap:
        return case.softcap * torch.tanh(case.alpha * (sums + offset) / case.softcap)
    old = case.beta * out.double() if out is not None and case.beta else 0.0
    return case.alpha * sums + old + offset


def tolerance(case: Case, route: str) -> float:
    """The largest relative L2 error of a right result."""
    if case.out_dtype != torch.float32:
        return torch.finfo(case.out_dtype).eps / 2 + FP32_ACCURACY  # one rounding
    if case.precise or route == "widen":
        return FP32_ACCURACY
    return max(FP32_ACCURACY, 2e-9 * case.k)  # a truncating accumulator loses 1.2e-9 for each step of K


def _wrote_outside(out: Tensor) -> bool:
    """All of its storage but `out` itself must still be NaN."""
    storage = out.new_empty(0).set_(out.untyped_storage())
    return int(storage.isnan().logical_not().sum()) > out.numel()


def verify(case: Case, device: torch.device | str) -> Verdict:
    """Run a case on whichever route the options give, and say what is wrong with the result, if anything."""
    operands = make(case, device)
    wanted = exact(case, operands)
    with hw.trace() as calls:
        result = run(case, operands)
    bound, fault = tolerance(case, calls[0].route), None
    if (result.shape, result.dtype) != (wanted.shape, case.out_dtype):
        return Verdict(calls, torch.nan, f"the result is {tuple(result.shape)} {result.dtype}")
    error = judging.relative_error(result, wanted)
    if not error <= bound:
        fault = f"relative error {error:.2e} against float64, where {bound:.2e} is the bound"
    elif operands.out is not None and (result is not operands.out or _wrote_outside(result)):
        fault = "it wrote somewhere other than its output"
    elif case.batch_invariant and not torch.equal(run(case, operands._replace(a=operands.a[-1:])), result[-1:]):
        fault = "its last row has other bits when it is run alone"
    return Verdict(calls, error / bound, fault)
