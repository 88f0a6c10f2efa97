"""What all reports share. A report is plain JSON data, and its keys are a file format.

Saved reports call a row's variants its "ways", and its fastest baseline its "rival".
"""

import importlib.metadata
import importlib.util
import os
import platform
import statistics
from dataclasses import asdict
from typing import Any

import torch

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import triton_version

OURS = "halfwide"  # the name of our variant, and how the names of our further variants start

Report = dict[str, Any]
Row = dict[str, Any]  # one workload's part of a report
Limits = dict[str, float]  # a report's "ceilings": the device's read bandwidth and matrix rate

_RECORDED_VARIABLES = ("HALFWIDE_", "HSA_OVERRIDE_GFX_VERSION", "TRITON_INTERPRET")  # by how their names start


def environment() -> Report:
    """The card, the versions and the environment variables that a report holds for."""
    return {
        "hardware": asdict(hardware.from_device(hardware.default_device())),
        "versions": {
            "halfwide": hw.__version__,
            "torch": torch.__version__,
            "triton": triton_version(),
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
            "python": platform.python_version(),
        },
        "environment": {"system": platform.system()}
        | {name: value for name, value in os.environ.items() if name.startswith(_RECORDED_VARIABLES)},
    }


def installed_version(package: str) -> str | None:
    return importlib.metadata.version(package) if importlib.util.find_spec(package) else None


def describe_environment(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    return f"{report['hardware']['name']}; {versions}"


def route_and_config(call: hw.Call) -> Row:
    return {"route": call.route, "config": call.config and str(call.config)}


def summarise(speedups: list[float]) -> dict[str, float]:
    return {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups)} if speedups else {}


def microseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1f} us" if value < 1000 else f"{value / 1000:.2f} ms"


def mebibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:.1f} MiB"
