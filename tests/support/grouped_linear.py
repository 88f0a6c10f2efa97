"""What the tests of `GroupedLinear` share. Values are small integers, so every right answer is exact in any type."""

from typing import NamedTuple

import torch

import halfwide as hw
from tests.support.experts import plain_grouped_mm

SIZES = [5, 0, 19, 7]
TOKENS, IN, OUT = 34, 24, 40
START = 7.0  # of each main_grad


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randint(-2, 3, shape).to(device, dtype)


def parameters(layer, kind):
    return [parameter for name, parameter in layer.named_parameters() if name.startswith(kind)]


def stack(layer, kind, attribute="data"):
    tensors = [getattr(parameter, attribute) for parameter in parameters(layer, kind)]
    return tensors[0].clone() if hasattr(layer, kind) else torch.stack(tensors)


def give_main_grads(layer, dtype=torch.float32, flag=False):
    """As Megatron does: views of one buffer, with the last weight first."""
    weights = [weight for weight in parameters(layer, "weight") if weight.requires_grad]
    buffer = torch.full((len(weights), *weights[0].shape), START, dtype=dtype, device=weights[0].device)
    for weight, view in zip(reversed(weights), buffer, strict=True):
        weight.main_grad = view
        if flag:
            weight.grad_added_to_main_grad = False
    return buffer


def make(device="cpu", dtype=torch.bfloat16, fused=False, stacked=False, shape=(4, IN, OUT), **arguments):
    layouts = {"single_grouped_weight": stacked, "single_grouped_bias": stacked}
    layer = hw.nn.GroupedLinear(
        *shape, fuse_wgrad_accumulation=fused, params_dtype=dtype, device=device, **layouts | arguments
    )
    for parameter in layer.parameters():
        parameter.detach().copy_(integers(*parameter.shape))
    if fused:
        give_main_grads(layer)
    return layer


class Answers(NamedTuple):
    out: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor


class Batch:
    def __init__(self, layer, sizes=SIZES, tokens=TOKENS, dtype=None):
        first = next(layer.parameters())
        self.layer, self.sizes = layer, sizes
        like = {"dtype": dtype or first.dtype, "device": first.device}
        self.x = integers(tokens, layer.in_features, **like).requires_grad_()
        self.upstream = integers(tokens, layer.out_features, **like)

    def run(self, sizes=None, through=None, **arguments):
        out = (self.layer if through is None else through)(self.x, self.sizes if sizes is None else sizes, **arguments)
        out.backward(self.upstream.to(out.dtype))
        return out

    @torch.enable_grad()
    def answers(self):
        """The output, then the gradients, in float64."""
        weight = stack(self.layer, "weight")
        bias = stack(self.layer, "bias") if self.layer.apply_bias else weight.new_zeros(weight.shape[:2])
        x, weight, bias = (tensor.detach().double().requires_grad_() for tensor in (self.x, weight, bias))
        out = plain_grouped_mm(x, weight, self.sizes, bias)
        return Answers(out.detach(), *torch.autograd.grad(out, (x, weight, bias), self.upstream.double()))


def assert_exact(got, want):
    torch.testing.assert_close(got.detach().double(), want.double(), rtol=0, atol=0)


def assert_step(batch, out):
    """All that one forward and backward pass leave behind."""
    layer, want = batch.layer, batch.answers()
    assert_exact(out, want.out)
    assert_exact(batch.x.grad, want.x)
    if layer.apply_bias:
        assert_exact(stack(layer, "bias", "grad"), want.bias)
    if layer.fuse_wgrad_accumulation:
        assert_exact(stack(layer, "weight", "main_grad"), want.weight + START)
    else:
        assert_exact(stack(layer, "weight", "grad"), want.weight)


def check_step(layer, route, sizes=None):
    """One step is right, and is one call on `route` for each GEMM. A fused one adds into FP32."""
    batch = Batch(layer)
    with hw.trace() as calls:
        out = batch.run(sizes)
    assert_step(batch, out)
    assert out.dtype == batch.x.dtype
    assert {call.route for call in calls} == {route}
    assert sorted(call.op for call in calls) == ["grouped_mm"] * 2 + ["grouped_wgrad"] * (1 + layer.apply_bias)
    (wgrad,) = (call.problem for call in calls if call.op == "grouped_wgrad" and call.problem.x.columns == IN)
    fused = layer.fuse_wgrad_accumulation
    assert (wgrad.accumulate, wgrad.experts.matrix.dtype) == (fused, torch.float32 if fused else out.dtype)
