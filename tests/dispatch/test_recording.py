"""A tape gives what the function would, or else the function is called."""

import weakref

import pytest
import torch

from halfwide.dispatch.launcher import Launched
from halfwide.dispatch.recording import CALLS_BEFORE_RECORDING, Replayer, as_step
from halfwide.dispatch.tape import NUMBER, DirectStep, HostStep, Layout, Tape, View

FOREIGN = torch.ones(4)


def calls_and_results(function, inputs, max_bytes=2**20):
    """Whether the function itself ran on the last of the `inputs`, and the results for those."""
    calls = []
    replayer = Replayer(lambda tensors, setting: calls.append(setting) or function(*tensors), max_bytes)
    recorded, last = inputs
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        replayer(recorded)
    calls.clear()
    results = replayer(last)
    return bool(calls), results


def test_views_writes_and_results_follow_the_new_tensors():
    def function(x):
        scratch = x.new_empty(2, 4)
        scratch[0], scratch[1] = x, x.flip(0)
        largest, place = scratch[1, 1:].max(0)
        torch.mul(x[:2], largest, out=scratch[0, 2:])
        return [scratch.t(), place, None, torch.cat([x.view(torch.int16), place.view(1).short()])]

    inputs = [torch.rand(4)], [torch.rand(12)[8:]]
    was_called, results = calls_and_results(function, inputs)
    assert not was_called
    torch.testing.assert_close(results, function(*inputs[1]), rtol=0, atol=0)


def test_a_tape_holds_no_memory():
    replayer, memory = Replayer(lambda tensors, _: [2 * tensors[0] + 1], 2**20), []
    for _ in range(CALLS_BEFORE_RECORDING + 2):
        memory += [weakref.ref(own.untyped_storage()) for x in [torch.rand(4)] for own in (x, *replayer([x]))]
    assert [reference() for reference in memory] == [None] * len(memory)


def test_an_effect_on_the_host_is_repeated():
    seen = []
    note = as_step(lambda x: seen.append(x.tolist()))
    was_called, _ = calls_and_results(lambda x: note(x + 1) or [], ([torch.zeros(1)], [torch.ones(1)]))
    assert not was_called
    assert seen == [[1.0]] * (CALLS_BEFORE_RECORDING + 1) + [[2.0]]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: [x * x[0].item()], id="reads a value"),
        pytest.param(lambda x: [x + FOREIGN], id="uses another tensor"),
        pytest.param(lambda x: [FOREIGN], id="returns another tensor"),
        pytest.param(lambda x: [x.repeat(2**17).sum()], id="allocates too much"),
    ],
)
def test_what_no_tape_can_hold_is_called(function):
    was_called, _ = calls_and_results(function, ([torch.rand(4)], [torch.rand(4)]))
    assert was_called


def test_inputs_that_share_memory_are_not_recorded():
    x, y = torch.rand(2, 4)
    _, (difference,) = calls_and_results(lambda a, b: [a - b], ([x, x], [x, y]))
    assert torch.equal(difference, x - y)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("host_steps", [[], [HostStep(list, (), {})]], ids=["as one function", "step by step"])
def test_direct_launches_get_this_replays_stream_numbers_and_addresses(packs, host_steps):
    made, words = [], Layout((4,), (1,), torch.int32)

    def launch(*arguments):
        *head, last = arguments
        made.append((*head, *last) if packs else arguments)

    def step(programs, *leading):
        direct = launch, ("binary",), packs, None
        return DirectStep(Launched(None, programs, 1, 0, ("fixed",), direct), leading)

    whole, part, count = View(2, 0, words, True), View(2, 8, words, False), View(1, 0, NUMBER, True)
    steps = [step(3, part, None, count), step(5, View(0, 4, words, False), whole, 7), *host_steps]
    first, second = torch.zeros(2, 4, dtype=torch.int32)
    Tape(torch.device("cpu"), [], steps, [], lambda: 99).play([first, 20, second])
    assert made == [
        (3, 1, 1, 99, "binary", second.data_ptr() + 8, None, 20, "fixed"),
        (5, 1, 1, 99, "binary", first.data_ptr() + 4, second.data_ptr(), 7, "fixed"),
    ]
