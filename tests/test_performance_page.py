"""`make docs`: the manual's figures are those of the saved reports, and each verdict follows from them."""

import re

import pytest
from PIL import Image

from scripts.performance_page import formats, losses, pages, plots, races, reports, targets

PAGE, README = reports.ROOT / pages.PAGE, reports.ROOT / "README.md"
STALE = "the reports in docs/results have changed: run `make docs`"


@pytest.fixture
def saved():
    return reports.load(reports.RESULTS)


def scale_our_times(part, factor, keys=()):
    """A copy in which every time of halfwide's is `factor` times as long."""
    if isinstance(part, dict):
        return {key: scale_our_times(inner, factor, (*keys, key)) for key, inner in part.items()}
    if isinstance(part, list):
        return [scale_our_times(inner, factor, keys) for inner in part]
    last_two = keys[-2:]
    is_time = any(key.endswith("microseconds") for key in last_two) or keys[-1] == "step"
    is_ours = any(key.startswith(("halfwide", "grouped_mm,", "grouped_wgrad,", "separate views")) for key in last_two)
    return part * factor if is_time and is_ours else part


def section(page, heading):
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def test_the_pages_are_fresh(saved):
    for path, text in pages.render(saved).items():
        assert path.read_text(encoding="utf-8") == text, STALE


def test_the_plots_are_fresh(saved):
    for name, stamp in plots.stamps(saved).items():
        with Image.open(reports.RESULTS / f"{name}.png") as picture:
            assert picture.info["Source"] == stamp, STALE


def test_the_saved_benchmarks_are_an_h100s_and_right(saved):
    assert all("H100" in report["hardware"]["name"] for report in reports.of_bench(saved).values())
    assert not list(reports.wrong_rows(saved))


def test_every_table_is_whole():
    for path in (PAGE, *(reports.ROOT / page for page in pages.PARTS)):
        for table in re.findall(r"(?:^\|.*\n)+", path.read_text(encoding="utf-8"), re.MULTILINE):
            assert len({line.count("|") for line in table.splitlines()}) == 1, table


def test_a_slow_halfwide_loses_everywhere(saved):
    slow = scale_our_times(saved, 1000)
    series, rendered = races.gather(slow), pages.render(slow)
    assert [loss.slower for loss in losses.of_time(series)] == list(series.values())
    speeds = re.findall(r"^\|.*(?:against|geomean).*", section(rendered[PAGE], "Targets"), re.MULTILINE)
    assert len(speeds) > 15
    assert all(line.endswith("| **Missed** |") for line in speeds)
    assert not re.search(r" [1-9][\d.]*x (the speed|that of)", rendered[README])
    assert plots.stamps(slow)[plots.OVERVIEW] != plots.stamps(saved)[plots.OVERVIEW]


def test_a_fast_halfwide_loses_nowhere_and_needs_no_excuse(saved):
    page = pages.render(scale_our_times(saved, 0.001))[PAGE]
    assert not re.search(r"\*\*[\d.]+x\*\*|\d of \d+[ :]", section(page, "Where halfwide loses"))
    assert not re.search(r"\*\*[\d.]+x\*\*|above (its|their) floor|last wave", page)
    assert not re.search(r"(against|geomean|the floor).*Missed", page)


def test_a_wrong_result_is_announced(saved):
    saved["h100-bags"]["bags"]["rows"][1]["right"] = False
    assert "**These failed that check:** uniform fp16/bf16." in pages.render(saved)[PAGE]


def test_cliffs_are_listed_and_small_losses_counted(saved):
    row = {"family": "mm", "route": "triton", "right": True, "rival": "blas route", "floor_microseconds": 50}
    rivals = {"steep": 89.99, "slight": 95, "ahead": 120}
    rows = [
        row | {"workload": name, "microseconds": {"halfwide": 100, "blas route": own}} for name, own in rivals.items()
    ]
    rows.append(row | {"workload": "alone", "rival": None, "microseconds": {"halfwide": 100}})
    saved["h100-shapes"] = saved["h100"] | {"shapes": {"rows": rows}}
    rendered = pages.render(saved)
    summary, cliffs = section(rendered[PAGE], "Other shapes").split("These are")[0].split("| Cliff |")
    assert "| Products | 4 | 3 | 1.01x | 0.899x to 1.20x | 2 | 1 |" in summary
    assert re.findall(r"^\| (\w+) \| `triton`.*\*\*(.*)\*\*", cliffs, re.MULTILINE) == [("steep", "0.899x")]
    assert "| at least 0.9x | 0.899x | **Missed** |" in rendered[PAGE]
    assert "1 of 3 are under 0.9x" in rendered[README]


def test_rounding_never_hides_a_miss():
    assert formats.speed(0.9996) == "**0.999x**"
    assert targets.at_least("", 1.199, 1.2)[2:] == ("1.199x", False)
    assert targets.at_least("", 1.2, 1.2)[2:] == ("1.20x", True)
    assert targets.at_most("", 1.501, 1.5)[2:] == ("just over 1.50x", False)


def test_the_overview_has_a_dot_for_each_race(saved):
    (axes,) = plots.overview(saved).axes
    shown = [speed for series in races.gather(saved).values() if series.in_overview for speed in series.speeds]
    assert [speed for dots in axes.collections for speed, _ in dots.get_offsets()] == shown
