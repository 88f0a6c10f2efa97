"""The README's figure, the overview of all ops, and the plot that `halfwide bench` draws for each report."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from halfwide.bench import plot
from scripts.performance_page import benchmarks, formats
from scripts.performance_page.reports import Reports, model_rows, of_bench

OVERVIEW = "overview"
LM_HEAD = "lm-head"
OF_REPORTS = "h100", "h100-logprobs", "h100-experts", "h100-layers", "h100-bags", "h100-cache"
_TICKS = 0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100
_BLUE = "#1f6fb4"
_ORANGE = "#d9531e"
_GREY = "#666666"
# Each variant of the loss, and the variant of `halfwide demo` that computes its logits with the same precision.
_HEAD_VARIANTS = {
    benchmarks.COMPILED: "16-bit logits",
    benchmarks.LIGER: None,
    benchmarks.CAST: benchmarks.CAST,
    benchmarks.OURS: benchmarks.OURS,
    benchmarks.NO_RECOMPUTE: benchmarks.OURS,
}


def _drawn_from(reports: Reports) -> Reports:
    """For each plot that `halfwide bench` draws, its report."""
    found = {name: reports[name] for name in OF_REPORTS}
    if model_rows(reports, "curves"):
        found["curves"] = reports["h100-models"] | {"models": None, "prompt": None}
    return found


def stamps(reports: Reports) -> dict[str, str]:
    """Each plot carries a digest of its data, since pixels differ between versions of matplotlib."""
    lm_head_reports = [reports["h100-smollm2"], reports["h100-logprobs"]]
    sources = {OVERVIEW: of_bench(reports), LM_HEAD: lm_head_reports, **_drawn_from(reports)}
    return {name: hashlib.sha256(json.dumps(data).encode()).hexdigest() for name, data in sources.items()}


def _draw_series(axes: Axes, line: float, series: benchmarks.Series) -> None:
    speedups = series.speedups
    axes.plot([min(speedups), max(speedups)], [line, line], color="#d5d5d5", linewidth=1, zorder=1)
    colors = [_ORANGE if speedup < 1 else _BLUE for speedup in speedups]
    axes.scatter(speedups, [line] * len(speedups), s=30, c=colors, alpha=0.75, linewidths=0, zorder=3)
    beside = axes.get_yaxis_transform()
    axes.text(-0.01, line, series.title.replace("`", ""), transform=beside, ha="right", va="center")
    baseline = series.baselines[0] if len(series.baselines) == 1 else "the fastest for each"
    for place, text in ((1.02, formats.span(speedups)), (1.27, baseline)):
        axes.text(place, line, text, transform=beside, va="center", color=_GREY, fontsize=9)


def overview(reports: Reports) -> Figure:
    shown = [series for series in benchmarks.gather(reports).values() if series.in_overview]
    groups = {series.group: benchmarks.GROUPS[series.group] for series in shown}
    height = 1.1 + 0.22 * (len(shown) + 1.4 * len(groups))
    figure = Figure(figsize=(10.5, height))
    axes = figure.add_axes((0.26, 0.6 / height, 0.46, 1 - 1.1 / height))
    line = 0.0
    for group, title in groups.items():
        axes.text(-0.01, line, title, transform=axes.get_yaxis_transform(), ha="right", va="center", weight="bold")
        for series in (series for series in shown if series.group == group):
            _draw_series(axes, line := line + 1, series)
        line += 1.4
    for place, text in ((1.02, "Speedup"), (1.27, "Baseline")):
        axes.text(place, 0, text, transform=axes.get_yaxis_transform(), va="center", color=_GREY, weight="bold")
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(yticks=[], ylim=(line - 0.7, -0.7))
    axes.set_xlabel("One dot for each workload. Orange is slower than the baseline.")
    axes.axvline(1, color="black", linewidth=0.9, zorder=2)
    axes.grid(axis="x", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(f"halfwide's speedup over the fastest baseline, on an {reports['h100']['hardware']['name']}")
    return figure


def _draw_bars(axes: Axes, title: str, values: list[float | None], write: Callable[[float], str]) -> None:
    """A bar for each of `_HEAD_VARIANTS`. Liger's error is None."""
    colors = [_BLUE if name.startswith(benchmarks.OURS) else _GREY for name in _HEAD_VARIANTS]
    bars = axes.barh(list(_HEAD_VARIANTS), [value or 0 for value in values], color=colors, height=0.65)
    axes.bar_label(
        bars, ["not measured; BF16 logits" if value is None else write(value) for value in values], padding=4
    )
    axes.set(xticks=[], xlim=(0, 1.35 * max(value or 0 for value in values)))
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(left=False)
    axes.spines[["top", "bottom", "right"]].set_visible(False)


def lm_head(reports: Reports) -> Figure:
    """The error of a real head's logits, and the time and memory of a large head's loss."""
    errors = {variant["way"]: variant["max_logprob_error"] for variant in reports["h100-smollm2"]["ways"]}
    report = reports["h100-logprobs"]
    row = report["logprobs"]["rows"][0]
    timed = [row["ways"][name] for name in _HEAD_VARIANTS]
    tokens, _, _ = row["shape"]
    loss = f"{row['workload']}'s loss, {tokens} tokens"

    figure = Figure(figsize=(10.5, 2.5), layout="constrained")
    error_axes, time_axes, memory_axes = figure.subplots(1, 3, sharey=True)
    head_errors = [errors.get(name) for name in _HEAD_VARIANTS.values()]
    _draw_bars(error_axes, "Largest log-prob error\nSmolLM2-135M's logits", head_errors, formats.error)
    _draw_bars(time_axes, f"Time, forward and backward\n{loss}", [own["step"] for own in timed], formats.time)
    _draw_bars(memory_axes, f"Peak memory\n{loss}", [own["peak_bytes"] for own in timed], formats.gib)
    error_axes.invert_yaxis()
    figure.supxlabel(f"{report['hardware']['name']}. Shorter is better.", color=_GREY, fontsize=9)
    return figure


def save_all(reports: Reports, folder: Path) -> None:
    figures = {name: plot.draw(report) for name, report in _drawn_from(reports).items()}
    figures |= {OVERVIEW: overview(reports), LM_HEAD: lm_head(reports)}
    for name, stamp in stamps(reports).items():
        figures[name].savefig(folder / f"{name}.png", dpi=plot.DPI, metadata={"Source": stamp})
