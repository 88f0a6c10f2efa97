"""Random grouped GEMMs against float64. The examples are the same on every run."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfwide.testing.grouped.cases import ALIGNED, OPS, add_wgrad, forward
from halfwide.testing.grouped.operands import ExpertCase
from tests.embedding.test_properties import seeded
from tests.support.experts import check_expert_case

LAYOUTS = st.sampled_from(["rows", "columns", "padded", "shifted", "strided"])
WIDTHS = st.integers(0, 70) | st.integers(1, 34).map(lambda vectors: 8 * vectors)
SIZE = st.integers(0, 3) | st.integers(0, 150) | st.sampled_from([63, 64, 65, 128])


@st.composite
def cases(draw):
    sizes, dtype = draw(st.lists(SIZE, min_size=1, max_size=6)), draw(st.sampled_from([torch.bfloat16, torch.float16]))
    case = ExpertCase(
        draw(st.sampled_from(["wgrad", "forward", "dgrad"])),
        tuple(sizes),
        draw(WIDTHS),
        draw(WIDTHS),
        sum(sizes) + draw(SIZE),
        dtype,
        fp32=draw(st.booleans()),
        given=draw(st.sampled_from(["list", "host", "int32", "int64", "strided"])),
        x=draw(LAYOUTS),
        y=draw(LAYOUTS),
        storage=draw(st.sampled_from(["stacked", "interleaved", "reversed", "separate"])),
        layouts=tuple(draw(st.lists(LAYOUTS, min_size=1, max_size=3))),
        infected=tuple(draw(st.sets(st.integers(0, len(sizes) - 1), max_size=len(sizes) // 2))),
    )
    if case.op == "wgrad":
        return replace(case, accumulate=draw(st.booleans()))
    return replace(case, bias=draw(st.sampled_from([None, dtype, torch.float32])))


def test_any_call_is_right(expert_runner):
    @seeded(expert_runner, on_torch=150, on_triton=150 if expert_runner.route == "blas" else 12)
    @given(cases(), st.integers(0, 1000))
    def check(case, seed):
        check_expert_case(case, expert_runner.device, expert_runner.route, seed)

    check()


@pytest.mark.parametrize("op", [forward, add_wgrad], ids=OPS)
def test_any_integers_are_sizes_on_the_device(op, expert_runner):
    integers = st.integers(-3, 140) | st.integers(-(2**63), 2**63 - 1)

    # These share a few compiled kernels, so a GPU can take many.
    @seeded(expert_runner, on_torch=50, on_triton=100 if expert_runner.device == "cuda" else 10)
    @given(st.tuples(*[integers] * 5), st.integers(0, 400))
    def check(sizes, tokens):
        check_expert_case(op(sizes, *ALIGNED, tokens), expert_runner.device, expert_runner.route)

    check()
