"""The embedding steps that are simulated on each target.

A step compiles up to nine kernels, so the choices are spread over the targets and not multiplied. Every target runs
every kernel, and the three targets of each wave size share out all mixes of precisions, optimizers and widths.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import torch
from triton.runtime import driver

from halfwide.testing.embedding.cases import AROUND_A_WAVE, BagCase
from tests.amd.targets import tensor_accesses
from tests.support.bags import check_ragged_bags, check_routes_agree, planned_as_large
from tests.support.huge_bags import check_huge_tables, huge_case

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
_FILLS_A_SUPERBLOCK = 300  # of two sorted blocks, after the segments before it


def _huge(width: int, optimizer: str, dtype: torch.dtype, out_dtype: torch.dtype) -> BagCase:
    return replace(huge_case(width, optimizer, dtype, (*AROUND_A_WAVE, _FILLS_A_SUPERBLOCK)), out_dtype=out_dtype)


def _unpooled(width: int, optimizer: str, dtype: torch.dtype, out_dtype: torch.dtype) -> BagCase:
    """Its offsets fill two spans, and need repair."""
    case = BagCase(((12, width), (5, width)), optimizer, 4100, 0.004, pooling="none", faulty=True, resumed=True)
    return replace(case, dtype=dtype, out_dtype=out_dtype)


# Real tables pass 2 GiB, which gets them other binaries. So does each target's main case, with a large batch's plan.
HUGE = {
    "gfx90a": _huge(160, "rowwise_adagrad_l2", FP16, BF16),
    "gfx942": _huge(36, "lamb", BF16, FP32),
    "gfx950": _huge(320, "rowwise_adam", FP32, FP16),
    "gfx1030": _huge(36, "lars", BF16, BF16),
    "gfx1100": _huge(320, "rowwise_adagrad_max_norm", FP16, FP32),
    "gfx1201": _huge(160, "rowwise_lamb", FP32, BF16),
}

_MIXED = BagCase(((4, 3), (3, 520)), batch_sizes=((1, 2), (0, 2)), pooling="mean", max_gradient=0.5, resumed=True)
_TWO_TILES_TO_MERGE = BagCase(((300, 8),), bags=30, length=20, dtype=FP16, faulty=True)
_BF16_STATE = BagCase(((20, 36),), "rowwise_adam", state_dtype=BF16, repeats=(129,), resumed=True)
_GRADIENT = BagCase(((9, 1),), None, 20, repeats=(40,), index_dtype=torch.int32, faulty=True)
SMALL = {
    "gfx90a": (_unpooled(36, "lars", BF16, FP16), _GRADIENT),
    "gfx942": (_unpooled(320, "adagrad", FP16, FP16), _TWO_TILES_TO_MERGE, _BF16_STATE),
    "gfx950": (_unpooled(160, "adam", BF16, BF16), replace(_MIXED, optimizer="rowwise_lamb", out_dtype=BF16)),
    "gfx1030": (_unpooled(160, "adam", FP16, FP16), replace(_TWO_TILES_TO_MERGE, out_dtype=BF16)),
    "gfx1100": (_unpooled(36, "lamb", BF16, FP16), replace(_MIXED, optimizer="rowwise_adam", out_dtype=FP16)),
    "gfx1201": (_unpooled(320, "adagrad", BF16, FP32), replace(_GRADIENT, sparse=True), _BF16_STATE),
}


def _check_huge(case: BagCase) -> None:
    with planned_as_large(), mock.patch("halfwide.embedding.configs.update.SUPERBLOCK", 2):
        check_huge_tables(case, "cpu", "triton")
    on_tables = [launch for launch in driver.active.launches if "weights" in launch.kernel.arg_names]
    assert len(on_tables) >= 3
    for launch in on_tables:
        assert "global" in tensor_accesses(launch)
        # Rounding to FP16 passes through FP32's denormals, and the simulator would keep them whatever the mode.
        assert ".amdhsa_float_denorm_mode_32 3" in launch.assembly


def checks_for(target: str) -> dict[str, Callable[[], None]]:
    small = {f"bags {case}": functools.partial(check_routes_agree, case, "cpu") for case in SMALL[target]}
    small["bags ragged, for inference"] = functools.partial(
        check_ragged_bags, "cpu", "triton", training=False, width=320
    )
    return {f"bags over 2 GiB {HUGE[target]}": functools.partial(_check_huge, HUGE[target])} | small
