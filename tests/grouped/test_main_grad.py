"""`grouped_mm(main_grad=)`. `GroupedLinear`'s tests cover Megatron's protocol, which takes the same path."""

import pytest
import torch
from torch.autograd import forward_ad

import halfwide as hw
from tests.grouped.test_partial_backward import WRAPPERS, compiled
from tests.support.checks import runs_on
from tests.support.experts import plain_grouped_mm, sizes_for
from tests.support.grouped_linear import IN, OUT, SIZES, START, TOKENS, assert_exact, integers

EXPERTS = len(SIZES)
LISTED = pytest.mark.parametrize("listed", [False, True], ids=["stacked", "listed"])
GIVEN = pytest.mark.parametrize("given", [False, True], ids=["own buffer", "given buffer"])


class Step:
    """Operands of small integers, a buffer at START, and the gradients in float64."""

    def __init__(self, device="cpu", dtype=torch.bfloat16, listed=False, transposed=False, given=False):
        shapes = (TOKENS, IN), (EXPERTS, *((IN, OUT) if transposed else (OUT, IN))), (EXPERTS, OUT), (TOKENS, OUT)
        x, weight, bias, self.upstream = (integers(*shape, dtype=dtype, device=device) for shape in shapes)
        exact = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
        self.exact_out = plain_grouped_mm(exact[0], exact[1], SIZES, exact[2], transposed)
        self.grad_x, self.grad_weight, self.grad_bias = torch.autograd.grad(
            self.exact_out, exact, self.upstream.double()
        )
        self.x, self.bias = x.requires_grad_(), bias.requires_grad_()
        self.members = [member.clone().requires_grad_() for member in (weight if listed else [weight])]
        self.weight = self.members if listed else self.members[0]
        self.buffer = torch.full(weight.shape, START, device=device)
        self.keywords = {"transposed": transposed, "main_grad": self.buffer if given else True}
        if not given:
            for member, view in zip(self.members, self.buffer if listed else [self.buffer], strict=True):
                member.main_grad = view

    def forward(self, x, sizes=SIZES, **keywords):
        return hw.grouped_mm(x, self.weight, sizes, self.bias, **self.keywords | keywords)

    def run(self, **keywords):
        out = self.forward(self.x, **keywords)
        out.backward(self.upstream.to(out.dtype))
        return out


@LISTED
@GIVEN
@pytest.mark.parametrize("transposed", [False, True])
def test_only_the_weights_gradient_goes_to_the_buffer(transposed, given, listed, expert_runner, expert_device):
    step = Step(expert_device, listed=listed, transposed=transposed, given=given)
    assert_exact(step.run(sizes=sizes_for(expert_runner, SIZES)), step.exact_out)
    assert_exact(step.x.grad, step.grad_x)
    assert_exact(step.bias.grad, step.grad_bias)
    assert_exact(step.buffer, step.grad_weight + START)
    assert all(member.grad is None for member in step.members)


@GIVEN
def test_only_a_weights_own_buffer_is_overwritten(given):
    step = Step(given=given)
    step.weight.overwrite_main_grad = True
    step.run()
    assert_exact(step.buffer, step.grad_weight + (START if given else 0))


@GIVEN
@pytest.mark.parametrize("transposed", [False, True])
def test_a_frozen_experts_share_is_left_alone(transposed, given):
    step = Step(listed=True, transposed=transposed, given=given)
    step.members[2].requires_grad_(False)
    step.run()
    step.grad_weight[2] = 0
    assert_exact(step.buffer, step.grad_weight + START)


@LISTED
def test_fp32_operands_need_autocast(listed):
    step = Step(dtype=torch.float32, listed=listed)
    with pytest.raises(TypeError, match="x must be float16 or bfloat16"):
        step.run()
    with torch.autocast("cpu", torch.float16):
        assert step.run().dtype == torch.float16
    assert_exact(step.buffer, step.grad_weight + START)


@pytest.mark.usefixtures("stock_torch")
@GIVEN
@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), compiled], ids=[*WRAPPERS, "compiled"])
def test_each_use_adds_once(wrap, given):
    step = Step(given=given)
    through = wrap(step.forward)
    (through(step.x) + through(step.x)).backward(step.upstream)
    assert_exact(step.buffer, 2 * step.grad_weight + START)
    assert step.weight.grad is None


