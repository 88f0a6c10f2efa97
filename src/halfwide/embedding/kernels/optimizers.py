"""The optimizers, on a tile of rows: weights `w`, gradient `g`, and moments `m` and `v`, all in FP32.

The tile is laid out as `rows.py` says. A moment has the shape of `w`, or one value for each row. `inv_d` is one over
the row's width. Padding columns hold zeros, and must stay zero.

To add an optimizer, write it here and in `reference/formulas.py`, and list its moments in `optimizers.MOMENTS`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.embedding.kernels.axes import CHUNK_AXIS, LANE_AXIS, VECTOR_AXIS
from halfwide.embedding.kernels.rounding import salt_of


class Settings(NamedTuple):
    """`optimizers.Rule`, with what FP32 would get wrong worked out in float64 on the CPU."""

    eps: tl.tensor
    beta1: tl.tensor
    one_minus_beta1: tl.tensor
    log_beta1: tl.tensor
    beta2: tl.tensor
    one_minus_beta2: tl.tensor
    log_beta2: tl.tensor
    decay: tl.tensor
    l2: tl.tensor
    max_norm: tl.tensor
    eta: tl.tensor


class Step(NamedTuple):
    rule: Settings
    lr: tl.tensor
    number: tl.tensor  # counts from 1
    salt: tl.tensor  # of this step's rounding noise


@triton.jit
def make_step(settings: Settings, learning_rate: tl.tensor, number: tl.tensor, seed: tl.tensor) -> Step:
    return Step(settings, tl.load(learning_rate), number, salt_of(seed, number))


@triton.jit
def _safe_div(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return tl.where(denominator == 0, 0.0, numerator / denominator)


@triton.jit
def _sum_squares(rows: tl.tensor) -> tl.tensor:
    in_lane = tl.sum(tl.sum(rows * rows, CHUNK_AXIS, keep_dims=True), VECTOR_AXIS, keep_dims=True)
    return tl.sum(in_lane, LANE_AXIS, keep_dims=True)


@triton.jit
def _norm(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(_sum_squares(rows))


@triton.jit
def _bias_correction(log_beta: tl.tensor, step: Step) -> tl.tensor:
    """1 - beta^t. Near zero the subtraction would cancel, so a series takes over."""
    x = step.number.to(tl.float32) * log_beta
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _gradient(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    return g, m, v


@triton.jit
def _sgd(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    return w - step.lr * g, m, v


@triton.jit
def _adagrad(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    m += g * g
    return w - step.lr * _safe_div(g, tl.sqrt(m) + step.rule.eps), m, v


@triton.jit
def _rowwise_adagrad(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    if step.rule.l2 > 0:
        g += step.rule.l2 * w
    m += _sum_squares(g) * inv_d
    if step.rule.decay > 0:
        w *= 1 - step.lr * step.rule.decay
    w -= _safe_div(step.lr, tl.sqrt(m) + step.rule.eps) * g
    if step.rule.max_norm > 0:
        norm = _norm(w)
        w *= tl.where(norm > step.rule.max_norm, step.rule.max_norm / norm, 1.0)
    return w, m, v


@triton.jit
def _adam_direction(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, square: tl.tensor, step: Step) -> tl.tuple:
    m = step.rule.beta1 * m + step.rule.one_minus_beta1 * g
    v = step.rule.beta2 * v + step.rule.one_minus_beta2 * square
    denominator = tl.sqrt(v * (1 / _bias_correction(step.rule.log_beta2, step))) + step.rule.eps
    return _safe_div(m * (1 / _bias_correction(step.rule.log_beta1, step)), denominator) + step.rule.decay * w, m, v


@triton.jit
def _adam(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, g * g, step)
    return w - step.lr * u, m, v


@triton.jit
def _rowwise_adam(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, _sum_squares(g) * inv_d, step)
    return w - step.lr * u, m, v


@triton.jit
def _lamb(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, g * g, step)
    return w - step.lr * _safe_div(_norm(w), _norm(u)) * u, m, v


@triton.jit
def _rowwise_lamb(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, _sum_squares(g) * inv_d, step)
    return w - step.lr * _safe_div(_norm(w), _norm(u)) * u, m, v


@triton.jit
def _lars(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, inv_d: tl.tensor, step: Step) -> tl.tuple:
    norm = _norm(w)
    rate = step.lr * step.rule.eta * _safe_div(norm, _norm(g) + step.rule.decay * norm)
    m = step.rule.beta1 * m + rate * (g + step.rule.decay * w)
    return w - m, m, v


BY_RULE = {
    "gradient": _gradient,
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "rowwise_adam": _rowwise_adam,
    "lamb": _lamb,
    "rowwise_lamb": _rowwise_lamb,
    "lars": _lars,
}
