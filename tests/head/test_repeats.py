"""A short call that comes again skips its checks and is replayed. Nothing else about it may change."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from halfwide.dispatch.recording import CALLS_BEFORE_RECORDING
from halfwide.head import blocking, repeats
from halfwide.head.ops import REPLAYED
from halfwide.testing.head.cases import ALIGNED, ENTROPY, EVERY, cross_entropy, logprobs, statistics
from halfwide.testing.head.operands import forward, make, run
from tests.support.logprobs import assert_same_bits, fused_on, head_operands

WARM_CALLS = CALLS_BEFORE_RECORDING + 2  # the first is only remembered, and the last is recorded
SHAPE = 9, 257, ALIGNED
RECOMPUTING = cross_entropy(*SHAPE, ignored="scattered", recompute=True)
CASES = [
    cross_entropy(*SHAPE, reduction="sum", label_smoothing=0.1, z_loss=0.01, frozen=("weight",), padding=7),
    logprobs(*SHAPE, outputs=ENTROPY, temperature=0.7, bias=torch.float32, banned=True, ignored="runs", int32=True),
    statistics(*SHAPE, torch.float16, EVERY, scale=-1.5, bias=torch.float16, ignored="scattered"),
    logprobs(*SHAPE, frozen=("hidden", "weight")),
]


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def kernel_device(request):
    with hw.options(route="triton", target="gfx1100" if request.param == "cpu" else None):
        yield request.param


def warm_up(step):
    for _ in range(WARM_CALLS):
        step()


def replayed(step):
    with fused_on("triton") as calls:
        result = step()
    assert all(REPLAYED in call.schedule_why for call in calls)
    return result


def as_first_call(step):
    repeats.known.clear()
    repeats.draws_within.cache_clear()
    with hw.trace() as calls:
        result = step()
    assert not any(REPLAYED in call.schedule_why for call in calls)
    return result


def loss_and_gradients(hidden, weight, targets, call=hw.cross_entropy):
    loss = call(hidden, weight, targets)
    grad_hidden, grad_weight = torch.autograd.grad(loss, (hidden, weight))
    return {"loss": loss.detach(), "hidden": grad_hidden, "weight": grad_weight}


@pytest.mark.parametrize("case", [RECOMPUTING, *[replace(case, recompute=None) for case in CASES]], ids=str)
def test_a_replay_on_other_tensors_has_the_bits_of_a_first_call(case, kernel_device):
    recorded, other = (make(case, kernel_device, seed) for seed in (0, 1))
    warm_up(lambda: run(case, recorded))
    assert_same_bits(replayed(lambda: run(case, other)), as_first_call(lambda: run(case, other)))


def test_a_replay_hands_over_the_gradient_that_held_the_exponentials(kernel_device, monkeypatch):
    monkeypatch.setattr(blocking, "_NARROWEST_CHUNK", 256)
    case = cross_entropy(9, 1100, 16, outputs=ENTROPY, recompute=None, scratch=20_000)
    operands = make(case, kernel_device)
    weight, wanted = operands.inputs["weight"], run(case, operands)
    warm_up(lambda: run(case, operands))
    weight.grad, outputs = None, forward(case, operands)
    held = outputs["loss"].grad_fn.saved_tensors[-1].data_ptr()
    replayed(lambda: torch.autograd.backward(list(outputs.values()), list(operands.upstream.values())))
    assert weight.grad.data_ptr() == held
    assert torch.equal(weight.grad, wanted["grad_weight"])


def test_two_replays_share_no_memory(kernel_device):
    hidden, weight, targets = head_operands(kernel_device)
    warm_up(lambda: loss_and_gradients(hidden, weight, targets))

    def two_losses(*batch):
        return hw.cross_entropy(*batch) + hw.cross_entropy(2 * hidden, weight, targets.flip(0))

    def step():
        return loss_and_gradients(hidden, weight, targets, two_losses)

    assert_same_bits(replayed(step), as_first_call(step))


def test_another_layout_or_a_kept_graph_takes_no_tape_of_another(kernel_device):
    hidden, weight, targets = head_operands(kernel_device)
    wanted = loss_and_gradients(hidden, weight, targets)
    warm_up(lambda: loss_and_gradients(hidden, weight, targets))
    assert_same_bits(loss_and_gradients(hidden.t().contiguous().t(), weight, targets), wanted)
    loss = replayed(lambda: hw.cross_entropy(hidden, weight, targets))
    for keeps in (True, False):
        assert torch.equal(torch.autograd.grad(loss, (hidden, weight), retain_graph=keeps)[1], wanted["weight"])


def test_batches_under_autocast_and_a_checkpoint(kernel_device):
    hidden, weight, targets = head_operands(kernel_device)
    batch = hidden.float().view(3, 3, -1), weight.float(), targets.view(3, 3)

    @torch.autocast(kernel_device, torch.bfloat16)
    def loss(*batch):
        return checkpoint(hw.logprobs, *batch, use_reentrant=False)[1].sum()

    wanted = loss_and_gradients(*batch, loss)
    warm_up(lambda: loss_and_gradients(*batch, loss))
    assert_same_bits(replayed(lambda: loss_and_gradients(*batch, loss)), wanted)


@pytest.mark.interpreter
def test_a_replay_still_checks_the_targets():
    hidden, weight, targets = head_operands("cpu")
    with hw.options(route="triton", target="gfx1100"), torch.no_grad():
        warm_up(lambda: hw.logprobs(hidden, weight, targets))
        replayed(lambda: hw.logprobs(hidden, weight, targets))
        targets[4] = len(weight)
        with pytest.raises(ValueError, match="for token 4"):
            hw.logprobs(hidden, weight, targets)


def test_a_known_call_lets_no_bad_one_through():
    hidden, weight, targets = head_operands("cpu")
    warm_up(lambda: hw.logprobs(hidden, weight, targets, ignore_index=-1))
    assert repeats.known
    with pytest.raises(TypeError, match="ignore_index"):
        hw.logprobs(hidden, weight, targets, ignore_index=-1.0)
    with pytest.raises(TypeError, match="targets"):
        hw.logprobs(hidden, weight, targets.float(), ignore_index=-1)


def test_the_torch_route_is_never_replayed():
    hidden, weight, targets = head_operands("cpu")
    warm_up(lambda: loss_and_gradients(hidden, weight, targets))
    targets[::2] = -100
    with fused_on("torch") as calls:
        found = loss_and_gradients(hidden, weight, targets)
    assert not any(REPLAYED in call.schedule_why for call in calls)
    assert_same_bits(found, as_first_call(lambda: loss_and_gradients(hidden, weight, targets)))


def draws(device, seed, **keywords):
    """A function that draws from new tensors, which have the same layouts for every seed."""
    generator = torch.Generator().manual_seed(seed)
    hidden, weight = (
        torch.randn(shape, generator=generator).bfloat16().to(device) for shape in [(3, 2, 16), (300, 16)]
    )
    per_row = {
        "seed": torch.arange(3) + seed,
        "position": torch.tensor(seed),
        "top_p": torch.rand(3, generator=generator),
    }
    keywords = {name: values.to(device) for name, values in per_row.items()} | keywords
    return lambda: hw.sample(hidden[:, -1], weight, **keywords)._asdict()


@pytest.mark.parametrize("keywords", [{"top_k": 20}, {"temperature": 0.7, "top_logprobs": 2, "logprobs_mode": "raw"}])
def test_a_replayed_draw_follows_its_own_tensors(keywords, kernel_device):
    warm_up(recorded := draws(kernel_device, 0, **keywords))
    other = draws(kernel_device, 5, **keywords)
    found = [replayed(step) for step in (other, recorded)]
    for step, result in zip((other, recorded), found, strict=True):
        assert_same_bits(result, as_first_call(step))


@pytest.mark.interpreter
def test_a_replayed_draw_still_checks_its_settings():
    top_p = torch.ones(3)
    with hw.options(route="triton", target="gfx1100"):
        warm_up(step := draws("cpu", 0, top_p=top_p, top_k=1))
        replayed(step)
        with pytest.raises(TypeError, match="top_k"):
            draws("cpu", 0, top_k=1.0)()
        top_p[2] = 0
        with pytest.raises(ValueError, match=r"top_p must be over 0.*for token 2"):
            step()
