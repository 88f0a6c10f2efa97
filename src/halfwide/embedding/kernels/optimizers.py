"""The optimizers, on a tile of rows: weights `w`, gradient `g`, and moments `m` and `v`, all in FP32.

A moment is [rows, width], [rows, 1], or unused. Padding columns hold zeros and must keep to zero.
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
    return tl.sum(rows * rows, 1, keep_dims=True)


@triton.jit
def _warmth(log_beta: tl.tensor, step: Step) -> tl.tensor:
    """1 - beta^t. Near zero the subtraction would cancel, so a series takes over."""
    x = step.number.to(tl.float32) * log_beta
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _gradient(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    return g, m, v


@triton.jit
def _sgd(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    return w - step.lr * g, m, v


@triton.jit
def _adagrad(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    m += g * g
    return w - step.lr * _over(g, tl.sqrt(m) + step.rule.eps), m, v


@triton.jit
def _rowwise_adagrad(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    g += step.rule.l2 * w
    m += _squares(g) / width
    w = (1 - step.lr * step.rule.decay) * w - _over(step.lr, tl.sqrt(m) + step.rule.eps) * g
    if step.rule.max_norm > 0:
        norm = tl.sqrt(_squares(w))
        w *= tl.where(norm > step.rule.max_norm, step.rule.max_norm / norm, 1.0)
    return w, m, v


@triton.jit
def _adam_direction(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    m = step.rule.beta1 * m + step.rule.rest1 * g
    if v.shape[1] == 1:
        v = step.rule.beta2 * v + step.rule.rest2 * (_squares(g) / width)
    else:
        v = step.rule.beta2 * v + step.rule.rest2 * (g * g)
    spread = tl.sqrt(v * (1 / _warmth(step.rule.log2, step))) + step.rule.eps
    return _over(m * (1 / _warmth(step.rule.log1, step)), spread) + step.rule.decay * w, m, v


@triton.jit
def _adam(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    u, m, v = _adam_direction(w, g, m, v, width, step)
    return w - step.lr * u, m, v


@triton.jit
def _lamb(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    u, m, v = _adam_direction(w, g, m, v, width, step)
    return w - step.lr * _over(tl.sqrt(_squares(w)), tl.sqrt(_squares(u))) * u, m, v


@triton.jit
def _lars(w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, width: tl.tensor, step: Step) -> tl.tensor:
    norm = tl.sqrt(_squares(w))
    rate = step.lr * step.rule.eta * _over(norm, tl.sqrt(_squares(g)) + step.rule.decay * norm)
    m = step.rule.beta1 * m + rate * (g + step.rule.decay * w)
    return w - m, m, v


BY_RULE = {
    "gradient": _gradient,
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "rowwise_adam": _adam,
    "lamb": _lamb,
    "rowwise_lamb": _lamb,
    "lars": _lars,
}
