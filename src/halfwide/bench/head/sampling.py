"""`halfwide bench sampling`: what `sample` adds to the bare logits, and what many ids add to one log-prob."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.head import measure
from halfwide.bench.head.measure import WORKLOADS, Shape
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import Limits, Report, Row, route_and_config
from halfwide.bench.variants import captured
from halfwide.testing import judging
from halfwide.testing.head.sampling import truncate

HEADS = {"Qwen3-8B": (151936, 4096), "Gemma 3 4B": (262208, 2560)}
TOKENS = 1, 16, 64, 128, 256
# The logits' deviation. Of 152,000 classes, top-p 0.95 keeps a few dozen at 7, and nine in ten at 0.5.
SPREADS = {"peaked": 7.0, "flat": 0.5}
FILTERS: dict[str, dict[str, Any]] = {"plain": {}, "top-k 50": {"top_k": 50}, "top-p 0.95": {"top_p": 0.95}}

BY_TORCH = {"torch, plain": 1.0, "torch, top-p 0.95": 0.95}  # each with its top_p

_IDS = 64
_CHECKED_TOKENS = 64
_BOUND = 1e-3  # on the largest error of a log-prob. Those of logits with a deviation of 7 are about 1e-4.
_ROUNDING = _BOUND / 10  # by which FP32 may move a share of the mass, or a logit


def _operands(shape: Shape, spread: float, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    hidden, weight, targets = (tensor.detach() for tensor in measure.make_batch(*shape, device))
    return hidden * (spread / 3), weight, targets


def _sample_error(found: hw.Sample, log_p: Tensor, top_k: int = 2**30, top_p: float = 1.0) -> float:
    """A class on the edge of top-p may fall on either side, so the truncated log-prob may lie between two.

    A class whose FP32 logit ties with the last kept one's is kept too, though in float64 the two differ.
    """

    def log_kept_mass(share: float, tie: float) -> Tensor:
        settings = [torch.full((len(log_p), 1), value, device=log_p.device) for value in (top_k, share, 0.0)]
        last = log_p.masked_fill(truncate(log_p, *settings) == 0, torch.inf).amin(1, keepdim=True)
        return log_p.masked_fill(log_p < last - tie, -torch.inf).logsumexp(1)

    exact = log_p.gather(1, found.token[:, None])[:, 0]
    shift = _ROUNDING * (top_p < 1)
    least = log_kept_mass(top_p - shift, tie=0)
    most = log_kept_mass(top_p + shift, tie=_ROUNDING)
    log_mass = exact - found.truncated_logprob
    errors = found.logprob - exact, log_mass - log_mass.clamp(least, most)
    return judging.worst(float(error.abs().max()) for error in errors)


def _sample_by_torch(hidden: Tensor, weight: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """A token and its log-prob from the same logits, as engines draw them: a sort for top-p, and then a race."""
    log_p = hw.logits(hidden, weight).log_softmax(1)
    p, ids = log_p.exp(), None
    if top_p < 1:
        p, ids = p.sort(1, descending=True)
        p.masked_fill_(p.cumsum(1) - p >= top_p, 0)
    place = p.div_(torch.empty_like(p).exponential_()).argmax(1, keepdim=True)
    token = place if ids is None else ids.gather(1, place)
    return token, log_p.gather(1, token)


def _row(name: str, shape: Shape, call: hw.Call, errors: list[float], times: dict[str, float]) -> Row:
    """The first of the times is the one that the others are compared with."""
    error = judging.worst(errors)
    described = {"workload": name, "shape": list(shape), **route_and_config(call)}
    return described | {"error": error, "right": error < _BOUND, "microseconds": times}


def _measure_sample(name: str, shape: Shape, spread: float, device: torch.device) -> Row:
    hidden, weight, _ = _operands(shape, spread, device)
    ways: dict[str, Callable[[], Any]] = {"logits": functools.partial(hw.logits, hidden, weight)}
    ways |= {way: functools.partial(hw.sample, hidden, weight, seed=0, **own) for way, own in FILTERS.items()}
    ways |= {way: functools.partial(_sample_by_torch, hidden, weight, top_p) for way, top_p in BY_TORCH.items()}
    with hw.trace() as calls:
        ways["plain"]()
    if device.type == "cuda":
        ways = {way: captured(call, device) for way, call in ways.items()}
    log_p = judging.exact_matmul(hidden, weight.t()).log_softmax(1)
    errors = [_sample_error(ways[way](), log_p, **own) for way, own in FILTERS.items()]
    return _row(name, shape, calls[0], errors, timing.device_microseconds(ways, device))


def _measure_listed(name: str, shape: Shape, device: torch.device) -> Row:
    hidden, weight, targets = _operands(shape, 3.0, device)
    ids, some = (
        torch.randint(len(weight), (len(hidden), _IDS), device=device),
        judging.spread(len(hidden), _CHECKED_TOKENS),
    )
    ways: dict[str, timing.Run] = {
        "logprobs": functools.partial(hw.logprobs, hidden, weight, targets),
        "logprobs_at": functools.partial(hw.logprobs_at, hidden, weight, ids),
        "top_logprobs": functools.partial(hw.top_logprobs, hidden, weight, _IDS),
    }
    with hw.trace() as calls:
        at_ids, (top, top_ids) = hw.logprobs_at(hidden, weight, ids), hw.top_logprobs(hidden, weight, _IDS)
    log_p = judging.exact_matmul(hidden[some], weight.t()).log_softmax(1)
    pairs = (at_ids, log_p.gather(1, ids[some])), (top, log_p.gather(1, top_ids[some])), (top, log_p.topk(_IDS).values)
    errors = [float((found[some] - exact).abs().max()) for found, exact in pairs]
    return _row(name, shape, calls[0], errors, timing.sustained_microseconds(ways, device))


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "sampling" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    sized: Callable[[Shape], Shape] = measure.shrunk if small or device.type != "cuda" else lambda shape: shape
    work: dict[str, Callable[..., Row]] = {}
    for (name, head), (kind, spread), tokens in itertools.product(HEADS.items(), SPREADS.items(), TOKENS):
        work[f"{name}, {kind}, batch {tokens}"] = functools.partial(
            _measure_sample, shape=sized((tokens, *head)), spread=spread
        )
    for name, shape in WORKLOADS.items():
        work[f"{name}, {_IDS} ids"] = functools.partial(_measure_listed, shape=sized(shape))
    rows: list[Row] = []
    for name, measure_one in track(work.items(), "Sampling"):
        with unless_out_of_memory(name, skipped):
            rows.append(measured(measure_one(name, device=device)))
    return {"rows": rows}
