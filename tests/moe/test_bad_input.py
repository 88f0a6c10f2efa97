"""Errors that `tests/stress/test_bad_input.py`, which spoils one argument at a time, does not reach."""

import math

import numpy as np
import pytest
import torch

import halfwide as hw
from tests.support.layers import layer_operands, swiglu


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "silu"}, "the names are swiglu"),
        ({"name": "relu2", "interleaved": True}, "has no gate"),
        ({"name": "swiglu", "limit": 10.0}, "would ignore"),
        ({"name": "clamped_swiglu", "alpha": math.inf}, "alpha must be finite"),
    ],
)
def test_a_bad_activation(settings, message):
    with pytest.raises(ValueError, match=message):
        hw.Activation(**settings)


def test_an_activation_holds_python_floats():
    activation = hw.Activation("clamped_swiglu", alpha=np.float32(1), limit=7)
    assert (type(activation.alpha), type(activation.limit)) == (float, float)


@pytest.mark.parametrize("activation", ["swiglu", swiglu], ids=["fused", "function"])
@pytest.mark.parametrize(
    ("place", "spoil", "error", "message"),
    [
        (0, lambda x: x.float(), TypeError, "x must be float16 or bfloat16"),
        (0, lambda x: x[1:], ValueError, "ids has 10 tokens, but x has 9"),
        (1, lambda gate_up: gate_up.mT, ValueError, r"as \[experts, out, in\], takes 32"),
        (2, lambda down: down[1:], ValueError, "down has 2 experts, but gate_up has 3"),
        (2, lambda down: down.half(), TypeError, "x and down must have the same dtype"),
        (2, lambda down: [*down[:2], down[2, 1:]], ValueError, r"down\[2\] is \(23, 16\)"),
        (4, lambda weights: weights[1:], ValueError, "weights must have the shape of ids"),
    ],
)
def test_operands_that_disagree_even_with_a_plan_for_sound_ones(place, spoil, error, message, activation):
    operands = list(layer_operands())
    hw.moe(*operands, activation=activation)
    operands[place] = spoil(operands[place])
    with pytest.raises(error, match=message):
        hw.moe(*operands, activation=activation)


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("gelu", ValueError, "which gelu makes of 16; but gate_up of shape .* gives 32"),
        (torch.relu, ValueError, r"down takes 16 features for each row, but the activation turned \(20, 32\) into"),
        (lambda pre: pre.chunk(2, 1), TypeError, "the activation's result must be a tensor"),
    ],
)
def test_an_activation_that_does_not_fit_the_weights(activation, error, message):
    with pytest.raises(error, match=message):
        hw.moe(*layer_operands(), activation=activation)


def test_a_bad_main_grad_is_refused_in_the_forward_pass():
    x, gate_up, down, *routing = layer_operands()
    first, second = (torch.zeros(weight.shape) for weight in (gate_up, down))
    for main_grad, error, message in [
        (first, TypeError, "or a pair"),
        ((first, 1.0), TypeError, "each of main_grad"),
        ((first, second.half()), TypeError, "down's main_grad must be float32"),
        ((second, first), ValueError, "gate_up's main_grad must have the weight's shape"),
    ]:
        with pytest.raises(error, match=message):
            hw.moe(x, gate_up, down, *routing, main_grad=main_grad)
    with pytest.raises(ValueError, match="neither gate_up nor down requires a gradient"):
        hw.moe(x, gate_up.detach(), down.detach(), *routing, main_grad=True)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda first, second: None, RuntimeError, "down has none"),
        (lambda first, second: second[1:], ValueError, "down's main_grad must have shape"),
        (lambda first, second: second.double(), TypeError, "down's main_grad must be float32"),
        (lambda first, second: second[:1].expand_as(second), ValueError, "overlap"),
        (
            lambda first, second: first.flatten()[: second.numel()].view_as(second),
            ValueError,
            "shares memory with gate",
        ),
    ],
)
def test_a_bad_buffer_of_one_weight_leaves_the_other_unwritten(spoil, error, message):
    x, gate_up, down, *routing = layer_operands()
    gate_up.main_grad, gate_up.grad_added_to_main_grad = torch.zeros(gate_up.shape), False
    down.main_grad = spoil(gate_up.main_grad, torch.zeros(down.shape))
    with pytest.raises(error, match=message):
        hw.moe(x, gate_up, down, *routing, main_grad=True).sum().backward()
    assert not gate_up.main_grad.any()
    assert not gate_up.grad_added_to_main_grad
