"""The optimizers and the rounding of the `torch` route. `kernels/optimizers.py` has the same optimizers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.embedding.optimizers import Rule

Rows = tuple[Tensor, Any, Any]  # weights, then the moments: [rows, width], [rows, 1] or None


class Step(NamedTuple):
    rule: Rule
    lr: Tensor
    number: Tensor  # counts from 1


def _safe_div(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0.0, numerator / denominator)


def _norm(rows: Tensor) -> Tensor:
    return rows.square().sum(1, keepdim=True).sqrt()


def _mean_square(rows: Tensor) -> Tensor:
    return rows.square().mean(1, keepdim=True)


def _bias_correction(beta: float, step: Step) -> Tensor:
    """1 - beta^t, without the cancellation."""
    return -torch.expm1(step.number * (math.log(beta) if beta else -math.inf))


def gradient(w: Tensor, g: Tensor, m: None, v: None, step: Step) -> Rows:
    return g, m, v


def sgd(w: Tensor, g: Tensor, m: None, v: None, step: Step) -> Rows:
    return w - step.lr * g, m, v


def adagrad(w: Tensor, g: Tensor, m: Tensor, v: None, step: Step) -> Rows:
    m = m + g * g
    return w - step.lr * _safe_div(g, m.sqrt() + step.rule.eps), m, v


def rowwise_adagrad(w: Tensor, g: Tensor, m: Tensor, v: None, step: Step) -> Rows:
    rule = step.rule
    g = g + rule.l2 * w
    m = m + _mean_square(g)
    w = (1 - step.lr * rule.decay) * w - _safe_div(step.lr, m.sqrt() + rule.eps) * g
    if rule.max_norm:
        w = w * (rule.max_norm / _norm(w)).clamp(max=1)
    return w, m, v


def _adam_direction(w: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Step) -> Rows:
    rule = step.rule
    m = rule.beta1 * m + (1 - rule.beta1) * g
    v = rule.beta2 * v + (1 - rule.beta2) * (_mean_square(g) if v.shape[1] == 1 else g * g)
    denominator = (v / _bias_correction(rule.beta2, step)).sqrt() + rule.eps
    return _safe_div(m / _bias_correction(rule.beta1, step), denominator) + rule.decay * w, m, v


def adam(w: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Step) -> Rows:
    u, m, v = _adam_direction(w, g, m, v, step)
    return w - step.lr * u, m, v


def lamb(w: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Step) -> Rows:
    u, m, v = _adam_direction(w, g, m, v, step)
    return w - step.lr * _safe_div(_norm(w), _norm(u)) * u, m, v


def lars(w: Tensor, g: Tensor, m: Tensor, v: None, step: Step) -> Rows:
    rule = step.rule
    norm = _norm(w)
    m = rule.beta1 * m + step.lr * rule.eta * _safe_div(norm, _norm(g) + rule.decay * norm) * (g + rule.decay * w)
    return w - m, m, v


BY_RULE: dict[str, Callable[..., Rows]] = {
    "gradient": gradient,
    "sgd": sgd,
    "adagrad": adagrad,
    "rowwise_adagrad": rowwise_adagrad,
    "adam": adam,
    "rowwise_adam": adam,
    "lamb": lamb,
    "rowwise_lamb": lamb,
    "lars": lars,
}

_WORD = 0xFFFFFFFF


def mix(word: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64 tensors."""
    word = word & _WORD
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16


def noise(seed: Tensor, step: Tensor, keys: Tensor, width: int, moment: int = 0) -> Tensor:
    """32 uniform bits for each element of these rows. `step` is one for all, or one for each.

    `moment` is 1 or 2 for the first or the second moment, each of which has other noise than the weights.
    """
    salt = mix(mix(seed ^ seed >> 32) + step)
    if moment:
        salt = mix(salt + moment)
    column = torch.arange(width, device=keys.device)
    word = mix(keys.long() ^ salt)[:, None] + (column >> 3) * 0x9E3779B1
    return word * (2 * word + 1) * (mix(column & 7 | 8) | 1) & _WORD


def rounded(rows: Tensor, dtype: torch.dtype, bits: Tensor | None) -> Tensor:
    """Round FP32 to a table's type: to nearest, or up with a chance equal to the fraction that is dropped."""
    limits = torch.finfo(dtype)
    if dtype.itemsize == 1:  # saturate: FP8 overflows early, and most of its types do so to NaN
        saturated = rows.clamp(-limits.max, limits.max)
        rows = torch.where(rows.isinf(), rows, saturated) if dtype == torch.float8_e5m2 else saturated
    if bits is not None:
        # Scaled so that the type's subnormals are FP32's, the same count of bits is dropped at every magnitude.
        scale, dropped = 2.0**-126 / limits.smallest_normal, 23 + int(math.log2(limits.eps))
        words = (rows * scale).view(torch.int32) + (bits >> 32 - dropped).int()
        rows = torch.where(rows.isnan(), rows, (words & -1 << dropped).view(torch.float32) * (1 / scale))
    return rows.to(dtype)
