"""Tiny experts, very many or very few of them, and very uneven loads."""

from collections.abc import Iterator

import torch

from halfwide.bench.grouped import trials, workloads
from halfwide.bench.grouped.workloads import Workload
from halfwide.bench.shapes.entry import Entry

SHAPES = {
    "64 tiny experts": Workload(64, 4096, 256, 128),
    "256 small experts": Workload(256, 16384, 512, 256),
    "granite 3b up": Workload(40, 16384, 1536, 1024),
    "olmoe down, 96 rows each": Workload(64, 6144, 1024, 2048),
    "qwen3-next down": Workload(512, 40960, 512, 2048),
    "qwen3-30b up, 16 rows each": Workload(128, 2048, 2048, 1536),
    "qwen3-30b up, very uneven": Workload(128, 32768, 2048, 1536, spread=3),
    "qwen3-235b up, one hot expert": Workload(16, 16384, 4096, 3072, spread=6),
    "deepseek-v2-lite down": Workload(64, 24576, 1408, 2048),
    "llama 4 scout down": Workload(2, 2000, 8192, 5120),
    "4 narrow experts, many rows": Workload(4, 131072, 512, 512),
}

shrunk = workloads.shrunk


def entries(name: str, workload: Workload, device: torch.device) -> Iterator[Entry]:
    layer = trials.make_layer(workload, device)
    for part in ("forward", "dgrad", "accumulate"):
        runs, _, right, moved_bytes, operations = trials.OF_PART[part](layer)
        peers = {peer: run for peer, run in runs.items() if peer not in (trials.OURS, trials.SEPARATE)}
        yield Entry(f"{name}, {part}", runs[trials.OURS], peers, right, moved_bytes, operations)
