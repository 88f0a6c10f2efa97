"""The row that all whole-model sections share: a workload, and each variant's errors, routes, time and memory."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.progress import Track, measured, skip, unless_out_of_memory
from halfwide.bench.reports import OURS, Report, Row, installed_version

Errors = dict[str, float]
Workload = Callable[[torch.device, bool, list[str]], Iterator[Row]]  # (device, shrunk, skipped)

_OLDEST_TRANSFORMERS = "5.7"
_SECONDS = 0.4  # of timing for each variant, within these counts of rounds
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 30  # with fewer, a slow first step and one pause of the host could set the median


class Variant(NamedTuple):
    step: timing.Run
    check: Callable[[], Errors]  # runs the same code as `step`, and so warms it up
    held_bytes: int  # what it keeps between steps. Variants share much of it, so the allocator can't say.


def variant_of(step: Callable[..., object], check: Callable[..., Errors], given: Sequence[Any], held: int) -> Variant:
    """`step` and `check` both take the arguments `given`."""
    return Variant(functools.partial(step, *given), functools.partial(check, *given), held)


def bytes_of(*holders: torch.nn.Module | Iterable[Tensor]) -> int:
    """Each storage counts once."""
    groups = [[*own.parameters(), *own.buffers()] if isinstance(own, torch.nn.Module) else own for own in holders]
    storages = [tensor.untyped_storage() for group in groups for tensor in group]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def routes_of(calls: list[hw.Call]) -> dict[str, list[str]]:
    """The routes that each op took."""
    return {call.op: sorted({other.route for other in calls if other.op == call.op}) for call in calls}


def benchmark(variants: Mapping[str, Variant], device: torch.device, repeats: int = 1) -> dict[str, Row]:
    """Check every variant before any takes a step, then time them in turns of `repeats` steps, in both orders."""
    found: dict[str, Row] = {}
    for name, variant in variants.items():
        with hw.trace() as calls:
            found[name] = {"errors": variant.check(), "routes": routes_of(calls)}
    times: dict[str, list[float]] = {name: [] for name in variants}

    def take_turn(name: str) -> None:
        times[name].append(timing.wall_microseconds(variants[name].step, device, repeats))

    on_gpu = device.type == "cuda"
    deadline = time.perf_counter() + _SECONDS * len(variants)
    for index in range(_MOST_ROUNDS if on_gpu else 1):
        for name in list(variants)[:: -1 if index % 2 else 1]:
            turn = functools.partial(take_turn, name)
            added = meters.peak_bytes(turn, device) if on_gpu else turn()  # the first may make an optimizer's state
            found[name]["peak_bytes"] = None if added is None else variants[name].held_bytes + added
        if index + 1 >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: {"microseconds": statistics.median(times[name]), **found[name]} for name in variants}


def make(name: str, description: str, variants: dict[str, Row], bounds: Errors) -> Row:
    """Only our variants are judged, and they must have called halfwide. The others' errors are there for scale."""
    ours = {who: variant for who, variant in variants.items() if who.startswith(OURS)}
    errors = [own["errors"] for own in ours.values()]
    is_checked = all(errors) and set().union(*errors) == set(bounds)  # each variant by some bound, and each bound used
    within_bounds = all(error <= bounds[of] for own in errors for of, error in own.items())
    right = is_checked and within_bounds and all(own["routes"] for own in ours.values())
    return {"workload": name, "description": description, "right": right, "bounds": bounds, "ways": ours | variants}


def section(
    workloads: Mapping[str, Workload], device: torch.device, small: bool, skipped: list[str], track: Track
) -> Report:
    """Run each workload that can run. All but DLRM need transformers."""
    version = installed_version("transformers")
    rows: list[Row] = []
    for name, workload in track(workloads.items(), "Whole models"):
        if name != "DLRM" and (version is None or TorchVersion(version) < _OLDEST_TRANSFORMERS):
            skip(name, f'it needs pip install "transformers>={_OLDEST_TRANSFORMERS}"', skipped)
            continue
        with unless_out_of_memory(name, skipped):
            rows += map(measured, workload(device, small or device.type != "cuda", skipped))
        gc.collect()  # a model's hooks hold it in a cycle, and the next model needs its memory
        torch.cuda.empty_cache()
    return {"transformers": version, "rows": rows}
