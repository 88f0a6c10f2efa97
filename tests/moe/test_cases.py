"""The shared cases on every route and backend, against float64; and that the verdict can fail."""

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.testing.moe import cases
from halfwide.testing.moe.cases import ALIGNED, CASES, GPU_CASES, LayerCase
from tests.support.layers import check_layer_case

FUSED = [case for case in CASES if not case.as_function]
# `test_autograd.py` has the interpreter make each gradient alone.
NOT_INTERPRETED = [case for case in FUSED if case.count > 100 or case.routing == "skewed" or 1 < len(case.frozen) < 6]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_the_cpu(case):
    check_layer_case(case, "cpu", "composed")


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[0], *(case for case in CASES if case.as_function)], ids=str)
def test_composed_on_a_gpu(case):
    with hw.options(route="composed"):
        check_layer_case(case, "cuda", "composed")


@pytest.mark.interpreter
@pytest.mark.parametrize("case", [case for case in FUSED if case not in NOT_INTERPRETED], ids=str)
def test_interpreted(case):
    with hw.options(target="gfx942"):
        check_layer_case(case, "cpu", "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sm90", "portable"])
@pytest.mark.parametrize("case", [*FUSED, *GPU_CASES], ids=str)
def test_on_a_gpu(case, backend):
    if backend == "sm90" and not hardware.from_device(torch.device("cuda", 0)).has_wgmma:
        pytest.skip("needs a Hopper GPU")
    with hw.options(backend=backend):
        calls = check_layer_case(case, "cuda", "triton")
    assert {call.backend for call in calls} == {backend}
    if case in GPU_CASES and case.hidden % 8 == 0:  # otherwise a step may take a portable tile under either backend
        assert backend in {step.tile.backend for call in calls for step in call.config.steps}


def a_little_larger(stock, x, *others, **settings):
    return stock(x, *others, **settings) * 1.01


def without_the_last_slot(stock, x, gate_up, down, ids, weights, **settings):
    ids = ids.clone()
    ids[-1, -1] = -1
    return stock(x, gate_up, down, ids, weights, **settings)


def with_half_of_one_gradient(stock, x, gate_up, down, *others, **settings):
    return stock(x, gate_up, down / 2 + down.detach() / 2, *others, **settings)


def without_nan(stock, x, *others, **settings):
    return stock(x, *others, **settings).nan_to_num()


def writing_to_its_input(stock, x, *others, **settings):
    x.data[0, 0] = 1
    return stock(x, *others, **settings)


def following_the_batch(stock, x, *others, **settings):
    return stock(x, *others, **settings) * (2 if len(x) == 1 else 1)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (a_little_larger, "RMS error"),
        (without_the_last_slot, "the output [11, "),
        (with_half_of_one_gradient, "the gradient of down"),
        (without_nan, "finite where its inputs are not"),
        (writing_to_its_input, "other than its outputs"),
        (following_the_batch, "other bits when it is run alone"),
    ],
)
def test_a_planted_fault_is_found(fault, finding, monkeypatch):
    stock = hw.moe
    monkeypatch.setattr(hw, "moe", lambda *operands, **settings: fault(stock, *operands, **settings))
    case = LayerCase(12, *ALIGNED, infected=(1,) * (fault is without_nan), batch_invariant=fault is following_the_batch)
    assert finding in cases.verify(case, "cpu").fault
