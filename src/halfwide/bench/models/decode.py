"""One step of decoding, up to the FP32 logits that a sampler takes."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfwide.bench import meters
from halfwide.bench.gemm import peers
from halfwide.bench.models import qwen, rows
from halfwide.bench.progress import skip
from halfwide.bench.reports import OURS, Row
from halfwide.bench.variants import captured
from halfwide.integrations.transformers import use_fp32_head
from halfwide.testing import judging

COPY = "FP32 copy"

_BATCHES = 1, 32
_BOUNDS = {"logits": 1e-4}  # relative, in L2. Rounding to BF16 gives 1.7e-3.

Step = Callable[[], tuple[Tensor, Tensor]]  # gives the head's input and its logits


class FullCache:
    """A static cache whose last place each step writes, so that every step is the same and needs no mask.

    With a mask, as under its StaticCache, transformers may copy all keys for each query head, which no server does.
    """

    def __init__(self, model: Any, batch: int, length: int) -> None:
        config = model.config
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, length, config.head_dim
        self.tensor = torch.randn(shape, dtype=model.dtype, device=model.device)
        self.layers = [layer.unbind() for layer in self.tensor]

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def _apply_head(peer: peers.Peer, weight: Tensor, hidden: Tensor) -> Tensor:
    return peer(hidden[:, 0], weight)[:, None]


def _models(stock: Any) -> Row:
    heads = peers.available(stock.device, stock.dtype)
    heads[COPY] = heads[peers.CAST]
    models = {OURS: use_fp32_head(qwen.twin(stock))} | {name: qwen.twin(stock) for name in heads}
    models[COPY].lm_head.weight = torch.nn.Parameter(stock.lm_head.weight.detach().float())
    for name, peer in heads.items():
        models[name].lm_head.forward = functools.partial(_apply_head, peer, models[name].lm_head.weight)
    return models


def stepper(model: Any, tokens: Tensor, cache: FullCache) -> Step:
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version
    inputs = {"position_ids": torch.full_like(tokens, cache.tensor.shape[-2] - 1), cache_name: cache}

    @torch.no_grad()
    def step() -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        with model.lm_head.register_forward_pre_hook(lambda head, given: seen.extend(given)):
            found = model(tokens, {"full_attention": None}, **inputs)
        return seen[0][:, 0], found.logits[:, 0].float()

    return step


def _variant(step: Step, weight: Tensor, held_bytes: int) -> rows.Variant:
    def check() -> rows.Errors:
        hidden, logits = step()
        return {"logits": judging.relative_error(logits, judging.exact_matmul(hidden, weight.detach().t()))}

    return rows.Variant(step, check, held_bytes)


def _in_graph(step: Step, weight: Tensor, held_bytes: int) -> rows.Variant:
    """A graph keeps what its step allocates, so that counts as held."""
    held_bytes += meters.peak_bytes(step, weight.device) or 0
    return _variant(captured(step, weight.device), weight, held_bytes)


def measure(device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    stock = qwen.build(qwen.QWEN3_8B, shrunk, device).eval()
    models = _models(stock)
    weight = stock.lm_head.weight
    length = 16 if shrunk else 1024
    description = f"{qwen.describe('Qwen3-8B', stock, shrunk)}, on a static cache of {length} tokens a sequence."
    for batch in _BATCHES:
        tokens = qwen.random_tokens(stock, batch, 1)
        cache = FullCache(stock, batch, length)
        steps = {name: stepper(model, tokens, cache) for name, model in models.items()}
        held = {name: rows.bytes_of(model, [cache.tensor]) for name, model in models.items()}
        variants = {name: _variant(step, weight, held[name]) for name, step in steps.items()}
        eager = rows.benchmark(variants, device)
        yield rows.make(f"Decode, batch {batch}, eager", description, eager, _BOUNDS)
        if device.type != "cuda":
            continue
        workload = f"Decode, batch {batch}, CUDA graph"
        try:
            variants = {name: _in_graph(step, weight, held[name]) for name, step in steps.items()}
        except RuntimeError as error:
            skip(workload, f"the capture failed: {error}", skipped)
            continue
        # A trace sees no replay. The routes are those of the eager step, whose plans the capture used.
        replayed = rows.benchmark(variants, device, repeats=4)
        with_routes = {name: own | {"routes": eager[name]["routes"]} for name, own in replayed.items()}
        yield rows.make(workload, description, with_routes, _BOUNDS)