@GIVEN
def test_the_buffer_is_written_only_if_the_weights_gradient_is_asked_for(given):
    step = Step(given=given)
    out = step.forward(step.x)
    torch.autograd.grad(out, step.x, step.upstream, retain_graph=True)
    assert step.buffer.eq(START).all()
    (dummy,) = torch.autograd.grad(out, step.weight, step.upstream)
    assert not dummy.to_dense().any()
    assert_exact(step.buffer, step.grad_weight + START)


@pytest.mark.usefixtures("stock_torch")
def test_without_gradients_it_is_a_plain_call_and_one_graph():
    torch.compiler.reset()
    step = Step()
    with torch.no_grad():
        for through in (step.forward, torch.compile(step.forward, fullgraph=True, backend="aot_eager")):
            assert_exact(through(step.x), step.exact_out)


def test_false_gives_an_ordinary_gradient():
    step = Step()
    step.run(main_grad=False)
    assert_exact(step.weight.grad, step.grad_weight)
    assert step.buffer.eq(START).all()


def test_backward_follows_the_options_of_its_forward():
    step = Step()
    out = step.forward(step.x)
    with hw.options(route="triton"), runs_on("torch"):
        out.backward(step.upstream)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"main_grad": 1}, TypeError, "main_grad must be a tensor"),
        ({"main_grad": torch.zeros(EXPERTS, OUT, IN).bfloat16()}, TypeError, "main_grad must be float32"),
        ({"main_grad": torch.zeros(EXPERTS, IN, OUT)}, ValueError, "the weight's shape"),
        ({"main_grad": torch.zeros(EXPERTS, OUT, IN, device="meta")}, ValueError, "on cpu, got .* on meta"),
        ({"out_dtype": torch.float32}, ValueError, "neither out nor out_dtype"),
        ({"out": torch.zeros(TOKENS, OUT).bfloat16()}, ValueError, "neither out nor out_dtype"),
    ],
)
def test_bad_arguments_are_refused_in_the_forward_pass(keywords, error, message):
    step = Step()
    with pytest.raises(error, match=message):
        step.forward(step.x, **keywords)


def test_a_weight_that_is_frozen_is_its_own_buffer_or_has_none_is_refused():
    step = Step(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(ValueError, match="main_grad shares memory with weight"):
            step.run(main_grad=step.weight.detach())
        del step.weight.main_grad
        with pytest.raises(RuntimeError, match="weight has none"):
            step.run()
        step.weight.requires_grad_(False)
        with pytest.raises(ValueError, match="weight does not require a gradient"):
            step.run()


def test_other_derivatives_are_refused():
    step = Step()
    (grad_x,) = torch.autograd.grad(step.forward(step.x), step.x, step.upstream, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        grad_x.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="grouped_mm has no forward-mode"):
        step.forward(forward_ad.make_dual(step.x, torch.ones_like(step.x)))
    assert step.buffer.eq(START).all()


@LISTED
def test_a_given_buffer_that_moves_before_the_backward_pass_still_gets_the_gradient(listed):
    step = Step(listed=listed, given=True)
    out = step.forward(step.x)
    step.buffer.data = torch.zeros_like(step.buffer)
    out.backward(step.upstream)
    assert_exact(step.buffer, step.grad_weight)


@LISTED
def test_a_weight_that_is_its_own_main_grad_is_refused(listed):
    step = Step(dtype=torch.float32, listed=listed)
    before = [member.detach().clone() for member in step.members]
    for member in step.members:
        member.main_grad = member.data
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(ValueError, match="main_grad shares memory with weight"):
        step.run()
    assert all(map(torch.equal, step.members, before))


def test_a_given_buffer_takes_weights_of_mixed_types_under_autocast():
    step = Step(listed=True, given=True)
    step.weight[1] = step.weight[1].detach().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        step.run()
    assert_exact(step.buffer, START + step.grad_weight)


def test_a_given_buffer_is_refused_under_vmap():
    step = Step(given=True)
    with pytest.raises(NotImplementedError, match=r"inside a torch\.func transform"):
        torch.vmap(step.forward)(step.x[None])
