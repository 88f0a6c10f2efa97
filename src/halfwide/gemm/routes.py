"""The routes of `mm`, and the rule for which is fastest."""

import functools
from collections.abc import Callable

import torch

from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.gemm import blas, calibration, configs, records, rocm, widen
from halfwide.gemm.launch import route
from halfwide.gemm.problem import HEAD_COLUMNS, Problem
from halfwide.tiling import vendor
from halfwide.tiling.operands import DECODE_ROWS

_BLAS = ("blas", "triton", "widen")
_TRITON = ("triton", "blas", "widen")


def _prefer_on_rdna2(problem: Problem) -> Preference:
    """rocBLAS has tuned kernels here for FP32 and for FP16 to FP16, and runs the rest at a third of SGEMM's rate."""
    if problem.batch_invariant:
        return Preference(("triton", "widen", "blas"), "widen keeps batch_invariant only one row at a time")
    if problem.n < rocm.WIDEN_MIN_COLUMNS:
        why = f"widening does not pay below {rocm.WIDEN_MIN_COLUMNS} output features"
        return Preference(_TRITON if problem.precise else _BLAS, why)
    if problem.a.dtype == torch.float16 and blas.stays_narrow(problem) and not problem.precise:
        return Preference(("blas", "widen", "triton"), "the vendor has tuned FP16 to FP16 kernels for gfx103x")
    if problem.m <= DECODE_ROWS:
        return Preference(
            _TRITON, "a decode-size call is bound by memory, and widening would move five times the bytes"
        )
    return Preference(("widen", "blas", "triton"), "on gfx103x a widened SGEMM beats the vendor's mixed-precision GEMM")


def _why_triton_with_matrix_cores(problem: Problem, decode_rows: int = DECODE_ROWS) -> str | None:
    is_head = problem.n >= HEAD_COLUMNS
    if is_head and problem.m <= decode_rows and problem.b.row_stride == 1:
        return "a head at decode size is bound by memory, and our kernel streams the weight"
    if is_head and problem.hardware.vendor == "nvidia" and not problem.out.vectorized:
        return "the vendor drops to a slow kernel when the output's rows are not aligned"
    return None


def _why_triton_on_hopper(problem: Problem) -> str | None:
    is_decode = problem.m <= 2 * DECODE_ROWS
    # On an H200 a head stops being bound by memory sooner, and from there the vendor's kernel is as fast or faster.
    if why := _why_triton_with_matrix_cores(problem, DECODE_ROWS if problem.hardware.is_h200 else 2 * DECODE_ROWS):
        return why
    if is_decode and configs.is_router(problem):
        return "a router at decode size is bound by latency, and our kernel splits K finely"
    if not blas.is_one_pass(problem):
        return "our kernel fuses the epilogue, which costs the vendor another pass"
    if is_decode and problem.bias_dtype is not None:
        return "at decode size K may be split, and our kernel still rounds only once"
    return None


def _prefer_around_a_generic_kernel(problem: Problem, why: str) -> Preference:
    widening_pays = rocm.widening_pays(problem.m, problem.n)
    if problem.hardware.family != "unknown":
        return Preference(("triton", "widen", "blas") if widening_pays else _TRITON, why)
    if widening_pays:
        return Preference(("widen", "blas", "triton"), why)
    return Preference(_BLAS, f"{why}, but widening would cost more at this size")


def _prefer_blas_unless(why_triton: Callable[[Problem], str | None], problem: Problem) -> Preference:
    """`why_triton` knows on which aligned operands our kernels beat the vendor's."""
    if problem.precise or problem.batch_invariant:
        return Preference(("triton", "widen", "blas"), "our kernels keep precise and batch_invariant on tensor cores")
    if why := rocm.why_untuned(problem):
        return _prefer_around_a_generic_kernel(problem, why)
    if problem.a.vectorized and problem.b.vectorized and (why := why_triton(problem)):
        return Preference(_TRITON, why)
    return Preference(_BLAS, "the vendor's GEMM is not known to be slower on this problem")


_DEFAULT_RULE = functools.partial(_prefer_blas_unless, _why_triton_with_matrix_cores)
_VENDOR_RULE = functools.partial(_prefer_blas_unless, lambda problem: None)  # where we have no tile for decoding
_RULES: dict[str, Callable[[Problem], Preference]] = {  # by the GPU's family
    "rdna2": _prefer_on_rdna2,
    "hopper": functools.partial(_prefer_blas_unless, _why_triton_on_hopper),
    "cdna5": _VENDOR_RULE,
    "turing": _VENDOR_RULE,
    "unknown": _VENDOR_RULE,
}


def prefer(problem: Problem) -> Preference:
    hardware = problem.hardware
    if not hardware.is_gpu:
        return Preference(("widen", "blas", "triton"), f"widen is the route for the {hardware.name}")
    preference = _RULES.get(hardware.family, _DEFAULT_RULE)(problem)
    if preference.order[0] == "blas" and vendor.refuse_switches(hardware, problem.a.dtype):
        return Preference(("triton", "widen", "blas"), "as torch is set, the vendor's GEMM gives no FP32 sums")
    return preference


MM: Op[Problem] = Op(
    "mm",
    {
        "triton": route.TRITON,
        "blas": Route("blas", build=blas.build, refuse=blas.refuse, probe=blas.probe),
        "widen": Route("widen", build=widen.build, configure=widen.configure),
    },
    prefer,
    records.tuning_key,
    keeps_route=lambda problem: problem.batch_invariant,  # routes differ in their bits
    calibrated=calibration.overrule,
)
