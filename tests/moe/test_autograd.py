"""What a layer keeps, and what trainers do to autograd."""

import functools

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import halfwide as hw
from halfwide.moe.problem import routing_length
from halfwide.testing.judging import relative_error
from tests.loops.models import CHECKPOINTS
from tests.moe.conftest import not_interpreted
from tests.support.checks import moved
from tests.support.layers import (
    EXPERTS,
    INNER,
    TOKENS,
    assert_near,
    assert_same_bits,
    in_float64,
    layer_operands,
    leaves_of,
    plain_moe,
    swiglu,
    with_gradients,
)


def test_only_the_operands_the_pre_activation_and_the_routing_are_kept(layer_device):
    operands, kept = layer_operands(layer_device), []
    with saved_tensors_hooks(lambda tensor: kept.append(tensor), lambda nothing: None), hw.trace() as calls:
        hw.moe(*operands)
        with torch.no_grad():
            hw.moe(*operands)
    made = [(tensor.dtype, tensor.numel()) for tensor in kept if not any(tensor is given for given in operands)]
    assert made == [(torch.bfloat16, 2 * TOKENS * 2 * INNER), (torch.int32, routing_length(2 * TOKENS, EXPERTS))]
    assert [call.problem.keeps for call in calls if call.op == "moe"] == [True, False]


def test_a_retained_graph_gives_the_same_bits_and_each_pass_makes_only_what_it_wants(layer_device):
    operands = layer_operands(layer_device)
    leaves, loss = leaves_of(operands), hw.moe(*operands).sum()
    together = torch.autograd.grad(loss, leaves, retain_graph=True)
    with hw.trace() as calls:
        apart = [torch.autograd.grad(loss, leaf, retain_graph=True)[0] for leaf in leaves]
    assert_same_bits(apart, together)
    asked = [call.problem.wanted for call in calls if call.op == "moe"]
    assert torch.equal(torch.tensor([[w.x, bool(w.gate_up), bool(w.down), w.weights] for w in asked]), torch.eye(4) > 0)


@not_interpreted
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_a_checkpoint_changes_no_bit(kind, layer_device):
    operands = layer_operands(layer_device)
    _, *wanted = with_gradients(hw.moe, operands)
    CHECKPOINTS[kind](hw.moe, *operands).sum().backward()
    assert_same_bits([leaf.grad for leaf in leaves_of(operands)], wanted)


@not_interpreted
def test_hooks_may_give_saved_tensors_back_with_other_strides(layer_device):
    def spread_out(tensor):
        return tensor if tensor.dim() == 3 else moved(tensor, [2 * stride for stride in tensor.stride()], offset=1)

    operands = layer_operands(layer_device)
    wanted = with_gradients(hw.moe, operands)
    with saved_tensors_hooks(lambda tensor: tensor.detach(), spread_out):
        assert_same_bits(with_gradients(hw.moe, operands), wanted)


@not_interpreted
def test_the_output_may_be_changed_in_place_and_the_operands_may_not(layer_device):
    operands = layer_operands(layer_device)
    _, *wanted = with_gradients(hw.moe, operands)
    _, *doubled = with_gradients(lambda *given: hw.moe(*given).mul_(2), operands)
    assert_same_bits(doubled, [2 * gradient for gradient in wanted])
    out = hw.moe(*operands)
    operands[3].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@not_interpreted
def test_an_fp32_grad_dtype_gets_sums_that_were_not_rounded(layer_device):
    operands = layer_operands(layer_device)
    operands[2].grad_dtype = torch.float32
    hw.moe(*operands).sum().backward()
    assert not torch.equal(operands[2].grad, operands[2].grad.bfloat16().float())


