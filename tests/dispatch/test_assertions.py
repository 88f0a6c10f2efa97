"""Deferred assertions, which stand in for the device's own on ROCm."""

import subprocess
import sys

import pytest
import torch

from halfwide.dispatch import assertions
from tests.support.deferred import Lagging, as_on_rocm


@pytest.fixture(autouse=True)
def _on_rocm():
    with as_on_rocm():
        yield


def defer(holds, message="a rule"):
    values = torch.tensor([0.0, -3.0, 1e-40, 0.1])
    assertions.defer(torch.tensor(holds), message, spoiled := values.clone())
    return values, spoiled


@pytest.mark.parametrize(("holds", "fails"), [(True, False), ([1], [0])])
def test_a_failure_spoils_at_once_and_is_reported_once_when_it_arrives(holds, fails):
    with Lagging() as device:
        before, after = defer(holds, "the first rule")
        _, spoiled = defer(fails, "the second rule")
        defer(holds, "the second rule")
        assertions.report()
    assert torch.equal(before, after)
    assert not spoiled.isfinite().any()
    device.catch_up()
    with pytest.raises(ValueError, match=r"^the second rule\. The GPU found"):
        defer(holds)
    defer(holds)


def test_a_failure_is_not_held_up_by_a_slower_stream():
    with Lagging():
        defer(True)
    defer(False)
    with pytest.raises(ValueError, match="a rule"):
        assertions.report()


def test_words_are_used_again_but_never_while_a_copy_is_on_its_way():
    with Lagging() as device:
        for number in range(300):
            defer(number != 0, f"rule {number}")
    device.catch_up()
    with pytest.raises(ValueError, match=r"^rule 0\. "):
        assertions.report()
    for _ in range(1000):
        defer(True)
    assert len(assertions.pending) + len(assertions._free_words) == 512


def test_a_word_from_inference_mode_serves_a_later_training_step():
    with torch.inference_mode():
        defer(True)
    defer(False)
    with pytest.raises(ValueError, match="a rule"):
        assertions.report()


def test_a_sound_replay_of_a_graph_does_not_hide_a_failed_one(monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    monkeypatch.setattr(assertions, "_is_capturing", lambda tensor: True)
    assertions._free_words.append(assertions._take_word(is_pinned=False))  # as a warm-up leaves it
    graph = make_fx(lambda holds, values: assertions.defer(holds, "a rule", values))(torch.tensor([1]), torch.ones(2))
    for _ in range(2):
        assertions.report()
        for holds in (1, 0, 1):
            graph(torch.tensor([holds]), torch.ones(2))
        with pytest.raises(ValueError, match="a rule"):
            assertions.report()


def test_a_failure_in_the_last_call_is_printed_at_exit():
    program = (
        "import torch; from halfwide.dispatch import assertions\n"
        "assertions.defer(torch.tensor(False), 'a rule', torch.ones(1))"
    )
    assert "halfwide: a rule." in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
