"""The shared cases on every route, against float64."""

import pytest
import torch

from halfwide import hardware
from halfwide.dispatch.routes import RouteError
from halfwide.testing.grouped import cases
from halfwide.testing.grouped.cases import ALIGNED, ODD, UNEVEN, add_wgrad, dgrad, forward, wgrad
from tests.support.experts import check_expert_case


def check(case, device, route):
    if route == "blas" and case.precise:
        with pytest.raises(RouteError, match="precise"):
            cases.verify_on(route, case, device)
    else:
        check_expert_case(case, device, route)


@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_case(case, expert_runner):
    check(case, expert_runner.device, expert_runner.route)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "blas", "torch"])
@pytest.mark.parametrize("case", cases.GPU_CASES, ids=str)
def test_large_case(case, route):
    check(case, "cuda", route)


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["stacked", "reversed"])
@pytest.mark.parametrize("op", [forward, dgrad, wgrad, add_wgrad], ids=["forward", "dgrad", "wgrad", "add_wgrad"])
def test_aligned_cases_reach_the_sm90_kernels_and_odd_ones_do_not(op, storage):
    if not hardware.from_device(torch.device("cuda", 0)).has_wgmma:
        pytest.skip("needs a Hopper GPU")
    calls = [check_expert_case(op(UNEVEN, *widths, storage=storage), "cuda", "triton") for widths in (ALIGNED, ODD)]
    assert [call.backend for call in calls] == ["sm90", "portable"]
