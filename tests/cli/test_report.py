"""`halfwide report`: its file, what it survives, and what it keeps to itself."""

import functools
import getpass
import json
import os
import platform
from pathlib import Path

import pytest
import torch

from halfwide import hardware
from halfwide.bench import card_report, search, suites
from halfwide.bench.anonymity import anonymous
from halfwide.bench.progress import measured
from halfwide.dispatch import tables
from halfwide.testing import outcomes
from halfwide.testing.isolation import Runner
from tests.support import crashes
from tests.support.commands import run

CPU = torch.device("cpu")
SAMPLE = Path(__file__).parents[1] / "data" / "report-v1.json"
STEPS = "check", "tune", "bench"
EVERY_PROBLEM = search.problems_of(None, True, CPU)


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    checks = [check for check in outcomes.checks(CPU) if check.route == "widen"][:2]
    problems = search.problems_of(["gemms"], True, CPU)[1:3]
    monkeypatch.setattr(hardware, "default_device", lambda: CPU)
    monkeypatch.setattr(outcomes, "checks", lambda device: iter(checks))
    monkeypatch.setattr(search, "problems_of", lambda *arguments: problems)
    monkeypatch.setattr(card_report, "SHORT_BENCH", ["gemms"])


@pytest.fixture
def _no_children(monkeypatch):
    """Each takes seconds to start."""
    monkeypatch.setattr(card_report, "Worker", lambda variables: Runner())
    monkeypatch.setattr(suites.timing, "device_microseconds", lambda variants, *_, **__: dict.fromkeys(variants, 1.0))


def statuses(path):
    return [card_report.read(path)["steps"][name]["status"] for name in STEPS]


def tune_or_die(key, *arguments):
    return crashes.segfault() if "x160x" in key else search._tune_one(key, *arguments)


def one_row_and_then_die(device, small, limits, skipped, track):
    measured({"workload": "the first", "right": True, "tables": tables.user_path(hardware.CPU).exists()})
    os._exit(3)


def one_row(device, small, limits, skipped, track):
    return {"rows": [{"workload": "the last", "right": True}]}


def plant_a_crash_in_every_step(monkeypatch):
    first, second = outcomes.checks(CPU)
    monkeypatch.setattr(outcomes, "checks", lambda device: [first._replace(verify=crashes.abort), second])
    monkeypatch.setattr(search, "_tune_one", tune_or_die)
    monkeypatch.setattr(card_report, "SHORT_BENCH", ["logprobs", "bags"])
    monkeypatch.setitem(suites.SECTIONS, "logprobs", one_row_and_then_die)
    monkeypatch.setitem(suites.SECTIONS, "bags", one_row)


@pytest.mark.stress
def test_it_survives_a_crash_in_every_step(tmp_path, monkeypatch):
    plant_a_crash_in_every_step(monkeypatch)
    printed = run("report", "--save", tmp_path / "report.json", status=1).stdout
    document = card_report.read(tmp_path / "report.json")
    check, tune, bench = (document["steps"][name] for name in STEPS)
    assert statuses(tmp_path / "report.json") == ["died"] * 3
    for step, how in ((check, "killed by SIGABRT"), (tune, "killed by SIGSEGV"), (bench, "exited with status 3")):
        (death,) = step["died"]
        assert death["how"].endswith(how)
        assert f"DIED in {death['during']}: the process {death['how']}" in printed

    assert [row["status"] for row in check["results"]["outcomes"]] == ["crashed", "right"]
    assert "LLVM ERROR" in check["died"][0]["output"]
    assert "<path>/halfwide/testing/outcomes.py" in check["died"][0]["output"]
    assert list(document["table"]["entries"]["mm"]) == [row["key"] for row in tune["results"]["problems"]] != []
    assert bench["results"]["unfinished"] == {"logprobs": [{"workload": "the first", "right": True, "tables": True}]}
    assert bench["results"]["bags"]["rows"][0]["workload"] == "the last"

    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]  # the user's tables would be here too
    text = (tmp_path / "report.json").read_text()
    assert not any(private in text for private in (str(tmp_path), str(SAMPLE.parents[2]), str(Path.home())))


def shape_of(value):
    """The fields that version 1 promises."""
    steps = {name: sorted(step) for name, step in value["steps"].items()}
    check, tune, _ = (value["steps"][name]["results"] for name in STEPS)
    row = tune["problems"][0].keys() - {"op"}  # a report from before other ops were tuned has none
    return [*map(sorted, (value, value["table"], tune, row, check["outcomes"][-1])), steps]


@pytest.mark.usefixtures("_no_children")
def test_a_sound_run_passes_and_has_the_fields_of_version_1(tmp_path):
    result = run("report", "--small", "--save", tmp_path / "report.json", "--json")
    assert json.loads(result.stdout) == card_report.read(tmp_path / "report.json")
    assert statuses(tmp_path / "report.json") == ["passed"] * 3
    assert shape_of(json.loads(result.stdout)) == shape_of(card_report.read(SAMPLE))
    assert not tables.user_path(hardware.CPU).exists()


def test_a_version_1_report_still_loads_and_its_table_can_be_kept():
    printed = run("report", "--load", SAMPLE, status=1).stdout
    assert "check died: 1 crashed, 1 right\n  DIED in mm on widen" in printed
    assert "tune passed: beat the rule on 0 of 2 problems" in printed
    assert "bench passed: 1 timed, 0 wrong" in printed
    own = tables.user_path(hardware.CPU)
    assert not own.exists()

    tables.merge(own, hardware.CPU, {"mm": {"mine": {"route": "widen"}}}, {})
    run("report", "--load", SAMPLE, "--keep-table", status=1)
    assert set(tables.read(own, hardware.CPU)["mm"]) == {"mine", *card_report.read(SAMPLE)["table"]["entries"]["mm"]}


