"""Tensors whose memory does not hold their values, and torch's global switches."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import halfwide as hw
from halfwide.testing.head.cases import ALIGNED, ENTROPY, logprobs
from halfwide.testing.head.operands import make, run
from tests.support.logprobs import assert_same_bits, head_operands

LOADED = logprobs(5, 130, ALIGNED, outputs=ENTROPY, temperature="each", bias=torch.float32, rank=4, dropout=True)


class Wrapped(torch.Tensor):
    """Like an `AsyncCollectiveTensor`, it has no memory of its own, and its views are wrapped too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapped = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout)
        wrapped.inner = inner
        return wrapped

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, cls, result) if func.is_view else result


def negated(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("disguise", [Wrapped, negated])
@pytest.mark.parametrize("main_grad", [False, True])
def test_a_disguised_tensor_in_any_place(disguise, main_grad, head_device):
    case = replace(LOADED, main_grad=main_grad)
    operands = make(case, head_device)

    def results(**changes):
        zeros = torch.zeros_like(operands.main_grad) if main_grad else None
        found = run(case, operands._replace(main_grad=zeros, **changes))
        return {name: value.clone() for name, value in found.items()}

    wanted = results()
    for name, tensor in operands.inputs.items():
        assert_same_bits(results(inputs=operands.inputs | {name: disguise(tensor.detach()).requires_grad_()}), wanted)
    for name in ("targets", "temperature"):
        assert_same_bits(results(**{name: disguise(getattr(operands, name))}), wanted)
    assert_same_bits(results(upstream={name: disguise(grad) for name, grad in operands.upstream.items()}), wanted)


def test_a_disguised_main_grad(head_device):
    hidden, weight, targets = head_operands(head_device)
    wanted, inner = torch.zeros(2, *weight.shape, device=head_device)
    for buffer in (wanted, Wrapped(inner)):
        hw.cross_entropy(hidden, weight, targets, main_grad=buffer).backward()
    assert wanted.any()
    assert torch.equal(inner, wanted)
    with pytest.raises(ValueError, match="main_grad is a lazily negated view"):
        hw.cross_entropy(hidden, weight, targets, main_grad=negated(inner))


def test_lazy_zeros_as_bias_and_upstream_gradient(head_device):
    hidden, weight, targets = head_operands(head_device)
    bias, upstream = (torch._efficientzerotensor(len(like), device=head_device) for like in (weight, hidden))
    logprob = hw.logprobs(hidden, weight, targets, bias)
    torch.testing.assert_close(logprob, hw.logprobs(hidden, weight, targets))
    assert not torch.autograd.grad(hw.logprobs(hidden, weight, targets), hidden, upstream)[0].any()


@contextlib.contextmanager
def switched(get, put, value):
    usual = get()
    put(value)
    try:
        yield
    finally:
        put(usual)


SWITCHES = {
    "float64": lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "float16": lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float16),
    "meta": lambda: torch.device("meta"),
    "deterministic": lambda: switched(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_global_switch_changes_no_bit(switch, head_device):
    case = replace(LOADED, dtype=torch.float16, recompute=False)
    operands = make(case, head_device)
    with SWITCHES[switch]():
        got = run(case, operands)
    assert_same_bits(got, run(case, operands))
