"""An expert layer compiles and launches for NVIDIA's targets, and runs by default. `tests/amd` has AMD's."""

import itertools
import re
from dataclasses import replace

import pytest

pytest.importorskip("triton")

import halfwide as hw
from halfwide.testing.moe.cases import ALIGNED, ODD, gpt_oss
from halfwide.testing.moe.operands import INPUTS, WEIGHTS, LayerCase, make, step
from tests.gemm.test_targets import INSTRUCTIONS
from tests.grouped.test_targets import NARROW_LOAD, WIDE_LOAD, backends_of
from tests.support.stand_in import stand_in_gpu

pytestmark = pytest.mark.compiler

GEMMS = "moe_matmul", "moe_wgrad", "grouped_wgrad"
INFERENCE = LayerCase(200, *ALIGNED, experts=2, frozen=INPUTS)


def gemms(target, *cases):
    """On the route that the target takes by default. Triton raises if a kernel needs too much shared memory."""
    with stand_in_gpu(target, forced=False) as gpu, hw.trace() as calls:
        for case in cases:
            step(case, make(case, "cpu"))
    assert {(call.op, call.route) for call in calls} == {("moe", "triton")}
    return [launch for launch in gpu.launches if launch.name in GEMMS]


@pytest.mark.parametrize(
    "case", [LayerCase(200, *ALIGNED, experts=2), gpt_oss(20, *ALIGNED, main_grad=True)], ids=["wide", "narrow"]
)
def test_hopper_takes_its_own_kernels_for_all_six_gemms(case):
    launches = gemms("sm_90", case)
    assert [launch.name for launch in launches] == ["moe_matmul"] * 3 + ["moe_wgrad"] * 2 + ["moe_matmul"]
    assert backends_of(launches) == ["sm90"] * 6
    for launch in launches:
        assert re.search(INSTRUCTIONS["sm_90"], launch.assembly)
        # One thread releases a stage for its whole warpgroup. With no barrier first, a slow warp could miss the phase.
        steps = re.findall(r"try_wait|bar\.sync|barrier\.sync|wgmma\.mma|mbarrier\.arrive\.shared", launch.assembly)
        assert "mbarrier.arrive.shared" in steps
        assert ("try_wait", "mbarrier.arrive.shared") not in itertools.pairwise(steps)


def test_on_hopper_operands_that_tma_cannot_take_get_the_portable_kernel():
    assert backends_of(gemms("sm_90", LayerCase(9, *ODD, sizes=(4, 5), frozen=INPUTS))) == ["portable"] * 2


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "sm_120"])
def test_the_portable_gemms_use_matrix_instructions_and_wide_loads(target):
    launches = gemms(target, replace(INFERENCE, frozen=WEIGHTS))
    assert backends_of(launches) == ["portable"] * 4
    for launch in launches:
        assert re.search(INSTRUCTIONS[target], launch.assembly)
        assert re.search(WIDE_LOAD, launch.assembly)
        assert not re.search(NARROW_LOAD, launch.assembly)


def test_other_counts_of_tokens_compile_nothing():
    """Triton specialises on an integer that is a multiple of 16, unless it is told not to. These have one tile."""
    with stand_in_gpu("sm_90") as gpu:
        for tokens in (257, 272, 1000, 4096):
            case = replace(INFERENCE, tokens=tokens)
            step(case, make(case, "cpu"))
    names = ["count_slots", "place_slots", "moe_matmul", "moe_matmul", "sum_slots"]
    assert list({launch.binary: launch.name for launch in gpu.launches}.values()) == names
