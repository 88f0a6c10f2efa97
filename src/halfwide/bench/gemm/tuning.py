"""Tuning `mm`: the problems of the GEMM suites, and a trial against float64."""

import functools
from dataclasses import replace

import torch

from halfwide.bench.gemm import workloads
from halfwide.bench.timing import Run
from halfwide.bench.tuning import Launch, Part, error_fault, matrix_bytes, random_matrix
from halfwide.gemm.problem import Problem
from halfwide.gemm.routes import MM
from halfwide.hardware import Hardware
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case, Operands


class _Trial:
    """The float64 answer is for a spread of the rows."""

    def __init__(self, problem: Problem) -> None:
        device = problem.device
        self.problem = problem
        case = Case(problem.m, problem.n, problem.k, out_dtype=problem.out.dtype, precise=problem.precise)
        self.case = replace(case, beta=float(problem.accumulate), softcap=30.0 if problem.capped else None)
        bias = None if problem.bias_dtype is None else torch.randn(problem.n, dtype=problem.bias_dtype, device=device)
        (a,) = random_matrix(problem.a, 1, device)
        (b,) = random_matrix(problem.b, problem.k**-0.5, device)
        (self.out,) = random_matrix(problem.out, 1, device)
        self.operands = Operands(a, b, bias, self.out)
        self.rows = cases.spread_rows(problem.m, device)
        self.exact = cases.exact(self.case, Operands(a[self.rows], b, bias, torch.ones_like(self.out[self.rows])))
        self.default_bits: torch.Tensor | None = None

    def timed(self, launch: Launch) -> Run:
        return functools.partial(launch, *self.operands, cases.request(self.case))

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        self.out.fill_(1.0 if self.problem.accumulate else torch.nan)
        self.timed(launch)()
        result = self.out[self.rows].masked_fill(self.out.amax().isnan(), torch.nan)  # if any row is left unwritten
        if is_default:
            self.default_bits = result
        if fault := error_fault("result", result, self.exact, cases.tolerance(self.case, route)):
            return fault
        if self.problem.batch_invariant and (self.default_bits is None or not torch.equal(result, self.default_bits)):
            return "its bits differ from the default tile's, which would break batch_invariant"
        return None


def _bytes_needed(problem: Problem) -> int:
    # The checked rows in float64: those of `a`, and four copies of the result's while they are compared.
    reference = 8 * min(problem.m, cases.CHECKED_ROWS) * (problem.k + 4 * problem.n)
    return reference + sum(map(matrix_bytes, (problem.a, problem.b, problem.out)))


def _problems(suite: workloads.Suite, small: bool, card: Hardware, device: torch.device) -> list[Problem]:
    return [cases.problem(case, card, device) for case in (workloads.shrunk(suite) if small else suite).cases]


PART = Part(
    op=MM,
    suites={name: functools.partial(_problems, suite) for name, suite in workloads.SUITES.items()},
    can_tune=lambda problem: bool(problem.m and problem.n and problem.k),
    bytes_needed=_bytes_needed,
    trial=_Trial,
)
