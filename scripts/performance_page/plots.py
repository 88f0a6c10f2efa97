"""The README's overview, and the plot that `halfwide bench` draws for a report."""

import hashlib
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from halfwide.bench import plot
from scripts.performance_page import formats, races
from scripts.performance_page.reports import Reports, model_rows, of_bench

OVERVIEW = "overview"
OF_REPORTS = "h100", "h100-logprobs", "h100-experts", "h100-bags", "h100-cache"
_TICKS = 0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100
_WIN, _LOSS, _QUIET = "#1f6fb4", "#d9531e", "#666666"


def _drawn_from(reports: Reports) -> Reports:
    """For each plot but the overview, the report that `halfwide bench` would draw it from."""
    found = {name: reports[name] for name in OF_REPORTS}
    if model_rows(reports, "curves"):
        found["curves"] = reports["h100-models"] | {"models": None, "prompt": None}
    return found


def stamps(reports: Reports) -> dict[str, str]:
    """Each plot carries a digest of its data, since pixels differ between versions of matplotlib."""
    sources = {OVERVIEW: of_bench(reports), **_drawn_from(reports)}
    return {name: hashlib.sha256(json.dumps(data).encode()).hexdigest() for name, data in sources.items()}


def _draw_series(axes: Axes, line: float, series: races.Series) -> None:
    speeds, peers = series.speeds, series.peers
    axes.plot([min(speeds), max(speeds)], [line, line], color="#d5d5d5", linewidth=1, zorder=1)
    colors = [_LOSS if speed < 1 else _WIN for speed in speeds]
    axes.scatter(speeds, [line] * len(speeds), s=30, c=colors, alpha=0.75, linewidths=0, zorder=3)
    beside = axes.get_yaxis_transform()
    axes.text(-0.01, line, series.title.replace("`", ""), transform=beside, ha="right", va="center")
    peer = peers[0] if len(peers) == 1 else "the fastest for each"
    for place, text in ((1.02, formats.span(speeds)), (1.27, peer)):
        axes.text(place, line, text, transform=beside, va="center", color=_QUIET, fontsize=9)


def overview(reports: Reports) -> Figure:
    shown = [series for series in races.gather(reports).values() if series.in_overview]
    groups = {series.group: races.GROUPS[series.group] for series in shown}
    height = 1.1 + 0.22 * (len(shown) + 1.4 * len(groups))
    figure = Figure(figsize=(10.5, height))
    axes, line = figure.add_axes((0.26, 0.6 / height, 0.46, 1 - 1.1 / height)), 0.0
    for group, title in groups.items():
        axes.text(-0.01, line, title, transform=axes.get_yaxis_transform(), ha="right", va="center", weight="bold")
        for series in (series for series in shown if series.group == group):
            _draw_series(axes, line := line + 1, series)
        line += 1.4
    for place, text in ((1.02, "Speed"), (1.27, "Peer")):
        axes.text(place, 0, text, transform=axes.get_yaxis_transform(), va="center", color=_QUIET, weight="bold")
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(yticks=[], ylim=(line - 0.7, -0.7), xlabel="One dot for each workload. Orange is slower than the peer.")
    axes.axvline(1, color="black", linewidth=0.9, zorder=2)
    axes.grid(axis="x", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(f"halfwide's speed against the best peer, on an {reports['h100']['hardware']['name']}")
    return figure


def save_all(reports: Reports, folder: Path) -> None:
    for name, stamp in stamps(reports).items():
        figure = overview(reports) if name == OVERVIEW else plot.draw(_drawn_from(reports)[name])
        figure.savefig(folder / f"{name}.png", dpi=plot.DPI, metadata={"Source": stamp})
