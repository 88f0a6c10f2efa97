"""`halfwide tune`."""

import os
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from halfwide import hardware, saved_trace
from halfwide.bench.gemm import search, workloads
from halfwide.cli import output
from halfwide.dispatch import tables
from halfwide.gemm.problem import Problem
from halfwide.gemm.routes import MM
from halfwide.testing.gemm import cases


def _workload_problems(names: list[str] | None, small: bool, device: torch.device) -> list[Problem]:
    chosen = [case for suite in workloads.select(names, small, device).values() for case in suite.cases]
    return [cases.problem(case, hardware.from_device(device), device) for case in chosen]


def _distinct(problems: list[Problem]) -> dict[str, Problem]:
    """The first problem under each key. A trace lists the most frequent first."""
    found: dict[str, Problem] = {}
    for problem in problems:
        if problem.m and problem.n and problem.k:
            found.setdefault(MM.tuning_key(problem), problem)
    return found


def _destination(save: Path | None, card: hardware.Hardware) -> Path:
    """Find out now, not after minutes of measuring, whether the table can be saved."""
    path = save or tables.user_path(card)
    if path is None:
        raise ValueError("HALFWIDE_TUNING is off, so a table would not be used; unset it, or give --save")
    if path.suffix.lower() != ".json":
        raise ValueError(f"--save needs a .json file, got {path}")
    if path.exists():
        try:
            tables.read(path, card)
        except ValueError as error:
            raise ValueError(f"{error}. It is left as it is: move it away, or give --save") from error
    if not os.access(next(folder for folder in path.resolve().parents if folder.exists()), os.W_OK):
        raise ValueError(f"{path} can't be written")
    return path


def _entry(finding: search.Finding) -> dict[str, Any]:
    best, times = finding.best, finding.microseconds
    if best == finding.default:
        return {"route": None}
    speedup = round(times[finding.default] / times[best], 3) if finding.default in times else None
    return {
        "route": best.route,
        "config": best.config.tunable() if best.route == "triton" else None,
        "speedup": speedup,
    }


def _print(report: dict[str, Any]) -> None:
    rows = report["problems"]
    changed = [row for row in rows if row.get("route")]
    output.console.print(output.describe_environment(report) + "\n")
    if changed:
        output.print_table(
            "Faster than the rule",
            ["problem", "the rule", "now", "speed"],
            [(row["key"], row["default"], row["best"], f"{row['speedup'] or float('nan'):.2f}x") for row in changed],
        )
    for row in rows:
        for candidate, reason in row["rejected"].items():
            output.console.print(f"Rejected for {row['key']}: {candidate}: {reason}")
    skipped = f"; {len(report['skipped'])} did not fit in memory" if report["skipped"] else ""
    output.console.print(f"Beat the rule on {len(changed)} of {len(rows)} problems{skipped}.")


def tune(
    suites: workloads.SuiteNames = None,
    trace: Annotated[list[Path] | None, typer.Option(help="Tune the shapes in a file from hw.save_trace.")] = None,
    save: Annotated[Path | None, typer.Option(help="The table to add to. Default: the one that runs read.")] = None,
    small: workloads.Small = False,
    as_json: output.AsJson = False,
) -> None:
    """Measure routes and tiles on this device, and save the fastest right ones for later runs."""
    device = hardware.default_device()
    card, report = hardware.from_device(device), output.environment()
    with output.plain_errors():
        problems = [problem for path in trace or () for problem in saved_trace.load_problems(path, device)]
        if suites or not trace:
            problems += _workload_problems(suites, small, device)
        work = list(_distinct(problems).items())
        if not work:
            raise ValueError("the trace holds no product to tune")
        path = _destination(save, card)

    rows: list[dict[str, Any]] = []
    skipped: list[str] = []
    for key, problem in output.progress(work, "Tuning"):
        finding = None
        with output.unless_out_of_memory(key, skipped):
            finding = search.search(problem)
        if finding is None:
            continue
        entry = _entry(finding)
        with output.plain_errors():  # saved one by one, so that an interrupted run keeps what it found
            tables.merge(path, card, {MM.name: {key: entry}}, report["versions"])
        rejected = {str(candidate): reason for candidate, reason in finding.rejected.items()}
        rows.append(
            {"key": key, "default": str(finding.default), "best": str(finding.best), "rejected": rejected} | entry
        )

    report |= {"table": str(path), "problems": rows, "skipped": skipped}
    if as_json:
        output.print_json(report)
    else:
        _print(report)
    if rows:
        in_use = path == tables.user_path(card)
        output.messages.print(f"Saved {path}" + ("" if in_use else f". To use it, set HALFWIDE_TUNING={path}"))
