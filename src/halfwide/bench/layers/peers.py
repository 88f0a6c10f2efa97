"""Other libraries' expert layers, from the router's choices on. Each takes a `Layer` and returns its output."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from halfwide.bench import variants
from halfwide.bench.grouped import rehearsal
from halfwide.bench.layers.workloads import Layer
from halfwide.bench.progress import log

SONIC = "SonicMoE"
STOCK = "transformers"
COMPILED = "compiled transformers"

Forward = Callable[[Layer], Tensor]


def find_sonic(device: torch.device) -> ModuleType | None:
    return variants.find_package("sonicmoe", SONIC) if device.type == "cuda" else None


def sonic(layer: Layer) -> Tensor:
    """The stages of SonicMoE's top-k layer that follow its router, as release 0.1.2.post1 names them.

    Its public entry for given choices lets each token have any number of experts, and so does more work than this.
    """
    stages = importlib.import_module("sonicmoe.functional")
    tokens, top_k = layer.ids.shape
    experts = len(layer.down)
    rows = tokens * top_k

    def indices(count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=layer.x.device)

    counts = indices(experts)
    offsets = indices(experts + 1)
    token_of_row, choice_of_row, row_of_choice = (indices(rows) for _ in range(3))
    maps = token_of_row, choice_of_row, row_of_choice
    stages.TC_topk_router_metadata_triton(layer.ids.int(), experts, counts, offsets, *maps)

    # Autograd functions take no keywords, so the flags are named here.
    bias = token_offsets = None
    varies_k = is_inference = False
    gate_comes_first = True
    shared = top_k, *maps, token_offsets, varies_k, stages.ActivationType.SWIGLU
    gate_up, down = (weight.permute(1, 2, 0) for weight in (layer.gate_up, layer.down))
    activated, pre = stages._UpProjection.apply(
        layer.x, gate_up, bias, offsets, rows, *shared, is_inference, gate_comes_first
    )
    out: Tensor = stages._DownProjection.apply(
        activated, pre, down, bias, layer.weights.float(), offsets, tokens, *shared
    )
    return out


def stock(layer: Layer, compiled: bool = False) -> Forward:
    """The experts of transformers' Qwen3-MoE on their `grouped_mm` implementation, sharing this layer's weights."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    experts, hidden, inner = layer.down.shape
    config = Qwen3MoeConfig(num_experts=experts, hidden_size=hidden, moe_intermediate_size=inner)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module: Any = Qwen3MoeExperts(config)
    module.gate_up_proj = layer.gate_up
    module.down_proj = layer.down
    call: Callable[..., Tensor] = torch.compile(module, dynamic=False) if compiled else module
    return lambda given: call(given.x, given.ids, given.weights)


def makers(layer: Layer) -> dict[str, Callable[[], Forward]]:
    """For each peer that is installed, a function that builds it. That may fail, and so may the peer's first call."""
    device = layer.x.device
    found: dict[str, Callable[[], Forward]] = {SONIC: lambda: sonic} if find_sonic(device) else {}
    if rehearsal.is_fatal(device):
        log.warning("No %s here: its layer calls torch._grouped_mm", STOCK)
    elif variants.find_package("transformers", STOCK):
        found[STOCK] = lambda: stock(layer)
        if device.type == "cuda":
            found[COMPILED] = lambda: stock(layer, compiled=True)
    return found
