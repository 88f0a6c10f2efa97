"""The optimizers, on a tile of rows: weights `w`, gradient `g`, and moments `m` and `v`, all in FP32.

A moment has the shape of `w`, or one value for each row. `share` is one over the width.
Padding columns hold zeros and must keep to zero.
To add an optimizer, write it here and in `formulas.py`, and list its moments in `optimizers.MOMENTS`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Settings(NamedTuple):
    """`optimizers.Rule`, with what FP32 would get wrong worked out on the host."""

    eps: tl.tensor
    beta1: tl.tensor
    rest1: tl.tensor  # 1 - beta1
    log1: tl.tensor
    beta2: tl.tensor
    rest2: tl.tensor
    log2: tl.tensor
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
def _over(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return tl.where(denominator == 0, 0.0, numerator / denominator)


@triton.jit
def _squares(rows: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.sum(rows * rows, 3, keep_dims=True), 4, keep_dims=True), 0, keep_dims=True)


@triton.jit
def _norm(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(_squares(rows))


@triton.jit
def _warmth(log_beta: tl.tensor, step: Step) -> tl.tensor:
    """1 - beta^t. Near zero the subtraction would cancel, so a series takes over."""
    x = step.number.to(tl.float32) * log_beta
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _gradient(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    return g, m, v


@triton.jit
def _sgd(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    return w - step.lr * g, m, v


@triton.jit
def _adagrad(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    m += g * g
    return w - step.lr * _over(g, tl.sqrt(m) + step.rule.eps), m, v


@triton.jit
def _rowwise_adagrad(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    if step.rule.l2 > 0:
        g += step.rule.l2 * w
    m += _squares(g) * share
    if step.rule.decay > 0:
        w *= 1 - step.lr * step.rule.decay
    w -= _over(step.lr, tl.sqrt(m) + step.rule.eps) * g
    if step.rule.max_norm > 0:
        norm = _norm(w)
        w *= tl.where(norm > step.rule.max_norm, step.rule.max_norm / norm, 1.0)
    return w, m, v


@triton.jit
def _adam_direction(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, square: tl.tensor, step: Step) -> tl.tuple:
    m = step.rule.beta1 * m + step.rule.rest1 * g
    v = step.rule.beta2 * v + step.rule.rest2 * square
    spread = tl.sqrt(v * (1 / _warmth(step.rule.log2, step))) + step.rule.eps
    return _over(m * (1 / _warmth(step.rule.log1, step)), spread) + step.rule.decay * w, m, v


@triton.jit
def _adam(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, g * g, step)
    return w - step.lr * u, m, v


@triton.jit
def _rowwise_adam(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, _squares(g) * share, step)
    return w - step.lr * u, m, v


@triton.jit
def _lamb(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, g * g, step)
    return w - step.lr * _over(_norm(w), _norm(u)) * u, m, v


@triton.jit
def _rowwise_lamb(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    u, m, v = _adam_direction(w, g, m, v, _squares(g) * share, step)
    return w - step.lr * _over(_norm(w), _norm(u)) * u, m, v


@triton.jit
def _lars(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, share: tl.tensor, step: Step) -> tl.tuple:
    norm = _norm(w)
    rate = step.lr * step.rule.eta * _over(norm, _norm(g) + step.rule.decay * norm)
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
