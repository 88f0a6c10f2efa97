"""Grouped GEMMs to run. The tests and `check` share them, and `oracle` judges each.

The sm90 kernels take only operands that are aligned to 16 bytes, so every feature comes both at widths that are
multiples of 8, though not of a tile, and at odd ones. Cases differ in sizes sooner than in types and layouts, which
would cost a compilation each.
"""

import functools
from dataclasses import replace
from typing import Any

import torch

import halfwide as hw
from halfwide.testing.grouped.operands import ExpertCase, make
from halfwide.testing.grouped.oracle import judge
from halfwide.testing.judging import Verdict

OPS = "grouped_mm", "grouped_wgrad"

_FP16, _BF16, _FP32 = torch.float16, torch.bfloat16, torch.float32

forward = functools.partial(ExpertCase, "forward")
dgrad = functools.partial(ExpertCase, "dgrad")
wgrad = functools.partial(ExpertCase, "wgrad")
add_wgrad = functools.partial(wgrad, fp32=True, accumulate=True)  # what a training step does to `main_grad`

ALIGNED, ODD = (72, 136), (35, 67)
UNEVEN = 70, 0, 1, 133, 64  # an idle expert, one token, more than a tile, and exactly one step
FEW = 3, 0, 17, 1
AROUND_A_STEP = 63, 64, 65, 127, 128, 129
MANY = tuple(expert * 7 % 5 if expert % 12 == 11 or expert > 293 else 0 for expert in range(300))
# So few tiles for so many rows that the gradient takes split-K.
SPLIT_K = (
    add_wgrad((2100, 0), 24, 40, 8200, storage="reversed"),
    wgrad((0, 1026), 19, 23, 8200, _FP16, storage="separate", layouts=("columns", "shifted"), given="list"),
)

# Each has 90 rows to share out.
BAD_SIZES: tuple[tuple[tuple[int, ...], Any], ...] = (
    ((20, -7, 30, -(2**31), 9), "int32"),
    ((20, 2**31 - 1, 2**31 - 1, 5, 1), "int32"),  # the sum comes round to a small number
    ((20, 5 - 2**32, -(2**63), 2**32 + 3, 4), "int64"),  # the low halves look sound
    ((9, 2**63 - 1, 2**63 - 1, 2, 8), "int64"),
    ((40, 0, 49, 30, 11), "int64"),
)


def _sizes(n: int, k: int) -> list[ExpertCase]:
    """Sizes and their forms, for each op at one pair of widths."""
    return [
        case
        for op in (forward, add_wgrad)
        for case in (
            op(UNEVEN, n, k, given="list"),
            op(UNEVEN, n, k, 300, given="strided"),
            op(UNEVEN, n, k, 270, infected=(0, 1, 3)),
            op((0, 0, 0), n, k, 40),
            *(op(sizes, n, k, 90, given=given) for sizes, given in BAD_SIZES),
        )
    ]


def _features(n: int, k: int) -> list[ExpertCase]:
    """Types, biases and ways to store experts, at one pair of widths."""
    return [
        forward(UNEVEN, n, k, y=None, given="int32"),
        forward(UNEVEN, n, k, 290, _FP16, bias=_FP16, y=None, given="host"),
        forward(UNEVEN, n, k, 290, fp32=True, bias=_FP32, storage="reversed", infected=(2, 4)),
        forward(FEW, n, k, 24, _FP16, fp32=True, bias=_FP16, storage="separate", given="list"),
        forward(UNEVEN, n, k, layouts=("columns",), bias=_BF16),
        dgrad(UNEVEN, n, k, 290, y=None, infected=(1, 2)),
        dgrad(UNEVEN, n, k, dtype=_FP16, fp32=True, storage="separate", bias=_FP32, infected=(3,)),
        dgrad(FEW, n, k, layouts=("columns",), storage="reversed", given="list"),
        wgrad(UNEVEN, n, k, 290, infected=(2,), given="int32"),
        wgrad(UNEVEN, n, k, dtype=_FP16, fp32=True, storage="reversed", given="list"),
        wgrad(UNEVEN, n, k, 290, _FP16, accumulate=True, storage="separate", given="host"),
        add_wgrad(UNEVEN, n, k, 290, storage="reversed", infected=(2, 4)),
        add_wgrad(UNEVEN, n, k, dtype=_FP16, layouts=("columns",)),
    ]


