"""Filling the templates."""

import re
from pathlib import Path

import jinja2

from halfwide.bench.embedding import cache_measure, drop_ins, variations
from halfwide.bench.embedding import workloads as bag_workloads
from halfwide.bench.grouped import workloads as expert_workloads
from scripts.performance_page import benchmarks, formats, losses, reports

PAGE = "docs/performance.md"
# The other pages with measured figures, and the template for each pair of markers in them.
PARTS = {
    "README.md": ("pitch", "headline_losses", "headlines"),
    "docs/logprobs.md": ("gap",),
    "docs/model-benchmarks.md": ("model_results",),
    "docs/recommender.md": ("movielens",),
}
_BETWEEN_MARKERS = re.compile(r"(?<=<!-- `make docs` writes from here -->\n).*?(?=<!-- to here -->)", re.DOTALL)


def _templates(saved: reports.Reports) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        name: own for name, own in vars(formats).items() if getattr(own, "__module__", "") == formats.__name__
    }
    series = benchmarks.gather(saved)
    templates.globals |= {
        "reports": saved,
        "benches": reports.of_bench(saved),
        "suites_of": reports.suites_of,
        "model_rows": {section: reports.model_rows(saved, section) for section in reports.MODEL_SECTIONS},
        "wrong_rows": list(reports.wrong_rows(saved)),
        "benchmarks": benchmarks,
        "series": series,
        "losses_of_time": list(losses.of_time(series)),
        "other_losses": list(losses.others(series)),
        "expert_workloads": expert_workloads.TRAINING,
        "bag_workloads": bag_workloads,
        "variations": variations.VARIATIONS,
        "drop_in_cases": drop_ins.CASES,
        "cache_measure": cache_measure,
    }
    return templates


def render(saved: reports.Reports) -> dict[Path, str]:
    """The whole text of each page that holds measured figures."""
    templates = _templates(saved)
    pages = {reports.ROOT / PAGE: templates.get_template("performance.md.jinja").render()}
    for page, parts in PARTS.items():
        text, *after_parts = _BETWEEN_MARKERS.split((reports.ROOT / page).read_text(encoding="utf-8"))
        if len(after_parts) != len(parts):
            raise ValueError(f"{page} needs {len(parts)} pairs of markers for its figures, and has {len(after_parts)}")
        for part, after in zip(parts, after_parts, strict=True):
            text += templates.get_template(f"{part}.md.jinja").render() + after
        pages[reports.ROOT / page] = text
    return pages
