"""`halfwide doctor`."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import halfwide as hw
from halfwide import hardware
from halfwide.cli import output
from halfwide.dispatch import tables
from halfwide.dispatch.options import ROUTES_OF_OP
from halfwide.dispatch.routes import Route
from halfwide.embedding import layout
from halfwide.embedding.problem import Problem
from halfwide.embedding.routes import FORWARD
from halfwide.gemm.routes import MM
from halfwide.integrations.hosts import HOSTS
from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.gemm import cases
from halfwide.testing.grouped import cases as expert_cases
from halfwide.testing.grouped import operands as expert_operands
from halfwide.testing.head import cases as logprob_cases
from halfwide.testing.head import operands as logprob_operands
from halfwide.tiling.operands import HALF_TYPES

_TYPICAL = {
    "head, 1 token": ((1, 32768, 64), False),
    "prompt projection": ((2048, 2048, 64), False),
    "batch_invariant": ((2048, 2048, 64), True),
}
_TABLES = ((1000, 128),) * 4
_EXPERTS = {
    "experts, forward": expert_cases.forward((512,) * 8, 256, 256, y=None),
    "experts, FP32 wgrad": expert_cases.add_wgrad((512,) * 8, 256, 256),
}
_HEAD = logprob_cases.logprobs(512, 4096, 64)


def _row(op: str, route: str, dtype: torch.dtype, refusal: str | None) -> dict[str, Any]:
    return {"op": op, "route": route, "dtype": str(dtype).removeprefix("torch."), "refusal": refusal}


def _state(op: str, route: Route[Any], problem: Any, dtype: torch.dtype) -> dict[str, Any]:
    return _row(op, route.name, dtype, route.refuse(problem) or route.probe(problem))


def _refusal(route: str, function: Callable[..., Any], *args: Any) -> str | None:
    try:
        with hw.options(route=route):
            hw.explain(function, *args)
    except hw.RouteError as error:
        return error.reason
    return None


def _head_states(device: torch.device) -> Iterator[dict[str, Any]]:
    for route, dtype in itertools.product(ROUTES_OF_OP[logprob_cases.OP], HALF_TYPES):
        case = replace(_HEAD, dtype=dtype)
        refusal = _refusal(route, logprob_operands.forward, case, logprob_operands.make(case, device))
        yield _row(logprob_cases.OP, route, dtype, refusal)


def _expert_states(device: torch.device) -> Iterator[dict[str, Any]]:
    """With listed sizes, which every route can take."""
    for typical in _EXPERTS.values():
        for route, dtype in itertools.product(ROUTES_OF_OP[typical.op_name], HALF_TYPES):
            case = replace(typical, dtype=dtype, fp32=True, given="list")
            refusal = _refusal(route, expert_operands.run, case, expert_operands.make(case, device))
            yield _row(case.op_name, route, dtype, refusal)


def _route_states(device: torch.device) -> Iterator[dict[str, Any]]:
    """Whether each route takes an ordinary call with an FP32 result. Reasons include their remedy."""
    card, shape = hardware.from_device(device), layout.make(_TABLES, None, "sum", torch.float32)
    for product, dtype in itertools.product(MM.routes.values(), HALF_TYPES):
        yield _state(MM.name, product, cases.problem(cases.Case(64, 64, 64, dtype), card, device), dtype)
    # The embedding ops all refuse for the same reasons, so the forward pass speaks for them.
    for lookup, dtype in itertools.product(FORWARD.routes.values(), (*layout.KERNEL_TYPES, torch.float8_e4m3fn)):
        yield _state(bag_cases.FAMILY, lookup, Problem(shape, dtype, 1024, card, device), dtype)
    yield from _expert_states(device)
    yield from _head_states(device)


def _explained(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    try:
        call = hw.explain(function, *args, **kwargs)
    except hw.RouteError as error:
        return {"call": name, "route": None, "why": str(error)}
    return {"call": name, "route": call.route, "why": call.why}


def _typical_calls(device: torch.device) -> Iterator[dict[str, Any]]:
    for name, ((m, n, k), batch_invariant) in _TYPICAL.items():
        x, weight = (torch.empty(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
        yield _explained(name, hw.linear, x, weight, batch_invariant=batch_invariant)
    yield _explained("log-probs", logprob_operands.forward, _HEAD, logprob_operands.make(_HEAD, device))
    case = bag_cases.BagCase(_TABLES, "rowwise_adagrad", bags=512, length=20, dtype=torch.float16)
    yield _explained("embedding bags", bag_cases.make_bags(case, device), *bag_cases.make_batch(case, device)[:2])
    for name, experts in _EXPERTS.items():
        yield _explained(name, expert_operands.run, experts, expert_operands.make(experts, device))


def _host_advice(hosts: list[dict[str, Any]]) -> list[str]:
    installed = [host for host in hosts if host["installed"]]
    untried = [host for host in installed if host["installed"].partition("+")[0] not in host["tried"]]
    names = ", ".join(f"{host['name']} {host['installed']}" for host in untried)
    return [f"halfwide has not been tried with {names}."] if untried else []


def _gpu_advice() -> list[str]:
    if torch.cuda.is_available():
        return []
    if torch.version.cuda or torch.version.hip:
        return ["This torch is a GPU build, but it finds no GPU: check the driver, and CUDA_ or HIP_VISIBLE_DEVICES."]
    return ["This torch is a CPU build. To use a GPU, install the CUDA or ROCm build of torch."]


def doctor(as_json: output.AsJson = False) -> None:
    """Show the hardware, the versions, which routes work here, and what would mend the others."""
    device = hardware.default_device()
    hosts = [{"name": host.name, "installed": host.installed(), "tried": host.tried} for host in HOSTS]
    report: dict[str, Any] = output.environment() | {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "tuning_tables": [source for source, _ in tables.loaded(hardware.from_device(device))],
        "routes": list(_route_states(device)),
        "typical_calls": list(_typical_calls(device)),
        "hosts": hosts,
        "advice": _gpu_advice() + _host_advice(hosts),
    }
    if as_json:
        output.print_json(report)
        return
    output.console.print(output.describe_environment(report))
    if report["gpus"]:
        facts = "{arch}, {wave_size} lanes, {compute_units} compute units, {shared_memory} bytes of shared memory"
        output.console.print(f"{facts.format(**report['hardware'])}; GPUs visible: {len(report['gpus'])}")
    for name, value in report["environment"].items():
        output.console.print(f"{name}={value}")
    output.console.print(f"Tuning tables: {', '.join(report['tuning_tables']) or 'none; halfwide tune makes one'}\n")
    output.print_table(
        "Routes, with an FP32 result",
        ["op", "route", "operands", "state"],
        [(state["op"], state["route"], state["dtype"], state["refusal"] or "works") for state in report["routes"]],
    )
    output.print_table(
        "Typical calls",
        ["call", "route", "why"],
        [(call["call"], call["route"] or "none", call["why"]) for call in report["typical_calls"]],
    )
    output.print_table(
        "Libraries",
        ["library", "installed", "tried"],
        [(host["name"], host["installed"] or "no", ", ".join(host["tried"])) for host in report["hosts"]],
    )
    for line in report["advice"]:
        output.console.print(line)
