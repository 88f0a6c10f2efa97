"""An expert layer and its gradients in float64, with the noise that rounding to 16 bits may add to each element.

A worst-case bound through two GEMMs would be as large as the result. So each rounding that a route may make adds the
square of its own worst case to a `variance`, which sums carry on as they do for independent errors.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.moe.activations import Activation
from halfwide.testing.moe.operands import INPUTS, WEIGHTS, LayerCase, Operands

_FP32_NOISE = 2.0**-17  # of a long sum on matrix cores, or of a fast `exp`, beside the size of its terms


class Noisy(NamedTuple):
    value: Tensor
    variance: Tensor

    def plus(self, other: "Noisy") -> "Noisy":
        return Noisy(self.value + other.value, self.variance + other.variance)

    def _product(self, other: "Noisy", multiply: Callable[[Tensor, Tensor], Tensor]) -> "Noisy":
        own = self.variance + (_FP32_NOISE * self.value).square()
        variance = multiply(own, other.value.square()) + multiply(self.value.square(), other.variance)
        return Noisy(multiply(self.value, other.value), variance)

    def times(self, other: "Noisy") -> "Noisy":
        return self._product(other, torch.mul)

    def matmul(self, other: "Noisy") -> "Noisy":
        return self._product(other, torch.matmul)

    def each(self, linear: Callable[[Tensor], Tensor]) -> "Noisy":
        """For a function that only moves or adds elements."""
        return Noisy(linear(self.value), linear(self.variance))

    def rounded(self, dtype: torch.dtype) -> "Noisy":
        """gfx90a flushes denormals to zero. An exact zero stays exact."""
        kind = torch.finfo(dtype)
        worst = kind.eps / 2 * self.value.abs() + kind.smallest_normal * (self.value.abs() + self.variance > 0)
        return Noisy(self.value, self.variance + worst.square())


def exact(tensor: Tensor) -> Noisy:
    return Noisy(tensor.detach().double(), torch.zeros_like(tensor, dtype=torch.float64))


def _curve(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Written apart from the routes' formulas. An ungated activation has no use for `up`."""
    name, limit = activation.name, activation.limit
    if name == "clamped_swiglu":
        capped = gate.clamp(max=limit)
        return capped / (1 + torch.exp(-activation.alpha * capped)) * (up.clamp(-limit, limit) + 1)
    if name == "swiglu":
        return gate / (1 + torch.exp(-gate)) * up
    if name == "relu2":
        return gate.clamp(min=0) ** 2
    smooth = F.gelu(gate, approximate="tanh" if name.endswith("_tanh") else "none")
    return smooth * up if activation.gated else smooth


