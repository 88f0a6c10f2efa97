"""GEMMs of tensors whose memory does not hold their values: subclasses and lazy views, in each place."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import rand, runs_on


class Tagged(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    """Like a sharded or quantised tensor, it knows only its own operators."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(f"Operator {func} does not have a sharding strategy registered")


KINDS = {
    "negated": lambda tensor: torch._neg_view(-tensor),
    "collective": AsyncCollectiveTensor,
    "tagged": lambda tensor: tensor.as_subclass(Tagged),
}


def arguments(device):
    shapes = {"a": (4, 16), "b": (16, 8), "bias": (8,)}
    given = {name: rand(*shape, device=device) for name, shape in shapes.items()}
    return given | {"out": torch.randn(4, 8, device=device)}


def exact(a, b, bias, out):
    return a.double() @ b.double() + bias.double() + out.double()


@pytest.mark.parametrize("place", ["a", "b", "bias", "out"])
@pytest.mark.parametrize("kind", KINDS)
def test_in_any_place(kind, place, runner):
    given = arguments(runner.device)
    wanted = exact(**given)
    given[place] = KINDS[kind](given[place])
    with runs_on(runner.route):
        hw.mm(**given, beta=1.0)
    assert relative_error(given["out"] + 0, wanted) < 1e-6


@pytest.mark.parametrize("place", ["a", "b", "bias"])
def test_a_lazy_zero(place, runner):
    given = arguments(runner.device)
    wanted = exact(**given | {place: torch.zeros_like(given[place])})
    given[place] = torch._efficientzerotensor(given[place].shape, dtype=torch.bfloat16, device=runner.device)
    with runs_on(runner.route):
        assert relative_error(hw.mm(**given, beta=1.0), wanted) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_as_the_upstream_gradient(kind, runner):
    x, weight, upstream = (rand(*shape, device=runner.device) for shape in ((4, 16), (8, 16), (4, 8)))
    with runs_on(runner.route):
        result = hw.linear(x.requires_grad_(), weight, out_dtype=torch.bfloat16)
        (found,) = torch.autograd.grad(result, x, KINDS[kind](upstream))
    assert relative_error(found, upstream.double() @ weight.double()) < 2**-8


def test_a_subclass_that_refuses_the_operator_is_named():
    weight = torch.Tensor._make_wrapper_subclass(Opaque, (8, 16), dtype=torch.bfloat16)
    with pytest.raises(TypeError, match=r"mm can't take a tensor of type Opaque; pass a plain tensor"):
        hw.linear(rand(4, 16), weight)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_input_is_refused():
    with pytest.raises(TypeError, match="got a nested one"):
        hw.linear(torch.nested.nested_tensor([rand(2, 16), rand(3, 16)]), rand(8, 16))
