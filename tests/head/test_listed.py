"""`logprobs_at`, `top_logprobs` and `support=`, beyond what the shared cases hold to float64."""

import math
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.head import blocking
from halfwide.testing.head.cases import ALIGNED, at_ids, listing, top
from halfwide.testing.head.operands import forward, make, run
from tests.head.test_autograd import compiled
from tests.head.test_sampling import from_logits
from tests.support.logprobs import assert_same_bits, fused_on, head_operands


def test_they_have_the_bits_of_logprobs(head_device):
    hidden, weight, _ = head_operands(head_device)
    keywords = {"temperature": 0.7, "softcap": 20.0, "batch_invariant": True}
    largest, ids = hw.top_logprobs(hidden, weight, 3, **keywords)
    assert torch.equal(hw.logprobs_at(hidden[:4], weight, ids[:4], **keywords), largest[:4])
    assert torch.equal(hw.logprobs(hidden, weight, ids[:, 2], **keywords), largest[:, 2])


def staircase(classes):
    """Each group's maximum is its last class, so those maxima are a poor bound."""
    return torch.arange(classes) / 1024


@pytest.mark.parametrize(
    ("logits", "k"),
    [
        (torch.zeros(2100), 4),
        (torch.tensor([0.0, -0.0, -1.0, 0.0, -2.0] * 60), 181),
        (staircase(2100), 5),
        (staircase(2100).mul(16).floor(), 5),
        (-torch.logspace(-30, 30, 700), 40),
        (torch.tensor([-math.inf] * 300 + [1.0, -1e9, 2.0]), 5),
        (torch.randn(40), 40),
    ],
    ids=["all tie", "signed zeros", "bunched", "bunched ties", "every magnitude", "too few", "all"],
)
@pytest.mark.parametrize("scans", [False, True], ids=["stored", "scanned"])
def test_the_top_is_that_of_a_stable_sort(logits, k, scans, head_device, monkeypatch):
    hidden, weight, bias = from_logits(logits.to(head_device))
    monkeypatch.setattr(blocking, "scans", lambda *_: scans)
    (found,), (ids,) = hw.top_logprobs(hidden, weight, k, bias, max_scratch=3000 if scans else 2**20)
    wanted = bias.sort(descending=True, stable=True).indices[:k]
    assert ids.tolist() == wanted.masked_fill(bias[wanted].isneginf(), -1).tolist()
    torch.testing.assert_close(found, bias.log_softmax(0)[wanted])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_bias_of_the_least_finite_value_is_a_logit_like_any_other(dtype, head_device):
    hidden, weight, bias = from_logits(torch.full((300,), torch.finfo(dtype).min, dtype=dtype, device=head_device))
    drawn, largest = hw.sample(hidden, weight, bias, seed=0, top_k=3), hw.top_logprobs(hidden, weight, 2, bias)
    found = torch.cat([hw.logprobs(hidden, weight, drawn.token, bias), *drawn[1:], largest.logprobs[0]])
    torch.testing.assert_close(found, torch.full_like(found, -math.log(300)))
    assert largest.ids.tolist() == [[0, 1]]


def test_a_support_is_a_set_and_other_ids_have_no_probability():
    hidden, weight, _ = head_operands("cpu", 2)
    support, ids = torch.tensor([[5, 9, -1, 200], [-1, -1, -1, -1]]), torch.tensor([[9, 6, -1, 200], [3, -1, -1, -1]])
    with fused_on("torch"):
        found = hw.logprobs_at(hidden, weight, ids, support=support)
        again = hw.logprobs_at(hidden, weight, ids, support=torch.cat([support, support.flip(1)], 1))
    _, second, last = hw.logits(hidden, weight)[0, [5, 9, 200]].log_softmax(0).tolist()
    torch.testing.assert_close(found, torch.tensor([[second, -math.inf, 0, last], [-math.inf, 0, 0, 0]]))
    assert torch.equal(again, found)
    found.exp().sum().backward()
    assert hidden.grad[0].any()
    assert not hidden.grad[1].any()
    assert weight.grad.any(1).nonzero()[:, 0].tolist() == [5, 9, 200]


def test_a_greedy_token_in_fp16_spares_the_others_gradients(head_device):
    case = at_ids(5, 130, ALIGNED, torch.float16, listed=1, temperature="each", frozen=("hidden",))
    operands = make(case, head_device)
    operands.ids[0] = hw.top_logprobs(*operands.inputs.values(), 1).ids[0]
    operands.temperature[0] = 1e-20
    greedy = run(case, operands)["grad_weight"]
    operands.ids[0] = -1
    assert torch.equal(greedy, run(case, operands)["grad_weight"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, w, y: hw.logprobs_at(h, w, y[:, None] + 1), r"listed ids must be in \[0, 257\).*got 257 for token"),
        (lambda h, w, y: hw.logprobs_at(h, w, y[:, None] * 0 - 100), "or be -1 for padding, got -100 for token 0"),
        (lambda h, w, y: hw.logprobs_at(h, w, y), r"ids must have shape \[9, K\]"),
        (lambda h, w, y: hw.logprobs_at(h, w, y[:, None][:, :0]), "K of 1 or more"),
        (lambda h, w, y: hw.logprobs_at(h, w, y[:, None] + 1, support=y[:, None]), "listed ids must be in"),
        (lambda h, w, y: hw.logprobs(h, w, y, support=y.roll(1)[:, None]), "must be among its token's support"),
        (lambda h, w, y: hw.logprobs(h, w, y, support=torch.stack([y, y + 1], 1)), "listed ids must be in"),
        (lambda h, w, y: hw.logprobs(h, w, y, support=y[:, None], temperature=y * 0.0), "temperature must be positive"),
        (lambda h, w, y: hw.top_logprobs(h, w, 0), "k must be at least 1"),
        (lambda h, w, y: hw.top_logprobs(h, w, 201, vocab_size=200), "k must be at most the vocabulary's 200 classes"),
    ],
)
def test_bad_ids_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*head_operands("cpu"))


@pytest.mark.usefixtures("stock_torch")
@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.parametrize("case", [top(9, 300, ALIGNED, listed=3), *listing(9, 300, ALIGNED)[3:5]], ids=str)
def test_one_graph_serves_every_batch(case, monkeypatch):
    step = compiled(forward, fullgraph=True, dynamic=True)
    for tokens in (11, 140):
        operands = make(replace(case, tokens=tokens), "cpu")
        wanted = run(case, operands)
        with monkeypatch.context() as patch, fused_on("torch"):
            patch.setattr("halfwide.testing.head.operands.forward", step)
            assert_same_bits(run(case, operands), wanted)
