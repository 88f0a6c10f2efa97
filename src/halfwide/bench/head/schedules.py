"""`halfwide bench schedules`: the loss on each of the head's schedules, counted in vendor GEMMs, and short losses."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.gemm import peers
from halfwide.bench.head import measure
from halfwide.bench.head.measure import EAGER, GEMM, WORKLOADS, Batch, Loss, Shape, scorer, stepper
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, installed_version, route_and_config
from halfwide.bench.variants import unless_it_fails
from halfwide.testing import judging

RECOMPUTING = "recompute=True"
LIGER_SM90 = "Liger's Hopper kernel"

_SHORT_HEADS = {"SmolLM2-135M": (49152, 576), "Qwen3-0.6B": (151936, 1024), "Qwen3-8B": (151936, 4096)}
_SHORT_TOKENS = 256, 512, 1024, 2048
_SHORT_CALLS = 5  # in a row, before the host waits for the device
_BOUND = 2**-7  # on the relative L2 distance of two gradients, each of which is rounded to BF16 two or three times


class Workload(NamedTuple):
    shape: Shape
    entropy: bool = False
    frozen: bool = False
    max_scratch: int = hw.DEFAULT_SCRATCH
    is_short: bool = False  # then it is timed on the wall's clock, beside eager logits


def _workloads() -> Iterator[tuple[str, Workload]]:
    for name, shape in WORKLOADS.items():
        yield f"{name}, log-probs and entropy", Workload(shape, entropy=True)
        yield f"{name}, frozen weight", Workload(shape, frozen=True)
    yield "32768 tokens in 2 GiB", Workload((32768, 151936, 2048), max_scratch=2**31)
    for name, head in _SHORT_HEADS.items():
        for tokens in _SHORT_TOKENS:
            yield f"{name}, {tokens} tokens", Workload((tokens, *head), is_short=True)


def _objective(logprobs: Tensor, entropy: Tensor) -> Tensor:
    return -(logprobs + 0.01 * entropy).mean()


def _ours(workload: Workload, **keywords: Any) -> Loss:
    keywords["max_scratch"] = workload.max_scratch
    if workload.entropy:
        return lambda *batch: _objective(*hw.logprobs(*batch, return_entropy=True, **keywords))
    return functools.partial(hw.cross_entropy, **keywords)


def _liger_sm90(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """It waits for the device unless LIGER_SCALED_CE_SM90_VALIDATE_TARGETS is 0."""
    kernels = importlib.import_module("liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90")
    temperature, ignore_index, tiles_per_cluster, returns_entropy = 1.0, -100, 1, True
    loss, entropy = kernels.LigerFusedScaledCrossEntropySM90Function.apply(
        hidden, weight, targets, temperature, ignore_index, tiles_per_cluster, returns_entropy
    )
    return _objective(-loss, entropy)


def _error(steps: dict[str, timing.Run], batch: Batch) -> float:
    """Of our gradients, from those of `recompute=True`. That schedule is held to float64 first."""
    trained = batch._replace(weight=batch.weight.detach().requires_grad_())
    if not measure.are_small(measure.errors_of(trained, recompute=True)):
        return torch.inf
    found: Any = [steps[name]() for name in (OURS, RECOMPUTING)]
    pairs = zip(*found, strict=True)
    return judging.worst(
        float((ours - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32)) for ours, theirs in pairs
    )


def _measure(name: str, workload: Workload, device: torch.device, skipped: list[str]) -> Row:
    batch = measure.make_batch(*workload.shape, device)
    batch.weight.requires_grad_(not workload.frozen)
    steps = {OURS: stepper(_ours(workload), batch), RECOMPUTING: stepper(_ours(workload, recompute=True), batch)}
    with hw.trace() as calls:
        steps[OURS]()
    error = _error(steps, batch)
    if workload.entropy and device.type == "cuda" and installed_version("liger_kernel"):
        with unless_it_fails(f"{LIGER_SM90} on {name}", skipped):
            (step := stepper(_liger_sm90, batch))()
            steps[LIGER_SM90] = step
    if workload.is_short:
        steps[EAGER] = stepper(measure.narrow_loss, batch)
    peaks = {variant: meters.peak_bytes(step, device) for variant, step in steps.items()}
    if workload.is_short:
        times = timing.host_microseconds(steps, device, waits=True, repeats=_SHORT_CALLS)
    else:
        if vendor := peers.available(device, torch.bfloat16).get(peers.VENDOR):
            steps[GEMM] = scorer(lambda x, w, y: vendor(x, w), batch)
        times = timing.sustained_microseconds(steps, device)
    return {
        "workload": name,
        "shape": list(workload.shape),
        **route_and_config(calls[0]),
        "schedule": calls[0].schedule,
        "error": error,
        "right": error < _BOUND,
        "microseconds": times,
        "peak_bytes": peaks,
        "gradient_bytes": sum(tensor.nbytes for tensor in batch if tensor.requires_grad),
    }


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "schedules" section. Workloads that don't fit, and peers that fail, are added to `skipped`."""
    rows: list[Row] = []
    for name, workload in track(list(_workloads()), "The loss's schedules"):
        own = workload._replace(shape=measure.shrunk(workload.shape)) if small or device.type != "cuda" else workload
        with unless_out_of_memory(name, skipped):
            rows.append(measured(_measure(name, own, device, skipped)))
    return {"liger": installed_version("liger_kernel"), "rows": rows}
