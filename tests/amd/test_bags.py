"""The embedding cases are spread over the targets, and must still add up to everything on each wave size."""

import itertools

import pytest

pytest.importorskip("triton")

import torch

from halfwide import hardware
from halfwide.embedding.layout import KERNEL_TYPES
from halfwide.embedding.optimizers import MOMENTS, rule_of
from halfwide.testing.embedding.cases import OPTIMIZERS, BagCase
from tests.amd.bag_cases import HUGE, SMALL
from tests.amd.targets import TARGETS, simulate
from tests.support.bags import check_bag_case, planned_as_large


@pytest.mark.parametrize("lanes", [32, 64])
def test_no_precision_optimizer_or_odd_width_is_left_out(lanes):
    targets = [target for target in TARGETS if hardware.from_target(target).wave_size == lanes]
    cases = [case for target in targets for case in (HUGE[target], *SMALL[target])]
    assert {(case.dtype, case.out_dtype) for case in cases} == set(itertools.product(KERNEL_TYPES, repeat=2))
    assert {rule_of(OPTIMIZERS.get(case.optimizer)).name for case in cases} == set(MOMENTS)
    assert {width for case in cases for _, width in case.tables} >= {1, 3, 36, 160, 320, 520}


@pytest.mark.simulator
@pytest.mark.parametrize(
    "case",
    [BagCase(((9, 6),), None, length=8), BagCase(((9, 8),), None, dtype=torch.bfloat16, out_dtype=torch.bfloat16)],
    ids=str,
)
def test_sums_of_loaded_values_that_crashed_the_vectoriser(case):
    with simulate("gfx1201"), planned_as_large():
        check_bag_case(case, "cpu", "triton")
