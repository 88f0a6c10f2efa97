"""The work of `halfwide tune`: finding each problem's fastest right route and tile, and saving them in a table.

The search is the same for every op. An op joins it with a `tuning.Part`, in PARTS.

It builds launchers itself and reads no options. So a forced route or backend can't skew a table, which later runs read
without that setting.
"""

import collections
import os
import statistics
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halfwide import hardware
from halfwide.bench import timing
from halfwide.bench.embedding import tuning as embedding
from halfwide.bench.gemm import tuning as gemm
from halfwide.bench.grouped import tuning as grouped
from halfwide.bench.head import tuning as head
from halfwide.bench.layers import tuning as layers
from halfwide.bench.progress import Track, is_out_of_memory, log, skip, unless_out_of_memory, untracked
from halfwide.bench.reports import Report, Row, environment
from halfwide.bench.tuning import Part
from halfwide.dispatch import tables
from halfwide.dispatch.options import Options
from halfwide.dispatch.plans import OutOfScratch
from halfwide.dispatch.routes import Op, choose
from halfwide.testing.isolation import IN_PROCESS, Died, Runner

_PARTS: list[Part[Any]] = [gemm.PART, head.PART, *grouped.PARTS, layers.PART, *embedding.PARTS]
PARTS = {part.op.name: part for part in _PARTS}
SUITES = list(dict.fromkeys(name for part in _PARTS for name in part.suites))

MIN_GAIN = 1.03  # under this, two runs disagree about the winner
_FINALISTS = 3
_MOST_LAUNCH_SHARE = 0.75  # of a time by the host's clock; above this, it may be the launch that was timed


Task = tuple[str, Any]  # an op's name, and one of its problems


class Candidate(NamedTuple):
    route: str
    config: Any

    def __str__(self) -> str:
        return f"{self.route}: {self.config}" if self.route == "triton" else self.route


class Finding(NamedTuple):
    default: Candidate  # the rule's choice
    best: Candidate
    microseconds: dict[Candidate, float]  # of those that are right; the finalists' are from more rounds
    rejected: dict[Candidate, str]  # with the reasons


class Untimeable(Exception):
    """No candidate can be shown to beat the rule's choice on the device."""


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**48


def candidates(op: Op[Any], problem: Any) -> list[Candidate]:
    """All that a table could make of the problem, after the rule's choice."""
    call, _ = choose(op, problem, Options(), tuned=False)
    allowed = [route for route in op.routes.values() if route.table_may_choose(problem)]
    routes = [op.routes[call.route]] if op.keeps_route(problem) else allowed
    willing = [route for route in routes if not (route.refuse(problem) or route.probe(problem))]
    found = [
        Candidate(route.name, config)
        for route in willing
        for config in route.alternatives(problem) or [route.configure(problem)]
    ]
    return list(dict.fromkeys([Candidate(call.route, call.config), *found]))


def _times_its_launch(call: timing.Run, spent: float, device: torch.device) -> bool:
    """On a GPU that is timed by the host's clock, a call that is quicker to run than to launch shows the latter."""
    if not timing.has_false_events(device):
        return False
    launch = statistics.median(timing.wall_microseconds(call, device, repeats=8, waits=False) for _ in range(5))
    return launch > _MOST_LAUNCH_SHARE * spent


def search(op: str, problem: Any) -> Finding:
    """Check every candidate, time those that are right, and time the best few again beside the rule's choice."""
    part = PARTS[op]
    problem = part.stand_in(problem)
    # Before allocating: Linux grants more than it has, and then kills the process that touches it.
    if (needed := part.bytes_needed(problem)) > _memory_bytes(problem.device):
        raise torch.OutOfMemoryError(f"{problem} needs {needed} bytes")
    default, *others = candidates(part.op, problem)
    trial = part.trial(problem)
    calls, rejected = {}, {}
    for candidate in (default, *others):
        try:
            launch = part.op.routes[candidate.route].build(problem, candidate.config)
            if fault := trial.fault(launch, candidate.route, candidate == default):
                rejected[candidate] = fault
            else:
                calls[candidate] = trial.timed(launch)
        except torch.AcceleratorError:
            raise  # the device is lost, and so is every later measurement
        except Exception as error:  # most often a tile that this Triton can't fit or compile
            if not (isinstance(error, OutOfScratch) or is_out_of_memory(error)):
                rejected[candidate] = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    if not (calls or rejected):
        raise torch.OutOfMemoryError(f"no candidate has the memory for {problem}")
    if not calls:
        return Finding(default, default, {}, rejected)

    first_times = timing.device_microseconds(calls, problem.device, seconds=0)
    finalists = [
        *sorted(first_times, key=first_times.__getitem__)[:_FINALISTS],
        *([default] if default in calls else []),
    ]
    times = timing.device_microseconds({candidate: calls[candidate] for candidate in finalists}, problem.device)
    # Any other candidate's time can only err on the long side, so a win over the default's true time is real.
    if default in times and _times_its_launch(calls[default], times[default], problem.device):
        raise Untimeable("this GPU's events give false times, and the call is too short for the host's clock")
    best = min(times, key=times.__getitem__)
    if default in times and times[default] < MIN_GAIN * times[best]:
        best = default
    return Finding(default, best, first_times | times, rejected)


