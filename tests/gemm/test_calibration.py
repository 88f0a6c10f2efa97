"""The race that overrules the rule. The times in the saved sample are made up."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.cli.explain import explain_linear
from halfwide.dispatch import plans, races, tables, toolchain
from halfwide.gemm import calibration, race
from halfwide.gemm.records import tuning_key
from tests.support.checks import no_waiting, rand
from tests.support.vendor import stand_in_vendor

SAMPLE = (Path(__file__).parents[1] / "data" / "calibration-v1.json").read_text()
CARD = hardware.from_target("gfx942")
LARGE = 2048, 1024, 1024


def plan(shape=LARGE, dtype=torch.bfloat16, **arguments):
    with hw.options(target=CARD.arch):
        return explain_linear(*shape, dtype, **arguments)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def saved(monkeypatch):
    """The sample, on the set-up that it names."""
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    monkeypatch.setattr(toolchain, "triton_version", lambda: "3.6.0")
    path = races.path_for(CARD)
    path.parent.mkdir()
    path.write_text(SAMPLE)
    return path


def test_a_version_1_file_overrules_the_rule_only_for_a_clear_win(saved):
    call = plan()
    assert (call.route, call.why) == ("triton", f"calibration found triton 4.0x as fast as blas, says {saved}")
    assert plan(out_dtype=torch.bfloat16).route == "blas"


@pytest.mark.usefixtures("saved")
def test_a_race_speaks_only_for_calls_and_set_ups_like_its_own(monkeypatch):
    assert plan((255, 8192, 8192)).route == plan((1024, 1024, 1024)).route == plan((2048, 2048, 1027)).route == "blas"
    assert plan(dtype=torch.float16).route == "blas"
    monkeypatch.setattr(toolchain, "triton_version", lambda: "3.8.0")
    assert plan().route == "blas"


def test_precise_and_batch_invariant_calls_keep_their_route(saved):
    saved.write_text(SAMPLE.replace("900.0", "10.0"))
    assert plan().route == "widen"
    assert plan(precise=True).route == plan(batch_invariant=True).route == "triton"


@pytest.mark.usefixtures("saved")
def test_a_table_entry_outranks_the_race():
    entry = {tuning_key(plan().problem): {"route": None}}
    tables.merge(tables.user_path(CARD), CARD, {"mm": entry}, {})
    assert plan().route == "blas"


@pytest.mark.parametrize("text", ["{", SAMPLE.replace('"version": 1', '"version": 2'), SAMPLE.replace("100.0", "0")])
def test_an_unusable_file_is_ignored_and_kept(text, saved):
    saved.write_text(text)
    with pytest.warns(hw.TuningWarning, match=saved.name):
        assert plan().route == "blas"
    races.save(saved, "a set-up", {"float32": {"blas": 1.0}})
    assert saved.read_text() == text


def test_a_process_adopts_the_race_that_another_saved_first(saved):
    saved.unlink()
    assert plan().route == "blas"
    saved.write_text(SAMPLE)
    races.save(saved, calibration.setup_of(plan().problem), {"float32": {"blas": 1.0, "triton": 2.0}})
    assert plan().route == "triton"


class Card:
    """Runs large GEMMs with no shipped table, and counts the races."""

    def __init__(self, device, monkeypatch):
        self.device, self.monkeypatch, self.races = device, monkeypatch, 0
        self.x, self.weight = rand(2048, 1024, device=device), rand(1024, 1024, device=device)
        if device == "cpu":
            self.x, self.weight = rand(128, 64), rand(64, 64)
        run_race = race._race

        def counted(*arguments):
            self.races += 1
            return run_race(*arguments)

        monkeypatch.setattr(race, "_race", counted)

    def linear(self, **arguments):
        with hw.trace() as calls:
            result = hw.linear(self.x, self.weight, **arguments)
        (call,) = calls
        torch.testing.assert_close(result.double(), self.x.double() @ self.weight.double().t(), rtol=1e-4, atol=1e-3)
        return call

    def change_vendor(self, change):
        """Have `change` follow each of the vendor's GEMMs with an FP32 result."""
        addmm = torch.addmm

        def changed(*arguments, **named):
            result = addmm(*arguments, **named)
            if "out_dtype" in named:
                change(result)
            return result

        self.monkeypatch.setattr(torch, "addmm", changed)

    def slow_the_vendor(self):
        self.change_vendor(lambda _: time.sleep(0.02) if self.device == "cpu" else torch.cuda._sleep(4_000_000))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "nothing")
    if request.param == "cuda":
        if explain_linear(*LARGE, torch.bfloat16).route != "blas":
            pytest.skip("the rule does not pick the vendor on this card")
        yield Card("cuda", monkeypatch)
        return
    for module, name, small in [(race, "COLUMNS", 64), (race, "DEPTH", 64), (race, "MOST_ROWS", 128)]:
        monkeypatch.setattr(module, name, small)
    monkeypatch.setattr(calibration, "MIN_SIDE", 64)
    monkeypatch.setattr(calibration, "MIN_PRODUCTS", 1)
    monkeypatch.setattr(race, "_may_run_now", lambda problem: True)
    with stand_in_vendor(), hw.options(target=CARD.arch):
        yield Card("cpu", monkeypatch)


