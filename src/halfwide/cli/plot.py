"""The benchmark's plot: speed against the peer, one panel for each suite."""

from collections import defaultdict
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


def save(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    suites = list(report["suites"].values())
    columns = min(len(suites), 3)
    rows = -(-len(suites) // columns)
    figure = Figure(figsize=(max(8, 4.6 * columns), 3.8 * rows), layout="constrained")
    for index, suite in enumerate(suites, 1):
        _draw(figure.add_subplot(rows, columns, index), suite)
    figure.suptitle(describe_environment(report), fontsize=10)
    figure.savefig(path, dpi=110)