def _check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no {kind} that can be tuned is named {unknown[0]!r}; the {kind}s are {', '.join(known)}")


def problems_of(suites: list[str] | None, small: bool, device: torch.device) -> list[Task]:
    """Those of the named suites, or of all. Without a GPU they are always small."""
    _check_names("suite", suites or (), SUITES)
    card = hardware.from_device(device)
    return [
        (op, problem)
        for suite in suites or SUITES
        for op, part in PARTS.items()
        if suite in part.suites
        for problem in part.suites[suite](small or device.type != "cuda", card, device)
    ]


def distinct(tasks: Iterable[Task], ops: Collection[str] | None = None, first: int | None = None) -> dict[str, Task]:
    """The first problem under each key of the table, by its op and key. A trace lists the most frequent first.

    Problems with nothing to tune are left out. So are those of other `ops`, and all but the `first` few of each op.
    """
    _check_names("op", ops or (), PARTS)
    found: dict[str, Task] = {}
    counts: collections.Counter[str] = collections.Counter()
    for op, problem in tasks:
        title = f"{op} {PARTS[op].op.tuning_key(problem)}"
        if title not in found and op in (ops or PARTS) and PARTS[op].can_tune(problem) and counts[op] != first:
            found[title] = op, problem
            counts[op] += 1
    return found


def _entry(finding: Finding) -> Row:
    default, best, times = finding.default, finding.best, finding.microseconds
    if best == default:
        return {"route": None}
    speedup = round(times[default] / times[best], 3) if default in times else None
    config = best.config.tunable() if best.route == "triton" else None
    return {"route": best.route, "config": config, "speedup": speedup}


def _tune_one(title: str, op: str, problem: Any, path: Path, versions: Report) -> dict[str, list[Any]]:
    """What this problem adds to each list of the report."""
    added: dict[str, list[Any]] = {"problems": [], "skipped": [], "untimed": []}
    key = PARTS[op].op.tuning_key(problem)
    try:
        with unless_out_of_memory(title, added["skipped"]):
            finding = search(op, problem)
            entry = _entry(finding)
            tables.merge(path, problem.hardware, {op: {key: entry}}, versions)
            row = {
                "op": op,
                "key": key,
                "default": str(finding.default),
                "best": str(finding.best),
                "microseconds": {str(candidate): spent for candidate, spent in finding.microseconds.items()},
                "host_clock": timing.has_false_events(problem.device),
                "rejected": {str(candidate): reason for candidate, reason in finding.rejected.items()},
            }
            added["problems"].append(row | entry)
    except Untimeable as reason:
        skip(title, str(reason), added["untimed"])
    return added


def tune(tasks: dict[str, Task], path: Path, track: Track = untracked, runner: Runner = IN_PROCESS) -> Report:
    """Add each problem's winner to the table at `path` as it is found, so that an interrupted run keeps its work.

    With a `Worker`, a problem whose process dies is listed under "died", and the next one is still tuned.
    """
    report: Report = environment() | {"table": str(path), "problems": [], "skipped": [], "untimed": [], "died": []}
    for title, task in track(tasks.items(), "Tuning"):
        try:
            for name, added in runner.call(_tune_one, title, *task, path, report["versions"]).items():
                report[name] += added
        except Died as death:
            log.warning("Tuning %s did not finish: %s", title, death)
            report["died"].append(death.record(title))
    return report