def test_one_race_finds_a_slow_vendor_and_serves_later_runs(card):
    card.slow_the_vendor()
    random_state = torch.get_rng_state() if card.device == "cpu" else torch.cuda.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: hw.linear(card.x, card.weight), range(2)))
    call = card.linear()
    assert call.route == ("widen" if card.device == "cpu" else "triton")
    assert call.why.startswith("calibration found")
    assert torch.equal(random_state, torch.get_rng_state() if card.device == "cpu" else torch.cuda.get_rng_state())
    with deterministic():
        assert card.linear().route == "blas"

    plans.cache.clear()
    races.known.cache_clear()
    assert card.linear().why == call.why
    assert card.races == 1


def test_the_race_is_no_part_of_the_trace_and_drops_a_wrong_route(card):
    card.change_vendor(lambda result: result.mul_(1.1))
    assert card.linear().route == "blas"  # which calls `torch.mm` here
    (times,) = json.loads(races.path_for(card.linear().problem.hardware).read_text())["races"].values()
    assert "widen" in times["float32"]
    assert "blas" not in times["float32"]


@pytest.mark.filterwarnings("ignore::halfwide.FallbackWarning")
def test_calls_that_start_no_race(card, monkeypatch):
    card.linear(batch_invariant=True)
    hw.explain(hw.linear, card.x, card.weight)
    for setting in (deterministic(), hw.options(route="blas"), hw.options(avoid="triton")):
        with setting:
            card.linear()
    monkeypatch.setenv("HALFWIDE_TUNING", "off")
    card.linear()
    assert card.races == 0


def test_a_device_with_a_shipped_table_is_not_calibrated():
    assert races.path_for(hardware.from_target("sm_90")) is None
    assert races.path_for(hardware.from_target("sm_80")).name == "sm_80-108.calibration.json"


def test_a_race_without_memory_is_given_up_and_not_saved(card):
    def run_out(result):
        if len(result) > 16:  # the probe of the build is smaller
            raise torch.OutOfMemoryError("planted")

    card.change_vendor(run_out)
    call = card.linear()
    plans.cache.clear()
    assert card.linear().route == call.route == "blas"
    assert card.races == 1
    assert not races.path_for(call.problem.hardware).exists()


@pytest.mark.parametrize("folder", ["file/folder", "~no-such-user/folder"])
def test_a_race_counts_where_it_cannot_be_saved(folder, card, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFWIDE_TUNING", folder)
    card.slow_the_vendor()
    assert card.linear().why.startswith("calibration found")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.gpu
def test_no_race_runs_in_a_capture_or_where_waiting_is_forbidden(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "nothing")
    card = Card("cuda", monkeypatch)
    with no_waiting():
        wanted = hw.linear(card.x, card.weight)
    plans.cache.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = hw.linear(card.x, card.weight)
    graph.replay()
    assert torch.equal(captured, wanted)
    assert card.races == 0
