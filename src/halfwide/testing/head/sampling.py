"""Calls of `sample` to run, and their verdicts: each row's token must be the one that float64 and a sort would draw.

The operands are small multiples of powers of two, so every logit is exact in FP32, and equal ones tie on every route.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide.head.problem import DEFAULT_SCRATCH, GROUP, PADDING
from halfwide.head.reference_selection import philox
from halfwide.head.settings import GROUP_COUNTER
from halfwide.testing.estimates import ULP, Estimate
from halfwide.testing.head.operands import name_of
from halfwide.testing.judging import Verdict, combined, compared

SEED, POSITION = 0x1234_5678_9ABC_DEF0, 2**32 + 7
_EDGE = 2.0**-17  # FP32's sums may move the edge of top-p by this share of the mass

# temperature, top_k, top_p and min_p, which the rows of a "mixed" case take in turn.
_MIXED = (
    (1.0, 2**30, 1.0, 0.0),
    (0.7, 2**30, 0.95, 0.0),
    (0.0, 3, 0.5, 0.1),
    (1.3, 50, 1.0, 0.0),
    (0.9, 2**30, 1.0, 0.05),
    (1.0, 700, 0.8, 0.001),
    (2.0, 1, 1.0, 0.0),
    (1e-3, 2**30, 0.3, 0.0),
)


@dataclass(frozen=True)
class SampleCase:
    tokens: int
    vocabulary: int
    features: int
    dtype: torch.dtype = torch.bfloat16
    settings: Literal["mixed"] | tuple[float, int, float, float] = "mixed"  # numbers, as in a row of _MIXED
    logits: Literal["peaked", "flat", "tied"] = "peaked"
    banned: bool = False  # the bias is -inf here and there, and over the first 256 entries
    own_seeds: bool = False
    padding: int = 0
    scratch: int = DEFAULT_SCRATCH
    top_logprobs: int | None = None
    mode: Literal["raw", "tempered", "truncated"] = "tempered"

    def __str__(self) -> str:
        return name_of("sample", self)


CASES = (
    SampleCase(8, 1, 8, top_logprobs=2),
    SampleCase(19, 1100, 24, logits="tied", banned=True, padding=7, scratch=100_000, top_logprobs=30, mode="raw"),
    SampleCase(8, 777, 35, torch.float16, own_seeds=True, top_logprobs=5, mode="truncated"),
    SampleCase(2, 17000, 8, settings=(0.8, 2**30, 0.9, 0.0), logits="flat"),  # wide enough to set logits aside
)
GPU_CASES = (
    SampleCase(1, 151936, 256, settings=(0.8, 2**30, 0.95, 0.0), logits="flat"),
    SampleCase(256, 151936, 256, own_seeds=True, top_logprobs=1, mode="raw"),
    SampleCase(100, 151936, 64, logits="flat", top_logprobs=1024, mode="raw"),
    SampleCase(70, 262208, 64, torch.float16, logits="flat", banned=True, scratch=2**25, top_logprobs=0),
    SampleCase(200, 50257, 35, logits="tied", padding=47, top_logprobs=20, mode="truncated"),
)


class Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor
    keywords: dict[str, Any]


def make(case: SampleCase, device: torch.device | str, seed: int = 0) -> Operands:
    generator, rows = torch.Generator(device).manual_seed(seed), case.vocabulary + case.padding

    def on_grid(shape: tuple[int, ...], deviation: float, step: float) -> Tensor:
        return (torch.randn(shape, generator=generator, device=device) * deviation / step).round().clamp(
            -255, 255
        ) * step

    deviation = {"peaked": 4.0, "flat": 0.25, "tied": 1.0}[case.logits] / math.sqrt(case.features)
    hidden = on_grid((case.tokens, case.features), 1.0, 1.0)
    weight = on_grid((rows, case.features), deviation, 0.25 if case.logits == "tied" else 2.0**-6)
    steps = 1 if case.logits == "tied" else 2**10
    bias = torch.randint(steps, (rows,), generator=generator, device=device) * 2.0**-16
    entry = torch.arange(rows, device=device)
    bias[((entry < 256) | (entry % 5 == 2)) & case.banned] = -math.inf
    weight[case.vocabulary :] = torch.nan
    settings: Any = case.settings
    if case.settings == "mixed":
        columns = zip(*[_MIXED[row % len(_MIXED)] for row in range(case.tokens)], strict=True)
        settings = [torch.tensor(column, device=device) for column in columns]
    row = torch.arange(case.tokens, device=device)
    keywords = dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=True))
    keywords |= {"seed": -SEED + row // 2, "position": row} if case.own_seeds else {"seed": SEED, "position": POSITION}
    keywords |= {"vocab_size": case.vocabulary, "max_scratch": case.scratch}
    if case.top_logprobs is not None:
        keywords |= {"top_logprobs": case.top_logprobs, "logprobs_mode": case.mode}
    return Operands(hidden.to(case.dtype), weight.to(case.dtype), bias, keywords)


def truncate(log_p: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The probabilities that the filters keep, and zero for the rest. The settings are [rows, 1]."""
    p = log_p.exp()
    p = torch.where(p >= min_p * p.amax(1, keepdim=True), p, 0)
    in_order = p.sort(1, descending=True).values
    kth = in_order.gather(1, top_k.clamp(max=p.shape[1]) - 1)
    p, in_order = torch.where(p >= kth, p, 0), torch.where(in_order >= kth, in_order, 0)
    sums = in_order.cumsum(1)
    last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=p.shape[1] - 1)
    return torch.where((p >= in_order.gather(1, last)) | (top_p >= 1), p, 0)


