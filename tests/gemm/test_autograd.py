import pytest
import torch

import halfwide as hw
from halfwide.gemm import autograd
from halfwide.testing.judging import relative_error
from tests.support.checks import TorchCalls, rand, runs_on

FORMS = {
    "mm": (
        lambda x, w, bias: hw.mm(x, w.T, bias=bias, alpha=0.5),
        lambda x, w, bias: 0.5 * x @ w.T + bias,
    ),
    "linear": (hw.linear, torch.nn.functional.linear),
    "narrow linear": (lambda x, w, bias: hw.linear(x, w, bias, out_dtype=x.dtype), torch.nn.functional.linear),
    "logits": (
        lambda x, w, bias: hw.logits(x, w, bias, scale=0.25, softcap=2.0),
        lambda x, w, bias: 2 * torch.tanh(0.25 * (x @ w.T + bias) / 2),
    ),
}


def leaves(dtype, device, tokens=20):
    return [rand(*shape, dtype=dtype, device=device).requires_grad_() for shape in ((tokens, 48), (40, 48), (40,))]


def doubled(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_gradients(form, dtype, runner):
    ours, plain = FORMS[form]
    inputs = leaves(dtype, runner.device)
    exact = doubled(inputs)
    with runs_on(runner.route) as calls:
        result = ours(*inputs)
        upstream = torch.randn_like(result)
        result.backward(upstream)
    plain(*exact).backward(upstream.double())
    assert len(calls) == 3
    for got, want in zip(inputs, exact, strict=True):
        assert relative_error(got.grad, want.grad) < torch.finfo(dtype).eps  # two roundings of half that


@pytest.mark.parametrize(("upstream", "operand"), [(1e-9, 2.0**14), (1e7, 2.0**-14)])
def test_fp16_gradients_outside_fp16s_range(upstream, operand, runner):
    x, weight = (torch.full((16, 16), operand, dtype=torch.float16, device=runner.device) for _ in range(2))
    with runs_on(runner.route):
        result = hw.linear(x.requires_grad_(), weight.requires_grad_())
        result.backward(torch.full_like(result, upstream))
    for grad in (x.grad, weight.grad):
        assert grad.flatten().tolist() == pytest.approx([16 * upstream * operand] * 256, rel=1e-3)


def test_fp16_weight_gradient_is_never_whole_in_fp32(monkeypatch):
    monkeypatch.setattr(autograd, "_SLICE_ELEMENTS", 64 * 256)
    x, weight = rand(2, 256, dtype=torch.float16), rand(1000, 256, dtype=torch.float16).requires_grad_()
    loss = hw.linear(x, weight).sum()
    with TorchCalls() as seen:
        loss.backward()
    assert seen.largest_fp32_bytes() == 64 * 256 * 4
    assert relative_error(weight.grad, x.double().sum(0).expand(1000, -1)) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_empty_batch_gives_zero_gradients(dtype, runner):
    x, weight, bias = leaves(dtype, runner.device, tokens=0)
    with runs_on(runner.route):
        hw.linear(x, weight, bias).sum().backward()
    assert x.grad.shape == (0, 48)
    assert (weight.grad == 0).all()
    assert (bias.grad == 0).all()


def test_a_frozen_weight_costs_no_gemm():
    x, weight = rand(4, 16).requires_grad_(), rand(8, 16)
    with runs_on("widen") as calls:
        hw.linear(x, weight).sum().backward()
    assert len(calls) == 2


def test_backward_follows_the_options_of_its_forward():
    x, weight = rand(4, 16).requires_grad_(), rand(8, 16)
    with hw.options(route="blas"):
        result = hw.linear(x, weight, out_dtype=torch.bfloat16)
    with runs_on("blas"):
        result.sum().backward()


def test_the_result_may_be_changed_in_place():
    x, weight = rand(2, 3, 16).requires_grad_(), rand(8, 16)
    hw.logits(x, weight).div_(2).sum().backward()
    assert relative_error(x.grad, (weight.double().sum(0) / 2).expand(2, 3, 16)) < 2**-8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_second_derivative(dtype):
    def penalty_gradient(linear, x, weight, bias):
        (slope,) = torch.autograd.grad((linear(x, weight, bias) / 16).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.double().square().sum(), weight)[0]

    inputs = leaves(dtype, "cpu")
    exact = penalty_gradient(torch.nn.functional.linear, *doubled(inputs))
    assert relative_error(penalty_gradient(hw.linear, *inputs), exact) < 2 * torch.finfo(dtype).eps


def test_fp32_master_weights_under_autocast(device):
    x, weight, bias = leaves(torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        hw.linear(x, weight, bias).sum().backward()
    assert relative_error(weight.grad, x.detach().double().sum(0).expand(40, -1)) < 2**-7
    assert (bias.grad == 20).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_input_gradient_is_batch_invariant(dtype, device):
    x, weight, _ = leaves(dtype, device)
    upstream = torch.randn(20, 40, device=device) * torch.logspace(-6, 2, 20, device=device)[:, None]
    whole, alone = (
        torch.autograd.grad(hw.linear(x[:rows], weight, batch_invariant=True), x, upstream[:rows])[0]
        for rows in (20, 3)
    )
    assert torch.equal(whole[:3], alone[:3])


@pytest.mark.parametrize("records", [False, True])
def test_the_function_that_vjp_returns_runs_after_its_transform(records, device):
    x, weight = (torch.randint(-2, 3, (rows, 8), device=device).bfloat16().requires_grad_() for rows in (4, 6))
    _, pull_back = torch.func.vjp(hw.linear, x, weight)
    upstream = torch.randint(-2, 3, (4, 6), device=device).float()
    with torch.set_grad_enabled(records):
        grad_x, grad_weight = pull_back(upstream)
    assert torch.equal(grad_x.float(), upstream @ weight.float())
    assert torch.equal(grad_weight.float(), upstream.t() @ x.float())
    assert grad_x.requires_grad == records
