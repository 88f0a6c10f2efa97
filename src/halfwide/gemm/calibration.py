"""When a card's own race overrules the rule for `mm`'s route. `race.py` runs the race."""

from pathlib import Path

import torch

from halfwide.dispatch import races, toolchain
from halfwide.dispatch.records import type_name
from halfwide.dispatch.routes import Preference
from halfwide.gemm.blas import stays_narrow
from halfwide.gemm.problem import Problem
from halfwide.tiling import vendor

MIN_WIN = 1.3  # one shape stands for all, so only a gap that no shape would close counts
MIN_SIDE = 256
MIN_PRODUCTS = 2**31  # of m x n x k


def _is_like_the_race(problem: Problem) -> bool:
    sides = problem.m, problem.n, problem.k
    is_large = min(sides) >= MIN_SIDE and problem.m * problem.n * problem.k >= MIN_PRODUCTS
    is_plain = not (problem.precise or problem.batch_invariant)
    return is_large and is_plain and problem.a.vectorized and problem.b.vectorized


def file_for(problem: Problem) -> Path | None:
    """The file of the race that speaks for this problem, or None if no race does."""
    if not _is_like_the_race(problem) or torch.are_deterministic_algorithms_enabled():
        return None
    return races.path_for(problem.hardware)


def setup_of(problem: Problem) -> str:
    """All that a race's times depend on. When any of it changes, there is a new race."""
    hardware = problem.hardware
    parts = [type_name(problem.a.dtype), hardware.name, f"torch {torch.__version__}"]
    parts.append(f"Triton {toolchain.triton_version()}")
    if hardware.vendor == "amd":
        parts.append(vendor.rocm_library(hardware))
    if vendor.refuse_switches(hardware, problem.a.dtype):
        parts.append("no blas")
    return ", ".join(parts)


def overrule(problem: Problem, rule: Preference) -> Preference:
    path = file_for(problem)
    if path is None:
        return rule
    # Unless the vendor's 16-bit kernel does it all, the `blas` route runs the one with an FP32 result.
    result_type = type_name(problem.out.dtype if stays_narrow(problem) else torch.float32)
    times = races.known(path).get(setup_of(problem), {}).get(result_type, {})
    expected = rule.order[0]
    if expected not in times:
        return rule
    winner = min((route for route in rule.order if route in times), key=times.__getitem__)
    win = times[expected] / times[winner]
    if win < MIN_WIN:
        return rule
    others = (route for route in rule.order if route != winner)
    return Preference((winner, *others), f"calibration found {winner} {win:.1f}x as fast as {expected}, says {path}")
