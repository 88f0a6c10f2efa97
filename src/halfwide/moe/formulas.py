"""Each activation and its derivative in PyTorch, for the `composed` route. All tensors are FP32.

The derivatives are written out, since autograd records nothing inside an operator.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.moe.activations import Activation

_GELU_CUBIC = 0.044715


def _swish_slope(z: Tensor, alpha: float = 1.0) -> Tensor:
    sigmoid = torch.sigmoid(alpha * z)
    return sigmoid * (1 + alpha * z * (1 - sigmoid))


def _gelu_slope(z: Tensor) -> Tensor:
    return 0.5 * (1 + torch.erf(z / math.sqrt(2))) + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(z: Tensor) -> Tensor:
    scale = math.sqrt(2 / math.pi)
    tanh = torch.tanh(scale * z * (1 + _GELU_CUBIC * z * z))
    return 0.5 * (1 + tanh) + 0.5 * z * (1 - tanh * tanh) * scale * (1 + 3 * _GELU_CUBIC * z * z)


class _Curve(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


_GELU = _Curve(F.gelu, _gelu_slope)
_GELU_TANH = _Curve(functools.partial(F.gelu, approximate="tanh"), _gelu_tanh_slope)
_CURVES = {
    "swiglu": _Curve(F.silu, _swish_slope),
    "geglu": _GELU,
    "geglu_tanh": _GELU_TANH,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "relu2": _Curve(lambda z: z.relu().square(), lambda z: 2 * z.relu()),
}


def _gate_and_up(activation: Activation, pre: Tensor) -> tuple[Tensor, Tensor]:
    inner = pre.shape[1] // 2
    return (pre[:, 0::2], pre[:, 1::2]) if activation.interleaved else (pre[:, :inner], pre[:, inner:])


def activate(activation: Activation, pre: Tensor) -> Tensor:
    if not activation.gated:
        return _CURVES[activation.name].value(pre)
    gate, up = _gate_and_up(activation, pre)
    if activation.name != "clamped_swiglu":
        return _CURVES[activation.name].value(gate) * up
    gate = gate.clamp(max=activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(-activation.limit, activation.limit) + 1)


def pre_gradient(activation: Activation, pre: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `pre`, given that of `activate(activation, pre)`."""
    if not activation.gated:
        return grad * _CURVES[activation.name].slope(pre)
    gate, up = _gate_and_up(activation, pre)
    if activation.name == "clamped_swiglu":
        alpha, limit = activation.alpha, activation.limit
        capped = gate.clamp(max=limit)
        grad_gate = (grad * (up.clamp(-limit, limit) + 1) * _swish_slope(capped, alpha)).masked_fill_(gate > limit, 0)
        grad_up = (grad * capped * torch.sigmoid(alpha * capped)).masked_fill_(up.abs() > limit, 0)
    else:
        curve = _CURVES[activation.name]
        grad_gate = grad * up * curve.slope(gate)
        grad_up = grad * curve.value(gate)
    return torch.stack([grad_gate, grad_up], 2 if activation.interleaved else 1).flatten(1)
