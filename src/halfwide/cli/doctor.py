"""`halfwide doctor`."""

import torch

from halfwide import _compat, hardware
from halfwide.bench.reports import Report, Row, describe_environment, environment
from halfwide.cli import output
from halfwide.dispatch import tables
from halfwide.integrations.dependencies import DEPENDENCIES
from halfwide.testing import survey


def _version_advice(dependencies: list[Row]) -> list[str]:
    installed = [library for library in dependencies if library["installed"]]
    untried = [library for library in installed if library["installed"].partition("+")[0] not in library["tried"]]
    names = ", ".join(f"{library['name']} {library['installed']}" for library in untried)
    return [f"halfwide has not been tried with {names}."] if untried else []


def _compat_advice() -> list[str]:
    names = ", ".join(sorted(_compat.missing))
    return [f"torch or Triton lacks {names}, so some calls are slower or refused: upgrade halfwide."] if names else []


def _gpu_advice() -> list[str]:
    if torch.cuda.is_available():
        return []
    if torch.version.cuda or torch.version.hip:
        return ["This torch is a GPU build, but it finds no GPU: check the driver, and CUDA_ or HIP_VISIBLE_DEVICES."]
    return ["This torch is a CPU build. To use a GPU, install the CUDA or ROCm build of torch."]


def _print(report: Report) -> None:
    output.console.print(describe_environment(report))
    if report["gpus"]:
        facts = "{arch}, {wave_size} lanes, {compute_units} compute units, {shared_memory} bytes of shared memory"
        output.console.print(f"{facts.format(**report['hardware'])}; GPUs visible: {len(report['gpus'])}")
    for name, value in report["environment"].items():
        output.console.print(f"{name}={value}")
    output.console.print(f"Tuning tables: {', '.join(report['tuning_tables']) or 'none; halfwide tune makes one'}\n")
    with output.table("Routes, with an FP32 result", "op", "route", "operands", "state") as add_row:
        for state in report["routes"]:
            add_row(state["op"], state["route"], state["dtype"], state["refusal"] or "works")
    with output.table("Typical calls", "call", "route", "why") as add_row:
        for call in report["typical_calls"]:
            add_row(call["call"], call["route"] or "none", call["why"])
    with output.table("Libraries", "library", "installed", "tried") as add_row:
        for library in report["hosts"]:
            add_row(library["name"], library["installed"] or "no", ", ".join(library["tried"]))
    for line in report["advice"]:
        output.console.print(line)


def doctor(as_json: output.AsJson = False) -> None:
    """Show the hardware, the versions, which routes work here, and what would mend the others."""
    device = hardware.default_device()
    dependencies = [{"name": each.name, "installed": each.installed(), "tried": each.tried} for each in DEPENDENCIES]
    report = environment() | {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "tuning_tables": [source for source, _ in tables.loaded(hardware.from_device(device))],
        "routes": list(survey.route_states(device)),
        "typical_calls": list(survey.typical_calls(device)),
        "hosts": dependencies,
        "advice": _gpu_advice() + _version_advice(dependencies) + _compat_advice(),
    }
    output.show(report, as_json, _print)
