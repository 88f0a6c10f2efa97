"""The benchmark's plot: speed against the peer, one panel for each suite."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from halfwide.bench.reports import OURS, Report, Row, describe_environment, mebibytes, microseconds
from halfwide.dispatch.launcher import ceil_div

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 110


def _draw_gemms(axes: Any, suite: Report) -> None:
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


def _draw_times(axes: Any, title: str, rows: list[Row], series: dict[str, list[Any]]) -> None:
    """Bars for each workload. The last two series are ours and the floor."""
    width, colors = 0.81 / len(series), [*["C7", "C1", "C4"][: len(series) - 2], "C0", "C2"]
    for number, (label, times) in enumerate(series.items()):
        if None not in times:
            places = [index + (number - (len(series) - 1) / 2) * width for index in range(len(rows))]
            bars = axes.bar(places, [spent / 1000 for spent in times], width, label=label, color=colors[number])
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(rows)), [row["workload"].replace(" ", "\n", 1) for row in rows], fontsize=8)
    axes.set_title(title)
    axes.set_ylabel("ms")
    axes.legend(fontsize=8, frameon=False)


def _draw_bags(title: str, floor: str, axes: Any, bags: Report) -> None:
    steps = [row["step"] for row in bags["rows"]]
    series = {
        "FBGEMM": [step["peer_microseconds"] for step in steps],
        OURS: [step["microseconds"][OURS] for step in steps],
        floor: [step["floor_microseconds"] for step in steps],
    }
    _draw_times(axes, title, bags["rows"], series)


def _draw_experts(axes: Any, part: Report) -> None:
    rows = part["rows"]
    series = {name: [row["microseconds"].get(name) for row in rows] for name in [*part["against"], OURS]}
    _draw_times(axes, part["title"], rows, series | {"floor": [row["floor_microseconds"] for row in rows]})


def _draw_over(title: str, base: str, axes: Any, rows: list[Row]) -> None:
    """Each other variant's time over that of `base`, for the rows that have it."""
    rows = [row for row in rows if base in row["microseconds"]]
    for name in dict.fromkeys(name for row in rows for name in row["microseconds"] if name != base):
        ratios = [row["microseconds"].get(name, math.nan) / row["microseconds"][base] for row in rows]
        axes.plot(ratios, [row["workload"] for row in rows], "o", markersize=4, label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params("y", labelsize=7)
    axes.set_title(title)
    axes.set_xlabel(f"time over that of {base}")
    axes.legend(fontsize=8, frameon=False)


def _draw_layer(axes: Any, row: Row) -> None:
    """Each variant's time, labelled with the memory that it keeps for backward."""
    times = row["microseconds"]
    colors = ["C0" if name.startswith(OURS) else "C7" for name in times]
    bars = axes.barh(list(times), [spent / 1000 for spent in times.values()], color=colors)
    labels = [f" {microseconds(spent)}  {mebibytes(row['kept_bytes'].get(name))}" for name, spent in times.items()]
    axes.bar_label(bars, labels, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.9)
    axes.tick_params("y", labelsize=8)
    axes.set(title=row["workload"], xlabel="ms, forward and backward")


def _draw_layer_decode(axes: Any, row: Row) -> None:
    for how, line in (("eager", "-"), ("graphed", "--")):
        points = defaultdict(list)
        for batch in row["decode"]:
            for name, spent in batch[f"{how}_microseconds"].items():
                points[name].append((batch["tokens"], spent))
        for name, own in points.items():
            color = "C0" if name == OURS else "C7"
            axes.plot(*zip(*own, strict=True), line, marker="o", markersize=3, color=color, label=f"{name}, {how}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(title=f"{row['workload']}, forward", xlabel="tokens", ylabel="us")
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8, frameon=False)


def _draw_variants(title: str, time: str, axes: Any, row: Row) -> None:
    variants = {name: variant for name, variant in row["ways"].items() if "ten times" not in name}
    colors = ["C0" if name.startswith(OURS) else "C7" for name in variants]
    bars = axes.barh(list(variants), [variant[time] / 1000 for variant in variants.values()], color=colors)
    labels = [f" {microseconds(variant[time])}  {mebibytes(variant['peak_bytes'])}" for variant in variants.values()]
    axes.bar_label(bars, labels, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.5)
    axes.set_title(title.format(row["workload"]))
    axes.set_xlabel("ms")


def _draw_curves(axes: Any, row: Row) -> None:
    """The curves should lie on each other, so each is thinner than the one below it."""
    for number, (name, variant) in enumerate(reversed(row["ways"].items())):
        axes.plot(variant["losses"], label=name, color=("0.8", "C1", "C0")[number], linewidth=(5, 2.5, 1)[number])
    axes.set(title=row["workload"], xlabel="step", ylabel="loss")
    axes.legend(fontsize=8, frameon=False)


def _draw_shapes(axes: Any, shapes: Report) -> None:
    compared = [row for row in shapes["rows"] if row["rival"]]
    axes.scatter([row["speedup"] for row in compared], [row["family"] for row in compared], alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title="Other shapes", xlabel="speed relative to the fastest baseline")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(y=0.2)


def draw(report: Report) -> "Figure":
    """The figure of a `halfwide bench` report. It needs matplotlib."""
    from matplotlib.figure import Figure

    panels: list[tuple[Callable[[Any, Any], None], Any]] = [(_draw_gemms, suite) for suite in report["suites"].values()]
    stepped = "models", "prompt", "trainers", "engine"
    rows_of = {name: (report.get(name) or {}).get("rows", []) for name in ("logprobs", "curves", *stepped)}
    panels += [(partial(_draw_variants, "Loss of {}, with backward", "step"), row) for row in rows_of["logprobs"][:1]]
    for name, title, base in (("schedules", "The loss, with backward", OURS), ("sampling", "sample", "logits")):
        panels += [(partial(_draw_over, title, base), report[name]["rows"])] if report.get(name) else []
    if report.get("drop-ins"):
        panels.append((partial(_draw_over, "Drop-ins, a training step", OURS), report["drop-ins"]["rows"]))
    if report.get("experts") and "accumulate" in report["experts"]["parts"]:
        panels.append((_draw_experts, report["experts"]["parts"]["accumulate"]))
    layers = (report.get("layers") or {}).get("rows", [])
    panels += [(fill, row) for fill in (_draw_layer, _draw_layer_decode) for row in layers]
    for name, title, floor in (
        ("bags", "Embedding bags", "memory floor"),
        ("variations", "Other settings", "memory floor"),
        ("cache", "Tables in host memory", "floor"),
    ):
        panels += [(partial(_draw_bags, f"{title}, a training step", floor), report[name])] if report.get(name) else []
    panels += [(_draw_shapes, report["shapes"])] if report.get("shapes") else []
    panels += [(partial(_draw_variants, "{}", "microseconds"), row) for name in stepped for row in rows_of[name]]
    panels += [(_draw_curves, row) for row in rows_of["curves"]]
    columns = min(len(panels), 3) or 1
    rows = ceil_div(len(panels), columns) or 1
    figure = Figure(figsize=(max(8, 4.6 * columns), 3.8 * rows), layout="constrained")
    for index, (fill, section) in enumerate(panels, 1):
        fill(axes := figure.add_subplot(rows, columns, index), section)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(describe_environment(report), fontsize=10)
    return figure
