"""`halfwide check`: every route on this device, against float64."""

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import halfwide as hw
from halfwide import hardware
from halfwide.cli import output
from halfwide.dispatch.options import ROUTES_OF_OP
from halfwide.embedding.routes import FORWARD
from halfwide.gemm.routes import MM
from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.gemm import cases as product_cases
from halfwide.testing.grouped import cases as expert_cases
from halfwide.testing.head import cases as logprob_cases
from halfwide.testing.judging import Verdict


def _work(device: torch.device) -> Iterator[tuple[str, str, str, Callable[[], Verdict]]]:
    """Each op, route and case, with the function that runs it. One case of "embedding" runs all the embedding ops."""

    def cases_of(family: Any) -> tuple[Any, ...]:
        return *family.CASES, *(family.GPU_CASES if device.type == "cuda" else ())

    for op, routes, family in (
        (MM.name, MM.routes, product_cases),
        (logprob_cases.OP, ROUTES_OF_OP[logprob_cases.OP], logprob_cases),
        (bag_cases.FAMILY, FORWARD.routes, bag_cases),
    ):
        for route, case in itertools.product(routes, cases_of(family)):
            yield op, route, str(case), functools.partial(family.verify, case, device)
    for op in expert_cases.OPS:
        own = [case for case in cases_of(expert_cases) if case.op_name == op]
        for route, case in itertools.product(ROUTES_OF_OP[op], own):
            yield op, route, str(case), functools.partial(expert_cases.verify_on, route, case, device)


def _outcome(op: str, route: str, case: str, judge: Callable[[], Verdict]) -> dict[str, Any]:
    """One case's status: right, wrong, crashed, refused by the route, or skipped for want of memory."""
    row = {"op": op, "route": route, "case": case, "config": None, "error": None, "detail": None}
    try:
        with hw.options(route=route, strict=True):
            verdict = judge()
    except hw.RouteError as refusal:
        return row | {"status": "refused", "detail": refusal.reason}
    except torch.OutOfMemoryError:
        return row | {"status": "skipped", "detail": "not enough device memory"}
    except Exception:  # a crash is a finding, and the report is where it belongs
        return row | {"status": "crashed", "detail": traceback.format_exc(limit=-3)}
    return row | {
        "status": "wrong" if verdict.fault else "right",
        "config": " / ".join(dict.fromkeys(str(call.config) for call in verdict.calls if call.config)) or None,
        "error": None if verdict.fault else verdict.error,
        "detail": verdict.fault,
    }


def _summary(outcomes: list[dict[str, Any]]) -> list[list[str]]:
    rows = []
    for (op, route), group in itertools.groupby(outcomes, lambda row: (row["op"], row["route"])):
        own = list(group)
        statuses = [row["status"] for row in own]
        worst = max((row["error"] for row in own if row["status"] == "right"), default=None)
        counts = (str(statuses.count(status)) for status in ("right", "wrong", "crashed", "refused", "skipped"))
        rows.append([op, route, *counts, "" if worst is None else f"{worst:.0%}"])
    return rows


_COLUMNS = ("op", "route", "right", "wrong", "crashed", "refused", "skipped", "worst error, of its bound")


def _failures(outcomes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in outcomes if row["status"] in ("wrong", "crashed")]


def _title(row: dict[str, Any]) -> str:
    return f"{row['op']} on {row['route']}, {row['case']}"


def _not_run(outcomes: list[dict[str, Any]]) -> list[str]:
    rows = [row for row in outcomes if row["status"] in ("refused", "skipped")]
    return list(dict.fromkeys(f"{row['op']} on {row['route']} {row['status']}: {row['detail']}" for row in rows))


def _markdown(report: dict[str, Any]) -> str:
    outcomes = report["outcomes"]
    lines = [f"# halfwide check: {'passed' if report['passed'] else 'FAILED'}", "", output.describe_environment(report)]
    lines += ["", "```", *(f"{name}: {value}" for name, value in (report["hardware"] | report["environment"]).items())]
    lines += ["```", "", *(f"| {' | '.join(row)} |" for row in (_COLUMNS, ["-"] * len(_COLUMNS), *_summary(outcomes)))]
    lines += ["", *(f"- {line}" for line in _not_run(outcomes))]
    for row in _failures(outcomes):
        lines += ["", f"## {row['status']}: {_title(row)}", "", f"Config: {row['config']}"]
        lines += ["", "```", row["detail"].strip(), "```"]
    return "\n".join(lines) + "\n"


def check(
    report_path: Annotated[Path, typer.Option("--report", help="Where the report goes.")] = Path("halfwide-check.md"),
    as_json: output.AsJson = False,
) -> None:
    """Run every route on this device against float64. Exits with 1 if a result is wrong or a kernel crashes."""
    with output.plain_errors():
        if report_path.is_dir() or not os.access(report_path.parent, os.W_OK):
            raise ValueError(f"--report needs a file in a folder that can be written, got {report_path}")
    device, report = hardware.default_device(), output.environment()
    outcomes = [_outcome(*job) for job in output.progress(list(_work(device)), "Checking")]
    report |= {"passed": not _failures(outcomes), "outcomes": outcomes}
    report_path.write_text(_markdown(report), encoding="utf-8")

    if as_json:
        output.print_json(report)
    else:
        output.console.print(output.describe_environment(report) + "\n")
        output.print_table("Every route against float64", _COLUMNS, _summary(outcomes))
        for line in _not_run(outcomes):
            output.console.print(line)
        for row in _failures(outcomes):
            output.console.print(f"{row['status'].upper()} {_title(row)}: {row['detail'].strip()}")
    output.messages.print(f"{'Passed' if report['passed'] else 'FAILED'}. The report is in {report_path}")
    if not report["passed"]:
        raise typer.Exit(1)
