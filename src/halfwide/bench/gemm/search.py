"""The work of `halfwide tune`: finding each problem's fastest right route and tile, and saving them in a table.

The search builds launchers itself and reads no options. So a forced route or backend can't skew a table, which later
runs read without that setting.
"""

import functools
import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import hardware
from halfwide.bench import timing
from halfwide.bench.gemm import workloads
from halfwide.bench.progress import Track, log, skip, unless_out_of_memory, untracked
from halfwide.bench.reports import Report, Row, environment
from halfwide.dispatch import tables
from halfwide.dispatch.options import Options
from halfwide.dispatch.plans import OutOfScratch
from halfwide.dispatch.routes import choose
from halfwide.gemm.problem import Problem
from halfwide.gemm.routes import MM
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case, Operands
from halfwide.testing.isolation import IN_PROCESS, Died, Runner
from halfwide.testing.judging import relative_error
from halfwide.tiling.operands import Matrix

MIN_GAIN = 1.03  # under this, two runs disagree about the winner
_FINALISTS = 3
_MOST_LAUNCH_SHARE = 0.75  # of a time by the host's clock; above this, it may be the launch that was timed


class Candidate(NamedTuple):
    route: str
    config: Any

    def __str__(self) -> str:
        return f"{self.route}: {self.config}" if self.route == "triton" else self.route


class Finding(NamedTuple):
    default: Candidate  # the rule's choice
    best: Candidate
    microseconds: dict[Candidate, float]  # of the finalists
    rejected: dict[Candidate, str]  # with the reasons


class Untimeable(Exception):
    """No candidate can be shown to beat the rule's choice on the device."""


def _random(matrix: Matrix, deviation: float, device: torch.device) -> Tensor:
    """Scratch values in a matrix's exact layout."""
    offset = 0 if matrix.aligned else 1
    storage = cases.randomise(torch.empty(offset + matrix.span, dtype=matrix.dtype, device=device), deviation)
    return storage.as_strided((matrix.rows, matrix.columns), (matrix.row_stride, matrix.column_stride), offset)


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**48


def _check_fits(problem: Problem) -> None:
    """Before allocating: Linux grants more than it has, and then kills the process that touches it."""
    matrices = problem.a, problem.b, problem.out
    operands = sum(max(matrix.span, matrix.rows * matrix.columns) * matrix.dtype.itemsize for matrix in matrices)
    # The checked rows in float64: those of `a`, and four copies of the result's while they are compared.
    reference = 8 * min(problem.m, cases.CHECKED_ROWS) * (problem.k + 4 * problem.n)
    if operands + reference > _memory_bytes(problem.device):
        raise torch.OutOfMemoryError(f"{problem} needs {operands + reference} bytes")


class _Trial:
    """One problem's scratch operands, and the float64 answer for a spread of its rows."""

    def __init__(self, problem: Problem) -> None:
        device = problem.device
        self.problem = problem
        case = Case(problem.m, problem.n, problem.k, out_dtype=problem.out.dtype, precise=problem.precise)
        self.case = replace(case, beta=float(problem.accumulate), softcap=30.0 if problem.capped else None)
        bias = None if problem.bias_dtype is None else torch.randn(problem.n, dtype=problem.bias_dtype, device=device)
        a = _random(problem.a, 1, device)
        b = _random(problem.b, problem.k**-0.5, device)
        self.out = _random(problem.out, 1, device)
        self.operands = Operands(a, b, bias, self.out)
        self.rows = cases.spread_rows(problem.m, device)
        self.exact = cases.exact(self.case, Operands(a[self.rows], b, bias, torch.ones_like(self.out[self.rows])))

    def call(self, candidate: Candidate) -> Callable[[], Tensor]:
        launch = MM.routes[candidate.route].build(self.problem, candidate.config)
        return functools.partial(launch, *self.operands, cases.request(self.case))

    def result(self, call: Callable[[], Tensor]) -> Tensor:
        """The checked rows of a fresh result. They are NaN if any other row was left unwritten."""
        self.out.fill_(1.0 if self.problem.accumulate else torch.nan)
        return call()[self.rows].masked_fill(self.out.amax().isnan(), torch.nan)


def _candidates(problem: Problem, default: Candidate) -> list[Candidate]:
    # Routes differ in their bits, so a batch-invariant problem keeps one route at every batch size.
    routes = [MM.routes[default.route]] if MM.keeps_route(problem) else MM.routes.values()
    willing = [route for route in routes if not (route.refuse(problem) or route.probe(problem))]
    found = [
        Candidate(route.name, config)
        for route in willing
        for config in route.alternatives(problem) or [route.configure(problem)]
    ]
    return list(dict.fromkeys([default, *found]))


