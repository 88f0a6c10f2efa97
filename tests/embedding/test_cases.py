"""The shared cases on every route, and the matrix of precisions, against float64."""

import itertools

import pytest
import torch

import halfwide as hw
from halfwide.cli import bag_cases
from halfwide.cli.bag_cases import OPTIMIZERS, BagCase
from tests.support.bags import check_bag_case, check_routes_agree

TYPES = torch.float32, torch.float16, torch.bfloat16
WIDTHS = 36, 160, 320


@pytest.mark.parametrize("case", [case for case in bag_cases.CASES if case.dtype in TYPES], ids=str)
def test_case(case, bag_backend):
    check_bag_case(case, bag_backend.device, bag_backend.route)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("case", bag_cases.GPU_CASES, ids=str)
def test_large_case(case, route):
    with hw.options(route=route):
        check_bag_case(case, "cuda", route)


def matrix(dtype, out_dtype, thinned):
    """Thinned, one in nine is left: every optimizer still meets every table type, and every mix every width."""
    for (o, optimizer), (w, width) in itertools.product(enumerate(OPTIMIZERS), enumerate(WIDTHS)):
        t, g = TYPES.index(dtype), TYPES.index(out_dtype)
        if not thinned or ((o + t) % 3 == g and (o // 3 + t) % 3 == w):
            yield BagCase(((6, width),), optimizer, 3, dtype=dtype, out_dtype=out_dtype, resumed=True)


@pytest.mark.parametrize("out_dtype", TYPES, ids=str)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_routes_agree_in_every_mix_of_precisions(dtype, out_dtype, kernel_backend):
    # On a GPU every entry is a kernel to compile.
    for case in matrix(dtype, out_dtype, thinned=kernel_backend.device == "cuda"):
        check_routes_agree(case, kernel_backend.device)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2], ids=str)
def test_fp8_tables(dtype, optimizer, device):
    with hw.options(route="torch"):
        for stochastic in (False, True):
            case = BagCase(((9, 36),), optimizer, dtype=dtype, weighted=True, stochastic_rounding=stochastic)
            check_bag_case(case, device, "torch")


@pytest.mark.parametrize("optimizer", [hw.optim.RowwiseAdagrad(), hw.optim.Adam(), hw.optim.LAMB(), hw.optim.LARS()])
def test_default_hyperparameters(optimizer, bag_backend):
    check_bag_case(BagCase(((20, 36), (7, 36)), optimizer, steps=3), bag_backend.device, bag_backend.route)
