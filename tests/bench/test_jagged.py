"""`halfwide bench jagged`: every call is checked beside the other variants, and the check can fail."""

import json

import pytest
import torch

from halfwide.bench import timing
from halfwide.bench.embedding import jagged, jagged_steps
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(jagged, "WORKLOADS", {"few": jagged_steps.WORKLOADS["multi-hot 2048"]})
    monkeypatch.setattr(timing, "host_microseconds", timing_once)


def timing_once(variants, device, **_):
    return timing.queued_microseconds(variants, device)


def test_a_peer_that_differs_fails_the_run(tmp_path, monkeypatch):
    libraries, _ = jagged._libraries(torch.device("cpu"), [])
    wrong = libraries[jagged.OURS]._replace(permuting_class=lambda *_, device: torch.clone)
    monkeypatch.setattr(jagged, "_libraries", lambda *_: (libraries | {jagged.PEER: wrong}, "0.0"))
    printed = run("bench", "jagged", "--small", "--save", tmp_path / "run.json", status=1).stdout
    rows = json.loads((tmp_path / "run.json").read_text())["jagged"]["rows"]
    assert [row["workload"] for row in rows if not row["right"]] == ["few, column-wise"]
    assert [len(row["calls"]) for row in rows] == [3, 3, 4, 1, 6, 6, 6]
    assert "WRONG" in printed


@pytest.mark.fbgemm
def test_fbgemm_gives_the_same_results():
    pytest.importorskip("fbgemm_gpu", reason="FBGEMM level: run make test-fbgemm")
    section = jagged.run(torch.device("cpu"), True, {}, [])
    assert all(row["right"] and jagged.PEER in row["wall_microseconds"] for row in section["rows"])
    assert section["device"]["worst"] > 0
