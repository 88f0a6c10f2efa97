"""`dispatch/derivatives.py`, on a Function whose second derivative is not zero."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from halfwide.dispatch.derivatives import first_order


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    @first_order("product")
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, (grad * a).to_sparse() if ctx.needs_input_grad[1] else None


def checkpointed(a, b):
    return checkpoint(Product.apply, a, b, use_reentrant=False)


@pytest.mark.parametrize("product", [Product.apply, checkpointed])
def test_only_a_pass_back_through_the_gradient_raises(product):
    a, b, upstream = (torch.full((2,), value, requires_grad=True) for value in (2.0, 3.0, 5.0))
    grad_a, grad_b = torch.autograd.grad(product(a, b).sum(), (a, b), create_graph=True)
    assert (grad_a.tolist(), grad_b.to_dense().tolist()) == ([3, 3], [2, 2])
    with pytest.raises(NotImplementedError, match="product has no second derivative"):
        torch.autograd.grad(grad_a.sum() + b.sum(), b)
    (grad_a,) = torch.autograd.grad(product(a, b.detach()), a, upstream, create_graph=True)
    with pytest.raises(NotImplementedError, match="product has no second derivative"):
        torch.autograd.grad(grad_a.sum(), upstream, allow_unused=True)


def test_it_compiles_whole():
    a = torch.ones(2, requires_grad=True)

    def product(a, b):
        return Product.apply(a, b)

    torch.compile(product, backend="aot_eager", fullgraph=True)(a, torch.full((2,), 3.0)).sum().backward()
    assert a.grad.tolist() == [3, 3]
