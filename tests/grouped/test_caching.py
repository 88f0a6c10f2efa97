"""What a cached plan may remember from one call to the next, and what it may not."""

from dataclasses import replace

import pytest
import torch

from halfwide.dispatch import plans
from halfwide.testing.grouped.cases import ALIGNED, FEW, OPS, add_wgrad, forward
from halfwide.testing.grouped.operands import make, run
from tests.support.experts import check_operands

LISTS = pytest.mark.parametrize(
    "case",
    [
        forward(FEW, *ALIGNED, storage="separate", given="list", bias=torch.bfloat16),
        add_wgrad(FEW, *ALIGNED, storage="separate", given="list"),
    ],
    ids=OPS,
)


@LISTS
@pytest.mark.parametrize("layout", ["rows", "shifted", "columns"])
def test_a_member_whose_storage_is_rebound_is_followed(case, layout, expert_runner):
    """Wrappers assign to `.data`, which keeps the tensor's identity. The old storage must then be left alone."""
    operands = make(case, expert_runner.device)
    check_operands(case, operands, expert_runner.route)
    other = make(replace(case, layouts=(layout,)), expert_runner.device, seed=1)
    operands.matrices[2].data = other.matrices[2]
    if case.bias:
        operands.bias[2].data = other.bias[2]
    check_operands(case, operands._replace(buffers=operands.buffers + other.buffers), expert_runner.route)


@LISTS
def test_a_list_that_is_changed_in_place_is_read_again(case, expert_runner):
    operands = make(case, expert_runner.device)
    check_operands(case, operands, expert_runner.route)
    operands.matrices.reverse()
    check_operands(case, operands, expert_runner.route)
    operands.sizes.reverse()
    check_operands(replace(case, sizes=case.sizes[::-1]), operands, expert_runner.route)


@pytest.mark.parametrize("op", [forward, add_wgrad], ids=OPS)
def test_one_plan_serves_other_tensors_sizes_and_batches(op, expert_runner):
    given = "list" if expert_runner.route == "blas" else "int64"
    cases = [op(sizes, *ALIGNED, given=given) for sizes in ((16, 16), (1, 0), (0, 0), (9, 22), (20, 13), (16, 16))]
    held = [make(case, expert_runner.device, seed) for seed, case in enumerate(cases)]  # so no address comes twice
    for case, operands in zip(cases, held, strict=True):
        check_operands(case, operands, expert_runner.route)


@pytest.mark.parametrize("given", ["list", "int32"])
@pytest.mark.parametrize("storage", ["stacked", "separate"])
@pytest.mark.parametrize("op", [forward, add_wgrad], ids=OPS)
def test_plans_do_not_pile_up_as_tokens_and_sizes_change(op, storage, given):
    for tokens in range(1, 3000, 23):
        case = op((tokens // 3, tokens - tokens // 3), 8, 8, storage=storage, given=given)
        run(case, make(case, "cpu"))
    assert len(plans.cache) <= 13  # one for each power of two
