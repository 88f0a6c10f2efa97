"""Masks, temperatures, caps and upstream gradients far from the usual."""

import math
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.testing.head.cases import ALIGNED, ENTROPY, LITTLE, logprobs
from halfwide.testing.head.operands import make, run
from halfwide.testing.judging import relative_error
from tests.support.logprobs import assert_same_bits, check_logprob_case, check_operands, head_operands, own

MASKED = logprobs(9, 300, ALIGNED, outputs=ENTROPY, bias=torch.float32, banned=True)
IN_FP16 = logprobs(12, 130, ALIGNED, torch.float16, ENTROPY, temperature="each", bias=torch.float32, rank=4)


@pytest.mark.parametrize("settings", [{"softcap": 2.0}, {"softcap": 200.0}, {"scale": -1.5}], ids=str)
def test_a_masked_class_stays_masked(settings, head_runner):
    check_logprob_case(replace(MASKED, **settings), head_runner.device, head_runner.route)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ten_classes_of_fifty_share_all_the_probability_under_a_cap(dtype):
    head, hidden = hw.nn.LMHead(8, 50, True, dtype=dtype, softcap=2.0), torch.zeros(2, 8, dtype=dtype)
    head.bias.detach().zero_()[10:] = -math.inf
    targets = torch.tensor([3, 30])
    found = head.logprobs(hidden, targets) if dtype == torch.bfloat16 else head(hidden).log_softmax(1)[0, targets]
    assert found.tolist() == pytest.approx([-math.log(10), -math.inf])
    found[0].backward()
    assert head.bias.grad.tolist() == pytest.approx([-0.1] * 3 + [0.9] + [-0.1] * 6 + [0] * 40, rel=2**-7)


def ranked_classes(operands, token):
    """From the least likely, leaving any LoRA out."""
    hidden, weight, bias = (operands.inputs[name].detach().double() for name in ("hidden", "weight", "bias"))
    return (weight @ hidden[token] + bias).argsort()


@pytest.mark.parametrize("temperature", [1e-8, 1e-20])
def test_a_greedy_token_leaves_every_fp16_gradient_as_it_is(temperature, head_device):
    """Its own gradient is zero, as an ignored token's is."""
    case = replace(IN_FP16, rank=0)
    operands = make(case, head_device)
    operands.targets[5] = -100
    wanted = run(case, operands)
    operands.targets[5], operands.temperature[5] = ranked_classes(operands, 5)[-1], temperature
    got = run(case, operands)
    assert max(relative_error(got[name], wanted[name].double()) for name in got if "grad" in name) < 2**-13


@pytest.mark.parametrize(("temperature", "upstream"), [(1e-8, 1), (1e-20, 1), (1, 1e20)])
def test_a_huge_gradient_spoils_no_other_tokens_in_fp16(temperature, upstream, head_device):
    operands, others = make(IN_FP16, head_device), [token for token in range(12) if token != 5]
    operands.targets[5] = ranked_classes(operands, 5)[0]
    wanted = run(IN_FP16, operands)["grad_hidden"]
    operands.temperature[5], operands.upstream["logprob"][5] = temperature, upstream
    got = run(IN_FP16, operands)["grad_hidden"]
    assert not got[5].isfinite().all()  # a loss scaler must see the overflow
    assert torch.equal(got[others], wanted[others])


def test_a_cold_token_spoils_no_other_class_in_fp16(head_device):
    """Its gradient is about 1e8, at its target and at its top class alone."""
    case = replace(IN_FP16, rank=0)
    operands = make(case, head_device)
    operands.targets[5] = -100
    wanted = run(case, operands)
    operands.targets[5], operands.temperature[5] = ranked_classes(operands, 5)[0], 1e-8
    got = run(case, operands)
    others = got["grad_bias"].abs() < 1e4
    assert (~others).sum() == 2
    for name in ("grad_weight", "grad_bias"):
        assert relative_error(got[name][others], wanted[name][others].double()) < 2**-10


def test_fp16_tokens_of_every_size_in_several_blocks(head_runner):
    case = replace(IN_FP16, tokens=260, main_grad=True, ignored="scattered", dropout=True, scratch=LITTLE)
    operands = make(case, head_runner.device)
    for upstream in operands.upstream.values():
        upstream *= torch.logspace(-4, 2, case.tokens, device=head_runner.device)
    check_operands(case, operands, head_runner.route)


@pytest.mark.parametrize(("softcap", "temperature"), [(1e-3, 1.0), (30.0, 1e4), (30.0, "0-d")])
def test_a_cap_that_saved_exponentials_could_not_resolve_recomputes(softcap, temperature, head_device):
    case = logprobs(9, 130, ALIGNED, scale=softcap, softcap=softcap, temperature=temperature)
    operands = make(case, head_device)
    assert_same_bits(run(replace(case, recompute=False), operands), run(case, operands))


def test_an_ignore_index_past_32_bits_ignores_no_int32_target(head_device):
    hidden, weight, targets = head_operands(head_device)
    loss = hw.cross_entropy(hidden, weight, targets.int(), ignore_index=2**32 + int(targets[0]))
    assert loss == hw.cross_entropy(hidden, weight, targets)


def test_a_usual_cap_still_saves_its_exponentials():
    with hw.trace() as calls:
        hw.logprobs(*head_operands("cpu"), softcap=30.0, recompute=False)
    assert own(calls)[0].problem.flags.saves_exp
