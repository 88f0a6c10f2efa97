"""Timing each shape's default route beside its peers and our other routes."""

import functools
from typing import Any

import torch

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.shapes import bags, experts, losses, products
from halfwide.bench.shapes.entry import Entry, Run
from halfwide.cli import output

OURS = "halfwide"
FAMILIES: dict[str, Any] = {"mm": products, "logprobs": losses, "grouped": experts, "bags": bags}

_CLIFF = 0.9
_HOPELESS = 3  # a rival that takes this many times as long in one run is not run again
_BRIEF_MICROSECONDS = 2000  # a longer call needs no repeats


def _forced(route: str, run: Run) -> object:
    with hw.options(route=route):
        return run()


def _other_routes(call: hw.Call, ours: Run) -> dict[str, Run]:
    willing = [route for route, reason in call.refused.items() if reason.startswith("not chosen")]
    return {f"{route} route": functools.partial(_forced, route, ours) for route in willing}


def _race(entry: Entry, device: torch.device, limits: dict[str, float]) -> dict[str, Any]:
    with hw.trace() as calls:
        entry.ours()
    runs, once = {OURS: entry.ours, **entry.peers, **_other_routes(calls[0], entry.ours)}, {}
    for name, run in runs.items():
        run()  # compiles
        once[name] = timing.once_microseconds(run, device)
    close = {name: run for name, run in runs.items() if once[name] < _HOPELESS * once[OURS]}
    if entry.many_kernels:
        times = once | timing.queued_microseconds(close, device, 8 if once[OURS] < _BRIEF_MICROSECONDS else 1)
    else:
        times = once | timing.device_microseconds(close, device, seconds=0.1)
    rival = min((name for name in times if name != OURS), key=times.__getitem__, default=None)
    return {
        "workload": entry.workload,
        "route": calls[0].route,
        "config": calls[0].config and str(calls[0].config),
        "right": entry.right,
        "microseconds": times,
        "rival": rival,
        "speedup": rival and times[rival] / times[OURS],
        "floor_microseconds": meters.floor_microseconds(limits, entry.moved_bytes, entry.operations),
    }


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "shapes" section. Shapes that don't fit in the device's memory are added to `skipped`."""
    rows: list[dict[str, Any]] = []
    for title, family in FAMILIES.items():
        for name, shape in output.progress(list(family.SHAPES.items()), f"Other shapes: {title}"):
            own = family.shrunk(shape) if small or device.type != "cuda" else shape
            with output.unless_out_of_memory(name, skipped):
                entries = family.entries(name, own, device)
                rows += ({"family": title, **_race(entry, device, limits)} for entry in entries)
    return {"rows": rows}


def print_report(shapes: dict[str, Any]) -> None:
    rows = sorted(shapes["rows"], key=lambda row: row["floor_microseconds"] / row["microseconds"][OURS])
    cliffs = sum(row["speedup"] < _CLIFF for row in rows if row["rival"])
    output.print_table(
        f"Other shapes, by time over the floor: {cliffs} of {len(rows)} are under {_CLIFF}x the speed of a rival",
        ["workload", "route", OURS, "over the floor", "fastest rival", "speed", "result"],
        [
            (
                row["workload"],
                row["route"],
                output.microseconds(row["microseconds"][OURS]),
                f"{row['microseconds'][OURS] / row['floor_microseconds']:.2f}x",
                row["rival"] or "",
                f"{row['speedup']:.2f}x" if row["rival"] else "",
                "right" if row["right"] else "WRONG",
            )
            for row in rows
        ],
    )