CASES = (
    *(case for widths in (ALIGNED, ODD) for case in (*_features(*widths), *_sizes(*widths))),
    # Several tiles each way, and sizes around a tile or a step.
    forward((300, 260), 264, 200, 570),
    dgrad((0, 700), 264, 200, fp32=True),
    add_wgrad((130, 0, 5), 136, 264, 140),
    wgrad((130, 0, 5), 264, 136, fp32=True),
    *(op(AROUND_A_STEP, *ALIGNED, infected=(1, 4)) for op in (forward, add_wgrad)),
    # One expert, and more than a kernel looks through at once.
    *(op((77,), *ALIGNED, storage="separate") for op in (forward, add_wgrad)),
    forward(MANY, 24, 40, 70, bias=_BF16),
    add_wgrad(MANY, 24, 40, 70, storage="reversed"),
    # Widths under one vector, and of one.
    *(op(FEW, n, k, 23) for op in (forward, add_wgrad) for n, k in ((8, 8), (1, 1))),
    # Layouts. Padded rows are aligned whatever their width, and have NaN within the last vector.
    forward(UNEVEN, *ODD, 290, x="padded", y="padded", layouts=("padded",), bias=_BF16),
    dgrad(UNEVEN, *ODD, x="padded", y="padded", layouts=("padded",), storage="reversed"),
    add_wgrad(UNEVEN, *ODD, 290, x="padded", y="padded", layouts=("padded",)),
    *(op(UNEVEN, *ALIGNED, storage="interleaved") for op in (forward, add_wgrad)),
    *(op(FEW, *ALIGNED, 24, x="columns", y="columns") for op in (dgrad, add_wgrad)),
    forward(FEW, *ALIGNED, 24, x="shifted", y="shifted", layouts=("shifted",), bias=_BF16),
    add_wgrad(FEW, *ALIGNED, x="shifted", y="shifted", layouts=("shifted",)),
    forward(FEW, 19, 23, 24, _FP16, x="strided", y="strided", layouts=("strided",), bias=_FP32),
    wgrad(FEW, 19, 23, dtype=_FP16, x="strided", y="strided", layouts=("strided",)),
    # Lists whose first member says nothing of the others: they differ in pitch, in alignment, or in everything.
    *(
        case
        for layouts in (("rows", "padded"), ("rows", "shifted"), ("rows", "columns", "strided", "shifted"))
        for case in (
            forward((9, 20, 5, 30), *ALIGNED, storage="separate", layouts=layouts, bias=_BF16),
            add_wgrad((9, 20, 5, 30), *ALIGNED, storage="reversed", layouts=layouts),
        )
    ),
    # Long sums.
    forward(FEW, 24, 2104, fp32=True),
    add_wgrad((2104, 0, 1024, 3), 24, 40, 3140, precise=True, infected=(2,)),
    wgrad((1025, 2047), 19, 23, dtype=_FP16, fp32=True, precise=True, storage="separate"),
    *SPLIT_K,
    add_wgrad((8200, 2**31 - 1), 24, 40, 16000, given="strided", layouts=("columns",), infected=(1,), precise=True),
    # Empty sizes.
    *(op((0, 0), *ALIGNED, given=given) for op in (forward, wgrad, add_wgrad) for given in ("list", "int64")),
    wgrad((4, -1), *ALIGNED, 0, fp32=True, storage="reversed"),
    wgrad((0, 0, 0), *ALIGNED, 40, fp32=True),
    forward(FEW, 0, 16, bias=_BF16),
    forward(FEW, 16, 0, 24, y=None),
    dgrad(FEW, 16, 0, 24, fp32=True, storage="separate", bias=_FP32),
    add_wgrad(FEW, 0, 16),
    wgrad(FEW, 16, 0, storage="separate"),
)

_SKEWED = 1, 3000, 0, 64, 517, 0, 0, 2, 1290, 63, 65, 128, 4097, 7, 255, 900
_DECODING = tuple(expert * 5 % 7 % 4 for expert in range(128))
_MIDDLING = tuple(expert * 37 % 101 for expert in range(64))
_CROWD = tuple(expert * 11 % 13 for expert in range(4096))

# Sizes that fill a GPU, so that each program of a persistent kernel takes several tiles, long and short by turns.
GPU_CASES = (
    *(
        case
        for sizes in (_SKEWED, _MIDDLING, _DECODING)
        for case in (
            forward(sizes, 1416, 520, y=None),
            dgrad(sizes, 1416, 520, sum(sizes) + 1500, storage="reversed", infected=(3, 8)),
            add_wgrad(sizes, 776, 1032),
            add_wgrad(sizes, 776, 1032, sum(sizes) + 100, storage="reversed", infected=(3, 8)),
        )
    ),
    *(op(_SKEWED, 1024, 2048, given="list") for op in (forward, dgrad, add_wgrad, wgrad)),
    forward(_SKEWED, 1416, 72, 11000, _FP16, fp32=True, bias=_FP32, storage="reversed", given="list"),
    forward(_SKEWED, 1416, 520, 11000, _FP16, bias=_FP16, infected=(4,)),
    forward(_SKEWED, 1001, 515, 11000),
    wgrad(_SKEWED, 776, 1032, dtype=_FP16, fp32=True, storage="reversed", given="list"),
    wgrad(_SKEWED, 776, 1032, 11000, _FP16, accumulate=True, storage="separate"),
    wgrad(_MIDDLING, 776, 1032, fp32=True, infected=(1, 62)),
    add_wgrad(_SKEWED, 776, 1032, 11000, _FP16, storage="separate", layouts=("columns",), infected=(8,)),
    dgrad(_DECODING, 1416, 520, 300, _FP16, bias=_FP16, infected=(1, 3)),
    add_wgrad(_SKEWED, 1001, 515, 11000),
    add_wgrad(_SKEWED, 776, 1032, precise=True),
    add_wgrad((131072, 5, 30000), 264, 520, precise=True),
    *(op((900, -5, 3000, 2**62, 2**62, 2**63 - 1, 7), 1416, 1032, 6000) for op in (forward, add_wgrad)),
    forward(_CROWD, 40, 72),
    add_wgrad(_CROWD, 40, 72, storage="reversed"),
)


def verify(case: ExpertCase, device: torch.device | str, seed: int = 0) -> Verdict:
    return judge(case, make(case, device, seed))


def verify_on(route: str, case: ExpertCase, device: torch.device | str, seed: int = 0) -> Verdict:
    """The same on one route. Where the vendor's calls can't take sizes from a GPU, they get the same groups listed."""
    with hw.options(route=route):
        try:
            return verify(case, device, seed)
        except hw.RouteError:
            if route != "blas" or torch.device(device).type == "cpu":
                raise
        sizes = tuple(rows.stop - rows.start for rows in case.groups)
        return verify(replace(case, sizes=sizes, tokens=case.rows, given="list"), device, seed)
