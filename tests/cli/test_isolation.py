"""A crash that ends a process costs only the piece of work that it happened in."""

import functools
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.nn.functional as F

from halfwide import _compat, hardware
from halfwide.bench import suites, timing
from halfwide.bench.gemm import measure as gemms
from halfwide.bench.grouped import rehearsal, trials
from halfwide.bench.models import curves, moe
from halfwide.cli import output
from halfwide.testing import isolation, outcomes
from halfwide.testing.isolation import IN_PROCESS, Died, Runner, Worker
from tests.support import crashes
from tests.support.commands import run

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def chatter(count, emit):
    os.write(1, b"a library prints to standard output\n")
    for number in range(count):
        emit(number)
    return os.getpid(), os.environ["HALFWIDE_TUNING"]


@pytest.mark.stress
def test_a_worker_lasts_until_it_dies_and_then_says_how(capsys):
    emitted = []
    with Worker({"HALFWIDE_TUNING": "off"}) as worker:
        first, setting = worker.call(chatter, 3, emit=emitted.append)
        assert (emitted, setting) == ([0, 1, 2], "off")
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(Died, match="was killed by SIGABRT") as death:
            worker.call(crashes.abort)
        assert death.value.output.startswith("LLVM ERROR: Cannot select\nFatal Python error: Aborted")
        assert "in abort" in death.value.output
        with pytest.raises(Died, match="exited with status 1") as death:
            worker.call(int, "one")
        assert death.value.output.endswith("ValueError: invalid literal for int() with base 10: 'one'")
    printed = capsys.readouterr()
    assert not printed.out
    assert "a library prints" in printed.err


def hang(emit):
    emit(os.getpid())
    time.sleep(600)


def test_ctrl_c_ends_a_worker_that_hangs():
    def interrupt(child):
        raise KeyboardInterrupt(child)

    with pytest.raises(KeyboardInterrupt) as interrupted, Worker() as worker:
        worker.call(hang, emit=interrupt)
    assert not psutil.pid_exists(*interrupted.value.args)


def test_an_access_violation_on_windows_is_named_by_its_code():
    assert isolation.describe_exit(3221225477) == "was ended by exception 0xC0000005"


@pytest.mark.parametrize(
    ("hip", "flag", "isolated"), [(None, None, False), ("7.2", None, True), ("7.2", False, False), (None, True, True)]
)
def test_commands_isolate_their_work_on_rocm(hip, flag, isolated, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert isinstance(output.runner(flag), Worker) if isolated else output.runner(flag) is IN_PROCESS


class Doomed(Runner):
    """A worker that dies in each call that `is_fatal`, without the seconds that a real one takes to start."""

    def __init__(self, is_fatal):
        self.is_fatal = is_fatal

    def call(self, function, *arguments, emit=None):
        if self.is_fatal(*arguments):
            raise Died("was killed by SIGSEGV", "its last words")
        return super().call(function, *arguments, emit=emit)


def test_check_gives_up_on_a_route_that_keeps_dying_and_goes_on_with_the_next():
    checks = [check for check in outcomes.checks(CPU) if check.op == "mm"]
    doomed, sound = ([check for check in checks if check.route == route] for route in ("blas", "widen"))
    rows = list(outcomes.run([*doomed[:7], sound[0]], Doomed(lambda check: check.route == "blas")))
    assert [row["status"] for row in rows] == ["crashed"] * 5 + ["skipped"] * 2 + ["right"]


def test_check_starts_afresh_when_a_crash_has_lost_the_device(monkeypatch):
    def lost():
        raise RuntimeError("hipErrorIllegalAddress")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lost)
    with pytest.raises(RuntimeError, match="hipErrorIllegalAddress"):  # which ends a real worker
        list(outcomes.run([outcomes.Check("mm", "widen", "a case", lost)], Runner()))


@pytest.mark.parametrize(
    ("command", "is_fatal", "said"),
    [
        (["check", "--report"], lambda check: True, "The process was killed by SIGSEGV.\nits last words"),
        (["tune", "gemms", "--save"], lambda key, *rest: "x20x" in key, "of 3 problems; 1 ended their process"),
        (["bench", "gemms", "--save"], lambda *arguments: len(arguments) > 2, "DIED in gemms"),
        (["bench", "gemms", "--save"], lambda *arguments: True, "nothing could be measured"),
    ],
)
def test_each_command_reports_a_death_and_fails(command, is_fatal, said, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "default_device", lambda: CPU)
    monkeypatch.setattr(timing, "device_microseconds", lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))
    monkeypatch.setattr(output, "Worker", functools.partial(Doomed, is_fatal))
    assert said in run(*command, tmp_path / "saved.json", "--isolate", status=1).output


