"""A small batch's update is made ready in the forward pass, from lookups that are parts of one tensor."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import halfwide as hw
from halfwide.dispatch.buffers import Part
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import counting_bags, look_up, rows
from tests.support.checks import runs_on

LOOKUPS = [1, 3, 1], [0, 2, 3]


def watched():
    return FlopCounterMode(display=False)


@pytest.fixture
def device(kernel_runner):
    """The interpreter's CPU shares its scratch too."""
    with mock.patch("halfwide.dispatch.buffers.shares_scratch", return_value=True):
        yield kernel_runner.device


@pytest.mark.parametrize("update_route", ["triton", "torch"])
def test_either_route_updates_from_parts(update_route, device):
    case = BagCase(((9, 36), (5, 36)), "rowwise_adagrad", pooling="mean", faulty=True, steps=1)
    with hw.options(avoid={"embedding_update": "triton"} if update_route == "torch" else {}):
        verdict = cases.verify(case, device)
    assert verdict.fault is None
    assert [call.route for call in verdict.calls] == ["triton", update_route]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    ("mode", "create_graph"),
    [(contextlib.nullcontext, False), (contextlib.nullcontext, True), (watched, False)],
)
def test_a_retained_graph_updates_again_and_a_freed_one_refuses(mode, create_graph, device):
    bags = counting_bags(device)
    with runs_on("triton"):
        output = look_up(bags, *LOOKUPS)
        assert {type(field) for field in output.grad_fn.prepared.listed} == {Part, type(None)}
        with mode():
            output.sum().backward(retain_graph=True, create_graph=create_graph)
        output.sum().backward()
    assert output.grad_fn.prepared is None
    with pytest.raises(RuntimeError, match="a second time"):
        output.sum().backward()
    assert rows(bags) == [1, -2, 3, 2, 5]


def test_a_checkpoint_saves_the_same_whoever_watches_its_backward_pass(device):
    bags = counting_bags(device)
    with runs_on("triton"):
        loss = checkpoint(lambda: (look_up(bags, *LOOKUPS) * torch.ones((), device=device)).sum(), use_reentrant=False)
        with watched():
            loss.backward()
    assert rows(bags) == [1, 0, 3, 3, 5]
