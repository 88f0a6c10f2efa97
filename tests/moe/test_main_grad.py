"""Gradients that go into `main_grad`. `tests/grouped` has the protocol's own corners."""

import pytest
import torch

import halfwide as hw
from tests.loops.models import CHECKPOINTS
from tests.moe.conftest import not_interpreted
from tests.support.layers import (
    assert_near,
    assert_same_bits,
    in_float64,
    layer_operands,
    layer_routes,
    plain_moe,
    swiglu,
    with_gradients,
)


def prepared(weight, fill=0.0):
    """As Megatron's DDP prepares a weight."""
    weight.main_grad = torch.full_like(weight, fill, dtype=torch.float32)
    weight.grad_added_to_main_grad = False
    return weight


def exact_gradients(operands):
    """Of gate_up and down."""
    _, _, gate_up, down, _ = with_gradients(plain_moe, in_float64(operands))
    return gate_up, down


@pytest.mark.parametrize("activation", ["swiglu", swiglu], ids=["fused", "function"])
def test_a_pair_of_buffers_is_added_to_and_a_weight_may_keep_its_grad(activation, device):
    operands = _, gate_up, down, _, _ = layer_operands(device)
    buffers = [torch.zeros_like(weight, dtype=torch.float32) for weight in (gate_up, down)]
    for main_grad in (buffers, (buffers[0], None)):
        hw.moe(*operands, activation=activation, main_grad=main_grad).sum().backward()
    first, second = exact_gradients(operands)
    assert gate_up.grad is None
    assert_near([*buffers, down.grad], [2 * first, second, second])


@not_interpreted
@pytest.mark.parametrize("kind", [None, "reentrant"])
def test_a_layer_that_is_used_twice_overwrites_once_and_sets_the_flags(kind, layer_device):
    operands = _, gate_up, down, _, _ = layer_operands(layer_device)
    prepared(gate_up, torch.nan).overwrite_main_grad = True
    prepared(down, 1.0)
    outs = [CHECKPOINTS[kind](lambda x: hw.moe(x, *operands[1:], main_grad=True), operands[0]) for _ in range(2)]
    sum(outs).sum().backward()
    first, second = exact_gradients(operands)
    assert_near([gate_up.main_grad, down.main_grad - 1], [2 * first, 2 * second])
    assert all(weight.grad_added_to_main_grad and not weight.grad.to_dense().any() for weight in (gate_up, down))


def test_each_pass_writes_only_the_buffers_that_it_asks_for(layer_device):
    operands = x, gate_up, down, ids, weights = layer_operands(layer_device)
    members = [prepared(member.clone().requires_grad_()) for member in down.detach()]
    loss = hw.moe(x, prepared(gate_up), members, ids, weights, main_grad=True).sum()
    order, written = [[x], members[1:2], [gate_up, members[0], members[2]]], []
    for inputs in order:
        loss.backward(inputs=inputs, retain_graph=True)
        written += inputs
        for weight in (gate_up, *members):
            assert bool(weight.main_grad.any()) == weight.grad_added_to_main_grad == any(weight is w for w in written)
    assert_near([gate_up.main_grad, torch.stack([member.main_grad for member in members])], exact_gradients(operands))


def test_frozen_experts_need_no_buffer(device):
    operands = x, gate_up, down, ids, weights = layer_operands(device)
    members = [member.clone() for member in down.detach()]
    trained = [prepared(member.requires_grad_()) for member in members[::2]]
    with hw.trace() as calls:
        hw.moe(x, gate_up.detach(), members, ids, weights, main_grad=True).sum().backward()
    assert layer_routes(calls) == {"composed"}
    assert [call.problem.experts.count for call in calls if call.op == "grouped_wgrad"] == [2]
    assert_near([member.main_grad for member in trained], exact_gradients(operands)[1][::2])


@not_interpreted
def test_under_autocast_fp32_weights_get_what_16_bit_ones_would(layer_device):
    narrow = layer_operands(layer_device)
    wide = [t.detach().float().requires_grad_() if t.is_floating_point() else t for t in narrow]
    for x, gate_up, down, *routing in (narrow, wide):
        with torch.autocast(layer_device, torch.bfloat16):
            hw.moe(x, prepared(gate_up), prepared(down), *routing, main_grad=True).sum().backward()
    assert_same_bits([weight.main_grad for weight in wide[1:3]], [weight.main_grad for weight in narrow[1:3]])
    assert torch.equal(wide[0].grad, narrow[0].grad.float())


def test_autograd_sees_the_write_to_a_buffer():
    operands = layer_operands()
    buffer = torch.zeros(operands[1].shape)
    uses_the_buffer = (buffer * operands[1]).sum()
    hw.moe(*operands, main_grad=(buffer, None)).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        uses_the_buffer.backward()
