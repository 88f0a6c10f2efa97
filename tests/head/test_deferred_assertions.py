"""On ROCm a bad target or temperature gives NaN, and then our message, where torch's assertion would abort."""

import functools
import math
from unittest import mock

import pytest
import torch

import halfwide as hw
from halfwide import _compat
from halfwide.dispatch import assertions
from tests.support.checks import no_waiting, rand
from tests.support.deferred import Lagging, as_on_rocm
from tests.support.logprobs import fused_on

VOCABULARY = 20
TARGETS, TEMPERATURE = r"targets must be in \[0, 20\)", "temperature must be positive"
MISTAKES = [
    (VOCABULARY, 1.0, TARGETS),
    (2**32 + 1, 1.0, TARGETS),  # its low half is a sound target
    *((1, temperature, TEMPERATURE) for temperature in (0.0, -1.0, math.inf)),
]


def batch(device, target=1, temperature=1.0, dtype=torch.bfloat16):
    torch.manual_seed(0)
    hidden, weight = (rand(rows, 16, dtype=dtype, device=device).requires_grad_() for rows in (3, VOCABULARY))
    targets = torch.tensor([4, -100, target], device=device)
    return hidden, weight, targets, torch.tensor([1.0, 1.0, temperature], device=device)


def step(hidden, weight, targets, temperatures, **keywords):
    logprobs = hw.logprobs(hidden, weight, targets, temperature=temperatures, **keywords)
    return logprobs, *torch.autograd.grad(logprobs.sum(), (hidden, weight))


def check_mistake(target, temperature, message, dtype=torch.bfloat16, **keywords):
    run = functools.partial(step, **keywords)
    sound, bad = batch("cpu", dtype=dtype), batch("cpu", target, temperature, dtype)
    expected = run(*sound)
    with as_on_rocm():
        with mock.patch.object(assertions, "report"):  # the host is still ahead of the device
            logprobs, grad_hidden, grad_weight = run(*bad)
        assert not any(values.isfinite().any() for values in (logprobs[::2], grad_hidden[::2], grad_weight))
        with pytest.raises(ValueError, match=message):
            run(*sound)
        assert all(map(torch.equal, run(*sound), expected))


@pytest.mark.parametrize(("target", "temperature", "message"), MISTAKES)
@pytest.mark.parametrize("keywords", [{}, {"dtype": torch.float16, "recompute": False, "softcap": 30.0}])
@pytest.mark.parametrize("route", ["torch", pytest.param("triton", marks=pytest.mark.interpreter)])
def test_a_bad_value_spoils_its_call_and_a_later_one_raises(target, temperature, message, keywords, route):
    with hw.options(route=route, target="gfx1100" if route == "triton" else None), fused_on(route):
        check_mistake(target, temperature, message, **keywords)


@pytest.mark.simulator
def test_the_same_in_amds_own_instructions():
    from tests.amd.targets import simulate

    with simulate("gfx1100"), fused_on("triton"):
        check_mistake(*MISTAKES[1])


def test_a_backward_pass_that_knows_of_it_writes_nothing():
    hidden, weight, targets, _ = batch("cpu", VOCABULARY)
    main_grad = torch.full(weight.shape, 7.0)
    with as_on_rocm(), fused_on("torch"):
        with mock.patch.object(assertions, "report"):
            loss = hw.cross_entropy(hidden, weight, targets, main_grad=main_grad)
        with pytest.raises(ValueError, match=TARGETS):
            loss.backward()
    assert (main_grad == 7).all()
    assert hidden.grad is None


@pytest.mark.compiler
@pytest.mark.parametrize("deferred", [True, False])
def test_no_step_waits_and_nvidia_keeps_its_device_assertions(deferred):
    from tests.support.stand_in import stand_in_gpu

    hidden, weight, targets, _ = batch("cpu")
    for route in ("triton", "torch"):
        with (
            as_on_rocm(),
            mock.patch.object(assertions, "DEFERRED", deferred),
            mock.patch.object(_compat, "assert_async") as assert_async,
            stand_in_gpu("gfx1100"),
            hw.options(route=f"logprobs={route}"),
            fused_on(route),
            mock.patch("halfwide.dispatch.library.unobserved", return_value=True),  # so that the mode sees within
            Lagging() as device,
        ):
            hw.logprobs(hidden, weight, targets)
        assert (len(device.copies), assert_async.call_count) == ((2, 0) if deferred else (0, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
def test_on_a_gpu_of_either_vendor_eagerly_and_in_a_graph(route, monkeypatch):
    for name, value in {"DEFERRED": True, "pending": [], "_free_words": []}.items():
        monkeypatch.setattr(assertions, name, value)
    hidden, weight, targets, _ = batch("cuda")
    score = torch.no_grad()(lambda: hw.logprobs(hidden, weight, targets))
    with hw.options(route=route), fused_on(route):
        expected = score()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = score()
        for run in (score, lambda: graph.replay() or replayed):
            targets[2] = VOCABULARY
            with no_waiting(), mock.patch.object(assertions, "report"):
                found = run()
            assert found[::2].isnan().all()
            targets[2] = 1
            graph.replay()
            torch.cuda.synchronize()
            with pytest.raises(ValueError, match=TARGETS):
                score()
            assert torch.equal(run(), expected)