def _curve_and_slopes(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """[3, rows, inner]: the value, and its derivatives by the gate and by `up`."""
    with torch.enable_grad():
        leaves = gate.detach().requires_grad_(), up.detach().requires_grad_()
        value = _curve(activation, *leaves)
        slopes = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
    return torch.stack([value.detach(), *slopes]) + 0 * value.detach()  # a clamp's derivative would drop a NaN


def _activated(activation: Activation, pre: Noisy) -> list[Noisy]:
    """`_curve_and_slopes`. Trying both ends of each input's range also finds the jump at a clamp."""
    if not activation.gated:
        gate = up = pre
    elif activation.interleaved:
        gate, up = pre.each(lambda t: t[:, 0::2]), pre.each(lambda t: t[:, 1::2])
    else:
        inner = pre.value.shape[1] // 2
        gate, up = pre.each(lambda t: t[:, :inner]), pre.each(lambda t: t[:, inner:])
    centre = _curve_and_slopes(activation, gate.value, up.value)
    worst = _FP32_NOISE * (1 + gate.value.abs()) * (1 + up.value.abs()).expand_as(centre)
    for gate_side, up_side in itertools.product((-1, 1), repeat=2):
        ends = gate.value + gate_side * gate.variance.sqrt(), up.value + up_side * up.variance.sqrt()
        worst = torch.maximum(worst, (_curve_and_slopes(activation, *ends) - centre).abs())
    if activation.name == "clamped_swiglu":  # a rounding's error is mostly under half of its worst, but a jump is whole
        worst[1:] *= 2
    return [Noisy(value, error.square()) for value, error in zip(centre, worst, strict=True)]


def _joined(activation: Activation, gate: Noisy, up: Noisy) -> Noisy:
    if not activation.gated:
        return gate
    axis = 2 if activation.interleaved else 1
    return Noisy(*(torch.stack(pair, axis).flatten(1) for pair in zip(gate, up, strict=True)))


def one_expert(case: LayerCase, operands: Operands, expert: int, tokens: Tensor, scale: Noisy) -> dict[str, Noisy]:
    """What an expert's rows add to each result. `scale` is their router weights, [rows, 1]."""
    dtype, activation = case.dtype, case.record
    x, upstream = exact(operands.x[tokens]), exact(operands.upstream[tokens])
    gate_up, down = (
        exact(own[expert].t() if case.transposed else own[expert]) for own in (operands.gate_up, operands.down)
    )

    def project(rows: Noisy, matrix: Noisy, bias: Tensor | None) -> Noisy:
        result = rows.matmul(matrix.each(torch.t))
        return (result if bias is None else result.plus(exact(bias[expert]))).rounded(dtype)

    def weight_gradient(left: Noisy, right: Noisy) -> Noisy:
        return right.each(torch.t).matmul(left) if case.transposed else left.each(torch.t).matmul(right)

    activated, by_gate, by_up = _activated(activation, project(x, gate_up, operands.gate_up_bias))
    activated = activated.rounded(dtype)
    y = project(activated, down, operands.down_bias)
    grad_y = upstream.times(scale).rounded(dtype)
    grad_activated = grad_y.matmul(down).rounded(dtype)
    grad_pre = _joined(activation, grad_activated.times(by_gate), grad_activated.times(by_up)).rounded(dtype)
    # A route may take the router's gradient at either side of the second GEMM.
    after = y.times(upstream).each(lambda t: t.sum(1))
    before = activated.times(upstream.matmul(down).rounded(dtype)).each(lambda t: t.sum(1))
    return {
        "out": y.times(scale).rounded(dtype),
        "x": grad_pre.matmul(gate_up).rounded(dtype),
        "weights": Noisy(after.value, after.variance + before.variance),
        "gate_up": weight_gradient(grad_pre, x),
        "down": weight_gradient(grad_y, activated),
        "gate_up_bias": grad_pre.each(lambda t: t.sum(0)),
        "down_bias": grad_y.each(lambda t: t.sum(0)),
    }


def expected(case: LayerCase, operands: Operands) -> dict[str, Noisy]:
    """The output as "out", and the gradient of each input, before their last rounding. A weight's is stacked."""
    owners = operands.owners
    shapes = {name: tuple(own.shape) for name in INPUTS if isinstance(own := getattr(operands, name), Tensor)}
    shapes |= {name: (case.count, *getattr(operands, name)[0].shape) for name in WEIGHTS}
    shapes["out"] = operands.upstream.shape
    totals = {name: exact(operands.x.new_zeros(shape)) for name, shape in shapes.items()}
    weights = torch.ones_like(owners) if operands.weights is None else operands.weights
    for expert in owners[owners >= 0].unique().tolist():
        (slots,) = (owners.flatten() == expert).nonzero(as_tuple=True)
        tokens = slots // owners.shape[1]
        parts = one_expert(case, operands, expert, tokens, exact(weights.flatten()[slots, None]))
        for name, noisy in totals.items():
            for total, part in zip(noisy, parts[name], strict=True):
                if name in ("out", "x"):
                    total.index_add_(0, tokens, part)
                elif name == "weights":
                    total.view(-1)[slots] = part
                else:
                    total[expert] = part
    return totals
