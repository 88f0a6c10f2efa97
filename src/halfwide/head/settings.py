"""The settings of `sample`: their ranges, and the tables in which a selector keeps them."""

from typing import Any, NamedTuple

from torch import Tensor

from halfwide.head import arguments
from halfwide.head.statistics import FP32_MAX

GREEDY_BELOW = 2.0**-120  # a lower temperature counts as 0, since its inverse would not fit in FP32
GROUP_COUNTER = 2**31  # added to a group's number, to keep its random bits apart from those of the classes

# What the log-probs that `top_logprobs` lists are of.
RAW = "raw"  # the logits, at a temperature of 1
TEMPERED = "tempered"  # the whole vocabulary, at the row's temperature
TRUNCATED = "truncated"  # the classes that the filters keep
LOGPROBS_MODES = RAW, TEMPERED, TRUNCATED
MAX_TOP_LOGPROBS = 1024  # the kernel sorts them by comparing all pairs

RULES = {
    "temperature": "temperature must be finite and not negative",
    "top_p": "top_p must be over 0 and at most 1",
    "min_p": "min_p must be between 0 and 1",
    "top_k": "top_k must be at least 1",
    "position": "position must not be negative",
}


class Settings(NamedTuple):
    """Each is a number, or a dense vector in FP32 or int64. A filter that is off has a value that keeps all."""

    temperature: Tensor | float
    top_p: Tensor | float
    min_p: Tensor | float
    top_k: Tensor | int
    seed: Tensor | int
    position: Tensor | int
    shares_seed: bool  # then a row's number enters its draw


class Reals(NamedTuple):
    """The columns of `Draws.reals`. The draw writes the last two, as if a greedy row had no filter."""

    temperature: Tensor  # 1 if the row is greedy
    top_p: Tensor
    min_p: Tensor
    greedy: Tensor  # 1 or 0
    floor: Tensor  # the filters keep the logits from here on
    log_kept: Tensor  # the log of those logits' part of sum_exp


class Draws(NamedTuple):
    """Settings, as tables with a row for each token."""

    reals: Tensor  # [tokens, Reals] in FP32
    integers: Tensor  # [tokens, 4] in int64: top_k, seed, position, and the row's stream of random numbers


def holds(name: str, value: Any) -> Any:
    """Whether a number, or each element of a tensor, keeps its rule."""
    if name == "temperature":
        return (value >= 0) & (value <= FP32_MAX)
    if name in ("top_p", "min_p"):
        return (value > 0 if name == "top_p" else value >= 0) & (value <= 1)
    return value >= (1 if name == "top_k" else 0)


def check_tensors(settings: Settings, exp2_scales: Tensor) -> None:
    for name, rule in RULES.items():
        if isinstance(values := getattr(settings, name), Tensor):
            arguments.require(holds(name, values), values, rule, exp2_scales)
