"""Expert layers under `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import halfwide as hw
from tests.moe.conftest import not_interpreted
from tests.support.layers import assert_near, assert_same_bits, layer_operands, layer_routes, swiglu, with_gradients

pytestmark = pytest.mark.usefixtures("stock_torch")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiler_for(device):
    return CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


@not_interpreted
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_batch_with_the_bits_of_eager(layer_device):
    def layer(x, *others):
        x = hw.moe(x, *others, activation=hw.Activation("clamped_swiglu", interleaved=True, limit=1.0))
        frozen = [other.detach() for other in others]  # Inductor would round a sum of three gradients only once
        return hw.moe(hw.moe(x, *others), *frozen)  # these two read the same floats, which are symbolic

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler_for(layer_device))
    for tokens in (10, 13):
        operands = layer_operands(layer_device, tokens)
        assert_same_bits(with_gradients(compiled, operands), with_gradients(layer, operands))


def test_sorted_rows_with_lists_and_a_frozen_weight(device):
    def layer(x, gate_up, bias, *members):
        return hw.grouped_mlp(x, gate_up, members, [4, 0, 5], down_bias=bias)

    x, gate_up, down, _, _ = layer_operands(device)
    operands = x, gate_up.detach(), *(own.clone().requires_grad_() for own in (down.detach()[..., 0], *down.detach()))
    compiled = torch.compile(layer, fullgraph=True, backend=compiler_for(device))
    assert_same_bits(with_gradients(compiled, operands), with_gradients(layer, operands))


def test_a_function_is_traced_into_the_graph_and_the_trace_still_says_so(device):
    compiler = compiler_for(device)
    compiled = torch.compile(hw.moe, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (10, 13):
        operands = layer_operands(device, tokens)
        with hw.trace() as calls:
            found = with_gradients(compiled, operands, activation=swiglu)
        assert layer_routes(calls) == {"composed"}
        assert_near(found, with_gradients(hw.moe, operands))
    assert compiler.frame_count == 1


def test_main_grad_breaks_the_graph_and_without_gradients_does_not(device):
    operands = layer_operands(device)

    def step(layer):
        buffers = [torch.zeros_like(weight, dtype=torch.float32) for weight in operands[1:3]]
        layer(*operands, main_grad=buffers).sum().backward()
        return buffers

    assert_same_bits(step(torch.compile(hw.moe, backend="eager")), step(hw.moe))
    torch.compiler.reset()
    with torch.no_grad():
        found = torch.compile(hw.moe, fullgraph=True, backend="eager")(*operands, main_grad=True)
        assert_same_bits([found], [hw.moe(*operands)])
