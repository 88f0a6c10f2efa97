"""`halfwide doctor`."""

from typing import Any

import torch

import halfwide as hw
from halfwide import hardware
from halfwide.cli import cases, output
from halfwide.dispatch import tables
from halfwide.gemm.problem import HALF_TYPES
from halfwide.gemm.routes import MM

_TYPICAL = {
    "head, 1 token": ((1, 32768, 64), False),
    "prompt projection": ((2048, 2048, 64), False),
    "batch_invariant": ((2048, 2048, 64), True),
}


def _route_states(device: torch.device) -> list[dict[str, Any]]:
    """Whether each route takes an ordinary product with an FP32 result. Reasons include their remedy."""
    states = []
    for route in MM.routes.values():
        for dtype in HALF_TYPES:
            problem = cases.problem(cases.Case(64, 64, 64, dtype), hardware.from_device(device), device)
            refusal = route.refuse(problem) or route.probe(problem)
            name = str(dtype).removeprefix("torch.")
            states.append({"op": MM.name, "route": route.name, "dtype": name, "refusal": refusal})
    return states


def _typical_calls(device: torch.device) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = []
    for name, ((m, n, k), batch_invariant) in _TYPICAL.items():
        x, weight = (torch.empty(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
        try:
            call = hw.explain(hw.linear, x, weight, batch_invariant=batch_invariant)
            calls.append({"call": name, "route": call.route, "why": call.why})
        except hw.RouteError as error:
            calls.append({"call": name, "route": None, "why": str(error)})
    return calls


def _advice() -> list[str]:
    if torch.cuda.is_available():
        return []
    if torch.version.cuda or torch.version.hip:
        return ["This torch is a GPU build, but it finds no GPU: check the driver, and CUDA_ or HIP_VISIBLE_DEVICES."]
    return ["This torch is a CPU build. To use a GPU, install the CUDA or ROCm build of torch."]


def doctor(as_json: output.AsJson = False) -> None:
    """Show the hardware, the versions, which routes work here, and what would mend the others."""
    device = hardware.default_device()
    report: dict[str, Any] = output.environment() | {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "tuning_tables": [source for source, _ in tables.loaded(hardware.from_device(device))],
        "routes": _route_states(device),
        "typical_calls": _typical_calls(device),
        "advice": _advice(),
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
    for line in report["advice"]:
        output.console.print(line)
