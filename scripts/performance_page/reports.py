"""The saved reports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "docs" / "results"
MODEL_SECTIONS = "models", "prompt", "trainers", "engine", "curves"

Reports = dict[str, dict[str, Any]]  # by the file's stem


def load(folder: Path) -> Reports:
    paths = sorted(folder.glob("*.json"), key=lambda path: path.stem)
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in paths}


def of_bench(reports: Reports) -> Reports:
    """Those that `halfwide bench` wrote."""
    return {name: report for name, report in reports.items() if "ceilings" in report}


def model_rows(reports: Reports, section: str) -> list[dict[str, Any]]:
    """Of one of MODEL_SECTIONS, from its own report or else from that of the models. Either may be missing."""
    report = reports.get(f"h100-{section}") or reports.get("h100-models", {})
    rows: list[dict[str, Any]] = (report.get(section) or {}).get("rows", [])
    return rows


def suites_of(report: dict[str, Any]) -> list[str]:
    """The arguments that `halfwide bench` was given."""
    sections = [name for name, own in report.items() if isinstance(own, dict) and own.keys() & {"rows", "parts"}]
    return [*report["suites"], *sections]


def wrong_rows(part: Any) -> Iterator[str]:
    """The rows, at any depth, that failed their check."""
    if isinstance(part, dict):
        if part.get("right") is False:
            yield str(part.get("workload") or part.get("shape"))
        part = list(part.values())
    for inner in part if isinstance(part, list) else ():
        yield from wrong_rows(inner)
