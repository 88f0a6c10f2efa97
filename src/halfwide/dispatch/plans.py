"""Plans: a chosen route with its launcher, cached under a plain tuple."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from halfwide import hardware
from halfwide.dispatch.options import decode
from halfwide.dispatch.routes import Op, P, RouteError, choose, warn_once
from halfwide.dispatch.toolchain import emulation, first_use
from halfwide.dispatch.trace import Call

MAX_PLANS = 4096  # a few kB each; a server sees one per weight shape and batch size


class Plan(NamedTuple):
    call: Call
    launch: Callable[..., Any]


class OutOfScratch(Exception):
    """A route could not allocate its buffers, and has written nothing. `__cause__` is the allocator's error."""


cache: dict[Hashable, Plan] = {}


def make(op: Op[P], problem: P, options_key: str, failed: Mapping[str, str] | None = None) -> Plan:
    options = decode(options_key)
    with first_use:
        call, warning = choose(op, problem, options, failed)
        if warning:
            warn_once(warning)
        if options.log:
            print(f"halfwide {call}", file=sys.stderr)
        return Plan(call, op.routes[call.route].build(problem, call.config))


def lookup(
    op: Op[P], key: Hashable, options_key: str, tensor: torch.Tensor, describe: Callable[..., P], *arguments: Any
) -> Plan:
    """The plan for a call on `tensor`'s device. On a miss, `describe(*arguments)` checks it and gives its problem.

    A hit checks nothing, so `key` must hold all that a check or a compiled kernel depends on, the device included.
    """
    key = op.name, options_key, key, tensor.is_cpu and emulation()
    return cache.get(key) or _remember(key, make(op, describe(*arguments), options_key))


def planned_hardware(device: torch.device, options_key: str) -> hardware.Hardware:
    return hardware.to_plan_for(device, decode(options_key).target)


def explain(op: Op[Any], problem: Any, options_key: str) -> Call:
    """Choose without building. A problem that its tensors' device can't run is judged as if they were meta tensors."""
    if problem.device.type == "meta" or problem.hardware.arch != hardware.from_device(problem.device).arch:
        problem = replace(problem, device=torch.device("meta"))
    return choose(op, problem, decode(options_key))[0]


def after_out_of_scratch(op: Op[Any], call: Call, options_key: str, error: OutOfScratch) -> Plan:
    """Plan without the route that failed to allocate. Memory may be back by the next call, so don't cache this."""
    try:
        return make(op, call.problem, options_key, {call.route: str(error)})
    except RouteError as refusal:
        if decode(options_key).strict:
            raise
        raise torch.OutOfMemoryError(str(refusal)) from error.__cause__


def _remember(key: Hashable, plan: Plan) -> Plan:
    """Cache a plan, dropping the oldest when full: making one again costs less than tracking use on every hit."""
    with first_use:
        if len(cache) >= MAX_PLANS:
            del cache[next(iter(cache))]
        cache[key] = plan
    return plan