def _draw(p: Tensor, seed: Tensor, position: Tensor, stream: Tensor) -> Tensor:
    """[rows, 1], by the two races that the manual describes."""

    def race(weights: Tensor, numbers: Tensor) -> Tensor:
        uniform = (philox(seed, numbers, stream, position % 2**32, position >> 32).double() + 0.5) / 2**32
        return (weights / -torch.log1p(-uniform)).argmax(1, keepdim=True)

    p = F.pad(p, (0, -p.shape[1] % GROUP))
    masses = p.unflatten(1, (-1, GROUP)).sum(2)
    group = race(masses, GROUP_COUNTER + torch.arange(masses.shape[1], device=p.device))
    ids = group * GROUP + torch.arange(GROUP, device=p.device)
    return ids.gather(1, race(p.gather(1, ids), ids))


def _rounding(logprobs: Tensor, classes: int) -> Tensor:
    return (8 + math.sqrt(classes) / 4 + 4 * logprobs.abs() + 4 * math.log(classes)) * ULP


def _wrong_ranking(found: hw.RankedSample, logits: Tensor) -> str | None:
    token, k = found.token[:, None], found.ids.shape[1] - 1
    in_order, ids = F.pad(logits, (0, k), value=-math.inf).sort(dim=1, descending=True, stable=True)
    if not torch.equal(found.ids, torch.cat([token, ids.masked_fill(in_order.isneginf(), PADDING)[:, :k]], 1)):
        return "ids are not the token and then the likeliest classes"
    return None if torch.equal(found.rank, (logits >= logits.gather(1, token)).sum(1)) else "a rank is wrong"


def _listed(found: hw.RankedSample, log_p: Tensor, least: Tensor, most: Tensor) -> tuple[Tensor, Estimate]:
    """The listed log-probs, and what they are due to be over the classes of `least` or `most`. -inf becomes 1."""
    ids = found.ids.clamp(min=0)
    low, high = (p.sum(1, keepdim=True).log() for p in (least, most))
    exact, is_out = log_p.gather(1, ids), found.logprobs.isneginf()
    may_be_out, may_be_in = (least.gather(1, ids) == 0) | (found.ids == PADDING), found.ids != PADDING
    may_be_in &= (most.gather(1, ids) > 0) | (exact.exp() == 0)  # in float64 too, a cold row's classes underflow
    is_due_out = torch.where(is_out, may_be_out, ~may_be_in)
    error = _rounding(exact, log_p.shape[1]) + (high - low) / 2
    due = Estimate((exact - (low + high) / 2).masked_fill(is_due_out, 1), error.masked_fill(is_due_out, 0))
    return found.logprobs.masked_fill(is_out, 1), due


def judge(found: hw.Sample | hw.RankedSample, operands: Operands, calls: list[hw.Call]) -> Verdict:
    hidden, weight, bias, keywords = operands
    classes, row = keywords["vocab_size"], torch.arange(len(hidden), device=hidden.device)[:, None]

    def column(name: str, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(keywords[name], dtype=dtype, device=hidden.device).expand(len(hidden))[:, None]

    temperature, top_p, min_p = (column(name, torch.float32).double() for name in ("temperature", "top_p", "min_p"))
    top_k, seed, position = (column(name, torch.int64) for name in ("top_k", "seed", "position"))
    stream = (row + 1) * (not isinstance(keywords["seed"], Tensor))
    logits, is_greedy = hidden.double() @ weight[:classes].double().t() + bias[:classes], temperature == 0
    log_p = (logits / torch.where(is_greedy, 1, temperature)).log_softmax(1)
    least, most = (truncate(log_p, top_k, top_p + (top_p < 1) * shift, min_p) for shift in (-_EDGE, _EDGE))
    due = [
        torch.where(is_greedy, logits.argmax(1, keepdim=True), _draw(p, seed, position, stream)) for p in (least, most)
    ]
    token = found.token[:, None]
    if (is_wrong := (token != due[0]) & (token != due[1])).any():
        first = int(is_wrong.nonzero()[0, 0])
        return Verdict(
            calls, math.inf, f"row {first} drew {int(token[first])}, where float64 draws {int(due[0][first])}"
        )

    logprob = log_p.gather(1, token)
    error = _rounding(logprob, classes)
    low, high = (torch.where(is_greedy, logprob, p.sum(1, keepdim=True).log()) for p in (least, most))
    truncated = Estimate(logprob - (low + high) / 2, error + (high - low) / 2)
    findings = [
        compared("logprob", found.logprob[:, None], Estimate(logprob, error)),
        compared("truncated_logprob", found.truncated_logprob[:, None], truncated),
    ]
    if isinstance(found, hw.RankedSample):
        if fault := _wrong_ranking(found, logits):
            return Verdict(calls, math.inf, fault)
        log_p = logits.log_softmax(1) if keywords["logprobs_mode"] == "raw" else log_p
        is_whole = is_greedy | (keywords["logprobs_mode"] != "truncated")
        kept = (torch.where(is_whole, log_p.exp(), p) for p in (least, most))
        findings.append(compared("logprobs", *_listed(found, log_p, *kept)))
    return Verdict(calls, *combined(findings))


def verify(case: SampleCase, device: torch.device | str, seed: int = 0) -> Verdict:
    operands = make(case, device, seed)
    with hw.trace() as calls:
        found = hw.sample(operands.hidden, operands.weight, operands.bias, **operands.keywords)
    return judge(found, operands, calls)
