"""The routes of `mm`, and the rule for which is fastest."""

import torch

from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.gemm import blas, configs, records, vendor, widen
from halfwide.gemm.launch import route
from halfwide.gemm.problem import DECODE_ROWS, HEAD_COLUMNS, Problem

WIDEN_MIN_COLUMNS = 64

_BLAS = ("blas", "triton", "widen")
_TRITON = ("triton", "blas", "widen")


def _prefer_on_rdna2(problem: Problem) -> Preference:
    """rocBLAS has tuned kernels here for FP32 and for FP16 to FP16, and runs the rest at a third of SGEMM's rate."""
    if problem.batch_invariant:
        return Preference(("triton", "widen", "blas"), "widen keeps batch_invariant only one row at a time")
    if problem.n < WIDEN_MIN_COLUMNS:
        why = f"widening does not pay below {WIDEN_MIN_COLUMNS} output features"
        return Preference(_TRITON if problem.precise else _BLAS, why)
    if problem.a.dtype == torch.float16 and blas.stays_narrow(problem) and not problem.precise:
        return Preference(("blas", "widen", "triton"), "the vendor has tuned FP16 to FP16 kernels for gfx103x")
    if problem.m <= DECODE_ROWS:
        return Preference(
            _TRITON, "a decode-size call is bound by memory, and widening would move five times the bytes"
        )
    return Preference(("widen", "blas", "triton"), "on gfx103x a widened SGEMM beats the vendor's mixed-precision GEMM")


def _prefer_on_gpu(problem: Problem) -> Preference:
    hardware = problem.hardware
    if problem.precise or problem.batch_invariant:
        return Preference(("triton", "widen", "blas"), "our kernels keep precise and batch_invariant on tensor cores")
    if hardware.family not in ("unknown", "turing") and problem.a.vectorized and problem.b.vectorized:
        few_rows = problem.m <= (2 * DECODE_ROWS if hardware.family == "hopper" else DECODE_ROWS)
        if few_rows and problem.n >= HEAD_COLUMNS and problem.b.row_stride == 1:
            return Preference(_TRITON, "a head at decode size is bound by memory, and our kernel streams the weight")
        if few_rows and hardware.family == "hopper" and configs.is_router(problem):
            return Preference(_TRITON, "a router at decode size is bound by latency, and our kernel splits K finely")
        if hardware.vendor == "nvidia" and problem.n >= HEAD_COLUMNS and not problem.out.vectorized:
            return Preference(_TRITON, "the vendor drops to a slow kernel when the output's rows are not aligned")
        if hardware.family == "hopper" and not blas.is_one_pass(problem):
            return Preference(_TRITON, "our kernel fuses the epilogue, which costs the vendor another pass")
        if few_rows and hardware.family == "hopper" and problem.bias_dtype is not None:
            return Preference(_TRITON, "at decode size K may be split, and our kernel still rounds only once")
    return Preference(_BLAS, "the vendor's GEMM is not known to be slower on this problem")


def prefer(problem: Problem) -> Preference:
    hardware = problem.hardware
    if not hardware.is_gpu:
        return Preference(("widen", "blas", "triton"), f"widen is the route for the {hardware.name}")
    preference = _prefer_on_rdna2(problem) if hardware.family == "rdna2" else _prefer_on_gpu(problem)
    if preference.order[0] == "blas" and vendor.refuse_switches(hardware, problem.a.dtype):
        return Preference(("triton", "widen", "blas"), "as torch is set, the vendor's GEMM gives no FP32 sums")
    return preference


MM: Op[Problem] = Op(
    "mm",
    {
        "triton": Route("triton", route.refuse, configs.configure, route.build, route.probe, configs.alternatives),
        "blas": Route("blas", blas.refuse, lambda problem: None, blas.build, blas.probe),
        "widen": Route("widen", lambda problem: None, widen.configure, widen.build),
    },
    prefer,
    records.tuning_key,
    keeps_route=lambda problem: problem.batch_invariant,  # routes differ in their bits
)
