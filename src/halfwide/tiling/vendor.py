"""What `torch.mm` and `torch.addmm` must not be trusted with: torch's global switches, and odd layouts."""

import re
from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide._compat import blas_sums_in_fp16
from halfwide.hardware import Hardware

ROCBLAS = "rocBLAS"
HIPBLASLT = "hipBLASLt"
CK = "Composable Kernel"

_ROCM_LIBRARIES = {"_BlasBackend.Cublaslt": HIPBLASLT, "_BlasBackend.Ck": CK}  # by torch's names for them
_HIPBLASLT_BY_DEFAULT = "gfx90a|gfx942|gfx950|gfx120."

# A switch may be flipped at any time, so a plan that rests on one has this in its key.
switches: Callable[[], Hashable] = (
    (lambda: (blas_sums_in_fp16(), torch.backends.cuda.preferred_blas_library()))
    if torch.version.hip
    else blas_sums_in_fp16
)


def rocm_library(hardware: Hardware) -> str:
    """The library behind `torch.mm` on an AMD GPU. Another build of torch can only tell ROCm's default."""
    if not torch.version.hip:
        return HIPBLASLT if re.fullmatch(_HIPBLASLT_BY_DEFAULT, hardware.arch) else ROCBLAS
    return _ROCM_LIBRARIES.get(str(torch.backends.cuda.preferred_blas_library()), ROCBLAS)


def refuse_switches(hardware: Hardware, dtype: torch.dtype) -> str | None:
    """Why the vendor's GEMM can't sum operands of `dtype` in FP32 as torch is now set, if there is a reason."""
    if hardware.is_gpu and dtype == torch.float16 and blas_sums_in_fp16():
        return "torch.backends.cuda.matmul.allow_fp16_accumulation is set, so the vendor would sum in FP16; unset it"
    if hardware.vendor == "amd" and rocm_library(hardware) == CK:
        return "torch's ck backend has no FP32 results; choose another with torch.backends.cuda.preferred_blas_library"
    return None


def with_valid_pitch(matrix: Tensor) -> Tensor:
    """A view whose leading dimension cuBLASLt accepts.

    To torch the stride of a lone row means nothing, so a transposed column counts as contiguous. It then passes that
    stride on as the leading dimension, which must be at least a row's length. Every other layout it checks or copies.
    """
    rows, columns = matrix.shape
    if rows == 1 and matrix.stride(0) != columns and matrix.is_contiguous():
        return matrix.as_strided((1, columns), (max(columns, 1), 1))
    return matrix


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def without_gaps(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Operands for torch's 16-bit GEMM on a CPU. With AMX it reads K in pairs, and so past the end of an odd row."""
    if a.shape[1] % 2:
        a, b = F.pad(a, (0, 1)), F.pad(b, (0, 0, 0, 1))
    return _dense(a), _dense(b)
