"""Running the suites of `halfwide bench`, and gathering their report."""

from halfwide import hardware
from halfwide.bench import meters, reports
from halfwide.bench.embedding import cache_measure
from halfwide.bench.embedding import measure as bags
from halfwide.bench.gemm import measure as gemms
from halfwide.bench.gemm import workloads
from halfwide.bench.grouped import measure as experts
from halfwide.bench.head import measure as logprobs
from halfwide.bench.models import curves, prompt
from halfwide.bench.models import measure as models
from halfwide.bench.progress import Track, untracked
from halfwide.bench.reports import Report, Row
from halfwide.bench.shapes import measure as shapes

REPORT_VERSION = 1

# The suites besides the GEMMs'. Each gives the report's section of that name, from these arguments:
#   device; small, to shrink the shapes, as is always done on a CPU; limits, the device's ceilings;
#   skipped, a list to which it adds each workload that can't run here; and track, for a progress bar.
# Whole models come first: they count the host's time, and a profiler that has once been started slows every launch.
SECTIONS = {
    "models": models.run,
    "prompt": prompt.run,
    "curves": curves.run,
    "logprobs": logprobs.run,
    "experts": experts.run,
    "bags": bags.run,
    "cache": cache_measure.run,
    "shapes": shapes.run,
}


def rows_of(report: Report) -> list[Row]:
    """The rows of every suite. Each says under "right" whether its result was."""
    tables = [*report["suites"].values(), *(report[name] for name in SECTIONS if name != "experts")]
    tables += report["experts"]["parts"].values() if report["experts"] else []
    return [row for table in tables if table for row in table["rows"]]


def run(names: list[str] | None, small: bool, track: Track = untracked) -> Report:
    """Run the named suites, or all, on the default device.

    Raises:
        ValueError: A name is unknown, or every workload was skipped.
    """
    device = hardware.default_device()
    gemm_names = [name for name in names or workloads.SUITES if name not in SECTIONS]
    chosen = workloads.select(gemm_names, small, device, also=list(SECTIONS)) if gemm_names else {}
    limits = meters.ceilings(device, small or device.type != "cuda")
    skipped: list[str] = []
    suites = {name: own for name, suite in chosen.items() if (own := gemms.run(suite, device, limits, skipped, track))}
    host = gemms.host_times(device) if suites else []
    results: Report = {"ceilings": limits, "suites": suites, "skipped": skipped, "host": host}
    for name, run_section in SECTIONS.items():
        results[name] = run_section(device, small, limits, skipped, track) if not names or name in names else None
    if not rows_of(results):
        raise ValueError("everything was skipped; where the device's memory is short, try --small")
    return {"version": REPORT_VERSION} | reports.environment() | results
