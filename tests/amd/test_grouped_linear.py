"""A training step of `GroupedLinear` on each target's own assembly. No route is forced, so a fallback fails."""

import pytest

pytest.importorskip("triton")

import torch

import halfwide as hw
from tests.amd.targets import TARGETS, simulate
from tests.support.grouped_linear import SIZES, check_step, make, parameters

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_a_step_runs_on_our_kernels(target, dtype, fused):
    layer = make(dtype=dtype, fused=fused, bias=False)
    weights = parameters(layer, "weight")
    reachable = [weight.detach() for weight in weights] + [weight.main_grad for weight in weights if fused]
    with simulate(target, reachable), hw.options(strict=True):
        check_step(layer, "triton", torch.tensor(SIZES))
