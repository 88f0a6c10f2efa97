"""A derivative that an op has no formula for is an error of ours, and never zero."""

import pytest
import torch
from torch.autograd import forward_ad

import halfwide as hw
from halfwide.dispatch import library, transforms
from tests.support.checks import rand

pytestmark = pytest.mark.usefixtures("stock_torch")


class Tagged(torch.Tensor):
    pass


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.sizes = rand(2, 8, 16), torch.tensor([1, 3])

    def forward(self, x):
        return hw.grouped_mm(x, self.weight, self.sizes)


class ExpertLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.operands = rand(2, 8, 16), rand(2, 16, 4), torch.tensor([[0], [1], [1], [2]]), rand(4, 1)

    def forward(self, x):
        return hw.moe(x, *self.operands)


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.targets = rand(24, 16), torch.arange(4)

    def forward(self, x):
        return hw.logprobs(x, self.weight, self.targets)


def through_forward_ad(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.parametrize("module", [Experts, ExpertLayer, Head])
@pytest.mark.parametrize("push", [through_forward_ad, lambda function, x: torch.func.jvp(function, (x,), (x,))])
def test_forward_mode_is_refused(module, push):
    with pytest.raises(NotImplementedError, match=r"halfwide's \w+ has no"):
        push(module(), rand(4, 16))


@pytest.mark.parametrize("module", [Experts, ExpertLayer, Head])
def test_an_op_that_no_tangent_reaches_runs_in_forward_mode(module):
    layer, x = module(), rand(4, 16)
    with forward_ad.dual_level():
        result = layer(x)
    assert torch.equal(result, layer(x))


@pytest.mark.parametrize("module", [Experts, ExpertLayer, Head])
def test_an_exported_op_runs_forward_and_refuses_backward(module):
    layer, x = module(), rand(4, 16)
    result = torch.export.export(layer, (x,)).module()(x.requires_grad_())
    assert torch.equal(result, layer(x))
    with pytest.raises(NotImplementedError, match=r"no backward pass after vmap or torch\.export"):
        result.sum().backward()


@pytest.mark.parametrize("module", [Experts, ExpertLayer, Head])
def test_vmap_runs_forward_and_refuses_backward(module):
    layer, x = module(), rand(3, 4, 16).requires_grad_()
    result = torch.vmap(layer)(x)
    assert torch.equal(result, torch.stack([layer(sample) for sample in x]))
    with pytest.raises(NotImplementedError, match="no backward pass after vmap"):
        result.sum().backward()


class Doubled(transforms.ReverseOnly):
    op = "doubling"

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Scaled(transforms.ReverseOnly):
    @staticmethod
    def forward(ctx, x, factor):
        return torch.ops.halfwide.copy(x) * factor

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def test_a_strict_export_does_not_drop_a_functions_gradient():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x + Scaled.apply(x, 2)

    x = torch.ones(3, requires_grad=True)
    result = torch.export.export(Layer(), (x,), strict=True).module()(x)
    assert result.tolist() == [3, 3, 3]
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.sum().backward()


def test_a_function_with_only_a_backward_refuses_the_rest():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="doubling has no forward-mode derivative"):
        through_forward_ad(Doubled.apply, x)
    with pytest.raises(NotImplementedError, match=r"doubling has no derivative inside a torch\.func transform"):
        torch.func.grad(lambda x: Doubled.apply(x).sum())(x)
    torch.compile(lambda x: Doubled.apply(x), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "odd",
    [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape), lambda x: x.as_subclass(Tagged)],
    ids=["negated", "zero", "subclass"],
)
def test_a_tensor_whose_memory_is_not_its_value_is_observed_in_any_place(odd):
    plain = torch.ones(3)
    assert library.unobserved(plain, None, torch.nn.Parameter(plain))
    assert not library.unobserved(odd(plain), None, plain)
    assert not library.unobserved(plain, None, odd(plain))
