"""`make docs`: the manual's figures are those of the saved reports, and each stated loss follows from them."""

import re

import pytest
from PIL import Image

from halfwide.bench.head import sampling
from scripts.performance_page import benchmarks, formats, losses, pages, plots, reports

PAGE = reports.ROOT / pages.PAGE
README = reports.ROOT / "README.md"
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
    ours = "halfwide", "grouped_mm,", "grouped_wgrad,", "separate views"
    is_ours = any(key.startswith(ours) for key in last_two) or keys[-1] in sampling.FILTERS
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


def test_the_saved_benchmarks_are_right_and_from_the_cards_in_their_names(saved):
    for name, report in reports.of_bench(saved).items():
        assert name.partition("-")[0].upper() in report["hardware"]["name"]
    assert not list(reports.wrong_rows(saved))


def test_every_table_is_whole():
    for path in (PAGE, *(reports.ROOT / page for page in pages.PARTS)):
        for table in re.findall(r"(?:^\|.*\n)+", path.read_text(encoding="utf-8"), re.MULTILINE):
            assert len({line.count("|") for line in table.splitlines()}) == 1, table


def test_a_slow_halfwide_loses_everywhere(saved):
    slow = scale_our_times(saved, 1000)
    series = benchmarks.gather(slow)
    rendered = pages.render(slow)
    assert [loss.slower for loss in losses.of_time(series)] == list(series.values())
    listed = re.findall(r"^\|.*\| (\d+) of (\d+) \|", section(rendered[PAGE], "Where halfwide loses"), re.MULTILINE)
    assert len(listed) == len(series) > 15
    assert all(slower == out_of for slower, out_of in listed)
    assert not re.search(r" [1-9][\d.]*x (the speed|that of)", rendered[README])
    for name in (plots.OVERVIEW, plots.LM_HEAD):
        assert plots.stamps(slow)[name] != plots.stamps(saved)[name]


def test_a_fast_halfwide_loses_nowhere_and_needs_no_excuse(saved):
    rendered = pages.render(scale_our_times(saved, 0.001))
    page = rendered[PAGE]
    assert not re.search(r"\*\*[\d.]+x\*\*|\d of \d+[ :]", section(page, "Where halfwide loses"))
    assert not re.search(r"\*\*[\d.]+x\*\*|above (its|their) floor|last wave", page)
    assert not re.search(r"still faster|logits twice|bound by the CPU", rendered[README])


def test_a_wrong_result_is_announced(saved):
    saved["h100-bags"]["bags"]["rows"][1]["right"] = False
    assert "**These failed their check against float64:** uniform fp16/bf16." in pages.render(saved)[PAGE]


def test_cliffs_are_listed_and_small_losses_counted(saved):
    row = {"family": "mm", "route": "triton", "right": True, "rival": "blas route", "floor_microseconds": 50}
    baselines = {"steep": 89.99, "slight": 95, "ahead": 120}
    rows = [
        row | {"workload": name, "microseconds": {"halfwide": 100, "blas route": own}}
        for name, own in baselines.items()
    ]
    rows.append(row | {"workload": "alone", "rival": None, "microseconds": {"halfwide": 100}})
    saved["h100-shapes"] = saved["h100"] | {"shapes": {"rows": rows}}
    rendered = pages.render(saved)
    summary, cliffs = section(rendered[PAGE], "Other shapes").split("| Cliff |")
    assert "| GEMM | 4 | 3 | 1.01x | 0.899x to 1.20x | 2 | 1 |" in summary
    assert re.findall(r"^\| (\w+) \| `triton`.*\*\*(.*)\*\*", cliffs, re.MULTILINE) == [("steep", "0.899x")]
    assert "1 of 3 are under 0.9x" in rendered[README]


def test_each_of_a_layers_variants_meets_its_own_baseline(saved):
    (row,) = saved["h100-layers"]["layers"]["rows"] = saved["h100-layers"]["layers"]["rows"][:1]
    row["microseconds"] = {
        benchmarks.OURS: 100,
        benchmarks.SONIC: 90,
        benchmarks.PORTABLE: 200,
        benchmarks.COMPILED_STOCK: 300,
        benchmarks.SIX_GEMMS: 80,
        benchmarks.MAIN_GRAD: 125,
        benchmarks.SONIC_THEN_ADD: 175,
    }
    row["kept_bytes"] = {benchmarks.OURS: 2**27, benchmarks.SONIC: 2**26}
    page = pages.render(saved)[PAGE]
    assert re.findall(
        r"^\| ([^|]+) \| ([^|]+) \| (\S+x\S*) \| \3 \|$", section(page, "Expert layer"), re.MULTILINE
    ) == [
        ("Forward and backward", "SonicMoE", "**0.90x**"),
        ("Forward and backward", "compiled transformers", "3.00x"),
        ("Into FP32 `main_grad`", "SonicMoE + add_", "1.40x"),
        ("Portable kernels", "compiled transformers", "1.50x"),
    ]
    assert "| Expert layer | Forward and backward | 1 of 1 | 0.90x | SonicMoE |" in page
    assert "64 MiB more than SonicMoE on qwen3-30b" in page


def without(part, peers):
    """A copy in which those peers never ran."""
    if isinstance(part, dict):
        kept = {key: without(inner, peers) for key, inner in part.items() if not key.startswith(peers)}
        return kept | {peer.lower(): None for peer in peers if peer.lower() in part}
    return [without(inner, peers) for inner in part] if isinstance(part, list) else part


def test_the_pages_do_without_the_optional_peers(saved):
    page = pages.render(without(saved, (benchmarks.SONIC, benchmarks.DEEPGEMM)))[PAGE]
    for heading in ("Where halfwide loses", "Grouped GEMM", "Expert layer"):
        assert not re.search("SonicMoE|DeepGEMM", section(page, heading))


def test_rounding_never_hides_a_loss():
    assert formats.speedup(0.9996) == "**0.999x**"
    assert formats.ratio(0.8999, benchmarks.CLIFF) == "0.899x"
    assert formats.ratio(0.9, benchmarks.CLIFF) == "0.90x"


def test_the_overview_has_a_dot_for_each_benchmark(saved):
    (axes,) = plots.overview(saved).axes
    shown = [series.speedups for series in benchmarks.gather(saved).values() if series.in_overview]
    assert [[speedup for speedup, _ in dots.get_offsets()] for dots in axes.collections] == shown


def test_the_readmes_figure_gives_each_variant_its_own_time_and_memory(saved):
    error_axes, time_axes, memory_axes = plots.lm_head(saved).axes
    variants = saved["h100-logprobs"]["logprobs"]["rows"][0]["ways"]
    labelled = [variants[label.get_text()] for label in error_axes.get_yticklabels()]
    assert [bar.get_width() for bar in time_axes.patches] == [variant["step"] for variant in labelled]
    assert [bar.get_width() for bar in memory_axes.patches] == [variant["peak_bytes"] for variant in labelled]
