"""Bad input gets an error that names the cause, and nothing is written."""

import numpy as np
import pytest
import torch

import halfwide as hw
from tests.support.checks import rand

A, B = rand(4, 8), rand(8, 6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": A.float()}, TypeError, "a must be float16 or bfloat16, got torch.float32"),
        ({"b": B.half()}, TypeError, "same dtype, got torch.bfloat16 and torch.float16"),
        ({"a": A.tolist()}, TypeError, "a must be a tensor, got list"),
        ({"b": None}, TypeError, "b must be a tensor, got NoneType"),
        ({"a": A[0]}, ValueError, r"a must have 2 dimensions, got shape \(8,\)"),
        ({"b": B.T}, ValueError, r"a has 8 features, but b of shape \(6, 8\) takes 6"),
        ({"b": B.to("meta")}, ValueError, "b is on meta, but a is on cpu"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias must have shape \(6,\), got \(4,\)"),
        ({"bias": torch.zeros(6).long()}, TypeError, "bias must be .* got torch.int64"),
        ({"alpha": torch.tensor(2.0)}, TypeError, "alpha must be a Python number"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16, but out is torch.float32"),
        ({"out": None, "out_dtype": torch.float64}, TypeError, "out_dtype must be .* got torch.float64"),
        ({"out": None, "beta": 1.0}, ValueError, "beta=1.0 .* out must be given"),
        ({"out": torch.zeros(6, 4)}, ValueError, r"out must have shape \(4, 6\), got \(6, 4\)"),
        ({"out": torch.zeros(4, 6).double()}, TypeError, "out must be .* got torch.float64"),
        ({"out": torch.zeros(1, 6).expand(4, 6)}, ValueError, "out's rows overlap"),
        ({"out": torch.zeros(24).as_strided((4, 6), (5, 1))}, ValueError, "out's rows overlap"),
        ({"a": A.clone().requires_grad_()}, ValueError, "out= records no gradient"),
        ({"a": A.to_sparse()}, TypeError, "a must be a dense tensor"),
    ],
)
def test_mm(changes, error, message):
    out = torch.full((4, 6), 7.0)
    with pytest.raises(error, match=message):
        hw.mm(**{"a": A, "b": B, "out": out} | changes)
    assert (out == 7).all()


def test_aliasing_is_caught_on_a_cached_plan_too():
    a, b, out = rand(8, 8), rand(8, 8), rand(8, 8)
    hw.mm(a, b, out=out)
    before = a.clone()
    with pytest.raises(ValueError, match="out shares memory with a"):
        hw.mm(a, b, out=a)
    with pytest.raises(ValueError, match="out shares memory with bias"):
        hw.mm(a, b, bias=out[3], out=out)
    assert torch.equal(a, before)


def test_neighbours_in_one_buffer_are_no_alias():
    a, b, out = rand(3, 8, 8)
    torch.testing.assert_close(hw.mm(a, b, out=out), (a.double() @ b.double()).bfloat16())


def test_numpy_scalars_are_numbers():
    assert torch.equal(hw.mm(A, B, alpha=np.float32(2)), hw.mm(A, B, alpha=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hw.linear(A, B), r"the input has 8 features, but weight of shape \(8, 6\) takes 6"),
        (lambda: hw.linear(A[0, 0], B), "at least 1 dimension"),
        (lambda: hw.logits(A, B.T, softcap=0), "softcap must be positive and finite, or None, got 0.0"),
        (lambda: hw.logits(A, B.T, softcap=float("nan")), "softcap must be positive"),
        (lambda: hw.logits(A, B.T, shard_sizes=[6]), "needs a group"),
        (lambda: hw.explain(torch.mm, A, B), "mm calls no halfwide op"),
    ],
)
def test_other_functions(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_dimension_past_32_bits_is_refused_by_the_kernels():
    x, weight = (torch.empty(rows, 8, dtype=torch.float16, device="meta") for rows in (2**31, 8))
    with hw.options(target="sm_90", route="triton"), pytest.raises(hw.RouteError, match="split the call"):
        hw.explain(hw.linear, x, weight)
