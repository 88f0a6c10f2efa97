"""`halfwide bench prompt`: how fast a converted model reads a prompt, with `widen` and without. It fits in 8 GB."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench.models import qwen, rows
from halfwide.bench.progress import Track, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row
from halfwide.testing import judging

ON, OFF = f"{OURS}, widen on", f"{OURS}, widen off"
STOCK = "unconverted"

_OPTIONS: dict[str, dict[str, Any]] = {OURS: {}, ON: {"route": "mm=widen"}, OFF: {"avoid": "mm=widen"}, STOCK: {}}
_TYPES = {"Prompt, BF16": torch.bfloat16, "Prompt, FP16": torch.float16}
_CHECKED_TOKENS = 8


@torch.no_grad()
def _read(model: Any, tokens: Tensor, options: dict[str, Any]) -> None:
    with hw.options(**options):
        model(tokens, logits_to_keep=1)


def _check(model: Any, tokens: Tensor, options: dict[str, Any]) -> rows.Errors:
    """The worst of the linear layers, each against float64 from its own input."""
    errors = []

    def judge(layer: Any, inputs: tuple[Tensor], out: Tensor) -> None:
        x, found = (tensor.flatten(0, 1) for tensor in (*inputs, out))
        some = judging.spread(len(x), _CHECKED_TOKENS)
        errors.append(judging.relative_error(found[some], judging.exact_matmul(x[some], layer.weight.t())))

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(judge))
        _read(model, tokens, options)
    return {"worst layer": judging.worst(errors)}


def _measure(workload: str, device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    stock = qwen.build(qwen.QWEN3_1_7B, shrunk, device, _TYPES[workload]).eval()
    converted = hw.nn.convert(qwen.twin(stock))
    prompts, length = 4, 32 if shrunk else 1024
    tokens = qwen.random_tokens(stock, prompts, length)
    held = rows.bytes_of(stock)
    given = {name: (stock if name == STOCK else converted, tokens, options) for name, options in _OPTIONS.items()}
    found = rows.benchmark({name: rows.variant_of(_read, _check, own, held) for name, own in given.items()}, device)
    for variant in found.values():
        variant["tokens_per_second"] = tokens.numel() / variant["microseconds"] * 1e6
    description = f"{qwen.describe('Qwen3-1.7B', stock, shrunk)}, on {prompts} prompts of {length} tokens."
    # One rounding gives a fifth of eps. The vendor may round partial sums too.
    row = rows.make(workload, description, found, {"worst layer": torch.finfo(stock.dtype).eps})
    yield row | {"widen_is_default": "widen" in found[OURS]["routes"].get("mm", ())}


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "prompt" section. Workloads that can't run here are added to `skipped`."""
    return rows.section({name: functools.partial(_measure, name) for name in _TYPES}, device, small, skipped, track)
