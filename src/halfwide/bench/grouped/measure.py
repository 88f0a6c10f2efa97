"""The measurements of `halfwide bench experts`: the three GEMMs of an expert layer, in BF16 with uneven loads."""

import torch

import halfwide as hw
from halfwide import _compat
from halfwide.bench import meters, timing
from halfwide.bench.grouped import deepgemm, rehearsal, trials, workloads
from halfwide.bench.grouped.trials import GROUPED, SEPARATE
from halfwide.bench.grouped.workloads import Workload
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, route_and_config, summarise
from halfwide.bench.variants import PORTABLE


def _measure(trial: meters.Trial, device: torch.device, limits: Limits) -> Row:
    with hw.trace() as calls:
        _, extra_bytes = meters.with_extra_bytes(trial.variants[OURS], device)
    with hw.trace() as portable_calls:
        if PORTABLE in trial.variants:
            trial.variants[PORTABLE]()
    times = timing.device_microseconds(trial.variants, device, seconds=0.6)
    return {
        **route_and_config(calls[0]),
        **({"portable": route_and_config(portable_calls[0])} if portable_calls else {}),
        "microseconds": times,
        "speedups": {name: times[name] / times[OURS] for name in times if name not in (OURS, SEPARATE, PORTABLE)},
        "floor_microseconds": meters.floor_microseconds(limits, trial.moved_bytes, trial.operations),
        "extra_bytes": extra_bytes,
        "error": trial.error,
        "right": trial.right,
    }


def _host_times(device: torch.device) -> dict[str, float]:
    """For 128 experts so small that the device keeps up with the host."""
    x, grad, counts, sizes, ends = trials.make_layer(Workload(128, 1024, 64, 64), device)
    weight = trials.random(device, 128, 64, 64)
    out = torch.zeros(128, 64, 64, device=device)
    weights, views = list(weight), list(out)
    factor = weight.transpose(1, 2)
    runs: dict[str, timing.Run] = {
        "grouped_mm, stacked": lambda: hw.grouped_mm(x, weight, sizes),
        "grouped_mm, lists": lambda: hw.grouped_mm(x, weights, counts),
        "grouped_wgrad, stacked": lambda: hw.grouped_wgrad(grad, x, sizes, out=out),
        "grouped_wgrad, lists": lambda: hw.grouped_wgrad(grad, x, counts, out=views),
    }
    peers = trials.working({GROUPED: lambda: lambda: _compat.grouped_mm(x, factor, ends)}, device)
    return timing.host_microseconds(runs | peers, device)


def _summary(rows: list[Row]) -> dict[str, dict[str, float]]:
    by_peer = {name: [row["speedups"][name] for row in rows if name in row["speedups"]] for name in rows[0]["speedups"]}
    return {name: summarise(own) for name, own in by_peer.items()}


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "experts" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    if rehearsal.is_fatal(device):
        skipped.append(f"{GROUPED}, which ends the process")
    parts = {}
    for part, (title, make_trial) in trials.PARTS.items():
        rows = []
        chosen = workloads.DECODING if part == "decode" else workloads.TRAINING
        extras = part != "decode"  # there, nearly all of DeepGEMM's rows would be padding
        for name, workload in track(chosen.items(), title):
            own = workloads.shrunk(workload) if small or device.type != "cuda" else workload
            with unless_out_of_memory(f"{name}, {part}", skipped):
                row = _measure(make_trial(trials.make_layer(own, device), extras), device, limits)
                rows.append(measured({"workload": name, "part": part, **row}))
        if rows:
            parts[part] = {"title": title, "against": _summary(rows), "rows": rows}
    return {
        "deepgemm": getattr(deepgemm.find(device), "__version__", None),
        "parts": parts,
        "host_microseconds": _host_times(device) if device.type == "cuda" else {},
    }
