"""`halfwide report`."""

import collections
from pathlib import Path
from typing import Annotated

import typer

from halfwide import hardware
from halfwide.bench import card_report, suites
from halfwide.bench.reports import Report, describe_environment
from halfwide.cli import output, tune
from halfwide.dispatch import tables
from halfwide.testing import outcomes


def _check_summary(results: Report) -> str:
    counts = collections.Counter(row["status"] for row in results["outcomes"])
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _tune_summary(results: Report) -> str:
    rows = results["problems"]
    return f"beat the rule on {sum(bool(row['route']) for row in rows)} of {len(rows)} problems"


def _bench_summary(results: Report) -> str:
    rows = suites.rows_of(results)
    return f"{len(rows)} timed, {sum(not row['right'] for row in rows)} wrong, {len(results['skipped'])} skipped"


_SUMMARIES = {"check": _check_summary, "tune": _tune_summary, "bench": _bench_summary}


def _lines(document: Report) -> list[str]:
    lines = [describe_environment(document), ""]
    steps = document["steps"]
    for name, summarise in _SUMMARIES.items():
        step = steps[name]
        lines.append(f"{name} {step['status']}" + (f": {summarise(step['results'])}" if step["results"] else ""))
        lines += ["  DIED in {during}: the process {how}".format(**death) for death in step["died"]]
    checked = steps["check"]["results"] or {"outcomes": []}
    failed = [row for row in outcomes.failures(checked["outcomes"]) if "how" not in row]
    return lines + [f"{row['status'].upper()} {outcomes.title(row)}" for row in failed]


def _keep_table(document: Report, source: Path, destination: Path, card: hardware.Hardware) -> None:
    if not (table := document.get("table")):
        raise ValueError(f"{source} holds no tuning table")
    tables.merge(destination, card, tables.entries_of(table, f"the table in {source}", card), document["versions"])
    output.messages.print(f"Added its tuning table to {destination}", soft_wrap=True)


def report(
    save: Annotated[Path, typer.Option(help="Where the report goes.")] = Path("halfwide-report.json"),
    load: Annotated[Path | None, typer.Option(help="Read this report, and run nothing.")] = None,
    keep_table: Annotated[bool, typer.Option("--keep-table", help="Add the report's tuning table to yours.")] = False,
    small: output.Small = False,
    as_json: output.AsJson = False,
) -> None:
    """Run check, tune and a short bench, and write one file to send us. Exits with 1 unless all three pass."""
    path = load or save
    card = hardware.from_device(hardware.default_device())
    with output.plain_errors():
        if keep_table and tables.user_path(card) is None:
            raise ValueError("HALFWIDE_TUNING is off, so there is no table for --keep-table to add to")
        own_table = tune.destination(None, card) if keep_table else None
        if not load:
            output.check_save(save)
            if save.exists():  # it may be a tuning table
                try:
                    card_report.read(save)
                except ValueError as error:
                    raise ValueError(f"{error}. It is left as it is: move it away, or give --save") from error
            card_report.write(save, small, output.progress)
        document = card_report.read(path)
        try:
            lines = _lines(document)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is corrupt: {error!r}") from error
        output.show(document, as_json, lambda document: output.console.print("\n".join(lines), soft_wrap=True))
        if not load:
            output.messages.print(f"Saved {save}. Please attach it to an issue.", soft_wrap=True)
        if own_table:
            _keep_table(document, path, own_table, card)
    if any(document["steps"][name]["status"] != card_report.PASSED for name in _SUMMARIES):
        raise typer.Exit(1)