def _times_its_launch(call: timing.Run, spent: float, device: torch.device) -> bool:
    """On a GPU that is timed by the host's clock, a call that is quicker to run than to launch shows the latter."""
    if not timing.has_false_events(device):
        return False
    launch = statistics.median(timing.wall_microseconds(call, device, repeats=8, waits=False) for _ in range(5))
    return launch > _MOST_LAUNCH_SHARE * spent


def search(problem: Problem) -> Finding:
    """Check every candidate, time those that are right, and time the best few again beside the rule's choice."""
    _check_fits(problem)
    call, _ = choose(MM, problem, Options(), tuned=False)
    default = Candidate(call.route, call.config)
    trial = _Trial(problem)
    calls, rejected, default_bits = {}, {}, None
    for candidate in _candidates(problem, default):
        try:
            launch = trial.call(candidate)
            result = trial.result(launch)
        except (OutOfScratch, torch.OutOfMemoryError):
            continue
        except torch.AcceleratorError:
            raise  # the device is lost, and so is every later measurement
        except Exception as error:  # most often a tile that this Triton can't fit or compile
            rejected[candidate] = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
            continue
        default_bits = result if candidate == default else default_bits
        if not (error_size := relative_error(result, trial.exact)) <= cases.tolerance(trial.case, candidate.route):
            rejected[candidate] = f"wrong result: relative error {error_size:.1e}"
        elif problem.batch_invariant and (default_bits is None or not torch.equal(result, default_bits)):
            rejected[candidate] = "its bits differ from the default tile's, which would break batch_invariant"
        else:
            calls[candidate] = launch
    if not calls:
        return Finding(default, default, {}, rejected)

    times = timing.device_microseconds(calls, problem.device, seconds=0)
    finalists = [*sorted(times, key=times.__getitem__)[:_FINALISTS], *([default] if default in calls else [])]
    times = timing.device_microseconds({candidate: calls[candidate] for candidate in finalists}, problem.device)
    # Any other candidate's time can only err on the long side, so a win over the default's true time is real.
    if default in times and _times_its_launch(calls[default], times[default], problem.device):
        raise Untimeable("this GPU's events give false times, and the call is too short for the host's clock")
    best = min(times, key=times.__getitem__)
    if default in times and times[default] < MIN_GAIN * times[best]:
        best = default
    return Finding(default, best, times, rejected)


def problems_of(suites: list[str] | None, small: bool, device: torch.device) -> list[Problem]:
    """Those of the named suites, or of all."""
    card = hardware.from_device(device)
    chosen = workloads.select(suites, small, device).values()
    return [cases.problem(case, card, device) for suite in chosen for case in suite.cases]


def distinct(problems: list[Problem]) -> dict[str, Problem]:
    """The first problem under each key of the table, empty ones aside. A trace lists the most frequent first."""
    found: dict[str, Problem] = {}
    for problem in problems:
        if problem.m and problem.n and problem.k:
            found.setdefault(MM.tuning_key(problem), problem)
    return found


def _entry(finding: Finding) -> Row:
    default, best, times = finding.default, finding.best, finding.microseconds
    if best == default:
        return {"route": None}
    speedup = round(times[default] / times[best], 3) if default in times else None
    config = best.config.tunable() if best.route == "triton" else None
    return {"route": best.route, "config": config, "speedup": speedup}


def _tune_one(key: str, problem: Problem, path: Path, versions: Report) -> dict[str, list[Any]]:
    """What this problem adds to each list of the report."""
    added: dict[str, list[Any]] = {"problems": [], "skipped": [], "untimed": []}
    try:
        with unless_out_of_memory(key, added["skipped"]):
            finding = search(problem)
            entry = _entry(finding)
            tables.merge(path, problem.hardware, {MM.name: {key: entry}}, versions)
            row = {
                "key": key,
                "default": str(finding.default),
                "best": str(finding.best),
                "microseconds": {str(candidate): spent for candidate, spent in finding.microseconds.items()},
                "host_clock": timing.has_false_events(problem.device),
                "rejected": {str(candidate): reason for candidate, reason in finding.rejected.items()},
            }
            added["problems"].append(row | entry)
    except Untimeable as reason:
        skip(key, str(reason), added["untimed"])
    return added


def tune(problems: dict[str, Problem], path: Path, track: Track = untracked, runner: Runner = IN_PROCESS) -> Report:
    """Add each problem's winner to the table at `path` as it is found, so that an interrupted run keeps its work.

    With a `Worker`, a problem whose process dies is listed under "died", and the next one is still tuned.
    """
    report: Report = environment() | {"table": str(path), "problems": [], "skipped": [], "untimed": [], "died": []}
    for key, problem in track(problems.items(), "Tuning"):
        try:
            for name, added in runner.call(_tune_one, key, problem, path, report["versions"]).items():
                report[name] += added
        except Died as death:
            log.warning("Tuning %s did not finish: %s", key, death)
            report["died"].append(death.record(key))
    return report
