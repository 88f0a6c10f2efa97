"""`halfwide bench drop-ins`: the wall time of a training step, beside torch's sparse modules with their optimizers."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.embedding import workloads
from halfwide.bench.embedding.measure import make_gradient
from halfwide.bench.embedding.workloads import Workload
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, route_and_config, summarise
from halfwide.testing import judging

SPARSE = "torch, sparse"

_RATE = 0.1
_BOUND = 1e-4  # on the relative error of the output, and of the first step's change to the table
_REPEATS = 20
_CHANGING_BATCHES = 509  # more than are timed, so that hardly a length comes twice


class Case(NamedTuple):
    workload: Workload
    mode: str | None  # None for `Embedding`
    padding_idx: int | None = None
    changes: bool = False  # each batch has another length, from half of the workload's up


class Given(NamedTuple):
    indices: Tensor
    gradient: Tensor


class Pair(NamedTuple):
    fused: hw.optim.Optimizer
    by_torch: Callable[..., torch.optim.Optimizer]


_SINGLE = Workload((128,), rows=1_000_000, batch=65536, bag=1, dtype=torch.float32)
_LARGE = Workload((128,), rows=1_000_000, batch=8192, bag=20, dtype=torch.float32)
CASES = {
    "Embedding": Case(_SINGLE, None),
    "Embedding, tokens": Case(Workload((1024,), rows=50_000, batch=16384, bag=1, dtype=torch.float32), None, 0),
    "Embedding, changing length": Case(_SINGLE, None, changes=True),
    "EmbeddingBag, sum": Case(_LARGE, "sum"),
    "EmbeddingBag, padded mean": Case(_LARGE, "mean", 0),
    "EmbeddingBag, small": Case(Workload((64,), rows=100_000, batch=512, bag=10, dtype=torch.float32), "sum"),
}
# SparseAdam adds its eps before the bias correction, so the two differ by more than rounding unless that is tiny.
OPTIMIZERS = {
    "SGD": Pair(hw.optim.SGD(_RATE), torch.optim.SGD),
    "Adagrad": Pair(hw.optim.Adagrad(_RATE, eps=1e-3), functools.partial(torch.optim.Adagrad, eps=1e-3)),
    "Adam": Pair(hw.optim.Adam(_RATE, eps=1e-12), functools.partial(torch.optim.SparseAdam, eps=1e-12)),
}


def _build(library: Any, case: Case, table: Tensor, **more: Any) -> Any:
    if case.mode is None:
        return library.Embedding.from_pretrained(table, freeze=False, padding_idx=case.padding_idx, **more)
    return library.EmbeddingBag.from_pretrained(table, False, mode=case.mode, padding_idx=case.padding_idx, **more)


def _batches(case: Case, device: torch.device) -> list[Given]:
    workload = case.workload
    shape = (workload.batch,) if case.mode is None else (workload.batch, workload.bag)
    gradient = make_gradient(workload, device).abs_()  # no sum cancels, since Adam's first step is its sign
    whole = [Given(batch.indices.view(shape), gradient) for batch in workloads.make_batches(workload, device)]
    if not case.changes:
        return whole
    lengths = random.Random(0).choices(range(workload.batch // 2, workload.batch + 1), k=_CHANGING_BATCHES)
    return [Given(own.indices[:length], gradient[:length]) for length, own in zip(lengths, itertools.cycle(whole))]


def _step(module: Any, optimizer: torch.optim.Optimizer | None, batches: Iterator[Given]) -> Tensor:
    indices, gradient = next(batches)
    out: Tensor = module(indices)
    out.backward(gradient)
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()
    return out


def _measure(name: str, case: Case, pair: Pair, device: torch.device) -> Row:
    workload = case.workload
    batches = _batches(case, device)
    table = torch.randn(workload.rows, *workload.widths, device=device)
    ours, theirs = (
        _build(hw.nn, case, table.clone(), optimizer=pair.fused),
        _build(nn, case, table.clone(), sparse=True),
    )
    optimizer = pair.by_torch(theirs.parameters(), lr=_RATE)
    steps = {
        OURS: functools.partial(_step, ours, None, itertools.cycle(batches)),
        SPARSE: functools.partial(_step, theirs, optimizer, itertools.cycle(batches)),
    }
    with hw.trace() as calls, torch.no_grad():
        with torch.enable_grad():
            outputs = steps[OURS](), steps[SPARSE]()
        changes = ours.weight - table, theirs.weight - table
        error = judging.worst(judging.relative_error(found, wanted.double()) for found, wanted in (outputs, changes))
    times = timing.host_microseconds(steps, device, waits=True, repeats=_REPEATS if device.type == "cuda" else 1)
    row = {"workload": name, "lookups": workload.lookups, **route_and_config(calls[0]), "microseconds": times}
    return row | {"speedup": times[SPARSE] / times[OURS], "error": error, "right": error < _BOUND}


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "drop-ins" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    rows: list[Row] = []
    for case_name, rule in track(list(itertools.product(CASES, OPTIMIZERS)), "Drop-ins"):
        name, case = f"{case_name}, {rule}", CASES[case_name]
        if small or device.type != "cuda":
            case = case._replace(workload=workloads.shrunk(case.workload))
        with unless_out_of_memory(name, skipped):
            rows.append(measured(_measure(name, case, OPTIMIZERS[rule], device)))
    return {**summarise([row["speedup"] for row in rows]), "rows": rows}
