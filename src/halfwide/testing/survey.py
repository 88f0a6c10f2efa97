"""Asking the planner about ordinary calls of every op: the work of `halfwide doctor`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import halfwide as hw
from halfwide.dispatch.records import type_name
from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.gemm import cases as gemm_cases
from halfwide.testing.grouped import cases as expert_cases
from halfwide.testing.grouped import operands as expert_operands
from halfwide.testing.head import cases as logprob_cases
from halfwide.testing.head import operands as logprob_operands
from halfwide.testing.moe import cases as layer_cases
from halfwide.testing.moe import operands as layer_operands
from halfwide.testing.outcomes import ROUTES
from halfwide.tiling.operands import HALF_TYPES

_TABLE_TYPES = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn

_HEAD = logprob_cases.logprobs(512, 4096, 64)
_BAGS = bag_cases.BagCase(((1000, 128),) * 4, "rowwise_adagrad", bags=512, length=20, dtype=torch.float16)
_EXPERTS = expert_cases.forward((512,) * 8, 256, 256, y=None)
_EXPERTS_WGRAD = expert_cases.add_wgrad((512,) * 8, 256, 256)
_LAYER = layer_operands.LayerCase(512, 256, 128, experts=8)

_TYPICAL = {
    "head, 1 token": gemm_cases.Case(1, 32768, 64),
    "prompt projection": gemm_cases.Case(2048, 2048, 64),
    "batch_invariant": gemm_cases.Case(2048, 2048, 64, batch_invariant=True),
    "log-probs": _HEAD,
    "embedding bags": _BAGS,
    "experts, forward": _EXPERTS,
    "experts, FP32 wgrad": _EXPERTS_WGRAD,
    "an expert layer": _LAYER,
}
# For each op, a call with an FP32 result. The experts' sizes are listed, since every route can take those.
_ORDINARY: dict[str, Any] = {
    "mm": gemm_cases.Case(64, 64, 64),
    bag_cases.FAMILY: _BAGS,
    **{case.op_name: replace(case, fp32=True, given="list") for case in (_EXPERTS, _EXPERTS_WGRAD)},
    layer_cases.OP: _LAYER,
    logprob_cases.OP: _HEAD,
}


def _call_of(case: Any, device: torch.device) -> "partial[Any]":
    """The forward call of any op's case, with its operands."""
    if isinstance(case, gemm_cases.Case):
        return partial(gemm_cases.run, case, gemm_cases.make(case, device))
    if isinstance(case, bag_cases.BagCase):
        batch = bag_cases.make_batch(case, device)
        return partial(bag_cases.make_bags(case, device), batch.indices, batch.offsets)
    if isinstance(case, expert_operands.ExpertCase):
        return partial(expert_operands.run, case, expert_operands.make(case, device))
    if isinstance(case, layer_operands.LayerCase):
        return partial(layer_operands.forward, case, layer_operands.make(case, device))
    return partial(logprob_operands.forward, case, logprob_operands.make(case, device))


def route_states(device: torch.device) -> Iterator[dict[str, Any]]:
    """For each op, route and type of operand, why an ordinary call is refused, with the remedy, or None."""
    for op, case in _ORDINARY.items():
        for route, dtype in itertools.product(ROUTES[op], _TABLE_TYPES if case is _BAGS else HALF_TYPES):
            call, refusal = _call_of(replace(case, dtype=dtype), device), None
            try:
                with hw.options(route=route):
                    hw.explain(call)
            except hw.RouteError as error:
                refusal = error.reason
            except NotImplementedError as error:  # torch lacks a name that `explain` needs
                refusal = str(error)
            yield {"op": op, "route": route, "dtype": type_name(dtype), "refusal": refusal}


def typical_calls(device: torch.device) -> Iterator[dict[str, Any]]:
    """The route that each of some typical calls takes under the options in force, and why."""
    for name, case in _TYPICAL.items():
        try:
            call = hw.explain(_call_of(case, device))
        except (hw.RouteError, NotImplementedError) as error:
            yield {"call": name, "route": None, "why": str(error)}
        else:
            yield {"call": name, "route": call.route, "why": call.why}
