"""The expert layers that are simulated on each target.

A layer compiles up to a dozen kernels, so the tiles and the features are dealt out among the targets.
Most have frozen experts: a weight gradient is a grouped GEMM, which `expert_cases` covers.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest import mock

import torch
from triton.runtime import driver

import halfwide as hw
from halfwide import hardware
from halfwide.grouped.configs import ROWS_FOR_LARGE_TILES
from halfwide.moe.arguments import members_of
from halfwide.moe.launch import rows
from halfwide.moe.steps import WGRADS
from halfwide.testing.moe import verdicts
from halfwide.testing.moe.cases import ODD
from halfwide.testing.moe.operands import INPUTS, WEIGHTS, LayerCase, forward, make
from halfwide.tiling.configs import Config, large_tiles, tiles_for
from tests.amd.targets import TARGETS, preferring, simulate
from tools.main_loops import spills_in_main_loop

_FP16, _BF16, _FP32 = torch.float16, torch.bfloat16, torch.float32

_SORTED = {"sizes": ()}  # a call of `grouped_mlp`, whose sizes follow the tile
_GPT_OSS = {"activation": "clamped_swiglu", "interleaved": True, "transposed": True, "bias": _BF16, "weights": _BF16}
_MEGATRON = {**_SORTED, "given": "list", "storage": "reversed", "main_grad": True, "frozen": ("down",)}
_EVERY_KERNEL = {"bias": _FP32, "main_grad": True, "frozen": ("gate_up",)}

# By a tile's place among its target's, from the smallest. Every target has its smallest and its largest, and those
# between are dealt out. Each wave size gets every activation.
FEATURES = {
    "gfx90a": {
        0: {**_EVERY_KERNEL, "activation": "geglu"},
        1: {**_MEGATRON, "activation": "gelu_tanh", "dtype": _FP16},
        3: {"activation": "relu2", "transposed": True},
    },
    "gfx942": {
        0: {**_EVERY_KERNEL, **_GPT_OSS, "frozen": ("down",)},
        2: {**_SORTED, "activation": "gelu", "weights": None},
        4: {},
    },
    "gfx950": {
        0: {**_EVERY_KERNEL, "activation": "geglu_tanh", "dtype": _FP16},
        4: _GPT_OSS,
    },
    "gfx1030": {
        0: {**_EVERY_KERNEL, "activation": "gelu", "given": "int32"},
        1: {**_SORTED, "activation": "relu2", "dtype": _FP16, "weights": _FP16},
        2: {"activation": "geglu_tanh", "dtype": _FP16},
    },
    "gfx1100": {
        0: {**_EVERY_KERNEL, "activation": "geglu", "interleaved": True},
        1: {**_MEGATRON, "activation": "gelu_tanh", "dtype": _FP16, "transposed": True},
        2: {"infected": (3,)},
    },
    "gfx1201": {
        0: {**_EVERY_KERNEL, "storage": "separate"},
        2: _GPT_OSS,
    },
}

# All but `count_slots`, which has a check of its own.
_KERNELS = {"place_slots", "moe_matmul", "sum_slots", "router_gradient", "bias_gradient", "spread_tokens"}

# N and K are constants of `moe_matmul`. With these, its main loop has one trip, or none, or is all tail.
_narrow = functools.partial(LayerCase, tokens=9, sizes=(3, 0, 4), frozen=WEIGHTS)
NARROW = {
    "gfx90a": _narrow(hidden=1, inner=1),
    "gfx942": _narrow(hidden=24, inner=0, bias=_FP32),
    "gfx950": _narrow(hidden=ODD[0], inner=ODD[1]),
    "gfx1030": _narrow(hidden=24, inner=0),
    "gfx1100": _narrow(hidden=0, inner=16, width=8),
    "gfx1201": _narrow(hidden=ODD[0], inner=ODD[1], interleaved=True),
}


def _case_for(tile: Config, rows_per_expert: int, hidden: int, inner: int, features: dict) -> LayerCase:
    """Two experts. Plans round the tokens up to a power of two, so just over half as many choose the same tile."""
    routed = LayerCase(rows_per_expert // 2 + 1, hidden, inner, experts=2, routing="faulty", frozen=WEIGHTS)
    case = replace(routed, **features)
    if case.sizes is None:
        return case
    return replace(case, tokens=max(rows_per_expert + 1, tile.block_m + 9), sizes=(tile.block_m + 3, 5))


def _looping(tile: Config) -> int:
    """A K that fills the pipeline."""
    return (tile.num_stages + 1) * tile.block_k


def tile_cases(target: str) -> Iterator[tuple[LayerCase, Config]]:
    """Layers whose four steps all get one tile, and leave a block part empty."""
    card = hardware.from_target(target)
    shapes = []
    for most, tile in tiles_for(card):
        inner = 40 if shapes else tile.block_n + 8  # the smallest tile is the quickest, so each step has two across
        shapes.append((tile, min(most, 128), _looping(tile) + 8, inner))
    for tile in large_tiles(card):  # gfx942's widest takes no tail of K in the backward pass
        shapes.append((tile, ROWS_FOR_LARGE_TILES, _looping(tile), 32))
    for place, features in FEATURES[target].items():
        tile, *sizes = shapes[place]
        yield _case_for(tile, *sizes, features), tile


def _check(case: LayerCase, target: str, tile: Config | None = None) -> None:
    """A list's members reach a kernel as bare addresses, so the simulator must be told of them."""
    outer, operands = driver.active, make(case, "cpu")
    matrices = map(members_of, (operands.gate_up, operands.down, *operands.main_grads.values()))
    is_large = tile in large_tiles(hardware.from_target(target))
    preference = preferring(tile) if is_large else contextlib.nullcontext()
    with simulate(target, list(itertools.chain(*matrices))) as gpu, preference:
        verdict = verdicts.judge(case, operands)
    outer.launches += gpu.launches
    assert verdict.fault is None, verdict.fault
    assert [(call.op, call.route) for call in verdict.calls] == [("moe", "triton")] * 2
    if tile:
        tiles = [step.tile for call in verdict.calls for step in call.config.steps if step.name not in WGRADS]
        assert tiles == [tile] * 4
        assert not any(spills_in_main_loop(launch.assembly) for launch in gpu.launches if launch.name == "moe_matmul")
    if case.main_grad and case.sizes is None:
        assert {launch.name for launch in gpu.launches} >= _KERNELS


