"""The fused activations, in FP32, for the Triton and the Gluon kernels alike.

Each is one function that gives its value and its derivative. The forward pass drops the second, and the compiler with
it. All of them pass a NaN on, and are 0 at 0, which is what masked columns hold. `LAYER` is a `launch.common.Layer`.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

_LOG2_E = tl.constexpr(1.4426950408889634)
_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
_GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
_GELU_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


@triton.constexpr_function
def _compiles_for_nvidia() -> bool:
    return not triton.knobs.runtime.interpret and bool(is_cuda())


@triton.jit
def _sigmoid(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Of FACTOR * x. PTX's bare reciprocal is good to one unit in the last place, in a fifth of a division's work."""
    denominator = 1 + tl.exp2(x * (-FACTOR * _LOG2_E))
    if _compiles_for_nvidia():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    else:
        result = 1 / denominator
    return result


@triton.jit
def _swish(x: tl.tensor, ALPHA: tl.constexpr) -> tl.tuple:
    """x * sigmoid(ALPHA * x), which for 1 is SiLU."""
    sigmoid = _sigmoid(x, ALPHA)
    value = x * sigmoid
    return value, tl.fma(value if ALPHA == 1 else value * ALPHA, 1 - sigmoid, sigmoid)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tuple:
    cdf = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    return x * cdf, tl.fma(x * _NORMAL_PEAK, tl.exp2(x * x * (-0.5 * _LOG2_E)), cdf)


@triton.jit
def _gelu_tanh(x: tl.tensor) -> tl.tuple:
    """By (1 + tanh(z)) / 2 = sigmoid(2 z), which does not cancel for a negative x."""
    square = tl.where(tl.abs(x) > 1e4, 1e8, x * x)  # the sigmoid is flat long before, and inf * 0 would be NaN
    sigmoid = _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * square), 1.0)
    value = x * sigmoid
    return value, tl.fma(value * (1 - sigmoid), _GELU_LINEAR + 3 * _GELU_CUBIC * square, sigmoid)


@triton.jit
def _relu2(x: tl.tensor) -> tl.tuple:
    positive = tl.where(x < 0, 0.0, x)
    return positive * positive, 2 * positive


@triton.jit
def _clamped_swiglu(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tuple:
    """As in torch, a clamp passes the gradient at its very limit."""
    gate_is_clamped = gate > LIMIT
    up_is_clamped = tl.abs(up) > LIMIT
    value, slope = _swish(tl.where(gate_is_clamped, LIMIT, gate), ALPHA)
    factor = tl.where(up_is_clamped, tl.where(up < 0, -LIMIT, LIMIT), up) + 1
    return value * factor, tl.where(gate_is_clamped, 0.0, slope * factor), tl.where(up_is_clamped, 0.0, value)


@triton.jit
def ungated(x: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """The value and the derivative. Of a gated activation, those of the function that it applies to its gate."""
    NAME: tl.constexpr = LAYER.activation.name
    if NAME == "swiglu":
        value, slope = _swish(x, 1.0)
    elif NAME == "gelu" or NAME == "geglu":
        value, slope = _gelu(x)
    elif NAME == "gelu_tanh" or NAME == "geglu_tanh":
        value, slope = _gelu_tanh(x)
    else:
        tl.static_assert(NAME == "relu2")
        value, slope = _relu2(x)
    return value, slope


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """The value, and its derivatives by `gate` and by `up`."""
    if LAYER.activation.name == "clamped_swiglu":
        value, by_gate, by_up = _clamped_swiglu(gate, up, LAYER.activation.alpha, LAYER.activation.limit)
    else:
        by_up, slope = ungated(gate, LAYER)
        value = by_up * up
        by_gate = slope * up
    return value, by_gate, by_up
