"""Expert layers to run, forward and backward. The tests and `check` share them, and `verdicts` judges each.

A layer compiles up to a dozen kernels. So one case carries several features at once, and cases differ in tokens and
routing sooner than in types and layouts.
"""

import functools
from dataclasses import replace

import torch

from halfwide.testing.grouped.cases import BAD_SIZES, UNEVEN
from halfwide.testing.judging import Verdict
from halfwide.testing.moe.operands import INPUTS, LayerCase, make
from halfwide.testing.moe.verdicts import judge

OP = "moe"

_FP16, _BF16, _FP32 = torch.float16, torch.bfloat16, torch.float32

# The sm90 kernels take only widths that are multiples of 8. These are no multiple of a tile.
ALIGNED, ODD = (136, 72), (35, 19)  # hidden and inner

gpt_oss = functools.partial(LayerCase, activation="clamped_swiglu", interleaved=True, transposed=True, bias=_BF16)
# As Megatron calls it: a weight for each expert, whose buffers lie in falling order.
megatron = functools.partial(LayerCase, given="list", storage="reversed", main_grad=True)


def _all_but(*names: str) -> tuple[str, ...]:
    return tuple(name for name in INPUTS if name not in names)


CASES = (
    LayerCase(70, *ALIGNED, routing="faulty", infected=(3,)),
    LayerCase(21, *ODD, routing="faulty", given="int32", bias=_FP32, main_grad=True),
    LayerCase(100, *ALIGNED, routing="skewed", main_grad=True),
    gpt_oss(40, *ALIGNED, routing="faulty", weights=_BF16, infected=(5,)),
    megatron(290, *ALIGNED, sizes=UNEVEN),
    # The other activations, with the other types and layouts.
    LayerCase(20, 24, 16, activation="geglu", dtype=_FP16, weights=_FP16, bias=_FP16, transposed=True, width=40),
    LayerCase(9, *ODD, top_k=3, activation="geglu_tanh", interleaved=True, dtype=_FP16, storage="separate"),
    LayerCase(20, 24, 16, top_k=1, activation="relu2", given="strided", layout="strided", bias=_BF16, infected=(7,)),
    LayerCase(30, *ODD, sizes=(3, 0, 17, 1), activation="gelu", dtype=_FP16, weights=None, layout="padded", bias=_FP32),
    LayerCase(
        90, 24, 16, sizes=BAD_SIZES[2][0], activation="gelu_tanh", dtype=_FP16, given="strided", layout="shifted"
    ),
    LayerCase(20, 24, 16, activation="clamped_swiglu", layout="columns", main_grad=True, frozen=("gate_up",)),
    # Some of the gradients.
    LayerCase(12, *ALIGNED, frozen=("gate_up", "down")),
    LayerCase(12, *ALIGNED, frozen=_all_but("weights")),
    LayerCase(12, *ALIGNED, main_grad=True, frozen=_all_but("gate_up")),
    LayerCase(12, *ALIGNED, frozen=INPUTS, batch_invariant=True),
    # The caller's own activation.
    gpt_oss(21, *ODD, routing="faulty", as_function=True, infected=(2,)),
    megatron(30, 24, 16, sizes=(3, 0, 17, 1), as_function=True, dtype=_FP16),
    # Many experts, one expert, and widths of one.
    LayerCase(10, 24, 16, experts=300, top_k=3, frozen=("gate_up", "down")),
    LayerCase(9, 1, 1, experts=1, routing="faulty", bias=_FP32),
    # Empty sizes.
    LayerCase(0, 24, 16, bias=_FP32),
    LayerCase(5, 24, 16, top_k=0, main_grad=True),
    LayerCase(5, 24, 16, sizes=(0, 0)),
    LayerCase(5, 24, 0, bias=_FP32),
    LayerCase(5, 0, 16, width=8, bias=_FP32),
)

_SKEWED = 1, 3000, 0, 64, 517, 0, 0, 2, 1290, 63, 65, 128, 4097, 7, 255, 900
_QWEN = LayerCase(4000, 520, 320, experts=16, top_k=4, routing="faulty", infected=(11,), batch_invariant=True)

# Sizes that fill a GPU, so that each program of a persistent kernel takes several tiles, long and short by turns.
GPU_CASES = (
    _QWEN,
    replace(_QWEN, routing="skewed", main_grad=True, batch_invariant=False),
    replace(_QWEN, tokens=200, experts=128, top_k=8, routing="even", main_grad=True),  # as in decoding
    LayerCase(9000, *ALIGNED, experts=64, top_k=8, routing="faulty"),  # a tile's K is over in two steps
    gpt_oss(1500, 2880, 2880, experts=4, routing="faulty", weights=_BF16),
    megatron(11000, 520, 320, sizes=_SKEWED, infected=(3004,)),
    LayerCase(3000, 515, 321, experts=8, activation="relu2", dtype=_FP16, routing="faulty", bias=_FP32),
)


def verify(case: LayerCase, device: torch.device | str, seed: int = 0) -> Verdict:
    return judge(case, make(case, device, seed))
