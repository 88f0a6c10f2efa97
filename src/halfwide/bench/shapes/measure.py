"""Timing each shape's default route beside its peers and our other routes."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.embedding import measure as bags
from halfwide.bench.embedding.workloads import Workload as Bags
from halfwide.bench.gemm import measure as gemms
from halfwide.bench.grouped import trials as experts
from halfwide.bench.grouped.workloads import Workload as Experts
from halfwide.bench.grouped.workloads import shrunk as shrunk_experts
from halfwide.bench.head import measure as head
from halfwide.bench.meters import Trial
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, route_and_config
from halfwide.bench.shapes import workloads
from halfwide.testing.gemm import cases

Trials = Iterator[tuple[str, Trial]]  # of one shape, each with its name in the report

_HOPELESS = 3  # a baseline that takes this many times as long in one run is not run again
_BRIEF_MICROSECONDS = 2000  # a longer call needs no repeats

# These keep all logits for the backward pass, so they are baselines for `recompute=False` and not for the default.
_STORING: dict[str, head.Loss] = {
    "stored BF16 logits": head.narrow_loss,
    "stored FP32 logits": lambda hidden, weight, targets: F.cross_entropy(hw.logits(hidden, weight), targets),
}


def _gemm_trials(name: str, case: cases.Case, device: torch.device) -> Trials:
    trial, _ = gemms.make_trial(hw.logits, case, cases.make(case, device))
    yield name, trial


def _loss_trials(name: str, shape: head.Shape, device: torch.device) -> Trials:
    batch = head.make_batch(*shape, device)
    liger = head.liger(device)
    right, kept_right = (head.are_small(head.errors_of(batch, recompute)) for recompute in (None, False))

    def trial(make: Callable[..., timing.Run], losses: dict[str, head.Loss], right: bool, passes: int) -> Trial:
        """A pass is one GEMM, which moves the operands once: for the logits, or for a gradient."""
        variants = {who: make(loss, batch) for who, loss in losses.items()}
        moved_bytes = passes * (batch.hidden.nbytes + batch.weight.nbytes)
        return Trial(variants, right, moved_bytes, operations=passes * 2 * math.prod(shape))

    keeping = partial(hw.cross_entropy, recompute=False)
    yield f"{name}, forward", trial(head.scorer, {OURS: hw.cross_entropy, **liger, **_STORING}, right, passes=1)
    yield f"{name}, with backward", trial(head.stepper, {OURS: hw.cross_entropy, **liger}, right, passes=3)
    yield f"{name}, recompute=False", trial(head.stepper, {OURS: keeping, **liger, **_STORING}, kept_right, passes=3)


def _expert_trials(name: str, workload: Experts, device: torch.device) -> Trials:
    layer = experts.make_layer(workload, device)
    for part in ("forward", "dgrad", "accumulate"):
        _, make_trial = experts.PARTS[part]
        trial = make_trial(layer, False)  # DeepGEMM takes few of these shapes
        trial.variants.pop(experts.SEPARATE, None)  # it is ours too, and so no baseline
        yield f"{name}, {part}", trial


def _bag_trials(name: str, workload: Bags, device: torch.device) -> Trials:
    _, trials = bags.make_trials(name, workload, device)
    return ((f"{name}, {part}", trial) for part, trial in trials.items())


class Family(NamedTuple):
    shapes: Mapping[str, Any]
    shrunk: Callable[[Any], Any]
    trials: Callable[[str, Any, torch.device], Trials]
    many_kernels: bool = False  # in one call, so that the gaps between them count


FAMILIES = {
    "mm": Family(workloads.GEMMS, workloads.shrunk_gemm, _gemm_trials),
    "logprobs": Family(workloads.LOSSES, head.shrunk, _loss_trials, many_kernels=True),
    "grouped": Family(workloads.EXPERTS, shrunk_experts, _expert_trials),
    "bags": Family(workloads.BAGS, workloads.shrunk_bags, _bag_trials, many_kernels=True),
}


def _forced(route: str, run: timing.Run) -> object:
    with hw.options(route=route):
        return run()


def _measure(trial: Trial, many_kernels: bool, device: torch.device, limits: Limits) -> Row:
    ours = trial.variants[OURS]
    with hw.trace() as calls:
        ours()
    willing = [route for route, reason in calls[0].refused.items() if reason.startswith("not chosen")]
    variants = trial.variants | {f"{route} route": partial(_forced, route, ours) for route in willing}
    times = {}
    for name, run in variants.items():
        run()  # compiles
        times[name] = timing.once_microseconds(run, device)
    close = {name: run for name, run in variants.items() if times[name] < _HOPELESS * times[OURS]}
    if many_kernels:
        times |= timing.queued_microseconds(close, device, 8 if times[OURS] < _BRIEF_MICROSECONDS else 1)
    else:
        times |= timing.device_microseconds(close, device, seconds=0.1)
    baseline = min((name for name in times if name != OURS), key=times.__getitem__, default=None)
    return {
        **route_and_config(calls[0]),
        "right": trial.right,
        "microseconds": times,
        "rival": baseline,
        "speedup": baseline and times[baseline] / times[OURS],
        "floor_microseconds": meters.floor_microseconds(limits, trial.moved_bytes, trial.operations),
    }


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "shapes" section. Shapes that don't fit in the device's memory are added to `skipped`."""
    rows: list[Row] = []
    for title, family in FAMILIES.items():
        for name, shape in track(family.shapes.items(), f"Other shapes: {title}"):
            own = family.shrunk(shape) if small or device.type != "cuda" else shape
            with unless_out_of_memory(name, skipped):
                found = (  # a generator, so that no variable here keeps a shape's tensors while the next is made
                    {"family": title, "workload": workload, **_measure(trial, family.many_kernels, device, limits)}
                    for workload, trial in family.trials(name, own, device)
                )
                rows += map(measured, found)
    return {"rows": rows}
