"""`logits`, and the modules."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import rand, runs_on

BF16 = torch.bfloat16


@pytest.mark.parametrize("autocast", [False, True])
def test_a_near_tie_keeps_its_winner(autocast, runner):
    x, weight = (torch.tensor(rows, dtype=BF16, device=runner.device) for rows in ([1, 1], [[16, 0], [16, 2**-6]]))
    with runs_on(runner.route), torch.autocast(runner.device, BF16, enabled=autocast):
        assert hw.logits(x, weight).tolist() == [16, 16.015625]


def test_no_padding_column_enters_the_softmax(runner):
    hidden = torch.ones(1, 4, dtype=BF16, device=runner.device)
    with runs_on(runner.route):
        logits = hw.logits(hidden, torch.full((257, 4), -5, dtype=BF16, device=runner.device))
    assert logits.tolist() == [[-20] * 257]
    logprobs = logits.log_softmax(1)
    assert logprobs[0, 0].item() == pytest.approx(-5.549076, abs=1e-6)
    assert -(logprobs.exp() * logprobs).sum().item() == pytest.approx(5.549076, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_weighted_token_losses(dtype, runner):
    labels, upstream = (torch.tensor(row, device=runner.device) for row in ([-100, 3, 7, 1], [0, 1, -2, 0.5]))
    inputs = [rand(rows, 16, dtype=dtype, device=runner.device).requires_grad_() for rows in (4, 10)]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    with runs_on(runner.route):
        F.cross_entropy(hw.logits(*inputs), labels, reduction="none").backward(upstream)
    F.cross_entropy(F.linear(*exact), labels, reduction="none").backward(upstream.double())
    assert (inputs[0].grad[0] == 0).all()
    for got, want in zip(inputs, exact, strict=True):
        assert relative_error(got.grad, want.grad) < torch.finfo(dtype).eps


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, in the interpreter
def test_the_soft_cap_is_accurate_from_tiny_to_saturated(runner):
    magnitudes = torch.cat([torch.logspace(-20, 30, 200), torch.linspace(1, 60, 300)])
    weight = torch.cat([magnitudes, -magnitudes, torch.tensor([0, math.inf, -math.inf])]).to(runner.device, BF16)
    with runs_on(runner.route):
        logits = hw.logits(weight.new_ones(1), weight[:, None], softcap=30.0)
    torch.testing.assert_close(logits.double(), 30 * torch.tanh(weight.double() / 30), rtol=5e-7, atol=0)


def test_lm_head_is_logits_with_the_same_settings(device):
    head = hw.nn.LMHead(16, 24, True, device, BF16, scale=0.5, softcap=2.0, batch_invariant=True)
    x = rand(2, 3, 16, device=device)
    with hw.trace() as calls:
        result = head(x)
    assert calls[0].problem.batch_invariant
    assert relative_error(result.detach(), 2 * torch.tanh((x.double() @ head.weight.double().T + head.bias) / 4)) < 1e-6
    assert torch.equal(pickle.loads(pickle.dumps(head))(x), result)
    with pytest.raises(TypeError, match="batch_invariant needs a float16 or bfloat16 weight"):
        head.float()(x)
    head.batch_invariant = False
    torch.testing.assert_close(head(x), result)


def test_linear_loads_torchs_state_and_gives_fp32():
    stock, ours, x = torch.nn.Linear(16, 8, dtype=BF16), hw.nn.Linear(16, 8, dtype=BF16), rand(3, 16)
    ours.load_state_dict(stock.state_dict())
    assert relative_error(ours(x).detach(), stock.double()(x.double())) < 1e-6


def mlp():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 16, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_convert_keeps_parameters_ties_hooks_and_dtype(dtype, device):
    model, x, hooked = mlp().to(device, dtype), rand(5, 16, dtype=dtype, device=device), []
    before, parameters, keys = model(x), list(model.parameters()), list(model.state_dict())
    model[0].register_forward_hook(lambda *args: hooked.append(1))
    assert hw.nn.convert(model) is model
    with hw.trace() as calls:
        torch.testing.assert_close(model(x), before)
    assert (len(calls), hooked, list(model.state_dict())) == (2, [1], keys)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize("autocast", [False, True])
def test_a_converted_fp32_model_gives_what_it_gave(autocast):
    stock, x = mlp(), torch.randn(5, 16)
    with torch.autocast("cpu", BF16, enabled=autocast), hw.trace() as calls:
        torch.testing.assert_close(hw.nn.convert(copy.deepcopy(stock))(x), stock(x), atol=2**-8 * autocast, rtol=0)
    assert len(calls) == 2 * autocast


def test_convert_names_the_layers_that_it_leaves_alone():
    class Quantised(torch.nn.Linear):
        pass

    layers = {"own": Quantised(4, 4), "attention": torch.nn.MultiheadAttention(4, 1), "head": hw.nn.LMHead(4, 4)}
    with pytest.warns(UserWarning, match=r"left 1 layers alone.*own \(Quantised\)$"):
        model = hw.nn.convert(torch.nn.ModuleDict(layers), precise=True)
    assert (type(model.own), type(model.head), model.head.precise) == (Quantised, hw.nn.LMHead, True)


def test_a_converted_model_widens_its_prompts_on_rdna2():
    model = hw.nn.convert(torch.nn.Linear(32, 128, dtype=BF16))
    with hw.options(target="gfx1030"), runs_on("widen"):
        assert model(rand(1, 100, 32)).dtype == BF16
