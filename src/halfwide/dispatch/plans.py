"""Plans: a chosen route with its launcher, cached under a plain tuple."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from halfwide import hardware
from halfwide.dispatch.options import decode
from halfwide.dispatch.routes import Op, P, RouteError, choose, warn_once
from halfwide.dispatch.toolchain import first_use
from halfwide.dispatch.trace import Call

MAX_PLANS = 4096  # a few kB each; a server sees one per weight shape and batch size


class Plan(NamedTuple):
    call: Call
    launch: Callable[..., Any]


class OutOfScratch(Exception):
    """A route could not allocate its buffers, and has written nothing. `__cause__` is the allocator's error."""


cache: dict[Hashable, Plan] = {}


def make(op: Op[P], problem: P, token: str, failed: Mapping[str, str] | None = None) -> Plan:
    options = decode(token)
    with first_use:
        call, warning = choose(op, problem, options, failed)
        if warning:
            warn_once(warning)
        if options.log:
            print(f"halfwide {call}", file=sys.stderr)
        return Plan(call, op.routes[call.route].build(problem, call.config))


def explain(op: Op[Any], problem: Any, token: str) -> Call:
    """Choose without building. A problem that its tensors' device can't run is judged as if they were meta tensors."""
    if problem.device.type == "meta" or problem.hardware.arch != hardware.from_device(problem.device).arch:
        problem = replace(problem, device=torch.device("meta"))
    return choose(op, problem, decode(token))[0]


def after_out_of_scratch(op: Op[Any], call: Call, token: str, error: OutOfScratch) -> Plan:
    """Plan without the route that failed to allocate. Memory may be back by the next call, so don't cache this."""
    try:
        return make(op, call.problem, token, {call.route: str(error)})
    except RouteError as refusal:
        if decode(token).strict:
            raise
        raise torch.OutOfMemoryError(str(refusal)) from error.__cause__


def remember(key: Hashable, plan: Plan) -> Plan:
    """Cache a plan, dropping the oldest when full: making one again costs less than tracking use on every hit."""
    with first_use:
        if len(cache) >= MAX_PLANS:
            del cache[next(iter(cache))]
        cache[key] = plan
    return plan
