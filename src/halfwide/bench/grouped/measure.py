"""The measurements of `halfwide bench experts`: the three products of an expert layer, in BF16 with uneven loads."""

import statistics
from typing import Any

import torch

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.grouped import trials, workloads
from halfwide.bench.grouped.trials import GROUPED, OURS, SEPARATE, Run
from halfwide.bench.grouped.workloads import Workload
from halfwide.cli import output

_PARTS = {
    "accumulate": "Experts, weight gradient added into FP32",
    "forward": "Experts, forward",
    "dgrad": "Experts, input gradient",
    "wgrad": "Experts, weight gradient in BF16",
    "decode": "Experts, forward at decode size",
}


def _race(part: str, workload: Workload, device: torch.device, limits: dict[str, float]) -> dict[str, Any]:
    trial = trials.OF_PART[part](trials.make_layer(workload, device))
    with hw.trace() as calls:
        _, extra_bytes = meters.with_extra_bytes(trial.runs[OURS], device)
    times = timing.device_microseconds(trial.runs, device, seconds=0.6)
    return {
        "route": calls[0].route,
        "config": calls[0].config and str(calls[0].config),
        "microseconds": times,
        "speedups": {name: spent / times[OURS] for name, spent in times.items() if name not in (OURS, SEPARATE)},
        "floor_microseconds": meters.floor_microseconds(limits, trial.moved_bytes, trial.operations),
        "extra_bytes": extra_bytes,
        "error": trial.error,
        "right": trial.right,
    }


def _host_times(device: torch.device) -> dict[str, float]:
    """For 128 experts so small that the device keeps up with the host."""
    layer = trials.make_layer(Workload(128, 1024, 64, 64), device)
    x, grad, counts, sizes, ends = layer
    weight, out = trials.random(device, 128, 64, 64), torch.zeros(128, 64, 64, device=device)
    weights, views, factor = list(weight), list(out), weight.transpose(1, 2)
    runs: dict[str, Run] = {
        "grouped_mm, stacked": lambda: hw.grouped_mm(x, weight, sizes),
        "grouped_mm, lists": lambda: hw.grouped_mm(x, weights, counts),
        "grouped_wgrad, stacked": lambda: hw.grouped_wgrad(grad, x, sizes, out=out),
        "grouped_wgrad, lists": lambda: hw.grouped_wgrad(grad, x, counts, out=views),
    }
    peers = trials.working({GROUPED: lambda: lambda: torch._grouped_mm(x, factor, ends)}, device)
    return timing.host_microseconds(runs | peers, device)


def _summary(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    by_peer = {name: [row["speedups"][name] for row in rows if name in row["speedups"]] for name in rows[0]["speedups"]}
    return {name: {"geomean": statistics.geometric_mean(own), "worst": min(own)} for name, own in by_peer.items()}


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "experts" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    parts = {}
    for part, title in _PARTS.items():
        rows = []
        chosen = workloads.DECODING if part == "decode" else workloads.TRAINING
        for name, workload in output.progress(list(chosen.items()), title):
            own = workloads.shrunk(workload) if small or device.type != "cuda" else workload
            with output.unless_out_of_memory(f"{name}, {part}", skipped):
                rows.append({"workload": name, **_race(part, own, device, limits)})
        if rows:
            parts[part] = {"title": title, "against": _summary(rows), "rows": rows}
    return {"parts": parts, "host_microseconds": _host_times(device) if device.type == "cuda" else {}}


def print_report(experts: dict[str, Any]) -> None:
    for part in experts["parts"].values():
        timed = list(part["rows"][0]["microseconds"])
        summaries = [
            f"{own['geomean']:.2f}x the speed of {peer}, and {own['worst']:.2f}x at worst"
            for peer, own in part["against"].items()
        ]
        output.print_table(
            f"{part['title']}: {'; '.join(summaries) or 'no peer runs on this device'}",
            ["workload", "route", *timed, "floor", "error"],
            [
                (
                    row["workload"],
                    row["route"],
                    *(output.microseconds(row["microseconds"].get(name)) for name in timed),
                    output.microseconds(row["floor_microseconds"]),
                    f"{row['error']:.1e}" if row["right"] else "WRONG",
                )
                for row in part["rows"]
            ],
        )
    if host := experts["host_microseconds"]:
        times = [(name, output.microseconds(spent)) for name, spent in host.items()]
        output.print_table("Host time a call, 128 experts", ["call", "time"], times)
