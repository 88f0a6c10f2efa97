"""The measurements of `halfwide bench bags`: a step of forward, backward and rowwise Adagrad, with bounds checked."""

import contextlib
import importlib
import importlib.util
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.embedding import workloads
from halfwide.bench.embedding.workloads import Workload
from halfwide.cli import output
from halfwide.integrations import fbgemm as drop_in
from halfwide.testing import estimates, judging
from halfwide.testing.embedding import oracle, verdicts

OURS, DROP_IN, PEER, PEER_V2 = "halfwide", "halfwide, drop-in", "FBGEMM", "FBGEMM, experimental"

Batches = list[tuple[Tensor, Tensor]]
Bags = Callable[[Tensor, Tensor], Tensor]


def find_fbgemm(device: torch.device) -> tuple[Any, str | None]:
    """FBGEMM's module of classes and its version, if there is a build for this GPU."""
    if device.type != "cuda" or not importlib.util.find_spec("fbgemm_gpu"):
        return None, None
    with contextlib.redirect_stdout(sys.stderr):
        package = importlib.import_module("fbgemm_gpu")
        if getattr(package, "__variant__", None) == "cpu":
            return None, None
        return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training"), package.__version__


def make_ours(workload: Workload, device: torch.device, **more: Any) -> hw.nn.EmbeddingBags:
    optimizer = hw.optim.RowwiseAdagrad()
    return hw.nn.EmbeddingBags(
        workload.tables, optimizer, dtype=workload.dtype, out_dtype=workload.out_dtype, device=device, **more
    )


def make_fbgemm(library: Any, workload: Workload, device: torch.device, location: str = "DEVICE", **more: Any) -> Any:
    types = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}
    place = library.EmbeddingLocation[location], library.ComputeDevice.CUDA
    bags = library.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table, *place) for table in workload.tables],
        weights_precision=library.SparseType[types[workload.dtype]],
        cache_precision=library.SparseType[types[workload.dtype]],
        output_dtype=library.SparseType[types[workload.out_dtype]],
        optimizer=library.OptimType.EXACT_ROWWISE_ADAGRAD,
        device=device,
        **more,
    )
    bags.init_embedding_weights_uniform(-1, 1)
    return bags


def with_kernel(bags: Any, experimental: bool, run: Callable[..., Any]) -> Callable[..., Any]:
    """`use_experimental_tbe` only sets this attribute, so one copy of the tables serves both forward kernels."""
    assert isinstance(bags.is_experimental, bool)

    def call(*arguments: Tensor) -> Any:
        bags.__dict__["is_experimental"] = experimental
        return run(*arguments)

    return call


def make_gradient(workload: Workload, device: torch.device) -> Tensor:
    """Its values sum exactly, so the check sees even one lost lookup of a hot row."""
    values = torch.randn(workload.batch, sum(workload.widths), device=device).clamp_(-3, 3)
    return values.div_(estimates.GRID).round_().mul_(estimates.GRID).to(workload.out_dtype)


def stepper(bags: Bags, batches: Batches, gradient: Tensor) -> Callable[[], None]:
    turns = itertools.cycle(batches)
    return lambda: bags(*next(turns)).backward(gradient)


def reader(bags: Bags, batches: Batches) -> Callable[[], Tensor]:
    turns = itertools.cycle(batches)
    return torch.no_grad()(lambda: bags(*next(turns)))


def moved_bytes(workload: Workload, batches: Batches, gradient: Tensor) -> dict[str, int]:
    """Each distinct row is read in the forward pass, then read and written. All else moves once in each pass."""
    indices = batches[0][0]
    by_table = zip(indices.view(len(workload.widths), -1), workload.widths, strict=True)
    rows = sum(len(own.unique()) * width for own, width in by_table) * workload.dtype.itemsize
    rest = gradient.nbytes + indices.nbytes
    return {"step": 3 * rows + 2 * rest, "forward": rows + rest}


def rivals_of(name: str, workload: Workload, ours: Bags, device: torch.device) -> dict[str, Bags]:
    rivals, (library, _) = {OURS: ours}, find_fbgemm(device)
    if library:
        theirs = make_fbgemm(library, workload, device)
        rivals |= {who: with_kernel(theirs, who == PEER_V2, theirs) for who in (PEER, PEER_V2)}
        if name == workloads.EAGER:
            rivals[DROP_IN] = make_fbgemm(drop_in, workload, device)
    return rivals


def race(runs: dict[str, Callable[[], object]], device: torch.device, floor: float | None) -> dict[str, Any]:
    """The peer gets every benefit: the better of its kernels, and its time without the gaps between them."""
    times = timing.queued_microseconds(runs, device)
    busy = {name: timing.kernel_microseconds(runs[name], device) for name in (PEER, PEER_V2) if name in runs}
    peer = min((min(spent, times[name]) for name, spent in busy.items()), default=None)
    speedup = None if peer is None else peer / times[OURS]
    return {"microseconds": times, "peer_microseconds": peer, "floor_microseconds": floor, "speedup": speedup}


def judge(bags: hw.nn.EmbeddingBags, batch: tuple[Tensor, Tensor], gradient: Tensor) -> judging.Verdict:
    """One step, against float64 on the first and the last table."""
    count, passes = len(bags.tables), [(oracle.Batch(*batch), gradient)]
    return verdicts.judge_step(bags, oracle.Model(bags.tables, range(count)), passes, tables=[0, count - 1])


