"""The `torch` route's steps that go token by token: checking, packing, and what follows from the sums."""

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.head import statistics
from halfwide.head.problem import Packing, Request, TokenSteps

TEMPERATURE_RULE = "temperature must be positive and finite"


def target_rule(request: Request) -> str:
    return f"targets must be in [0, {request.vocabulary}) or be ignore_index={request.ignore_index}"


def _require(sound: Tensor, values: Tensor, rule: str) -> None:
    """Reading a GPU's answer would wait for it. There a breach is a device-side assertion, as in torch's own loss."""
    if not sound.is_cpu:
        _compat.assert_async(sound.all(), rule)
    elif not sound.all():
        token = int(sound.int().argmin())
        raise ValueError(f"{rule}, got {values[token].item()} for token {token}")


def check(targets: Tensor, temperatures: Tensor, request: Request) -> None:
    ignored = targets == request.ignore_index
    _require(ignored | (targets.clamp(0, request.vocabulary - 1) == targets), targets, target_rule(request))
    _require(ignored | (temperatures.log().abs() < torch.inf), temperatures, TEMPERATURE_RULE)


def _pack(targets: Tensor, temperatures: Tensor, request: Request, checks: bool) -> Packing:
    if checks:
        check(targets, temperatures, request)
    ignored, order = (targets == request.ignore_index).to(torch.uint8).sort(stable=True)
    live = (ignored == 0).sum(0, True, dtype=torch.int32)
    return Packing(order, targets[order].int(), statistics.rates_of(temperatures)[order], live)


def _gather(matrix: Tensor, order: Tensor, live: Tensor, gains: Tensor | None, out: Tensor) -> None:
    dead = torch.arange(len(order), device=live.device) >= live
    torch.index_select(matrix, 0, order, out=out).masked_fill_(dead[:, None], 0)
    if gains is not None:
        out.mul_(gains[:, None])


def _scatter(total: Tensor, order: Tensor, gains: Tensor | None, out: Tensor, room: Tensor) -> None:
    total = total if gains is None else total.mul_(gains[:, None])
    out.index_copy_(0, order, total if out.dtype == total.dtype else room.copy_(total))


def _outputs(sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
    counted = targets != request.ignore_index
    return statistics.outputs(sums, temperatures, counted, request.vocabulary, request.asked)


def _slopes(sums: Tensor, temperatures: Tensor, upstream: list[Tensor], packing: Packing, request: Request) -> Tensor:
    by_name = dict(zip(("logprob", "logsumexp", *request.asked), upstream, strict=True))
    slopes = statistics.slopes(sums, temperatures, request.vocabulary, request.scale, by_name)
    _gather(slopes, packing.order, packing.live, None, packed := torch.empty_like(slopes))
    return packed


STEPS = TokenSteps(_pack, _gather, _scatter, _outputs, _slopes)
