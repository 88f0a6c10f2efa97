"""Bad input raises an error that names its cause, before anything is written, even once a good call has a plan."""

import pytest
import torch

import halfwide as hw
from tests.support.checks import rand

SIZES = [3, 0, 5]


def mm_arguments(device):
    x, weight, bias, out = (rand(*shape, device=device) for shape in ((10, 16), (3, 8, 16), (3, 8), (10, 8)))
    return {"x": x, "weight": weight, "sizes": SIZES, "bias": bias, "out": out}


def wgrad_arguments(device):
    grad, x, out = (rand(*shape, device=device) for shape in ((10, 8), (10, 16), (3, 8, 16)))
    return {"grad_output": grad, "x": x, "sizes": SIZES, "out": out.float()}


def with_last(tensor, change):
    """As a list, in which only the last member is at fault."""
    return [*tensor[:-1], change(tensor[-1])]


# By name: the argument, what is done to it, the error, and a pattern for its message.
EITHER = {
    "negative size": ("sizes", lambda _: [3, -1, 5], ValueError, "sizes"),
    "too many rows": ("sizes", lambda _: (3, 3, 5), ValueError, "sizes"),
    "a size past 64 bits": ("sizes", lambda _: [3, 2**64, 5], ValueError, "sizes"),
    "sizes that wrap round": ("sizes", lambda _: [2**63 - 1, 2**63 - 1, 5], ValueError, "sizes"),
    "too few sizes": ("sizes", lambda _: [3, 5], ValueError, "sizes"),
    "too many sizes": ("sizes", lambda _: torch.tensor([3, 0, 5, 0]), ValueError, "sizes"),
    "a float size": ("sizes", lambda _: [3.0, 0, 5], TypeError, "sizes"),
    "a float tensor of sizes": ("sizes", lambda _: torch.tensor([3.0, 0, 5]), TypeError, "sizes"),
    "a matrix of sizes": ("sizes", lambda _: torch.tensor([SIZES]), ValueError, "sizes"),
    "no sizes": ("sizes", lambda _: None, TypeError, "sizes"),
    "FP32 x": ("x", lambda x: x.float(), TypeError, "float32"),
    "mixed types": ("x", lambda x: x.half(), TypeError, "float16"),
    "x of one dimension": ("x", lambda x: x[0], ValueError, "x"),
    "x of three dimensions": ("x", lambda x: x[None], ValueError, "x"),
    "x of another width": ("x", lambda x: x[:, :15], ValueError, "15"),
    "x on another device": ("x", lambda x: x.to("meta"), ValueError, "meta"),
    "x that is no tensor": ("x", lambda x: None, TypeError, "x"),
    "out of another shape": ("out", lambda out: out[..., :7], ValueError, "out"),
    "out of another type": ("out", lambda out: out.half(), TypeError, "out"),
    "out that overlaps itself": ("out", lambda out: out[:1].expand_as(out), ValueError, "out"),
    "out that needs a gradient": ("out", lambda out: out.detach().requires_grad_(), ValueError, "grad"),
    "x that needs a gradient": ("x", lambda x: x.detach().requires_grad_(), ValueError, "grad"),
}
MM = {
    "no experts": ("weight", lambda w: [], ValueError, "expert"),
    "a weight of two dimensions": ("weight", lambda w: w[0], ValueError, "weight"),
    "a member of another shape": ("weight", lambda w: with_last(w, lambda m: m[:7]), ValueError, "weight"),
    "a member of another type": ("weight", lambda w: with_last(w, torch.Tensor.half), TypeError, "weight"),
    "a member on another device": ("weight", lambda w: with_last(w, lambda m: m.to("meta")), ValueError, "meta"),
    "a member that is no tensor": ("weight", lambda w: with_last(w, lambda m: None), TypeError, "weight"),
    "one bias for all": ("bias", lambda bias: bias[0], ValueError, "bias"),
    "too few biases": ("bias", lambda bias: list(bias[:2]), ValueError, "bias"),
    "a short bias": ("bias", lambda bias: with_last(bias, lambda m: m[:7]), ValueError, "bias"),
    "an FP64 bias": ("bias", lambda bias: bias.double(), TypeError, "bias"),
    "the other 16-bit type out": ("out_dtype", lambda _: torch.float16, TypeError, "out_dtype"),
    "FP64 out": ("out_dtype", lambda _: torch.float64, TypeError, "out_dtype"),
    "a weight that is not transposed": ("transposed", lambda _: True, ValueError, "weight"),
}
WGRAD = {
    "no experts": ("out", lambda out: [], ValueError, "expert"),
    "fewer rows of gradient": ("grad_output", lambda grad: grad[:9], ValueError, "grad_output"),
    "an FP32 gradient": ("grad_output", lambda grad: grad.float(), TypeError, "float32"),
    "a member of another shape": ("out", lambda out: with_last(out, lambda m: m[:7]), ValueError, "out"),
    "a member of another type": ("out", lambda out: with_last(out, torch.Tensor.bfloat16), TypeError, "out"),
    "a member on another device": ("out", lambda out: with_last(out, lambda m: m.to("meta")), ValueError, "meta"),
    "a member twice": ("out", lambda out: [out[0], out[1], out[0]], ValueError, "shares"),
    "members that share a row": ("out", lambda out: [*out[:2], out.view(24, 16)[15:23]], ValueError, "shares"),
    "experts that share a row": ("out", lambda out: out.as_strided(out.shape, (112, 16, 1)), ValueError, "overlap"),
    "a member that overlaps itself": ("out", lambda o: with_last(o, lambda m: m[:1].expand(8, 16)), ValueError, "out"),
}


