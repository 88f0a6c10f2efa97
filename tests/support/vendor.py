"""A stand-in for the vendor's mixed-precision GEMM, so that the blas route's own logic runs on a CPU."""

import contextlib

import torch

from halfwide.gemm.blas import probe_out_dtype


def _addmm(old, a, b, out_dtype, *, beta=1, alpha=1, out):
    assert a.dtype == b.dtype != out_dtype == out.dtype == old.dtype == torch.float32
    return out.copy_(torch.addmm(old.double(), a.double(), b.double(), beta=beta, alpha=alpha))


@contextlib.contextmanager
def stand_in_vendor():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda a, b, out_dtype: (a.double() @ b.double()).to(out_dtype), "CPU")
        library.impl("addmm.dtype_out", _addmm, "CPU")
        probe_out_dtype.cache_clear()
        try:
            yield
        finally:
            probe_out_dtype.cache_clear()
