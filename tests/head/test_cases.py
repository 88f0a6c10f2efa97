"""The shared cases on every route, against float64."""

from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.testing.head import cases
from halfwide.testing.head.cases import ALIGNED, LITTLE, cross_entropy
from halfwide.testing.head.operands import make, run
from tests.support.logprobs import check_logprob_case


def check(case, device, route):
    calls = check_logprob_case(case, device, route)
    if schedule := (cases.SCHEDULED | cases.GPU_SCHEDULED).get(case):
        assert {call.schedule for call in calls} == {schedule}
    if (device, route) == ("cuda", "triton") and case.tokens > 128:
        has_wgmma = hardware.from_device(torch.device("cuda", 0)).has_wgmma
        aligned = case.features % 8 == 0 and getattr(case, "weight", "rows") == "rows"
        assert {call.backend for call in calls} == {"sm90" if has_wgmma and aligned else "portable"}


@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_case(case, head_runner):
    check(case, head_runner.device, head_runner.route)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("case", cases.GPU_CASES, ids=str)
def test_large_case(case, route):
    with hw.options(route=route):
        check(case, "cuda", route)


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.features(150, 601, ALIGNED), ids=str)
def test_case_on_the_forced_portable_backend(case):
    with hw.options(backend="portable"):
        assert {call.backend for call in check_logprob_case(case, "cuda", "triton")} == {"portable"}


def test_gradients_are_rounded_once_however_many_blocks_there_are(head_device):
    """A second rounding is within the oracle's bounds, but changes about a third of the elements."""
    case = cross_entropy(301, 601, ALIGNED, reduction="none", batch_invariant=True)
    operands = make(case, head_device)
    whole, in_blocks = run(case, operands), run(replace(case, scratch=LITTLE), operands)
    for name in ("grad_hidden", "grad_weight"):
        assert (whole[name] != in_blocks[name]).float().mean() < 0.02
