"""`fuse_wgrad_accumulation` and `delay_wgrad_compute`, as Megatron's wrappers use them."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import TorchCalls, rand
from tests.support.experts import sizes_for
from tests.support.grouped_linear import (
    IN,
    OUT,
    SIZES,
    START,
    TOKENS,
    Batch,
    assert_exact,
    assert_step,
    give_main_grads,
    make,
    parameters,
    stack,
)

FUSION = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
LAYOUTS = pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])


def main_grads(layer):
    return stack(layer, "weight", "main_grad")


@LAYOUTS
@pytest.mark.parametrize("how", ["is_first_microbatch", "overwrite_main_grad", None])
def test_an_idle_expert_keeps_no_stale_gradient(expert_device, how, stacked):
    layer = make(expert_device, fused=True, stacked=stacked, shape=(3, IN, OUT))
    batch = Batch(layer, [3, 0, 5], tokens=8)
    for weight in parameters(layer, "weight"):
        weight.overwrite_main_grad = how == "overwrite_main_grad"
    batch.run(is_first_microbatch=how == "is_first_microbatch")
    assert main_grads(layer)[1].eq(0 if how else 7).all()
    assert_exact(main_grads(layer), batch.answers().weight + (0 if how else 7))


@FUSION
def test_nan_past_the_last_group_reaches_nothing(expert_runner, fused):
    layer = make(expert_runner.device, fused=fused, shape=(3, IN, OUT))
    batch = Batch(layer, [5, 0, 8], tokens=20)
    batch.x.detach()[13:] = batch.upstream[13:] = torch.nan
    out = batch.run(sizes_for(expert_runner, batch.sizes))
    assert not out[13:].any()
    assert not batch.x.grad[13:].any()
    assert_step(batch, out)


@FUSION
@LAYOUTS
def test_two_microbatches_of_ones_give_eight(expert_device, fused, stacked):
    layer = make(expert_device, fused=fused, stacked=stacked, shape=(2, IN, OUT))
    for first in (True, False):
        layer(torch.ones(8, IN, dtype=torch.bfloat16, device=expert_device), [4, 4], first).sum().backward()
    assert stack(layer, "weight", "main_grad" if fused else "grad").eq(8).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_gradient_is_never_rounded_to_16_bits(expert_device, dtype):
    layer = make(expert_device, dtype, fused=True)
    batch = Batch(layer)
    half = torch.bfloat16 if dtype == torch.float32 else dtype
    batch.x, batch.upstream = (rand(TOKENS, n, dtype=half, device=expert_device) for n in (IN, OUT))
    with torch.autocast(expert_device, half, enabled=dtype != half):
        batch.run(is_first_microbatch=True)
    assert relative_error(main_grads(layer), batch.answers().weight) < 1e-6


def test_a_16_bit_main_grad(expert_device):
    batch = Batch(make(expert_device, fused=True))
    give_main_grads(batch.layer, torch.bfloat16)
    assert_step(batch, batch.run())


def test_only_the_flagged_experts_are_overwritten():
    batch = Batch(make(fused=True))
    batch.layer.weight2.overwrite_main_grad = True
    batch.run()
    assert_exact(main_grads(batch.layer), batch.answers().weight + torch.tensor([7, 7, 0, 7])[:, None, None])


def test_main_grad_is_fetched_during_each_backward_pass(expert_device):
    layer = make(expert_device, fused=True)
    for _ in range(2):
        batch, old = Batch(layer), give_main_grads(layer)
        layer.zero_grad()
        out = layer(batch.x, SIZES)
        give_main_grads(layer)
        out.backward(batch.upstream)
        assert_step(batch, out)
        assert old.eq(START).all()


def test_fsdp_makes_main_grad_when_it_is_asked_for():
    batch, made = Batch(make()), []
    batch.layer.fuse_wgrad_accumulation = True
    for weight in parameters(batch.layer, "weight"):
        weight.__fsdp_param__ = weight.overwrite_main_grad = True
        weight.get_main_grad = lambda: (made.append(torch.empty(OUT, IN)), made[-1])[1]
    out = batch.layer(batch.x, SIZES)
    assert not made
    out.backward(batch.upstream)
    assert_exact(torch.stack(made), batch.answers().weight)
    assert batch.layer.weight3.main_grad is made[3]


@LAYOUTS
def test_without_the_flag_a_weight_gets_no_gradient(stacked):
    layer = make(fused=True, stacked=stacked)
    Batch(layer).run()
    assert all(w.grad is None and not hasattr(w, "grad_added_to_main_grad") for w in parameters(layer, "weight"))


@LAYOUTS
def test_dummy_gradients_take_no_memory_for_each_expert(device, stacked):
    layer = make(device, fused=True, stacked=stacked)
    give_main_grads(layer, flag=True)
    weights, batch = parameters(layer, "weight"), Batch(layer)
    assert_step(batch, batch.run())
    assert all(w.grad_added_to_main_grad and (w.grad.shape, w.grad.dtype) == (w.shape, w.dtype) for w in weights)
    if stacked:
        assert not layer.weight.grad._nnz()
    else:
        assert len({weight.grad.data_ptr() for weight in weights}) == 1
    batch.run()  # with the dummies still there
    assert_exact(main_grads(layer), 2 * batch.answers().weight + START)


@LAYOUTS
def test_a_weight_with_another_use_keeps_that_gradient(stacked):
    layer = make(fused=True, stacked=stacked)
    give_main_grads(layer, flag=True)
    shared, *others = weights = parameters(layer, "weight")
    for weight in weights:
        weight.zero_out_wgrad = True
    batch = Batch(layer)
    batch.run()
    (layer(batch.x, SIZES).mul(batch.upstream).sum() + 3 * shared.sum()).backward()
    assert shared.grad.eq(3).all()
    assert not any(weight.grad.any() for weight in others)
    assert_exact(main_grads(layer), 2 * batch.answers().weight + START)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("frozen", [[0], [2], [1, 3], [0, 2, 3]], ids=str)
def test_frozen_experts_need_no_main_grad(expert_runner, frozen, listed):
    layer = make(expert_runner.device, fused=True, bias=False)
    weights, batch = parameters(layer, "weight"), Batch(layer)
    for expert in frozen:
        del weights[expert].requires_grad_(False).main_grad
    give_main_grads(layer, flag=True)
    with hw.trace() as calls:
        batch.run(SIZES if listed else sizes_for(expert_runner, SIZES))
    assert [call.route for call in calls if call.op == "grouped_wgrad"] == [expert_runner.route]
    for weight, want in zip(weights, batch.answers().weight, strict=True):
        if weight.requires_grad:
            assert_exact(weight.main_grad, want + START)
        else:
            assert weight.grad is None


def test_sizes_on_the_device_are_clamped_beside_a_frozen_expert(device):
    batch = Batch(make(device, fused=True), [5, 0, 29, 0])
    batch.layer.weight0.requires_grad_(False)
    batch.run(torch.tensor([5, -3, 2**40, 7], device=device))
    assert_exact(main_grads(batch.layer)[1:], batch.answers().weight[1:] + START)


@FUSION
def test_only_the_gradients_that_are_wanted_are_computed(fused):
    layer = make(fused=fused, bias=False)
    batch = Batch(layer)
    with hw.trace() as calls:
        layer(batch.x.detach(), SIZES).backward(batch.upstream)
        layer.requires_grad_(False)
        batch.run()
    assert [call.op for call in calls] == ["grouped_mm", "grouped_wgrad", "grouped_mm", "grouped_mm"]


@pytest.mark.usefixtures("stock_torch")
@LAYOUTS
def test_no_temporary_is_as_large_as_the_gradient(stacked):
    layer = make(fused=True, stacked=stacked, shape=(16, 128, 128))
    buffer, batch = give_main_grads(layer, flag=True), Batch(layer, [1] * 16, tokens=16)
    own = {tensor.untyped_storage().data_ptr() for tensor in (buffer, *layer.parameters())}
    with TorchCalls() as seen:
        batch.run()
    results = [t for t in tree_leaves([call[2] for call in seen.calls]) if torch.is_tensor(t) and not t.is_sparse]
    made = [t.untyped_storage().nbytes() for t in results if t.untyped_storage().data_ptr() not in own]
    assert max(made) <= buffer.nbytes // 8


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (None, RuntimeError, "weight2 has none"),
        (torch.zeros(IN, OUT), ValueError, "main_grad of the experts' weights"),
        (torch.zeros(OUT, IN).half(), TypeError, "main_grad of the experts' weights"),
    ],
)
def test_a_bad_main_grad_is_refused_before_any_is_written(buffer, error, message):
    layer = make(fused=True)
    whole = give_main_grads(layer, flag=True)
    layer.weight2.main_grad = buffer
    with pytest.raises(error, match=message):
        Batch(layer).run()
    assert whole.eq(START).all()
    assert not layer.weight0.grad_added_to_main_grad


@FUSION
@LAYOUTS
def test_delayed_gradients_come_oldest_first_and_before_the_hooks(expert_runner, fused, stacked):
    layer = make(expert_runner.device, fused=fused, stacked=stacked, bias=False, delay_wgrad_compute=True)
    assert layer.need_backward_dw()
    assert all(parameter.skip_backward_post_hook for parameter in layer.parameters())
    seen, batches = [], [Batch(layer), Batch(layer, SIZES[::-1])]
    attribute, start = ("main_grad", START) if fused else ("grad", 0)
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(stack(layer, "weight", attribute)))
    with hw.trace() as calls:
        for batch in batches:
            batch.run(sizes_for(expert_runner, batch.sizes))
        assert {call.op for call in calls} == {"grouped_mm"}
        for _ in range(3):
            layer.backward_dw()
    assert [(call.op, call.route) for call in calls[4:]] == [("grouped_wgrad", expert_runner.route)] * 2
    first, second = (batch.answers().weight for batch in batches)
    assert_exact(torch.stack(seen), torch.stack([first, first + second]) + start)


@LAYOUTS
def test_each_delayed_hook_finds_the_flag_and_a_gradient(stacked):
    layer, seen = make(fused=True, stacked=stacked, delay_wgrad_compute=True), []
    give_main_grads(layer, flag=True)

    def hook():
        for weight in parameters(layer, "weight"):
            seen.append(weight.grad_added_to_main_grad and weight.grad is not None)
            weight.grad_added_to_main_grad, weight.grad = False, None

    layer.register_wgrad_accumulation_and_reduce_hooks(hook)
    batch = Batch(layer)
    batch.run(is_first_microbatch=True)
    batch.run()
    layer.backward_dw()
    layer.backward_dw()
    assert seen == [True] * (2 if stacked else 8)
    assert_exact(main_grads(layer), 2 * batch.answers().weight)


def test_the_biases_hooks_fire_when_all_weights_are_frozen():
    layer, seen = make(delay_wgrad_compute=True), []
    for weight in parameters(layer, "weight"):
        weight.requires_grad_(False)
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(stack(layer, "bias", "grad")))
    batch = Batch(layer)
    batch.run()
    layer.backward_dw()
    assert_exact(seen[0], batch.answers().bias)


def test_sizes_may_change_before_backward_dw_but_the_input_may_not():
    batch, sizes = Batch(make(fused=True, delay_wgrad_compute=True)), torch.tensor(SIZES)
    out = batch.run(sizes)
    sizes.zero_()
    batch.layer.backward_dw()
    assert_step(batch, out)
    batch.run()
    batch.x.detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place before backward_dw"):
        batch.layer.backward_dw()
