"""`halfwide check`: every route on this device, against float64."""

import itertools
import os
from pathlib import Path
from typing import Annotated

import typer

from halfwide import hardware
from halfwide.bench.reports import Report, Row, describe_environment, environment
from halfwide.cli import output
from halfwide.testing.outcomes import checks, failures, run, title

_STATUSES = "right", "wrong", "crashed", "refused", "skipped"
_COLUMNS = "op", "route", *_STATUSES, "worst error, of its bound"


def _summary(outcomes: list[Row]) -> list[list[str]]:
    rows = []
    for (op, route), group in itertools.groupby(outcomes, lambda row: (row["op"], row["route"])):
        own = list(group)
        counts = [str(sum(row["status"] == status for row in own)) for status in _STATUSES]
        worst = max((row["error"] for row in own if row["status"] == "right"), default=None)
        rows.append([op, route, *counts, "" if worst is None else f"{worst:.0%}"])
    return rows


def _not_run(outcomes: list[Row]) -> list[str]:
    rows = [row for row in outcomes if row["status"] in ("refused", "skipped")]
    return list(dict.fromkeys(f"{row['op']} on {row['route']} {row['status']}: {row['detail']}" for row in rows))


def _markdown(report: Report) -> str:
    outcomes = report["outcomes"]
    lines = [f"# halfwide check: {'passed' if report['passed'] else 'FAILED'}", "", describe_environment(report)]
    lines += ["", "```", *(f"{name}: {value}" for name, value in (report["hardware"] | report["environment"]).items())]
    lines += ["```", "", *(f"| {' | '.join(row)} |" for row in (_COLUMNS, ["-"] * len(_COLUMNS), *_summary(outcomes)))]
    lines += ["", *(f"- {line}" for line in _not_run(outcomes))]
    for row in failures(outcomes):
        lines += ["", f"## {row['status']}: {title(row)}", "", f"Config: {row['config']}"]
        lines += ["", "```", row["detail"].strip(), "```"]
    return "\n".join(lines) + "\n"


def _print(report: Report) -> None:
    output.console.print(describe_environment(report) + "\n")
    with output.table("Every route against float64", *_COLUMNS) as add_row:
        for cells in _summary(report["outcomes"]):
            add_row(*cells)
    for line in _not_run(report["outcomes"]):
        output.console.print(line)
    for row in failures(report["outcomes"]):
        output.console.print(f"{row['status'].upper()} {title(row)}: {row['detail'].strip()}")


def check(
    report_path: Annotated[Path, typer.Option("--report", help="Where the report goes.")] = Path("halfwide-check.md"),
    isolate: output.Isolate = None,
    as_json: output.AsJson = False,
) -> None:
    """Run every route on this device against float64. Exits with 1 if a result is wrong or a kernel crashes."""
    with output.plain_errors():
        if report_path.is_dir() or not os.access(report_path.parent, os.W_OK):
            raise ValueError(f"--report needs a file in a folder that can be written, got {report_path}")
    report = environment()
    with output.runner(isolate) as runner:
        outcomes = list(run(output.progress(list(checks(hardware.default_device())), "Checking"), runner))
    report |= {"passed": not failures(outcomes), "outcomes": outcomes}
    report_path.write_text(_markdown(report), encoding="utf-8")
    output.show(report, as_json, _print)
    output.messages.print(f"{'Passed' if report['passed'] else 'FAILED'}. The report is in {report_path}")
    if not report["passed"]:
        raise typer.Exit(1)
