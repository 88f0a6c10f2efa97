"""`halfwide bench jagged`: the operators of `provide_fbgemm_gpu` in one rank's TorchRec step, beside FBGEMM's."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.embedding.jagged_steps import STEPS, WORKLOADS, Call, Library, Step, calls_of
from halfwide.bench.embedding.measure import PEER
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, summarise
from halfwide.bench.variants import find_package, unless_it_fails
from halfwide.integrations.fbgemm.provided import operators, pooled

TORCH = f"{OURS}, torch route"
CLOCKS = "wall", "device"

_NAMESPACE = "halfwide_fbgemm"  # ours go through the dispatcher as when provided, and FBGEMM keeps its name
_REPEATS = 20
_TORCH_REPEATS = 2
_SHRUNK = 256

Runs = dict[str, Callable[[], Any]]  # by variant


def _libraries(device: torch.device, skipped: list[str]) -> tuple[dict[str, Library], str | None]:
    """Ours, and FBGEMM's with its version if it has a build for this device."""
    operators.register(_NAMESPACE)
    ours = Library(getattr(torch.ops, _NAMESPACE), pooled.PermutePooledEmbeddingsSplit)
    libraries = {OURS: ours, TORCH: ours}
    if package := find_package("fbgemm_gpu", PEER):
        with unless_it_fails(f"{PEER}'s jagged operators", skipped):
            split = importlib.import_module("fbgemm_gpu.permute_pooled_embedding_modules_split")
            torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(1, dtype=torch.int32, device=device))
            libraries[PEER] = Library(torch.ops.fbgemm, split.PermutePooledEmbeddingsSplit)
            return libraries, package.__version__
    return libraries, None


def _is_same(first: list[Tensor | None], second: list[Tensor | None]) -> bool:
    return all(
        one is other if one is None or other is None else one.dtype == other.dtype and torch.equal(one, other)
        for one, other in zip(first, second, strict=True)
    )


def _check(call: Call, runs: Runs) -> tuple[str, bool]:
    """The route that ours takes, and whether every variant gives its results."""
    with hw.trace() as traced:
        ours = call.comparable(runs[OURS]())
    with hw.options(route="torch"):  # which FBGEMM's don't notice
        is_right = all(_is_same(ours, call.comparable(run())) for name, run in runs.items() if name != OURS)
    return traced[0].route, is_right


def _clocked(runs: Runs, device: torch.device, repeats: int) -> dict[str, dict[str, float]]:
    return {
        "wall": timing.host_microseconds(runs, device, waits=True, repeats=repeats if device.type == "cuda" else 1),
        "device": timing.queued_microseconds(runs, device),
    }


def _times(runs: Runs, device: torch.device) -> Row:
    """The torch route is timed apart, since entering its options would take longer than a call."""
    times = _clocked({name: run for name, run in runs.items() if name != TORCH}, device, _REPEATS)
    with hw.options(route="torch"):
        in_torch = _clocked({TORCH: runs[TORCH]}, device, _TORCH_REPEATS)
    return {f"{clock}_microseconds": times[clock] | in_torch[clock] for clock in CLOCKS}


def _run_all(runs: list[Callable[[], Any]]) -> None:
    for each in runs:
        each()


def _measure(calls: Mapping[str, Call], libraries: Mapping[str, Library], device: torch.device) -> Row:
    bound = {name: {variant: call.bind(own) for variant, own in libraries.items()} for name, call in calls.items()}
    parts = []
    for name, runs in bound.items():
        route, is_right = _check(calls[name], runs)
        parts.append({"call": name, "route": route, "right": is_right} | _times(runs, device))
    steps: Runs = {own: functools.partial(_run_all, [runs[own] for runs in bound.values()]) for own in libraries}
    return {"calls": parts, "right": all(part["right"] for part in parts)} | _times(steps, device)


def _speedups(rows: list[Row], clock: str) -> list[float]:
    times = [row[f"{clock}_microseconds"] for row in rows]
    return [own[PEER] / own[OURS] for own in times if PEER in own]


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "jagged" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    libraries, version = _libraries(device, skipped)
    chosen: list[tuple[str, Step]] = [
        (name, step) for name, own in WORKLOADS.items() for step in STEPS if step.is_pooled or own.has_sequences
    ]
    rows: list[Row] = []
    for workload_name, step in track(chosen, "Jagged operators"):
        name = f"{workload_name}, {step}"
        workload = WORKLOADS[workload_name]
        if small or device.type != "cuda":
            workload = workload._replace(batch=max(1, workload.batch // _SHRUNK), width=8)
        with unless_out_of_memory(name, skipped):
            rows.append(measured({"workload": name} | _measure(calls_of(workload, step, device), libraries, device)))
    return {"fbgemm": version, **{clock: summarise(_speedups(rows, clock)) for clock in CLOCKS}, "rows": rows}
