"""`halfwide bench drop-ins`: every step is checked beside torch's, and the check can fail."""

import json

import pytest

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.embedding import drop_ins
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("one_thread")


def test_each_step_is_checked_and_a_wrong_one_fails_the_run(tmp_path, monkeypatch):
    wrong = drop_ins.OPTIMIZERS["SGD"]._replace(fused=hw.optim.SGD(0.101))
    monkeypatch.setitem(drop_ins.OPTIMIZERS, "wrong", wrong)
    monkeypatch.setattr(timing, "host_microseconds", lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))
    printed = run("bench", "drop-ins", "--small", "--save", tmp_path / "run.json", status=1).stdout
    rows = json.loads((tmp_path / "run.json").read_text())["drop-ins"]["rows"]
    assert [row["right"] for row in rows] == [True, True, True, False] * len(drop_ins.CASES)
    assert "WRONG" in printed
