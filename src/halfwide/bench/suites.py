"""Running the suites of `halfwide bench`, and gathering their report."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from halfwide import hardware
from halfwide.bench import meters, progress, reports, timing
from halfwide.bench.embedding import cache_measure, drop_ins, jagged, variations
from halfwide.bench.embedding import measure as bags
from halfwide.bench.engine import measure as engine
from halfwide.bench.gemm import measure as gemms
from halfwide.bench.gemm import workloads
from halfwide.bench.grouped import measure as experts
from halfwide.bench.head import measure as logprobs
from halfwide.bench.head import sampling, schedules
from halfwide.bench.layers import measure as layers
from halfwide.bench.models import curves, prompt, trainers
from halfwide.bench.models import measure as models
from halfwide.bench.progress import Track, log, untracked
from halfwide.bench.reports import Limits, Report, Row
from halfwide.bench.shapes import measure as shapes
from halfwide.testing.isolation import IN_PROCESS, Died, Runner

FORMAT, REPORT_VERSION = "halfwide-bench", 1

# The suites besides the GEMMs'. Each gives the report's section of that name, from these arguments:
#   device; small, to shrink the shapes, as is always done on a CPU; limits, the device's ceilings;
#   skipped, a list to which it adds each workload that can't run here; and track, for a progress bar.
# It passes each row to `progress.measured` as soon as it has it.
# Those that count the host's time come first, since a profiler that has once been started slows every launch.
SECTIONS = {
    "models": models.run,
    "prompt": prompt.run,
    "trainers": trainers.run,
    "engine": engine.run,
    "curves": curves.run,
    "drop-ins": drop_ins.run,
    "jagged": jagged.run,
    "logprobs": logprobs.run,
    "schedules": schedules.run,
    "sampling": sampling.run,
    "experts": experts.run,
    "layers": layers.run,
    "bags": bags.run,
    "variations": variations.run,
    "cache": cache_measure.run,
    "shapes": shapes.run,
}
_HOST = "host"  # the host's time for a GEMM, which is measured after their suites

Section = Callable[[Limits, list[str], Track], Any]  # (limits, skipped, track)


def rows_of(report: Report) -> list[Row]:
    """The rows of every suite, finished or not. Each says under "right" whether its result was."""
    tables = [*report["suites"].values(), *(report.get(name) for name in SECTIONS if name != "experts")]
    tables += report["experts"]["parts"].values() if report["experts"] else []
    finished = [row for table in tables if table for row in table["rows"]]
    return finished + [row for rows in report["unfinished"].values() for row in rows]


def _ceilings(device: torch.device, small: bool) -> Limits:
    return meters.ceilings(device, small or device.type != "cuda")


def _host_times(device: torch.device, limits: Limits, skipped: list[str], track: Track) -> list[Row]:
    return gemms.host_times(device)


def _measure(
    section: Section, device: torch.device, limits: Limits, track: Track, emit: Callable[[Row], None]
) -> tuple[Any, list[str], bool]:
    """A section, the workloads that it skipped, and whether the device's events have proved false."""
    skipped: list[str] = []
    with progress.rows_to(emit):
        return section(limits, skipped, track), skipped, timing.has_false_events(device)


def run(
    names: list[str] | None,
    small: bool,
    track: Track = untracked,
    save: Callable[[Report], None] = lambda report: None,
    runner: Runner = IN_PROCESS,
) -> Report:
    """Run the named suites, or all, on the default device.

    Args:
        names: The suites.
        small: Whether to shrink the shapes.
        track: For a progress bar.
        save: Gets the report so far, after each row. The rows of a suite that has not ended are under "unfinished".
        runner: With a `Worker`, a suite whose process dies is listed under "died", and the next one still runs.

    Raises:
        ValueError: A name is unknown, or every workload was skipped.
        Died: The worker died while it measured the device's ceilings.
    """
    device = hardware.default_device()
    gemm_names = [name for name in names or workloads.SUITES if name not in SECTIONS]
    chosen = workloads.select(gemm_names, small, device, also=list(SECTIONS)) if gemm_names else {}
    sections: dict[str, Section] = {name: functools.partial(gemms.run, own, device) for name, own in chosen.items()}
    sections[_HOST] = functools.partial(_host_times, device)
    for name, run_section in SECTIONS.items():
        if not names or name in names:
            sections[name] = functools.partial(run_section, device, small)

    limits = runner.call(_ceilings, device, small)
    report: Report = {"format": FORMAT, "version": REPORT_VERSION} | reports.environment()
    report |= {"ceilings": limits, "suites": {}, "skipped": [], _HOST: [], **dict.fromkeys(SECTIONS)}
    report |= {"host_clock": [], "died": [], "unfinished": {name: [] for name in sections if name != _HOST}}

    def keep(name: str, row: Row) -> None:
        report["unfinished"][name].append(row)
        save(report)

    # A progress bar can't follow the workloads into another process, so there it counts suites.
    by_suite, by_workload = (untracked, track) if runner is IN_PROCESS else (track, untracked)
    for name, section in by_suite(sections.items(), "Suites"):
        if name == _HOST and not report["suites"]:
            continue
        try:
            emit = functools.partial(keep, name)
            result, skipped, by_host = runner.call(_measure, section, device, limits, by_workload, emit=emit)
        except Died as death:
            log.warning("The suite %s did not finish: %s", name, death)
            report["died"].append(death.record(name))
        else:
            report["unfinished"].pop(name, None)
            report["skipped"] += skipped
            report["host_clock"] += [name] if by_host and name != _HOST else []
            if name not in chosen:
                report[name] = result
            elif result:
                report["suites"][name] = result
        if rows_of(report) or report["died"]:
            save(report)
    if not (rows_of(report) or report["died"]):
        raise ValueError("everything was skipped; where the device's memory is short, try --small")
    return report
