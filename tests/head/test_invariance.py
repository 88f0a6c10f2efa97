"""With `batch_invariant`, a token's outputs keep their bits whatever else the call does."""

from dataclasses import replace

import pytest
import torch

from halfwide.testing.head.cases import ALIGNED, ENTROPY, EVERY, ODD, logprobs, statistics
from halfwide.testing.head.operands import forward, make
from tests.support.logprobs import assert_same_bits, check_invariance, fused_on

BATCHES = slice(0, 1), slice(149, 150), slice(7, 20), slice(30, 93)


@pytest.mark.parametrize(
    "case",
    [
        logprobs(150, 601, ALIGNED, outputs=ENTROPY, rank=8, scratch=2**15),
        statistics(150, 389, ODD, torch.float16, EVERY, softcap=5.0, temperature="each", bias=torch.float32),
    ],
    ids=str,
)
def test_in_any_batch(case, head_device):
    check_invariance(case, head_device, BATCHES)


def test_whatever_else_is_asked_for(head_device):
    case = logprobs(140, 389, ALIGNED, batch_invariant=True)
    operands = make(case, head_device)
    with torch.no_grad():
        wanted = forward(case, operands)["logprob"]
    saving = replace(case, recompute=False)
    every = replace(case, function="token_statistics", outputs=EVERY)
    for other in (case, saving, replace(case, outputs=ENTROPY), every):
        assert torch.equal(forward(other, operands)["logprob"], wanted), other
    assert torch.equal(forward(replace(case, function="cross_entropy", reduction="none"), operands)["loss"], -wanted)
    with torch.no_grad():
        assert torch.equal(forward(replace(case, scratch=2**15), operands)["logprob"], wanted)


def test_saved_exponentials_change_no_output_even_without_the_promise(head_device):
    case = logprobs(140, 389, ALIGNED, outputs=ENTROPY)
    operands = make(case, head_device)
    assert_same_bits(forward(replace(case, recompute=False), operands), forward(case, operands))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        logprobs(8192, 151936, 1024),
        logprobs(8192, 50257, 768, outputs=ENTROPY, temperature="each", rank=16),
        logprobs(8192, 9001, 515),
    ],
    ids=str,
)
def test_alone_as_among_8192(case):
    batches = [slice(8192 - size, 8192) for size in (1, 16, 33, 64, 65, 200, 1500)]
    with fused_on("triton"):
        operands, whole = check_invariance(case, "cuda", batches)
        assert_same_bits(forward(replace(case, batch_invariant=True, recompute=False), operands), whole)
