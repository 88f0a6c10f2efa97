"""What the cases can't say: agreement with torch's own loss, shapes, ties, autograd's modes and the module."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from halfwide.testing.head.cases import ALIGNED, logprobs
from halfwide.testing.head.operands import make, run
from halfwide.testing.judging import relative_error
from tests.support.checks import TorchCalls, rand
from tests.support.logprobs import fused_on, head_operands


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_is_torchs_own(reduction, head_device):
    """With leading dimensions that can't be flattened in place, and an ignore_index inside the vocabulary."""
    hidden, weight, targets = head_operands(head_device, 12)
    hidden, targets = hidden.view(3, 4, -1).transpose(0, 1), targets.view(3, 4).t()
    keywords = {"reduction": reduction, "label_smoothing": 0.3, "ignore_index": int(targets[1, 1])}
    loss = hw.cross_entropy(hidden, weight, targets, **keywords)
    wanted = F.cross_entropy(F.linear(hidden.double(), weight.double()).transpose(1, 2), targets, **keywords)
    torch.testing.assert_close(loss, wanted.float(), rtol=2e-6, atol=0)
    got, exact = (torch.autograd.grad(result.sum(), (hidden, weight)) for result in (loss, wanted))
    assert max(relative_error(mine, theirs.double()) for mine, theirs in zip(got, exact, strict=True)) < 2**-7


def test_one_token_needs_no_leading_dimension(head_device):
    hidden, weight, targets = head_operands(head_device, 1)
    alone = hw.logprobs(hidden[0], weight, targets[0])
    assert (alone.shape, alone) == ((), hw.logprobs(hidden, weight, targets)[0])


def test_statistics_that_are_not_asked_for_are_none():
    found = hw.token_statistics(*head_operands("cpu"), outputs=["log_collision"])
    assert (found.entropy, found.mean_logprob) == (None, None)
    assert [output.requires_grad for output in found if output is not None] == [True, True, False, True]


def test_a_target_that_ties_for_the_top_is_on_top(head_device):
    hidden, weight, _ = (tensor.detach() for tensor in head_operands(head_device, 4))
    hidden[:] = weight[3] = weight[256] = (4 * weight[130]).round()  # integers sum alike in any order
    found = hw.token_statistics(hidden, weight, torch.tensor([3, 256, 130, -100], device=head_device))
    assert found.is_top.tolist() == [True, True, False, False]


def test_a_banned_target_has_no_probability_and_spoils_no_other_token(head_device):
    hidden, weight, targets = head_operands(head_device)
    bias = torch.zeros(len(weight), device=head_device).index_fill_(0, targets[:1], -math.inf)
    logprob, entropy = hw.logprobs(hidden, weight, targets, bias, return_entropy=True)
    assert logprob[0] == -math.inf
    assert all(tensor.isfinite().all() for tensor in (logprob[1:], entropy))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(logprob[1:].sum(), (hidden, weight)))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_state_that_counts_shows_in_its_own_token_alone(poison, head_device):
    hidden, weight, targets = head_operands(head_device)
    hidden.detach()[2, 5] = poison
    logprob = hw.logprobs(hidden, weight, targets)
    (grad,) = torch.autograd.grad(logprob.sum(), hidden)
    sound = [token != 2 for token in range(len(hidden))]
    assert (logprob.isfinite().tolist(), grad.isfinite().all(1).tolist()) == (sound, sound)


