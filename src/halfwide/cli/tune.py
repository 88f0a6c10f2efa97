"""`halfwide tune`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from halfwide import hardware, saved_trace
from halfwide.bench import search
from halfwide.bench.reports import Report, Row, describe_environment
from halfwide.cli import output
from halfwide.dispatch import tables

_Names = Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(search.SUITES)}. Default: all.")]
_Ops = Annotated[list[str] | None, typer.Option("--op", help=f"Only this op: any of {', '.join(search.PARTS)}.")]


def destination(save: Path | None, card: hardware.Hardware) -> Path:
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


def _title(row: Row) -> str:
    return f"{row['op']} {row['key']}"


def _print(report: Report) -> None:
    rows = report["problems"]
    changed = [row for row in rows if row.get("route")]
    output.console.print(describe_environment(report) + "\n")
    if changed:
        with output.table("Faster than the rule", "problem", "the rule", "now", "speed") as add_row:
            for row in changed:
                add_row(_title(row), row["default"], row["best"], f"{row['speedup'] or float('nan'):.2f}x")
    for row in rows:
        for candidate, reason in row["rejected"].items():
            output.console.print(f"Rejected for {_title(row)}: {candidate}: {reason}")
    for death in report["died"]:
        output.console.print("DIED on {during}: the process {how}".format(**death))
    left_out = {"skipped": "did not fit in memory", "untimed": "were too short to time", "died": "ended their process"}
    skipped = "".join(f"; {len(report[name])} {words}" for name, words in left_out.items() if report[name])
    output.console.print(f"Beat the rule on {len(changed)} of {len(rows)} problems{skipped}.")


def tune(
    suites: _Names = None,
    trace: Annotated[list[Path] | None, typer.Option(help="Tune the shapes in a file from hw.save_trace.")] = None,
    save: Annotated[Path | None, typer.Option(help="The table to add to. Default: the one that runs read.")] = None,
    ops: _Ops = None,
    first: Annotated[int | None, typer.Option(min=1, help="Only the first so many problems of each op.")] = None,
    small: output.Small = False,
    isolate: output.Isolate = None,
    as_json: output.AsJson = False,
) -> None:
    """Measure routes and tiles on this device, and save the fastest right ones for later runs.

    Exits with 1 if a problem ended its process.
    """
    device = hardware.default_device()
    card = hardware.from_device(device)
    with output.plain_errors():
        problems = [problem for path in trace or () for problem in saved_trace.load_problems(path, device)]
        if suites or not trace:
            problems += search.problems_of(suites, small, device)
        if not (by_key := search.distinct(problems, ops, first)):
            raise ValueError(f"there is no problem{' of ' + ' or '.join(ops) if ops else ''} to tune in what was given")
        path = destination(save, card)
        with output.runner(isolate) as runner:
            report = search.tune(by_key, path, output.progress, runner)
    output.show(report, as_json, _print)
    if report["problems"]:
        in_use = path == tables.user_path(card)
        output.messages.print(f"Saved {path}" + ("" if in_use else f". To use it, set HALFWIDE_TUNING={path}"))
    if report["died"]:
        raise typer.Exit(1)