# Saving as it goes

KILLED_IN_THE_THIRD_ROW = """
import os, sys
from halfwide.bench import timing
from halfwide.cli.app import app

lives = iter(range({lives}))

def timer(variants, *args, **kwargs):
    if next(lives, None) is None:
        os._exit(9)
    return dict.fromkeys(variants, 1.0)

timing.device_microseconds = timer
app(sys.argv[1:])
"""


@pytest.mark.parametrize(("command", "lives"), [("bench", 3), ("tune", 4)])
@pytest.mark.stress
def test_what_was_measured_outlives_the_command_itself(command, lives, tmp_path):
    program = KILLED_IN_THE_THIRD_ROW.format(lives=lives)
    arguments = command, "invariant-heads", "--small", "--no-isolate", "--save", tmp_path / "saved.json"
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == 9
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert len(saved["unfinished"]["invariant-heads"] if command == "bench" else saved["entries"]["mm"]) == 2


def test_a_save_that_fails_halfway_leaves_the_one_before(tmp_path, monkeypatch):
    saves = iter([None])

    def fsync(descriptor):
        if next(saves, "full") == "full":
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(timing, "device_microseconds", lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))
    assert "No space" in run("bench", "gemms", "--small", "--save", tmp_path / "run.json", status=2).stderr
    assert len(json.loads((tmp_path / "run.json").read_text())["unfinished"]["gemms"]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_an_earlier_report_stays_until_there_is_something_to_save(tmp_path, monkeypatch):
    def too_large(*args):
        raise torch.OutOfMemoryError

    (tmp_path / "run.json").write_text("earlier")
    monkeypatch.setattr(gemms, "_measure", too_large)
    monkeypatch.setattr(suites, "_ceilings", lambda device, small: {})
    assert "everything was skipped" in run("bench", "gemms", "--save", tmp_path / "run.json", status=2).stderr
    assert (tmp_path / "run.json").read_text() == "earlier"


# torch._grouped_mm


def rehearse_with(grouped_mm, device):
    _compat.grouped_mm = grouped_mm
    rehearsal._rehearse(CPU)


@pytest.fixture
def _forget_rehearsals():
    rehearsal.is_fatal.cache_clear()
    yield
    rehearsal.is_fatal.cache_clear()


@pytest.mark.usefixtures("_forget_rehearsals")
@pytest.mark.parametrize(("grouped_mm", "is_kept"), [(crashes.segfault, False), (F.grouped_mm, True)])
@pytest.mark.stress
def test_on_rocm_the_grouped_peer_is_called_only_if_it_survives_elsewhere(grouped_mm, is_kept, monkeypatch):
    """`F.grouped_mm` takes other arguments, and so stands for a build that refuses the call."""
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(rehearsal, "_rehearse", functools.partial(rehearse_with, grouped_mm))
    called = []
    names = [trials.GRAPHED, trials.GROUPED, f"{trials.GROUPED} + add_"]
    peers = trials.working({name: lambda name=name: lambda: called.append(name) for name in names}, GPU)
    assert list(peers) == called == (names if is_kept else [trials.GRAPHED])


def test_the_rehearsal_makes_calls_that_torch_accepts(monkeypatch):
    shapes, stock = [], _compat.grouped_mm
    monkeypatch.setattr(_compat, "grouped_mm", lambda *args: shapes.append((out := stock(*args)).shape) or out)
    rehearsal._rehearse(CPU)
    assert shapes == [(64, 64), (64, 64), (2, 64, 64)]


@pytest.mark.usefixtures("_forget_rehearsals")
def test_nothing_is_rehearsed_on_nvidia(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(rehearsal, "Worker", None)
    assert not rehearsal.is_fatal(GPU)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("workload", [moe.measure, curves.WORKLOADS["Mixture of experts"]])
def test_whole_models_do_without_a_fatal_grouped_peer(workload, monkeypatch):
    monkeypatch.setattr(rehearsal, "is_fatal", lambda device: True)
    monkeypatch.setattr(curves, "STEPS", 2)
    for owner, name in ((torch, "_grouped_mm"), (F, "grouped_mm")):
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: pytest.fail("this would have ended the process"))
    (row,) = workload(CPU, True, [])
    assert len(row["ways"]) > 1
    assert moe.STOCK not in row["ways"]
