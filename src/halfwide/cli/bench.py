"""`halfwide bench`."""

import importlib.util
import json
import os
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from halfwide import hardware
from halfwide.bench import meters, plot
from halfwide.bench.embedding import cache_measure
from halfwide.bench.embedding import measure as bag_measure
from halfwide.bench.gemm import measure, peers, workloads
from halfwide.bench.grouped import measure as expert_measure
from halfwide.bench.head import measure as logprob_measure
from halfwide.bench.models import curves, prompt
from halfwide.bench.models import measure as model_measure
from halfwide.bench.shapes import measure as shape_measure
from halfwide.cli import output

REPORT_VERSION = 1
_SECTIONS: dict[str, Any] = {
    # First, because these count the host's time, and a profiler that has once been started slows every launch.
    "models": model_measure,
    "prompt": prompt,
    "curves": curves,
    "logprobs": logprob_measure,
    "experts": expert_measure,
    "bags": bag_measure,
    "cache": cache_measure,
    "shapes": shape_measure,
}
_Names = Annotated[
    list[str] | None, typer.Argument(help=f"Any of {', '.join([*workloads.SUITES, *_SECTIONS])}. Default: all.")
]


def _rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    tables = [*report["suites"].values(), *(report[name] for name in _SECTIONS if name != "experts")]
    tables += report["experts"]["parts"].values() if report["experts"] else []
    return [row for table in tables if table for row in table["rows"]]


def _run(names: list[str] | None, small: bool) -> dict[str, Any]:
    device = hardware.default_device()
    products = [name for name in names or workloads.SUITES if name not in _SECTIONS]
    chosen = workloads.select(products, small, device, also=list(_SECTIONS)) if products else {}
    limits = meters.ceilings(device, small or device.type != "cuda")
    suites: dict[str, Any] = {}
    skipped: list[str] = []
    for name, suite in chosen.items():
        rows = []
        for case in output.progress(suite.cases, suite.title):
            with output.unless_out_of_memory(str(case), skipped):
                rows.append(measure.measure(case, suite, device, limits))
        if speedups := [row["speedup"] for row in rows]:
            summary = {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups)}
            suites[name] = {"title": suite.title, **summary, "rows": rows}
    host = measure.host_times(device) if suites else []
    sections = {
        name: _SECTIONS[name].run(device, small, limits, skipped) if not names or name in names else None
        for name in _SECTIONS
    }
    results = {"ceilings": limits, "suites": suites, "skipped": skipped, "host": host, **sections}
    if not _rows(results):
        raise ValueError("everything was skipped; where the device's memory is short, try --small")
    return {"version": REPORT_VERSION} | output.environment() | results


def _print(report: dict[str, Any]) -> None:
    limits = report["ceilings"]
    output.console.print(output.describe_environment(report))
    output.console.print(f"Ceilings: {limits['read_gb_per_s']:.0f} GB/s read, {limits['tflops']:.3g} TFLOP/s\n")
    for suite in report["suites"].values():
        peer = suite["rows"][0]["peer"]
        timed = [name for name in ("halfwide", peers.VENDOR, peers.CAST) if name in suite["rows"][0]["microseconds"]]
        output.print_table(
            f"{suite['title']}: {suite['geomean']:.2f}x the speed of {peer}, and {suite['worst']:.2f}x at worst",
            ["tokens x out x in", "route", *timed, "floor", "speed", "error"],
            [
                (
                    "x".join(map(str, row["shape"])),
                    row["route"],
                    *(output.microseconds(row["microseconds"][name]) for name in timed),
                    output.microseconds(row["floor_microseconds"]),
                    f"{row['speedup']:.2f}x",
                    f"{row['error']:.1e}" if row["right"] else "WRONG",
                )
                for row in suite["rows"]
            ],
        )
    for name, section in _SECTIONS.items():
        if report[name]:
            section.print_report(report[name])
    if report["host"]:
        output.print_table(
            "Host time a call",
            ["call", "route", "halfwide", "torch.mm", "ratio"],
            [
                (
                    row["call"],
                    row["route"],
                    *map(output.microseconds, row["microseconds"].values()),
                    f"{row['ratio']:.2f}x",
                )
                for row in report["host"]
            ],
        )


def bench(
    suites: _Names = None,
    save: Annotated[Path, typer.Option(help="The JSON report; the plot goes beside it.")] = Path("halfwide-bench.json"),
    small: workloads.Small = False,
    as_json: output.AsJson = False,
) -> None:
    """Time halfwide, its peers and the device's ceilings in one run. Exits with 1 if a result is wrong."""
    with output.plain_errors():
        if save.suffix != ".json" or save.is_dir() or not os.access(save.parent, os.W_OK):
            raise ValueError(f"--save needs a .json file in a folder that can be written, got {save}")
        report = _run(suites, small)
        save.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    if as_json:
        output.print_json(report)
    else:
        _print(report)
    if importlib.util.find_spec("matplotlib"):
        plot.save(report, save.with_suffix(".png"))
        output.messages.print(f"Saved {save} and {save.with_suffix('.png')}")
    else:
        output.messages.print(f"Saved {save}. The plot needs matplotlib: pip install matplotlib")
    if not all(row["right"] for row in _rows(report)):
        raise typer.Exit(1)