@pytest.mark.parametrize("recompute", [True, False])
def test_a_retained_graph_gives_the_same_gradients_again(recompute, head_device):
    hidden, weight, targets = head_operands(head_device)
    loss = hw.cross_entropy(hidden, weight, targets, recompute=recompute)
    first, *later = (torch.autograd.grad(loss, (hidden, weight), retain_graph=again) for again in (True, True, False))
    torch.testing.assert_close(later, [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("which", range(3), ids=["hidden", "weight", "targets"])
def test_an_input_that_changes_before_backward_is_an_error(which):
    operands = head_operands("cpu")
    loss = hw.cross_entropy(*operands)
    operands[which].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_to_main_grad_once(reentrant):
    hidden, weight, targets = head_operands("cpu")
    plain, weight.main_grad = torch.zeros(2, *weight.shape)
    hw.cross_entropy(hidden, weight, targets, main_grad=plain).backward()
    checkpoint(
        lambda x: hw.cross_entropy(x, weight, targets, main_grad=True), hidden, use_reentrant=reentrant
    ).backward()
    assert plain.any()
    assert torch.equal(weight.main_grad, plain)


def test_main_grad_follows_megatrons_protocol(head_device):
    hidden, weight, targets = head_operands(head_device)
    wanted = torch.zeros_like(weight, dtype=torch.float32)
    hw.cross_entropy(hidden, weight, targets, main_grad=wanted).backward()
    assert weight.grad is None

    stale = weight.main_grad = torch.zeros_like(wanted)
    loss = hw.cross_entropy(hidden, weight, targets, main_grad=True)
    weight.main_grad, weight.grad_added_to_main_grad, weight.zero_out_wgrad = torch.ones_like(wanted), False, True
    loss.backward(retain_graph=True)
    assert torch.equal(weight.main_grad, wanted + 1)
    assert weight.grad_added_to_main_grad
    assert not stale.any()
    assert not weight.grad.any()

    weight.overwrite_main_grad = True
    loss.backward()
    assert torch.equal(weight.main_grad, wanted)


def test_autocast_rounds_the_operands_and_nothing_else(head_device):
    halves = *_, targets = head_operands(head_device)
    wide = [tensor.detach().float().requires_grad_() for tensor in halves[:2]]
    a, b = (rand(*shape, dtype=torch.float32, device=head_device) / 4 for shape in ((8, ALIGNED), (len(wide[1]), 8)))
    with torch.autocast(head_device, torch.bfloat16):
        result = hw.logprobs(*wide, targets, lora=(a, b))
        grads = torch.autograd.grad(result.sum(), wide)
    wanted = hw.logprobs(*halves, lora=(a, b))
    assert torch.equal(result, wanted)
    torch.testing.assert_close(
        grads, [g.float() for g in torch.autograd.grad(wanted.sum(), halves[:2])], rtol=0, atol=0
    )


def test_the_module_brings_its_own_settings():
    hidden, _, targets = head_operands("cpu")
    head = hw.nn.LMHead(ALIGNED, 257, True, dtype=torch.bfloat16, scale=3.0, softcap=2.0, batch_invariant=True)
    wanted = (head(hidden).double() / 0.5).log_softmax(1).gather(1, targets[:, None])[:, 0]
    with fused_on("torch") as calls:
        logprob = head.logprobs(hidden, targets, temperature=0.5)
        loss = head.cross_entropy(hidden, targets, temperature=0.5, reduction="sum")
    torch.testing.assert_close((logprob, loss), (wanted.float(), -wanted.sum().float()))
    assert all(call.problem.batch_invariant for call in calls)


def largest_scratch(case):
    """The largest storage that torch makes in both passes, of those that are no input or result."""
    operands = make(case, "cpu")
    with fused_on("torch"), TorchCalls() as seen:
        results = run(case, operands, max_scratch=2**23)
    given = {tensor.untyped_storage().data_ptr() for tensor in (*operands.buffers, *results.values())}
    made = [result.untyped_storage() for _, _, result in seen.calls if torch.is_tensor(result)]
    return max(storage.nbytes() for storage in made if storage.data_ptr() not in given)


@pytest.mark.parametrize("case", [logprobs(6000, 2000, 16), logprobs(16, 100000, 64, outputs=("entropy",))], ids=str)
def test_the_torch_route_holds_neither_the_logits_nor_an_fp32_weight(case):
    """Either would take over 22 MiB, the logits even in 16 bits. A tile of logits has 16."""
    assert largest_scratch(case) <= 2**24
