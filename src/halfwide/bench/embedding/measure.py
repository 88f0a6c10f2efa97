"""The measurements of `halfwide bench bags`: a step of forward, backward and rowwise Adagrad, with bounds checked."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.embedding import workloads
from halfwide.bench.embedding.workloads import Batch, Workload
from halfwide.bench.meters import Trial
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, route_and_config, summarise
from halfwide.integrations import fbgemm as drop_in
from halfwide.testing import estimates, judging
from halfwide.testing.embedding import oracle, verdicts

DROP_IN = "halfwide, drop-in"
BARE_OP = "a bare torch op"
PEER = "FBGEMM"
PEER_V2 = "FBGEMM, experimental"

Bags = Callable[[Tensor, Tensor], Tensor]


class Fbgemm(NamedTuple):
    library: Any = None  # its module of classes
    version: str | None = None


def find_fbgemm(device: torch.device) -> Fbgemm:
    """Both fields are None unless there is a build for this GPU."""
    if device.type != "cuda" or not importlib.util.find_spec("fbgemm_gpu"):
        return Fbgemm()
    with contextlib.redirect_stdout(sys.stderr):
        package = importlib.import_module("fbgemm_gpu")
        if getattr(package, "__variant__", None) == "cpu":
            return Fbgemm()
        library = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    return Fbgemm(library, package.__version__)


def make_ours(workload: Workload, device: torch.device, **more: Any) -> hw.nn.EmbeddingBags:
    usual: dict[str, Any] = {
        "optimizer": hw.optim.RowwiseAdagrad(),
        "dtype": workload.dtype,
        "out_dtype": workload.out_dtype,
    }
    return hw.nn.EmbeddingBags(workload.tables, device=device, **usual | more)


def make_fbgemm(library: Any, workload: Workload, device: torch.device, location: str = "DEVICE", **more: Any) -> Any:
    types = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}
    place = library.EmbeddingLocation[location], library.ComputeDevice.CUDA
    bags = library.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table, *place) for table in workload.tables],
        weights_precision=library.SparseType[types[workload.dtype]],
        cache_precision=library.SparseType[types[workload.dtype]],
        output_dtype=library.SparseType[types[workload.out_dtype]],
        device=device,
        **{"optimizer": library.OptimType.EXACT_ROWWISE_ADAGRAD} | more,
    )
    bags.init_embedding_weights_uniform(-1, 1)
    return bags


def with_each_kernel(bags: Any, run: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """`run` under each of the two forward kernels of FBGEMM's `bags`.

    `use_experimental_tbe` only sets an attribute, so one copy of the tables serves both.
    """
    assert isinstance(bags.is_experimental, bool)

    def call(experimental: bool, *arguments: Any) -> Any:
        bags.__dict__["is_experimental"] = experimental
        return run(*arguments)

    return {PEER: functools.partial(call, False), PEER_V2: functools.partial(call, True)}


def make_gradient(workload: Workload, device: torch.device) -> Tensor:
    """Its values sum exactly, so the check sees even one lost lookup of a hot row."""
    values = torch.randn(workload.batch, sum(workload.widths), device=device).clamp_(-3, 3)
    return values.div_(estimates.GRID).round_().mul_(estimates.GRID).to(workload.out_dtype)


def stepper(bags: Bags, batches: list[Batch], gradient: Tensor) -> timing.Run:
    turns = itertools.cycle(batches)
    return lambda: bags(*next(turns)).backward(gradient)


def _reader(bags: Bags, batches: list[Batch]) -> timing.Run:
    turns = itertools.cycle(batches)
    return torch.no_grad()(lambda: bags(*next(turns)))


def _modules(name: str, workload: Workload, ours: Bags, device: torch.device) -> dict[str, Bags]:
    modules = {OURS: ours}
    if library := find_fbgemm(device).library:
        theirs = make_fbgemm(library, workload, device)
        modules |= with_each_kernel(theirs, theirs)
        if name == workloads.EAGER:
            modules[DROP_IN] = make_fbgemm(drop_in, workload, device)
    return modules


def comparison(times: dict[str, float], peer: float | None, floor: float | None) -> Row:
    speedup = peer and peer / times[OURS]
    return {"microseconds": times, "peer_microseconds": peer, "floor_microseconds": floor, "speedup": speedup}


def benchmark(variants: dict[str, timing.Run], device: torch.device, floor: float | None) -> Row:
    """The peer gets every benefit: the better of its kernels, and its time without the gaps between them."""
    times = timing.queued_microseconds(variants, device)
    peers = [name for name in (PEER, PEER_V2) if name in variants]
    peer = min((min(timing.kernel_microseconds(variants[name], device), times[name]) for name in peers), default=None)
    return comparison(times, peer, floor)


def judge(
    bags: hw.nn.EmbeddingBags, batch: Batch, gradient: Tensor, weights: Tensor | None = None, pooling: str = "sum"
) -> judging.Verdict:
    """One step, against float64 on the first and the last table."""
    count = len(bags.tables)
    passes = [(oracle.Batch(batch.indices, batch.offsets, weights), gradient)]
    return verdicts.judge_step(bags, oracle.Model(bags.tables, range(count), pooling), passes, tables=[0, count - 1])


def describe_verdict(verdict: judging.Verdict) -> Row:
    calls = [{"op": call.op, **route_and_config(call)} for call in verdict.calls]
    return {"calls": calls, "right": verdict.fault is None, "fault": verdict.fault}


def make_trials(name: str, workload: Workload, device: torch.device) -> tuple[judging.Verdict, dict[str, Trial]]:
    """The verdict on one step, and the trials of the forward pass and of the whole step."""
    ours = make_ours(workload, device)
    batches = workloads.make_batches(workload, device)
    gradient = make_gradient(workload, device)
    verdict = judge(ours, batches[0], gradient)
    modules = _modules(name, workload, ours, device)
    # Each distinct row is read in the forward pass, then read and written. All else moves once in each pass.
    by_table = zip(batches[0].indices.view(len(workload.widths), -1), workload.widths, strict=True)
    row_bytes = sum(len(indices.unique()) * width for indices, width in by_table) * workload.dtype.itemsize
    other_bytes = gradient.nbytes + batches[0].indices.nbytes
    forward = {who: _reader(bags, batches) for who, bags in modules.items()}
    step = {who: stepper(bags, batches, gradient) for who, bags in modules.items()}
    return verdict, {
        "forward": Trial(forward, verdict.fault is None, moved_bytes=row_bytes + other_bytes),
        "step": Trial(step, verdict.fault is None, moved_bytes=3 * row_bytes + 2 * other_bytes),
    }


def _measure(name: str, workload: Workload, device: torch.device, limits: Limits) -> Row:
    verdict, trials = make_trials(name, workload, device)
    row = {"workload": name, "lookups": workload.lookups, **describe_verdict(verdict)}
    for part in ("step", "forward"):
        floor = meters.floor_microseconds(limits, trials[part].moved_bytes)
        row[part] = benchmark(trials[part].variants, device, floor)
    return row


def _bare_op(gradient: Tensor) -> timing.Run:
    """The least that a step through autograd takes: one kernel in each direction, on a tensor of the output's size."""
    leaf = torch.zeros_like(gradient, requires_grad=True)

    def step() -> None:
        (leaf * 2).backward(gradient)
        leaf.grad = None

    return step


