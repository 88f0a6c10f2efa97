"""A stand-in for the vendor's mixed-precision GEMM, so that the blas route's own logic runs on a CPU."""

import contextlib

import torch

from halfwide.gemm.blas import probe_out_dtype


def _check_as_cuda_does(*matrices):
    """torch gives cuBLASLt a contiguous matrix's first stride as its leading dimension, even that of a lone row."""
    for matrix in matrices:
        if matrix.is_contiguous() and matrix.stride(0) < matrix.shape[1]:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE")
    if matrices[0].dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError("an FP32 result is not supported with allowFP16AccumulationCuBLAS")


def _mm(a, b, out_dtype):
    _check_as_cuda_does(a, b)
    return (a.double() @ b.double()).to(out_dtype)


def _addmm(old, a, b, out_dtype, *, beta=1, alpha=1, out):
    assert a.dtype == b.dtype != out_dtype == out.dtype == old.dtype == torch.float32
    _check_as_cuda_does(a, b, out)
    return out.copy_(torch.addmm(old.double(), a.double(), b.double(), beta=beta, alpha=alpha))


@contextlib.contextmanager
def stand_in_vendor():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", _mm, "CPU")
        library.impl("addmm.dtype_out", _addmm, "CPU")
        probe_out_dtype.cache_clear()
        try:
            yield
        finally:
            probe_out_dtype.cache_clear()


def as_rocm_build(monkeypatch, library):
    """Have torch claim to be a ROCm build whose GEMMs go to `library`: "Cublas", "Cublaslt" or "Ck"."""
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: getattr(torch._C._BlasBackend, library))
