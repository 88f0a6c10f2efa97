"""Narrow, wide and tiny tables, and long and ragged bags."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from halfwide.bench.embedding import measure, workloads
from halfwide.bench.embedding.workloads import Workload
from halfwide.bench.shapes.entry import Entry, Run

_FP32, _FP16 = torch.float32, torch.float16
SHAPES = {
    "width 4": Workload((4,) * 32, 1_000_000, 4096, 20, 1.05, _FP32, _FP32),
    "width 16": Workload((16,) * 32, 1_000_000, 4096, 20, 1.05, _FP16, _FP32),
    "width 16, one-hot": Workload((16,) * 26, 2_000_000, 32768, 1, 1.05, _FP32, _FP32),
    "width 100": Workload((100,) * 16, 500_000, 4096, 20, 1.05, _FP16, _FP32),
    "width 512": Workload((512,) * 8, 500_000, 4096, 20, 1.05, _FP16, _FP32),
    "width 640, ragged": Workload((640,) * 8, 200_000, 16384, 20, 1.05, _FP16, _FP32, ragged=True),
    "width 1024": Workload((1024,) * 4, 200_000, 2048, 20, 1.05, _FP32, _FP32),
    "width 2048": Workload((2048,) * 2, 200_000, 2048, 10, 1.05, _FP16, _FP32),
    "bags of 100": Workload((64,) * 8, 1_000_000, 1024, 100, 1.05, _FP16, _FP32),
    "width 320, bags of 100": Workload((320,) * 8, 500_000, 2048, 100, 1.05, _FP16, _FP32),
    "width 640, bags of 100": Workload((640,) * 8, 200_000, 1024, 100, 1.05, _FP16, _FP32),
    "32768 bags of 200": Workload((128,) * 8, 1_000_000, 4096, 200, 1.05, _FP16, _FP32),
    "four widths, few ragged bags": Workload(
        (32, 96, 160, 320) * 2, 500_000, 1024, 19, 1.05, _FP16, _FP32, ragged=True
    ),
    "bags of 500, ragged": Workload((128,) * 8, 1_000_000, 1024, 500, 1.05, _FP16, _FP32, ragged=True),
    "64 bags of 5000": Workload((128,) * 2, 1_000_000, 32, 5000, 1.05, _FP16, _FP32),
    "300 tables": Workload((64,) * 300, 50_000, 1000, 5, 1.05, _FP16, _FP32),
    "a table of one row": Workload((128,), 1, 16384, 64, 0.0, _FP32, _FP32),
    "tables of 20 rows": Workload((128,) * 16, 20, 16384, 3, 0.0, _FP32, _FP32),
}


def shrunk(workload: Workload) -> Workload:
    small = replace(workload, widths=workload.widths[:2], bag=min(workload.bag, 130))
    return replace(small, rows=min(workload.rows, 200), batch=min(workload.batch, 8))


def entries(name: str, workload: Workload, device: torch.device) -> Iterator[Entry]:
    ours, batches = measure.make_ours(workload, device), workloads.make_batches(workload, device)
    gradient = measure.make_gradient(workload, device)
    right = measure.judge(ours, batches[0], gradient).fault is None
    rivals, moved = measure.rivals_of(name, workload, ours, device), measure.moved_bytes(workload, batches, gradient)
    parts: dict[str, dict[str, Run]] = {
        "forward": {who: measure.reader(bags, batches) for who, bags in rivals.items()},
        "step": {who: measure.stepper(bags, batches, gradient) for who, bags in rivals.items()},
    }
    for part, runs in parts.items():
        yield Entry(f"{name}, {part}", runs.pop(measure.OURS), runs, right, moved[part], many_kernels=True)
