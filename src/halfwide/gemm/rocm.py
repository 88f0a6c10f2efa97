"""Which GEMMs ROCm's libraries have no tuned kernel for. They then run a generic one, several times slower.

The facts are from the libraries' Tensile logic files, which list their kernels by architecture and types.
"""

import re
from typing import NamedTuple

import torch

from halfwide.gemm.blas import stays_narrow
from halfwide.gemm.problem import Problem
from halfwide.tiling.operands import DECODE_ROWS
from halfwide.tiling.vendor import HIPBLASLT, ROCBLAS, rocm_library

WIDEN_MIN_COLUMNS = 64  # below this, owners of an RX 6800 found even the generic kernel faster than widening

_BF16 = (torch.bfloat16,)
_BOTH = (torch.float16, torch.bfloat16)


class _Gap(NamedTuple):
    arch: str  # a pattern
    library: str
    to_fp32: tuple[torch.dtype, ...]  # the operand types that lack a kernel with an FP32 result
    to_same: tuple[torch.dtype, ...] = ()  # and those that lack one with a result of their own type


_GAPS = (
    _Gap("gfx906", ROCBLAS, to_fp32=_BF16, to_same=_BF16),
    _Gap("gfx90a", HIPBLASLT, to_fp32=_BF16),
    _Gap("gfx10[13].", ROCBLAS, to_fp32=_BOTH, to_same=_BF16),
    _Gap("gfx11..", ROCBLAS, to_fp32=_BOTH),
    _Gap("gfx120.", ROCBLAS, to_fp32=_BOTH),
)


def why_untuned(problem: Problem) -> str | None:
    """Says so if the `blas` route would land on a generic kernel."""
    if problem.hardware.vendor != "amd":
        return None
    arch = problem.hardware.arch
    library = rocm_library(problem.hardware)
    is_narrow = stays_narrow(problem)
    for gap in _GAPS:
        lacking = gap.to_same if is_narrow else gap.to_fp32
        if re.fullmatch(gap.arch, arch) and gap.library == library and problem.a.dtype in lacking:
            types = f"{problem.a.dtype} -> {problem.a.dtype if is_narrow else torch.float32}".replace("torch.", "")
            return f"{library} has no tuned {types} kernel for {arch}"
    return None


def widening_pays(rows: int, columns: int) -> bool:
    """Whether an SGEMM on widened operands beats a generic kernel. At decode size the copies cost more than either."""
    return rows > DECODE_ROWS and columns >= WIDEN_MIN_COLUMNS