def _eager(workload: Workload, device: torch.device) -> Row:
    """The wall time of a step whose pace the host sets."""
    batches = workloads.make_batches(workload, device)
    gradient = make_gradient(workload, device)
    modules = _modules(workloads.EAGER, workload, make_ours(workload, device), device)
    steps = {who: stepper(bags, batches, gradient) for who, bags in modules.items()}
    times = timing.host_microseconds(steps | {BARE_OP: _bare_op(gradient)}, device, waits=True)
    peer = min((times[name] for name in (PEER, PEER_V2) if name in times), default=None)
    return {"workload": workloads.EAGER, "microseconds": times, "speedup": peer and peer / times[OURS]}


def _growth(name: str, workload: Workload, device: torch.device) -> Iterator[Row]:
    """How a step's time and scratch follow each size. The rows are cut, since ten times as many might not fit."""
    changes = {
        "as it is": workload,
        "ten times the batch": replace(workload, batch=10 * workload.batch),
        "ten times the bag": replace(workload, bag=10 * workload.bag),
        "a tenth of the rows": replace(workload, rows=workload.rows // 10),
    }
    for change, changed in changes.items():
        gradient = make_gradient(changed, device)
        step = stepper(make_ours(changed, device), workloads.make_batches(changed, device), gradient)
        spent = timing.queued_microseconds({OURS: step}, device)[OURS]
        _, peak = meters.with_extra_bytes(step, device)
        scratch = peak and peak - gradient.nbytes  # the output is no scratch
        row = {"workload": name, "change": change, "lookups": changed.lookups}
        yield row | {"microseconds": spent, "scratch_bytes": scratch}
        del step


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "bags" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    shrinks = small or device.type != "cuda"
    chosen = {name: workloads.shrunk(own) if shrinks else own for name, own in workloads.WORKLOADS.items()}
    # First, because a profiler that has once been started slows every later launch.
    eager = _eager(chosen[workloads.EAGER], device) if device.type == "cuda" else None
    rows: list[Row] = []
    growth: list[Row] = []
    for name, workload in track(chosen.items(), "Embedding bags"):
        with unless_out_of_memory(name, skipped):
            rows.append(measured(_measure(name, workload, device, limits)))
            growth += _growth(name, workload, device) if name in workloads.GROWN else []
    steps = [row["step"] for row in rows if not chosen[row["workload"]].ragged]  # the summary is of fixed-length bags
    summary = summarise([step["speedup"] for step in steps if step["speedup"]])
    return {"fbgemm": find_fbgemm(device).version, **summary, "rows": rows, "eager": eager, "growth": growth}
