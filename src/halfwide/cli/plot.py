"""The benchmark's plot: speed against the peer, one panel for each suite."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from halfwide.cli.output import describe_environment


def _draw(axes: Any, suite: dict[str, Any]) -> None:
    by_weight = defaultdict(list)
    for row in suite["rows"]:
        tokens, n, k = row["shape"]
        by_weight[f"{n} x {k}"].append((tokens, row["speedup"]))
    if len(by_weight) < len(suite["rows"]):
        for label, points in by_weight.items():
            axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set_xlabel("tokens")
        axes.legend(fontsize=8, frameon=False)
    else:
        labels = [" x\n".join(map(str, row["shape"])) for row in suite["rows"]]
        axes.bar_label(axes.bar(labels, [row["speedup"] for row in suite["rows"]]), fmt="%.2f", fontsize=8)
        axes.tick_params("x", labelsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_title(suite["title"])
    axes.set_ylabel(f"speed relative to {suite['rows'][0]['peer']}")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_bags(axes: Any, bags: dict[str, Any]) -> None:
    races = [row["step"] for row in bags["rows"]]
    series = {
        "FBGEMM": [race["peer_microseconds"] for race in races],
        "halfwide": [race["microseconds"]["halfwide"] for race in races],
        "memory floor": [race["floor_microseconds"] for race in races],
    }
    for number, (label, times) in enumerate(series.items()):
        if None not in times:
            places = [index + (number - 1) * 0.27 for index in range(len(races))]
            bars = axes.bar(places, [spent / 1000 for spent in times], 0.27, label=label, color=f"C{(7, 0, 2)[number]}")
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(races)), [row["workload"].replace(" ", "\n", 1) for row in bags["rows"]], fontsize=8)
    axes.set_title("Embedding bags, a training step")
    axes.set_ylabel("ms")
    axes.legend(fontsize=8, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def save(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels: list[tuple[Callable[[Any, Any], None], Any]] = [(_draw, suite) for suite in report["suites"].values()]
    panels += [(_draw_bags, report["bags"])] if report.get("bags") else []
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(8, 4.6 * columns), 3.8 * rows), layout="constrained")
    for index, (draw, section) in enumerate(panels, 1):
        draw(figure.add_subplot(rows, columns, index), section)
    figure.suptitle(describe_environment(report), fontsize=10)
    figure.savefig(path, dpi=110)