def assert_refused(function, arguments, bad, error, pattern):
    function(**arguments)
    before = arguments["out"].clone().normal_()
    arguments["out"].copy_(before)
    with pytest.raises(error, match=pattern):
        function(**arguments | bad)
    assert torch.equal(arguments["out"], before)


@pytest.mark.parametrize("name", EITHER | MM)
def test_grouped_mm(name, device):
    argument, change, *wanted = (EITHER | MM)[name]
    arguments = mm_arguments(device)
    assert_refused(hw.grouped_mm, arguments, {argument: change(arguments.get(argument))}, *wanted)


@pytest.mark.parametrize("name", EITHER | WGRAD)
def test_grouped_wgrad(name, device):
    argument, change, *wanted = (EITHER | WGRAD)[name]
    arguments = wgrad_arguments(device)
    assert_refused(hw.grouped_wgrad, arguments, {argument: change(arguments[argument])}, *wanted)


@pytest.mark.parametrize("listed", [False, True])
def test_an_out_that_overlaps_an_input(listed, expert_device):
    """The good call has the same shapes, strides and alignment, so only the addresses tell them apart."""
    x, grad, weight = (rand(*shape, device=expert_device) for shape in ((16, 16), (16, 16), (2, 16, 16)))
    shared = rand(2, 16, 16, device=expert_device)
    experts, before = list(shared) if listed else shared, shared.clone()
    hw.grouped_wgrad(grad, x, [8, 8], out=list(weight) if listed else weight)
    hw.grouped_mm(x, experts, [8, 8], out=grad)
    for call in (
        lambda: hw.grouped_wgrad(grad, shared[1], [8, 8], out=experts),
        lambda: hw.grouped_wgrad(shared[1], x, [8, 8], out=experts),
        lambda: hw.grouped_mm(x, experts, [8, 8], out=shared[1]),
        lambda: hw.grouped_mm(shared[1], weight, [8, 8], out=shared[1]),
    ):
        with pytest.raises(ValueError, match="shares memory"):
            call()
    assert torch.equal(shared, before)


def test_members_that_interleave_without_sharing_an_element_are_taken(expert_device):
    ones = torch.ones(8, 16, dtype=torch.bfloat16, device=expert_device)
    side_by_side = torch.zeros(16, 32, device=expert_device)
    hw.grouped_wgrad(ones, ones, [3, 5], out=side_by_side.split(16, 1))
    assert side_by_side.tolist() == [[3] * 16 + [5] * 16] * 16


@pytest.mark.parametrize("experts", [0, 4097])
def test_the_number_of_experts_is_bounded(experts):
    x, weight = rand(4, 2), rand(experts, 2, 2)
    with pytest.raises(ValueError, match="expert"):
        hw.grouped_mm(x, weight, [0] * experts)
    with pytest.raises(ValueError, match="expert"):
        hw.grouped_wgrad(x, x, [0] * experts, out=weight)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[3, -1, 5], [3, 3, 5]], ids=str)
def test_a_host_tensor_of_sizes_is_checked_beside_gpu_data(sizes):
    bad = {"sizes": torch.tensor(sizes)}
    assert_refused(hw.grouped_mm, mm_arguments("cuda"), bad, ValueError, "sizes")
    assert_refused(hw.grouped_wgrad, wgrad_arguments("cuda"), bad, ValueError, "sizes")
