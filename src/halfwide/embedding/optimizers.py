"""The fused optimizers as users name them, and the one flat record that routes read."""

import functools
import json
import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch

from halfwide.embedding.layout import STATE_TYPES

ROW, ELEMENT = "row", "element"
StateDtype = torch.dtype | tuple[torch.dtype, torch.dtype]  # of both moments, or of the first and the second

# What each rule keeps as its first and its second moment: nothing, a value for each row, or one for each element.
# State dicts name a rule by its place here, so a new one goes last.
MOMENTS: dict[str, tuple[str | None, str | None]] = {
    "gradient": (None, None),  # stores the summed gradient in place of the row
    "sgd": (None, None),
    "adagrad": (ELEMENT, None),
    "rowwise_adagrad": (ROW, None),
    "adam": (ELEMENT, ELEMENT),
    "rowwise_adam": (ELEMENT, ROW),
    "lamb": (ELEMENT, ELEMENT),
    "rowwise_lamb": (ELEMENT, ROW),
    "lars": (ELEMENT, None),
}

_BELOW = {"beta1": 1.0, "beta2": 1.0, "initial_accumulator_value": 2.0**127}  # the last is stored in FP32


class Rule(NamedTuple):
    """Any optimizer's settings but the learning rate, which is a tensor on the device."""

    name: str  # in `MOMENTS`
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    decay: float = 0.0
    l2: float = 0.0  # rowwise Adagrad's decay when it goes through the gradient
    max_norm: float = 0.0  # 0 is no limit
    eta: float = 0.0
    max_gradient: float | None = None
    stochastic: bool = False


def encode(rule: Rule) -> str:
    return json.dumps(rule)


@functools.lru_cache(maxsize=256)
def decode(encoded: str) -> Rule:
    return Rule(*json.loads(encoded))


def check_number(name: str, value: object, below: float = math.inf) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= (number := float(value)) < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, got {value!r}")
    return number


@dataclass(frozen=True)
class Optimizer:
    """Each looked-up row gets one update from its summed gradient g. Other rows neither move nor decay.

    This is the base of the records in `hw.optim`. In their formulas w is a row, and the moments are FP32.

    Args:
        lr: The learning rate to start with.

    Raises:
        TypeError: A setting is not a number.
        ValueError: A setting is negative or not finite, or a beta is not below 1.
    """

    lr: float = 0.01

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name not in ("rowwise", "decoupled") and (name, value) != ("max_norm", None):
                below = _BELOW.get(name, math.inf)
                object.__setattr__(self, name, check_number(name, value, below))


@dataclass(frozen=True)
class SGD(Optimizer):
    """w -= lr * g"""


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """s += g^2; w -= lr * g / (sqrt(s) + eps)

    Args:
        lr: The learning rate.
        eps: Added to the denominator.
        initial_accumulator_value: What s starts from.
    """

    eps: float = 1e-8
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one s for each row, fed the mean of g^2.

    Args:
        lr: The learning rate.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay * w to g, as L2 regularisation does.
        decoupled: Scale w by 1 - lr * weight_decay instead.
        max_norm: Scale an updated row down to this norm, if it is larger.
        initial_accumulator_value: What s starts from.
    """

    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False
    max_norm: float | None = None
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True)
class _TwoMoments(Optimizer):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    rowwise: bool = False


@dataclass(frozen=True)
class Adam(_TwoMoments):
    """Adam with decoupled decay.

    Args:
        lr: The learning rate.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay * w to the direction of the step.
        rowwise: Keep one second moment for each row, fed the mean of g^2.
    """


@dataclass(frozen=True)
class LAMB(_TwoMoments):
    """Adam's direction, scaled to lr times the row's norm. It takes the same arguments as `Adam`."""


@dataclass(frozen=True)
class LARS(Optimizer):
    """a = lr * eta * |w| / (|g| + weight_decay * |w|); m = momentum * m + a * (g + weight_decay * w); w -= m

    Args:
        lr: The learning rate.
        momentum: The decay of m.
        eta: The trust coefficient.
        weight_decay: As in the formula.
    """

    momentum: float = 0.9
    eta: float = 0.001
    weight_decay: float = 0.0


def state_dtypes(state_dtype: StateDtype, optimizer: Optimizer | None) -> tuple[torch.dtype, torch.dtype]:
    """The types of the first and the second moment, from a module's argument."""
    match state_dtype:
        case torch.dtype() if state_dtype in STATE_TYPES:
            types = state_dtype, state_dtype
        case (torch.dtype() as first, torch.dtype() as second) if first in STATE_TYPES and second in STATE_TYPES:
            types = first, second
        case _:
            raise TypeError(
                f"state_dtype must be one of {STATE_TYPES}, or a pair of them for the two moments; got {state_dtype!r}"
            )
    if optimizer is None and types != (torch.float32, torch.float32):
        raise ValueError("state_dtype needs a fused optimizer; with optimizer=None, torch's optimizer holds the state")
    return types


def initial_moment(optimizer: Optimizer | None) -> float:
    """What each of its moments starts from."""
    return optimizer.initial_accumulator_value if isinstance(optimizer, Adagrad | RowwiseAdagrad) else 0.0


def rule_of(optimizer: Optimizer | None) -> Rule:
    match optimizer:
        case None:
            return Rule("gradient")
        case SGD():
            return Rule("sgd")
        case Adagrad():
            return Rule("adagrad", optimizer.eps)
        case RowwiseAdagrad():
            decay, l2 = (optimizer.weight_decay, 0.0) if optimizer.decoupled else (0.0, optimizer.weight_decay)
            return Rule("rowwise_adagrad", optimizer.eps, decay=decay, l2=l2, max_norm=optimizer.max_norm or 0.0)
        case Adam() | LAMB():
            name = ("rowwise_" if optimizer.rowwise else "") + ("adam" if isinstance(optimizer, Adam) else "lamb")
            return Rule(name, optimizer.eps, optimizer.beta1, optimizer.beta2, decay=optimizer.weight_decay)
        case LARS():
            return Rule("lars", beta1=optimizer.momentum, decay=optimizer.weight_decay, eta=optimizer.eta)
    raise TypeError(f"optimizer must be one of halfwide.optim's, such as SGD(lr=0.1), or None; got {optimizer!r}")