@pytest.mark.usefixtures("_no_children")
def test_a_wrong_result_fails_its_step_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(card_report, "SHORT_BENCH", ["bags"])
    monkeypatch.setitem(suites.SECTIONS, "bags", lambda *arguments: {"rows": [{"right": False}]})
    assert "bench failed: 1 timed, 1 wrong" in run("report", "--save", tmp_path / "report.json", status=1).stdout
    assert statuses(tmp_path / "report.json") == ["passed", "passed", "failed"]


@pytest.mark.usefixtures("_no_children")
def test_it_tunes_every_gemm_and_a_few_problems_of_each_other_op(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "problems_of", lambda *arguments: EVERY_PROBLEM)
    monkeypatch.setattr(search, "search", lambda *task: search.Finding("the rule", "the rule", {}, {}))
    monkeypatch.delitem(card_report._STEPS, "bench")
    card_report.write(tmp_path / "report.json", small=True)
    counts = {op: len(own) for op, own in card_report.read(tmp_path / "report.json")["table"]["entries"].items()}
    assert counts == dict.fromkeys(search.PARTS, 3) | {"mm": len(search.distinct(EVERY_PROBLEM, ["mm"]))}


def throw(error, *arguments):
    raise error


@pytest.mark.usefixtures("_no_children")
def test_an_error_in_the_command_itself_costs_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "problems_of", functools.partial(throw, KeyError("gfx9999")))
    assert "raised KeyError('gfx9999')" in run("report", "--save", tmp_path / "report.json", status=1).stdout
    assert statuses(tmp_path / "report.json") == ["passed", "died", "passed"]


@pytest.mark.usefixtures("_no_children")
def test_ctrl_c_leaves_a_whole_file_with_the_table_so_far(tmp_path, monkeypatch):
    searches = iter([search.search, functools.partial(throw, KeyboardInterrupt)])
    monkeypatch.setattr(search, "search", lambda *task: next(searches)(*task))
    with pytest.raises(KeyboardInterrupt):
        card_report.write(tmp_path / "report.json", small=True)
    assert statuses(tmp_path / "report.json") == ["passed", "unfinished", "not run"]
    assert len(card_report.read(tmp_path / "report.json")["table"]["entries"]["mm"]) == 1
    assert "tune unfinished" in run("report", "--load", tmp_path / "report.json", status=1).stdout


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"halfwide-report",\n "version": 1', '"halfwide-report",\n "version": 2', "has version 2"),
        ('"steps"', '"step"', "is corrupt"),
        ('"compute_units": 1', '"compute_units": 48', "measured on another device"),
        ('"halfwide-tuning"', '"other"', "is not a tuning table"),
        ('"table"', '"chair"', "holds no tuning table"),
    ],
)
def test_a_report_that_cannot_be_used_is_refused(old, new, cause, tmp_path):
    (tmp_path / "report.json").write_text(SAMPLE.read_text().replace(old, new))
    assert cause in run("report", "--load", tmp_path / "report.json", "--keep-table", status=2).stderr
    assert not tables.user_path(hardware.CPU).exists()


def test_bad_arguments_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(card_report, "write", None)
    assert "can be written" in run("report", "--save", tmp_path / "missing" / "report.json", status=2).stderr
    tables.merge(tmp_path / "mine.json", hardware.CPU, {}, {})
    assert "left as it is" in run("report", "--save", tmp_path / "mine.json", status=2).stderr
    monkeypatch.setenv("HALFWIDE_TUNING", "off")
    assert "HALFWIDE_TUNING is off" in run("report", "--keep-table", status=2).stderr


@pytest.fixture
def _ada_on_radeon(monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda path: r"C:\Users\Ada King")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "radeon")


@pytest.mark.usefixtures("_ada_on_radeon")
@pytest.mark.parametrize(
    ("text", "sent"),
    [
        (
            'File "/home/bob/my env/site-packages/triton/runtime/jit.py", line 3',
            'File "<path>/triton/runtime/jit.py", line 3',
        ),
        (r"at C:\Users\Ada King\work\halfwide\head\ops.py:41", "at <path>/halfwide/head/ops.py:41"),
        (r"OSError('C:\\Users\\ADAKIN~1\\AppData')", "OSError('<path>')"),
        ("in c:/users/ada king/cache now", "in <path> now"),
        (r"\\fileserver\bob\torch_hip.dll+0x0", "<path>"),
        ("gcc /tmp/x1/main.c -I/home/bob/include -o ~bob/a.so", "gcc <path>/main.c <path> -o <path>/a.so"),
        ("PATH=/home/bob:/home/eve/bin", "PATH=<path>:<path>"),
        ("ADA@radeon.example.org: torchinductor_ada", "<user>@<host>: torchinductor_<user>"),
        ("adagrad reads 3 GB/s, 1 / 2 of 16-bit->FP32", "adagrad reads 3 GB/s, 1 / 2 of 16-bit->FP32"),
    ],
)
def test_nothing_names_the_machine_or_its_owner(text, sent):
    assert anonymous({"died": [{"output": text}]}) == {"died": [{"output": sent}]}


@pytest.mark.usefixtures("_ada_on_radeon")
def test_a_variable_loses_its_path_and_the_card_keeps_its_name():
    card = {"hardware": {"name": "AMD Radeon RX 7900"}}
    given = {"HALFWIDE_TUNING": "clients/big bank", "HALFWIDE_ROUTE": "mm=widen"}
    assert anonymous(card | {"environment": given}) == card | {"environment": given | {"HALFWIDE_TUNING": "<path>"}}