def _check_routing(experts: int) -> None:
    """Three spans of two chunks, the last of which is past the end."""
    case = LayerCase(700, 8, 8, experts=experts, top_k=3, routing="faulty", frozen=INPUTS)
    operands = make(case, "cpu")
    problem = replace(hw.explain(forward, case, operands).problem, device=operands.x.device)
    with mock.patch.object(rows, "_MAX_SPANS", 3):
        routing = rows.bind_routing(problem)(operands.choices, operands.weights)
    assert [launch.grid[0] for launch in driver.active.launches[-2:]] == [3, 3]
    owners = operands.owners.flatten()
    groups = owners.where(owners >= 0, experts)
    counts = groups.bincount(minlength=experts + 1)[:experts]
    order = groups.argsort(stable=True)
    sizes, starts, slot_of, row_of, weights = routing.split([experts] * 2 + [len(owners)] * 3)
    assert sizes.tolist() == counts.tolist()
    assert starts.tolist() == (counts.cumsum(0) - counts).tolist()
    assert slot_of.tolist() == order.tolist()
    assert row_of.tolist() == order.argsort().where(owners >= 0, -1).tolist()
    assert torch.equal(weights, operands.weights.flatten()[order].view(torch.int32))


def checks_for(target: str) -> dict[str, Callable[[], None]]:
    experts = (5, 130, 300)[TARGETS.index(target) % 3]
    checks = {f"layer routing {experts} experts": functools.partial(_check_routing, experts)}
    for case, tile in tile_cases(target):
        checks[f"layer {tile}: {case}"] = functools.partial(_check, case, target, tile)
    return checks | {f"layer {NARROW[target]}": functools.partial(_check, NARROW[target], target)}