def describe_verdict(verdict: judging.Verdict) -> dict[str, Any]:
    calls = [{"op": call.op, "route": call.route, "config": call.config and str(call.config)} for call in verdict.calls]
    return {"calls": calls, "right": verdict.fault is None, "fault": verdict.fault}


def _measure(name: str, workload: Workload, device: torch.device, limits: dict[str, float]) -> dict[str, Any]:
    ours, batches = make_ours(workload, device), workloads.make_batches(workload, device)
    gradient = make_gradient(workload, device)
    verdict, rivals = judge(ours, batches[0], gradient), rivals_of(name, workload, ours, device)
    moved = moved_bytes(workload, batches, gradient)
    floors = {part: meters.floor_microseconds(limits, count) for part, count in moved.items()}
    steps = {who: stepper(bags, batches, gradient) for who, bags in rivals.items()}
    return {
        "workload": name,
        "lookups": workload.lookups,
        **describe_verdict(verdict),
        "step": race(dict(steps), device, floors["step"]),
        "forward": race({who: reader(bags, batches) for who, bags in rivals.items()}, device, floors["forward"]),
    }


def _eager(workload: Workload, device: torch.device) -> dict[str, Any]:
    batches, gradient = workloads.make_batches(workload, device), make_gradient(workload, device)
    rivals = rivals_of(workloads.EAGER, workload, make_ours(workload, device), device)
    steps = {who: stepper(bags, batches, gradient) for who, bags in rivals.items()}
    times = timing.host_microseconds(steps, device, waits=True)
    peer = min((times[name] for name in (PEER, PEER_V2) if name in times), default=None)
    return {"workload": workloads.EAGER, "microseconds": times, "speedup": peer and peer / times[OURS]}


def _growth(name: str, workload: Workload, device: torch.device) -> Iterator[dict[str, Any]]:
    """Ten times the rows is reached from below, as ten times a workload's might not fit."""
    changes = {
        "as it is": workload,
        "ten times the batch": replace(workload, batch=10 * workload.batch),
        "ten times the bag": replace(workload, bag=10 * workload.bag),
        "a tenth of the rows": replace(workload, rows=workload.rows // 10),
    }
    for change, changed in changes.items():
        gradient = make_gradient(changed, device)
        step = stepper(make_ours(changed, device), workloads.make_batches(changed, device), gradient)
        spent, (_, peak) = (
            timing.queued_microseconds({OURS: step}, device)[OURS],
            meters.with_extra_bytes(step, device),
        )
        scratch = peak and peak - gradient.nbytes  # the output is no scratch
        yield {
            "workload": name,
            "change": change,
            "lookups": changed.lookups,
            "microseconds": spent,
            "scratch_bytes": scratch,
        }
        del step


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "bags" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    shrinks = small or device.type != "cuda"
    chosen = {name: workloads.shrunk(own) if shrinks else own for name, own in workloads.WORKLOADS.items()}
    # First, because a profiler that has once been started slows every later launch.
    eager = _eager(chosen[workloads.EAGER], device) if device.type == "cuda" else None
    rows: list[dict[str, Any]] = []
    growth: list[dict[str, Any]] = []
    for name, workload in output.progress(list(chosen.items()), "Embedding bags"):
        with output.unless_out_of_memory(name, skipped):
            rows.append(_measure(name, workload, device, limits))
            growth += _growth(name, workload, device) if name in workloads.GROWN else []
    steps = [row["step"] for row in rows if not chosen[row["workload"]].ragged]  # the targets are set on these
    speedups = [step["speedup"] for step in steps if step["speedup"]]
    summary = {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups)} if speedups else {}
    return {"fbgemm": find_fbgemm(device)[1], **summary, "rows": rows, "eager": eager, "growth": growth}


def print_races(title: str, rows: list[dict[str, Any]], part: str) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        own = row[part]
        times = own["microseconds"][OURS], own["peer_microseconds"], own["floor_microseconds"]
        speed, verdict = f"{own['speedup']:.2f}x" if own["speedup"] else "", "right" if row["right"] else "WRONG"
        return [row["workload"], row["calls"][0]["route"], *map(output.microseconds, times), speed, verdict]

    output.print_table(title, ("workload", "route", OURS, PEER, "floor", "speed", "result"), list(map(cells, rows)))


def print_report(bags: dict[str, Any]) -> None:
    summary = "no peer, as FBGEMM is not installed for this device"
    if "geomean" in bags:
        summary = f"{bags['geomean']:.2f}x the speed of FBGEMM {bags['fbgemm']}, and {bags['worst']:.2f}x at worst"
    for part, title in (("step", f"Embedding bags, a training step: {summary}"), ("forward", "The forward pass alone")):
        print_races(title, bags["rows"], part)
    if bags["eager"]:
        times = [(who, output.microseconds(spent)) for who, spent in bags["eager"]["microseconds"].items()]
        output.print_table(f"Eager wall time, {bags['eager']['workload']}", ["module", "a step"], times)
    output.print_table(
        "Growth",
        ["workload", "change", "a step", "scratch"],
        [
            (
                row["workload"],
                row["change"],
                output.microseconds(row["microseconds"]),
                output.mebibytes(row["scratch_bytes"]),
            )
            for row in bags["growth"]
        ],
    )
