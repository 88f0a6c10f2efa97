"""`halfwide bench variations`: the step of `bench bags` under other optimizers, with weights, and without pooling."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import meters
from halfwide.bench.embedding import measure, workloads
from halfwide.bench.embedding.workloads import Batch, Workload
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, summarise

_POOLED = Workload((128,) * 16, rows=500_000, batch=4096, bag=20)
_FP32 = replace(_POOLED, dtype=torch.float32)  # FBGEMM 1.6 has no working Adam for FP16 tables
_SEQUENCES = Workload((128,) * 4, rows=2_000_000, batch=1024, bag=200)


class Variation(NamedTuple):
    workload: Workload
    optimizer: hw.optim.Optimizer = hw.optim.RowwiseAdagrad()
    pooling: str = "sum"
    weighted: bool = False
    trains_weights: bool = False  # the per-sample weights get a gradient
    state_dtype: torch.dtype = torch.float32  # of our moments. FBGEMM's stay FP32.


VARIATIONS = {
    "rowwise Adagrad": Variation(_POOLED),
    "SGD": Variation(_POOLED, hw.optim.SGD()),
    "Adam": Variation(_FP32, hw.optim.Adam()),
    "Adam, uniform": Variation(replace(_FP32, skew=0.0), hw.optim.Adam()),
    "Adam, uniform, BF16 moments": Variation(replace(_FP32, skew=0.0), hw.optim.Adam(), state_dtype=torch.bfloat16),
    "mean pooling": Variation(_POOLED, pooling="mean"),
    "per-sample weights": Variation(_POOLED, weighted=True),
    "per-sample weights, trained": Variation(_POOLED, weighted=True, trains_weights=True),
    "unpooled": Variation(_SEQUENCES, pooling="none"),
    "unpooled, uniform": Variation(replace(_SEQUENCES, skew=0.0), pooling="none"),
}
_FBGEMM_NAMES = {hw.optim.RowwiseAdagrad: "EXACT_ROWWISE_ADAGRAD", hw.optim.SGD: "EXACT_SGD", hw.optim.Adam: "ADAM"}


def _with_weights(bags: Callable[..., Tensor], weights: Tensor | None) -> measure.Bags:
    def look_up(indices: Tensor, offsets: Tensor) -> Tensor:
        if weights is not None:
            weights.grad = None  # or else autograd would add to the last step's
        return bags(indices, offsets, weights)

    return look_up


def _moved_bytes(bags: hw.nn.EmbeddingBags, workload: Workload, batch: Batch, gradient: Tensor) -> int:
    """As in `bench bags`, and each distinct row's moments are read and written."""
    rows = sum(len(indices.unique()) for indices in batch.indices.view(len(workload.widths), -1))
    row_bytes = 3 * bags.table_weights()[0][0].nbytes + 2 * sum(moment[0].nbytes for moment in bags.table_states()[0])
    return rows * row_bytes + 2 * (gradient.nbytes + batch.indices.nbytes)


def _measure(name: str, variation: Variation, device: torch.device, limits: Limits) -> Row:
    workload, optimizer, pooling, weighted, trains_weights, state_dtype = variation
    ours = measure.make_ours(workload, device, optimizer=optimizer, pooling=pooling, state_dtype=state_dtype)
    batches = workloads.make_batches(workload, device)
    by_row = replace(workload, widths=workload.widths[:1], batch=workload.lookups)
    gradient = measure.make_gradient(by_row if pooling == "none" else workload, device)
    weights = torch.rand(workload.lookups, device=device, requires_grad=trains_weights) if weighted else None
    verdict = measure.judge(ours, batches[0], gradient, weights, pooling)
    modules: dict[str, Any] = {OURS: ours}
    if library := measure.find_fbgemm(device).library:
        settings = {"optimizer": library.OptimType[_FBGEMM_NAMES[type(optimizer)]]}
        theirs = measure.make_fbgemm(
            library, workload, device, pooling_mode=library.PoolingMode[pooling.upper()], **settings
        )
        modules |= measure.with_each_kernel(theirs, theirs)
    floor = meters.floor_microseconds(limits, _moved_bytes(ours, workload, batches[0], gradient))
    steps = {who: measure.stepper(_with_weights(bags, weights), batches, gradient) for who, bags in modules.items()}
    row = {"workload": name, "lookups": workload.lookups, **measure.describe_verdict(verdict)}
    return row | {"step": measure.benchmark(steps, device, floor)}


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "variations" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    rows: list[Row] = []
    for name, variation in track(VARIATIONS.items(), "Other embedding steps"):
        if small or device.type != "cuda":
            variation = variation._replace(workload=workloads.shrunk(variation.workload))
        with unless_out_of_memory(name, skipped):
            rows.append(measured(_measure(name, variation, device, limits)))
    summary = summarise([row["step"]["speedup"] for row in rows if row["step"]["speedup"]])
    return {"fbgemm": measure.find_fbgemm(device).version, **summary, "rows": rows}
