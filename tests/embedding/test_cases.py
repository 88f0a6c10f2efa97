"""The shared cases on every route, and the matrix of precisions, against float64."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import halfwide as hw
from halfwide.embedding.configs.update import MAX_BLOCK
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import OPTIMIZERS, BagCase
from tests.support.bags import check_bag_case, check_routes_agree, planned_as_large

TYPES = torch.float32, torch.float16, torch.bfloat16
WIDTHS = 36, 160, 320


@pytest.mark.parametrize("case", [case for case in cases.CASES if case.dtype in TYPES], ids=str)
def test_case(case, bag_runner):
    # The interpreter is slow, and gets its second steps in other tests.
    check_bag_case(replace(case, steps=1) if bag_runner.target else case, bag_runner.device, bag_runner.route)


def test_the_plan_of_a_large_batch(kernel_runner):
    case = BagCase(((20, 36), (7, 36)), "rowwise_adagrad", 20, repeats=(127, 128, 129, 300, 8, 9), faulty=True, steps=1)
    with planned_as_large():
        forward, update = check_bag_case(case, kernel_runner.device, "triton")
    assert forward.config.sort != "merge"
    assert update.config.block_size + update.config.reach in (MAX_BLOCK, MAX_BLOCK // 2)


@pytest.mark.parametrize("first", [0, 1, 130, 175, 176, 191, 192, 193])
def test_the_second_level_reduction_serves_a_hot_row_wherever_it_starts_and_ends(first, kernel_runner):
    """A superblock is 192 lookups here. Row 1 starts in one or at its edge, and fills the third or falls one short."""
    case = BagCase(((4, 132),), length=0.1, repeats=(first, 544 + first % 2 - first, 420), steps=1)
    with planned_as_large(), mock.patch("halfwide.embedding.configs.update.SUPERBLOCK", 4):
        _, update = check_bag_case(case, kernel_runner.device, "triton")
    assert (update.config.superblock, update.config.block_size, update.config.reach) == (4, 48, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("case", cases.GPU_CASES, ids=str)
def test_large_case(case, route):
    with hw.options(route=route):
        check_bag_case(case, "cuda", route)


def precision_case(dtype, out_dtype, optimizer, widths):
    tables = tuple((4, width) for width in widths)
    return BagCase(tables, optimizer, bags=2, length=2, dtype=dtype, out_dtype=out_dtype, resumed=True)


@pytest.mark.interpreter
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_routes_agree_on_every_pair_of_types_and_optimizer(dtype, optimizer):
    out_dtype = TYPES[(TYPES.index(dtype) + list(OPTIMIZERS).index(optimizer)) % len(TYPES)]
    with hw.options(target="gfx942" if out_dtype == dtype else "gfx1100"):
        check_routes_agree(precision_case(dtype, out_dtype, optimizer, WIDTHS), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        precision_case(dtype, TYPES[(o + t) % 3], optimizer, [WIDTHS[(o // 3 + t) % 3]])
        for (t, dtype), (o, optimizer) in itertools.product(enumerate(TYPES), enumerate(OPTIMIZERS))
    ],
    ids=str,
)
def test_the_routes_agree_on_a_gpu(case):
    """Each case is a kernel to compile. Every optimizer meets every type and width, and every mix every width."""
    check_routes_agree(case, "cuda")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2], ids=str)
def test_fp8_tables(dtype, optimizer, device):
    with hw.options(route="torch"):
        for stochastic in (False, True):
            case = BagCase(((9, 36),), optimizer, dtype=dtype, weighted=True, stochastic_rounding=stochastic)
            check_bag_case(case, device, "torch")


@pytest.mark.parametrize("optimizer", [hw.optim.RowwiseAdagrad(), hw.optim.Adam(), hw.optim.LAMB(), hw.optim.LARS()])
def test_default_hyperparameters(optimizer, bag_runner):
    check_bag_case(BagCase(((7, 36),), optimizer, bags=2), bag_runner.device, bag_runner.route)
