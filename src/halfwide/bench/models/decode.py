"""One step of decoding, up to the FP32 logits that a sampler takes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfwide.bench import meters
from halfwide.bench.gemm import peers
from halfwide.bench.models import qwen, rows
from halfwide.cli import output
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


def _models(stock: Any) -> dict[str, Any]:
    heads = peers.available(stock.device, stock.dtype)
    heads[COPY] = heads[peers.CAST]
    models = {rows.OURS: use_fp32_head(qwen.twin(stock))} | {name: qwen.twin(stock) for name in heads}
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


def _errors(step: Step, weight: Tensor) -> rows.Errors:
    hidden, logits = step()
    return {"logits": judging.relative_error(logits, judging.product(hidden, weight.detach().t()))}


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A wait inside a capture spoils it and torch's state with it. Here it only raises."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _captured(step: Step, device: torch.device) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        with _refusing_to_wait():
            step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()

    def replay() -> tuple[Tensor, Tensor]:
        graph.replay()
        return results

    return replay


def _in_graphs(steps: dict[str, Step], ways: dict[str, rows.Way], weight: Tensor) -> dict[str, rows.Way]:
    """A graph keeps what its step allocates, so that counts as held."""
    captured = {}
    for name, step in steps.items():
        held = ways[name].held_bytes + (meters.peak_bytes(step, weight.device) or 0)
        replay = _captured(step, weight.device)
        captured[name] = rows.Way(replay, functools.partial(_errors, replay, weight), held)
    return captured


def measure(device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[rows.Row]:
    stock = qwen.build(qwen.QWEN3_8B, shrunk, device).eval()
    models, weight, length = _models(stock), stock.lm_head.weight, 16 if shrunk else 1024
    description = f"{qwen.describe('Qwen3-8B', stock, shrunk)}, on a static cache of {length} tokens a sequence."
    for batch in _BATCHES:
        tokens, cache = qwen.random_tokens(stock, batch, 1), FullCache(stock, batch, length)
        steps = {name: stepper(model, tokens, cache) for name, model in models.items()}
        ways = {
            name: rows.Way(step, functools.partial(_errors, step, weight), rows.bytes_of(models[name], [cache.tensor]))
            for name, step in steps.items()
        }
        eager = rows.race(ways, device)
        yield rows.make(f"Decode, batch {batch}, eager", description, eager, _BOUNDS)
        if device.type != "cuda":
            continue
        workload = f"Decode, batch {batch}, CUDA graph"
        try:
            ways = _in_graphs(steps, ways, weight)
        except RuntimeError as error:
            skipped.append(workload)
            output.messages.print(f"Skipped {workload}: the capture failed: {error}")
            continue
        # A trace sees no replay. The routes are those of the eager step, whose plans the capture used.
        replayed = {name: way | {"routes": eager[name]["routes"]} for name, way in rows.race(ways, device, 4).items()}
        yield rows.make(workload, description, replayed, _BOUNDS)
