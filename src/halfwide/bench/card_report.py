"""The work of `halfwide report`: `check`, `tune` and a short `bench`, gathered in one file that can be sent.

Each step works in child processes, so a crash is recorded and the rest goes on. Those processes get a scratch folder
for their tuning tables, and so neither read nor write the user's own.
"""

import traceback
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from halfwide import hardware
from halfwide.bench import search, suites
from halfwide.bench.anonymity import anonymous
from halfwide.bench.progress import Track, untracked
from halfwide.bench.reports import Report, environment
from halfwide.dispatch import files, tables
from halfwide.testing import outcomes
from halfwide.testing.isolation import Died, Worker

FORMAT, VERSION = "halfwide-report", 1
SHORT_BENCH = ["heads", "gemms", "logprobs", "experts", "bags"]
TUNED_OF_EACH_OP = 3  # problems. Those of `mm` are quick, and are all tuned.

# A step's status is one of these, or "not run", or "unfinished" if this process itself was stopped.
PASSED, FAILED, DIED = "passed", "failed", "died"


class _Run:
    """Each step fills its part of `document`, and returns whether all its results were right."""

    def __init__(self, path: Path, small: bool, track: Track, device: torch.device, table: Path) -> None:
        self.path = path
        self.small = small
        self.track = track
        self.device = device
        self.table = table
        steps: Report = {name: {"status": "not run", "died": [], "results": None} for name in _STEPS}
        self.document: Report = environment() | {"small": small, "steps": steps, "table": None}

    def save(self) -> None:
        files.write(self.path, FORMAT, VERSION, anonymous(self.document))

    def check(self, step: Report, worker: Worker) -> bool:
        rows: list[Report] = []
        step["results"] = {"outcomes": rows}
        checks = self.track(list(outcomes.checks(self.device)), "Checking")
        for row in outcomes.run(checks, worker):
            rows.append(row)
            if "how" in row:
                step["died"].append({"during": outcomes.title(row), "how": row["how"], "output": row["detail"]})
            if outcomes.failures([row]):  # the next may take the whole machine down
                self.save()
        return not outcomes.failures(rows)

    def tune(self, step: Report, worker: Worker) -> bool:
        every = search.problems_of(None, self.small, self.device)
        problems = search.distinct(every, ops=["mm"]) | search.distinct(every, first=TUNED_OF_EACH_OP)
        try:
            found = search.tune(problems, self.table, self.track, worker)
        finally:
            if self.table.exists():
                self.document["table"] = files.read(self.table, tables.FORMAT, tables.VERSION)
        step["died"] = found["died"]
        step["results"] = {name: found[name] for name in ("problems", "skipped", "untimed")}
        return True

    def bench(self, step: Report, worker: Worker) -> bool:
        def keep(so_far: Report) -> None:
            step["died"] = so_far["died"]
            step["results"] = {name: part for name, part in so_far.items() if name != "died"}
            self.save()

        found = suites.run(SHORT_BENCH, self.small, self.track, keep, worker)
        return all(row["right"] for row in suites.rows_of(found))


_STEPS: dict[str, Callable[[_Run, Report, Worker], bool]] = {
    "check": _Run.check,
    "tune": _Run.tune,
    "bench": _Run.bench,
}


def write(path: Path, small: bool, track: Track = untracked) -> None:
    """Run every step on the default device. The file is replaced as they go, so it is whole whenever they stop."""
    device = hardware.default_device()
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        tuned = Path(scratch, "tuned")
        run = _Run(path, small, track, device, tables.path_in(tuned, hardware.from_device(device)))
        for name, fill in _STEPS.items():
            step = run.document["steps"][name]
            step["status"] = "unfinished"
            run.save()
            # `check` sees halfwide as it is shipped, and `bench` sees it with the new table.
            folder = Path(scratch, "untuned") if name == "check" else tuned
            try:
                with Worker({"HALFWIDE_TUNING": str(folder)}) as worker:
                    is_right = fill(run, step, worker)
                step["status"] = DIED if step["died"] else PASSED if is_right else FAILED
            except Exception as error:
                death = error if isinstance(error, Died) else Died(f"raised {error!r}", traceback.format_exc())
                step["died"] = [*step["died"], death.record(name)]
                step["status"] = DIED
            finally:
                run.save()


def read(path: Path) -> Report:
    """Raise a `ValueError` that names the file and the cause, unless `write` made it."""
    return files.read(path, FORMAT, VERSION)
