"""Faults that users met in other libraries. A tied model under FSDP2 is in test_sharded.py."""

import math

import pytest
import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import rand


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_bf16_would_tie(autocast, head_device):
    """sglang#33627. The logits are 16 and 16.015625."""
    dtype = torch.float32 if autocast else torch.bfloat16
    hidden = torch.ones(2, 2, dtype=dtype, device=head_device)
    weight = torch.tensor([[16, 0], [16, 2**-6]], dtype=dtype, device=head_device)
    with torch.autocast(head_device, torch.bfloat16, enabled=autocast):
        result = hw.token_statistics(hidden, weight, torch.arange(2, device=head_device))
    assert result.is_top.tolist() == [False, True]
    assert result.logprob.tolist() == pytest.approx([-math.log1p(math.exp(gap)) for gap in (2**-6, -(2**-6))], abs=4e-6)


@pytest.mark.parametrize("padding", [0, 63])
def test_no_padding_enters_the_logsumexp(padding, head_device):
    """verl#2899. A logit of zero would outweigh all 257."""
    hidden = torch.ones(3, 8, dtype=torch.bfloat16, device=head_device)
    weight = F.pad(hidden.new_full((257, 8), -2.5), (0, 0, 0, padding))
    targets = torch.tensor([0, 128, 256], device=head_device)
    logprob, entropy = hw.logprobs(hidden, weight, targets, return_entropy=True, vocab_size=257)
    assert logprob.tolist() == pytest.approx([-5.549076] * 3, abs=4e-6)
    assert entropy.tolist() == pytest.approx([5.549076] * 3, abs=4e-6)


def test_weighted_token_losses(head_device):
    """Liger-Kernel#968."""
    hidden, weight = (rand(rows, 16, device=head_device).div_(2).requires_grad_() for rows in (4, 9))
    labels, upstream = (torch.tensor(values, device=head_device) for values in ([-100, 3, 7, 1], [0, 1, -2, 0.5]))
    got = torch.autograd.grad(hw.cross_entropy(hidden, weight, labels, reduction="none"), (hidden, weight), upstream)
    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    wanted = torch.autograd.grad(F.cross_entropy(F.linear(*exact), labels, reduction="none"), exact, upstream.double())
    assert max(map(relative_error, got, wanted)) < 2**-8
    assert not got[0][0].any()


def test_a_lora_on_the_head_counts_and_trains(head_device):
    """trl#4612. The base is frozen, so only the factors ask for a backward pass."""
    hidden, weight = rand(6, 16, device=head_device), rand(40, 16, device=head_device) / 4
    a, b = (torch.randn(shape).div_(4).to(head_device).requires_grad_() for shape in ((4, 16), (40, 4)))
    targets = torch.arange(6, device=head_device)
    result = hw.logprobs(hidden, weight, targets, lora=(a, b, 2.0))
    merged = weight.double() + 2 * b.double() @ a.double()
    wanted = -F.cross_entropy(hidden.double() @ merged.T, targets, reduction="none")
    assert (result - wanted).abs().max() < 2**-13
    got, exact = (torch.autograd.grad(logprob.sum(), (a, b)) for logprob in (result, wanted))
    assert max(relative_error(mine, theirs.double()) for mine, theirs in zip(got, exact, strict=True)) < 2**-7