@not_interpreted
@pytest.mark.parametrize("with_main_grad", [False, True])
def test_a_member_of_a_list_follows_its_own_grad_dtype(with_main_grad, layer_device):
    x, gate_up, down, ids, weights = layer_operands(layer_device)
    stacks = [down, torch.randn_like(down[:, :, 0]).requires_grad_()]
    lists = [[member.detach().requires_grad_() for member in stacked] for stacked in stacks]
    for leaf in (*stacks, *[members[-1] for members in lists]):
        leaf.grad_dtype = torch.float32
    buffers = (torch.zeros_like(gate_up, dtype=torch.float32), None) if with_main_grad else None
    upstream = torch.randn_like(x)
    for matrices, bias in (stacks, lists):
        hw.moe(x, gate_up, matrices, ids, weights, down_bias=bias, main_grad=buffers).backward(upstream)
    for stacked, members in zip(stacks, lists, strict=True):
        assert not torch.equal(stacked.grad[-1], stacked.grad[-1].bfloat16().float())
        assert_same_bits([members[0].grad, members[-1].grad], [stacked.grad[0].bfloat16(), stacked.grad[-1]])


@not_interpreted
@pytest.mark.parametrize("odd", [lambda tensor: torch._neg_view(-tensor), torch.Tensor.clone], ids=["negated", "plain"])
def test_lazy_views_and_lists_of_biases(odd, layer_device):
    x, gate_up, down, ids, weights = layer_operands(layer_device)
    bias = torch.randn_like(down[:, :, 0])
    with torch.no_grad():
        found = hw.moe(odd(x), list(odd(gate_up)), down, odd(ids), odd(weights), down_bias=list(odd(bias)))
        assert_same_bits([found], [hw.moe(x, list(gate_up), down, ids, weights, down_bias=bias)])


@pytest.mark.parametrize("activation", ["swiglu", swiglu], ids=["fused", "function"])
@pytest.mark.parametrize(
    ("autocast", "dtypes", "result"),
    [
        (torch.bfloat16, (torch.float32,) * 3, torch.bfloat16),
        (torch.float16, (torch.float32, torch.bfloat16, torch.bfloat16), torch.bfloat16),
        (torch.bfloat16, (torch.float16,) * 3, torch.float16),
        (torch.bfloat16, (torch.bfloat16, torch.float32, torch.float16), torch.bfloat16),
    ],
    ids=str,
)
def test_autocast_in_both_passes(autocast, dtypes, result, activation):
    *wide, ids, weights = layer_operands(dtype=torch.float32)
    operands = *(t.detach().to(dtype).requires_grad_() for t, dtype in zip(wide, dtypes, strict=True)), ids, weights
    with torch.autocast("cpu", autocast):
        found = with_gradients(hw.moe, operands, activation=activation)
    assert [tensor.dtype for tensor in found] == [result, *dtypes, torch.float32]
    assert_near(found, with_gradients(plain_moe, in_float64(operands)))


def test_a_function_trains_what_it_closes_over(device):
    def scaled(layer, *operands):
        *others, scale = operands
        return layer(*others, activation=lambda pre: swiglu(pre) * scale)

    operands = *layer_operands(device), torch.randn(INNER).to(device).requires_grad_()
    found = with_gradients(functools.partial(scaled, hw.moe), operands)
    assert_near(found, with_gradients(functools.partial(scaled, plain_moe), in_float64(operands)))


def penalty_gradient(layer, operands, **settings):
    x, gate_up, *_ = operands
    (grad_x,) = torch.autograd.grad(layer(*operands, **settings).sum(), x, create_graph=True)
    return torch.autograd.grad(grad_x.square().sum(), gate_up)[0]


def test_a_second_derivative_is_right_for_a_function_and_otherwise_refused():
    operands = layer_operands()
    exact = penalty_gradient(plain_moe, in_float64(operands))
    assert relative_error(penalty_gradient(hw.moe, operands, activation=swiglu), exact) < 0.02
    for main_grad in (None, (None, torch.zeros(operands[2].shape))):
        with pytest.raises(NotImplementedError, match="has no second derivative"):
            penalty_gradient(hw.moe, operands, main_grad=main_grad)


@pytest.mark.parametrize(
    "settings", [{}, {"activation": swiglu}, {"main_grad": True}], ids=["fused", "function", "main"]
)
def test_torch_func_grad_is_refused(settings):
    x, *others = layer_operands()
    with pytest.raises(NotImplementedError, match=r"no derivative inside a torch\.func transform"):
        torch.func.grad(lambda x: hw.moe(x, *others, **settings).sum())(x)


def test_meta_tensors_go_through_both_passes():
    operands = layer_operands("meta")
    found = with_gradients(hw.moe, operands)
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in (operands[0], *leaves_of(operands))]
