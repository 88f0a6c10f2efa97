"""Which route a layer takes, and what its trace says."""

from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch import plans
from halfwide.dispatch.toolchain import refuse_triton
from halfwide.moe import configs, routes
from halfwide.moe.problem import Target, Wanted
from halfwide.testing.moe.cases import LayerCase
from halfwide.testing.moe.operands import forward, make
from tests.support.layers import layer_operands, layer_routes, swiglu

TARGETS = "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "sm_80", "sm_90", "sm_100", "sm_120"


def test_the_cpu_takes_composed_and_the_trace_tells_the_passes_apart():
    x, gate_up, down, ids, weights = layer_operands()
    with hw.trace() as calls:
        hw.moe(x, gate_up, down, ids, weights).sum().backward()
        hw.grouped_mlp(x, gate_up, down, [1, 2, 3])
    there, back, in_order = (call for call in calls if call.op == "moe")
    assert layer_routes(calls) == {"composed"}
    assert "GPU" in there.refused["triton"]
    assert str(there.problem).startswith("forward, 3 experts of 24 x 16, up to 16 tokens, top 2, swiglu")
    assert str(back.problem).startswith("backward")
    assert "sorted rows" in str(in_order.problem)


@pytest.mark.parametrize("target", TARGETS)
def test_every_gpu_plans_the_kernels(target):
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)
    for case in (LayerCase(8, 2048, 768), LayerCase(4096, 35, 19, sizes=(9, 9), given="list", main_grad=True)):
        with hw.options(target=target, strict=True):
            call = hw.explain(forward, case, make(case, "meta"))
        assert (call.op, call.route) == ("moe", "triton")
        assert call.backend == "portable" or target == "sm_90"


@pytest.mark.parametrize(("inner", "gathers"), [(768, [True, True]), (2880, [True, False]), (4096, [False, False])])
def test_on_hopper_only_wide_experts_spread_their_tokens(inner, gathers):
    case = LayerCase(4096, 2048, inner)
    with hw.options(target="sm_90"):
        problem = hw.explain(forward, case, make(case, "meta")).problem
    targets = [Target(experts, accumulate=False) for experts in (problem.gate_up, problem.down)]
    wanted = Wanted(True, True, *targets, gate_up_bias=False, down_bias=False, grad_aligned=True)
    steps = {step.name: step for step in configs.configure_sm90(replace(problem, wanted=wanted)).steps}
    assert [steps[name].gathers for name in ("down_wgrad", "up_wgrad")] == gathers


def test_a_backward_pass_can_be_explained():
    loss = hw.moe(*layer_operands()).sum()
    assert str(hw.explain(loss.backward)).startswith("moe: backward")


def test_a_function_takes_composed_with_a_reason_and_is_no_fallback():
    operands = layer_operands("meta")
    with hw.options(target="gfx942", strict=True):
        call = hw.explain(hw.moe, *operands, activation=swiglu)
        assert (call.op, call.route) == ("moe", "composed")
        assert "fuse only their own activations" in call.why
        with hw.options(route="triton"), pytest.raises(hw.RouteError, match="pass a name or an Activation"):
            hw.explain(hw.moe, *operands, activation=swiglu)


def test_frozen_experts_take_composed_only_with_main_grad():
    x, gate_up, down, ids, weights = layer_operands("meta")
    members = [member.requires_grad_(expert != 1) for expert, member in enumerate(down.detach())]
    with hw.options(target="gfx942", strict=True):
        plain, fused = (hw.explain(hw.moe, x, gate_up, members, ids, weights, main_grad=on) for on in (False, True))
    assert (plain.route, fused.route) == ("triton", "composed")
    assert "frozen" in fused.why


def test_a_gpu_that_the_kernels_refuse_falls_back_with_a_warning():
    with hw.options(target="sm_75", avoid={"grouped_mm": ["triton", "blas"]}):
        with pytest.warns(hw.FallbackWarning, match="moe runs on composed because triton refused"):
            hw.moe(*layer_operands())
        with hw.options(strict=True), pytest.raises(hw.RouteError, match="strict"):
            hw.moe(*layer_operands())


def test_the_backward_pass_follows_the_options_of_its_forward_pass():
    with hw.options(route="composed"):
        out = hw.moe(*layer_operands())
    with hw.options(route="triton"), hw.trace() as calls:
        out.sum().backward()
    assert {call.route for call in calls} == {"composed", "torch"}


@pytest.mark.interpreter
def test_no_other_route_reads_what_the_kernels_kept(monkeypatch):
    with hw.options(target="gfx942"):
        out = hw.moe(*layer_operands())
    picky = replace(routes.TRITON, refuse=lambda problem: problem.wanted and "it has no backward pass")
    monkeypatch.setattr(routes, "TRITON", picky)
    with pytest.raises(hw.RouteError, match="the forward pass ran on triton"):
        out.sum().backward()


def test_batches_of_about_one_size_share_their_plans():
    for tokens in (9, 13, 16):
        hw.moe(*layer_operands(tokens=tokens)).sum().backward()
    assert sum(plan.call.op == "moe" for plan in plans.cache.values()) == 2
