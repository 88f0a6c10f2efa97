"""`halfwide bench layers`: whole expert layers, from the router's choices to the weighted sum."""

from dataclasses import asdict

import torch

from halfwide.bench import meters
from halfwide.bench.layers import decoding, peers, reference, training, workloads
from halfwide.bench.layers.peers import COMPILED, SONIC, STOCK
from halfwide.bench.layers.training import GEMMS, MAIN_GRAD, SONIC_THEN_ADD
from halfwide.bench.layers.workloads import Workload
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, installed_version, summarise
from halfwide.bench.variants import PORTABLE

# Each of our variants, and a variant that does the same work or, for the GEMMs, a part of it.
_PAIRS = [
    (OURS, SONIC),
    (OURS, STOCK),
    (OURS, COMPILED),
    (OURS, GEMMS),
    (PORTABLE, COMPILED),
    (MAIN_GRAD, SONIC_THEN_ADD),
]


def _measure(name: str, workload: Workload, device: torch.device, limits: Limits, skipped: list[str]) -> Row:
    layer = workloads.make_layer(workload, device)
    trained = training.measure(name, layer, skipped)
    decode = decoding.measure(name, layer, skipped)
    # A row meets each weight of its expert in three GEMMs: the forward pass, and the two gradients.
    weights_of_expert = 3 * workload.inner * workload.hidden
    operations = 3 * 2 * layer.ids.numel() * weights_of_expert
    moved_bytes = 2 * (layer.gate_up.nbytes + layer.down.nbytes) + 4 * layer.x.nbytes
    return {
        "workload": name,
        "shape": asdict(workload),
        **trained,
        "right": trained["right"] and all(row["errors"][OURS] < reference.BOUND for row in decode),
        "floor_microseconds": meters.floor_microseconds(limits, moved_bytes, operations),
        "decode": decode,
    }


def _summary(rows: list[Row]) -> list[Row]:
    """The speedups of each pair, over the layers on which both ran."""
    all_times = [row["microseconds"] for row in rows]
    return [
        {"way": ours, "rival": theirs, **summarise(speedups)}
        for ours, theirs in _PAIRS
        if (speedups := [times[theirs] / times[ours] for times in all_times if theirs in times])
    ]


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "layers" section. Workloads that don't fit, and peers that fail, are added to `skipped`."""
    rows: list[Row] = []
    for name, workload in track(workloads.LAYERS.items(), "Expert layers"):
        own = workloads.shrunk(workload) if small or device.type != "cuda" else workload
        with unless_out_of_memory(name, skipped):
            rows.append(measured(_measure(name, own, device, limits, skipped)))
    return {
        "sonicmoe": getattr(peers.find_sonic(device), "__version__", None),
        "transformers": installed_version("transformers"),
        "against": _summary(rows),
        "rows": rows,
    }
