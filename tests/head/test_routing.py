"""Which route the head's fused ops take. A call that leaves the kernels on any GPU fails here."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import refuse_triton
from halfwide.testing.head.cases import ALIGNED, logprobs, verify
from halfwide.testing.head.operands import forward, make
from tests.grouped.test_routing import TARGETS, on_meta
from tests.support.checks import runs_on
from tests.support.logprobs import check_logprob_case, check_operands, head_operands

SMALL = logprobs(9, 257, ALIGNED)


def meta_call(tokens, vocabulary, features, dtype=torch.bfloat16):
    hidden, weight = (on_meta(rows, features, dtype=dtype).requires_grad_() for rows in (tokens, vocabulary))
    return hidden, weight, on_meta(tokens, dtype=torch.int64)


def test_the_cpu_takes_torch_without_a_warning():
    for call in check_logprob_case(SMALL, "cpu", "torch"):
        assert list(call.refused) == ["triton"]
        assert "GPU" in call.refused["triton"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_every_gpu_plans_the_kernels_for_every_kind_of_call(target, dtype):
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)
    with hw.options(target=target, strict=True):
        calls = [
            hw.explain(function, *meta_call(*shape, dtype), **keywords)
            for shape in [(1, 151936, 4096), (81920, 262144, 5376), (1000, 50257, 35)]
            for function in (hw.logprobs, hw.cross_entropy, hw.token_statistics)
            for keywords in ({}, {"batch_invariant": True, "softcap": 30.0}, {"recompute": False})
        ]
    assert {(call.op, call.route) for call in calls} == {("logprobs", "triton")}
    assert target == "sm_90" or {call.backend for call in calls} == {"portable"}


def test_the_sm90_kernels_are_planned_for_an_aligned_weight_only():
    pytest.importorskip("triton")
    cases = SMALL, logprobs(9, 257, ALIGNED, hidden="strided"), logprobs(9, 257, 35)
    cases += tuple(logprobs(9, 257, ALIGNED, weight=layout) for layout in ("shifted", "columns"))
    with hw.options(target="sm_90"):
        backends = [hw.explain(forward, case, make(case, "cpu")).backend for case in cases]
    assert backends == ["sm90"] * 2 + ["portable"] * 3


def test_an_unforced_call_runs_on_the_kernels(kernel_runner):
    with hw.options(strict=True):
        calls = check_logprob_case(SMALL, kernel_runner.device, "triton")
    assert all(call.refused["torch"].startswith("not chosen") for call in calls)


def test_a_gpu_without_the_kernels_warns_and_raises_under_strict():
    with hw.options(target="sm_75"):
        with pytest.warns(hw.FallbackWarning, match="logprobs runs on torch because triton refused") as warnings:
            check_logprob_case(SMALL, "cpu", "torch")
        assert len(warnings) == 1
        with hw.options(strict=True), pytest.raises(hw.RouteError, match="strict"):
            verify(SMALL, "cpu")


def test_a_forced_route_that_refuses_raises():
    with hw.options(route={"logprobs": "triton"}), pytest.raises(hw.RouteError, match="GPU"):
        verify(SMALL, "cpu")


def test_explain_gives_the_traces_record(head_runner):
    operands = make(SMALL, head_runner.device)
    with hw.trace() as calls:
        explained = hw.explain(forward, SMALL, operands)
    assert not calls
    call, _ = check_operands(SMALL, operands, head_runner.route)
    assert (explained.op, explained.route) == (call.op, call.route)
    assert str(explained).startswith("logprobs: ")


@pytest.mark.parametrize("device", ["meta", "cpu"], ids=["meta", "fake"])
@pytest.mark.usefixtures("stock_torch")
def test_tensors_without_values_go_through_main_grad_and_an_adapter(device):
    with FakeTensorMode() if device == "cpu" else contextlib.nullcontext(), hw.trace() as calls:
        shapes = (6, 16), (100, 16), (4, 16), (100, 4)
        hidden, weight, a, b = (torch.ones(shape, device=device).bfloat16().requires_grad_() for shape in shapes)
        targets, main_grad = torch.zeros(6, dtype=torch.int64, device=device), torch.zeros(100, 16, device=device)
        hw.cross_entropy(hidden, weight, targets, lora=hw.LoRA(a, b), main_grad=main_grad).backward()
    assert [tensor.grad.shape for tensor in (hidden, a, b)] == [(6, 16), (4, 16), (100, 4)]
    assert (weight.grad, calls) == (None, [])


def test_meta_tensors_give_shapes_both_ways():
    hidden, weight, targets = meta_call(6, 100, 16)
    outputs = hw.logprobs(hidden.view(2, 3, 16), weight, targets.view(2, 3), return_entropy=True)
    assert {(output.shape, output.dtype, output.is_meta) for output in outputs} == {((2, 3), torch.float32, True)}
    sum(outputs).sum().backward()
    assert (hidden.grad.shape, weight.grad.shape) == (hidden.shape, weight.shape)


@pytest.mark.parametrize("option", [{"route": "torch"}, {"avoid": {"logprobs": "triton"}}], ids=str)
def test_backward_follows_the_options_of_its_forward(option, kernel_runner):
    with hw.options(**option):
        loss = hw.cross_entropy(*head_operands(kernel_runner.device))
    with runs_on("torch") as calls:
        loss.backward()
    assert [call.problem.backward for call in calls] == [True]


def test_a_loras_first_factor_is_traced_as_a_gemm():
    case = logprobs(9, 257, ALIGNED, rank=4)
    with hw.trace() as calls:
        forward(case, make(case, "cpu"))
    assert [call.op for call in calls] == ["mm", "logprobs"]
