"""The row that all whole-model sections share: a workload, and for each way its errors, routes, time and memory."""

import functools
import gc
import importlib.metadata
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

import halfwide as hw
from halfwide.bench import meters
from halfwide.cli import output

OURS = "halfwide"  # and how the names of our other ways start

Row = dict[str, Any]
Errors = dict[str, float]
Workload = Callable[[torch.device, bool, list[str]], Iterator[Row]]  # (device, shrunk, skipped)

_OLDEST_TRANSFORMERS = "5.7"
_SECONDS = 0.4  # of timing for each way, within these counts of rounds
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30


class Way(NamedTuple):
    step: Callable[[], object]
    check: Callable[[], Errors]  # runs the same code as `step`, and so warms it up
    held_bytes: int  # what it keeps between steps. Ways share much of it, so the allocator can't say.


def way_of(step: Callable[..., object], check: Callable[..., Errors], given: Sequence[Any], held_bytes: int) -> Way:
    return Way(functools.partial(step, *given), functools.partial(check, *given), held_bytes)


def bytes_of(*holders: torch.nn.Module | Iterable[Tensor]) -> int:
    groups = [[*own.parameters(), *own.buffers()] if isinstance(own, torch.nn.Module) else own for own in holders]
    storages = [tensor.untyped_storage() for group in groups for tensor in group]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def worst(errors: Iterable[float]) -> float:
    """Unlike `max`, it never passes over a NaN."""
    return float(torch.tensor([*errors]).max())


def routes_of(calls: list[hw.Call]) -> dict[str, list[str]]:
    return {call.op: sorted({other.route for other in calls if other.op == call.op}) for call in calls}


def _wall_microseconds(step: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The host's time counts, as it does for whoever runs the model."""
    wait = functools.partial(torch.get_device_module(device).synchronize, device)
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats * 1e6


def race(ways: Mapping[str, Way], device: torch.device, repeats: int = 1) -> dict[str, dict[str, Any]]:
    """Check every way before any takes a step, then time them in turns of `repeats` steps, in both orders."""
    found: dict[str, dict[str, Any]] = {}
    for name, way in ways.items():
        with hw.trace() as calls:
            found[name] = {"errors": way.check(), "routes": routes_of(calls)}
    times: dict[str, list[float]] = {name: [] for name in ways}

    def take_turn(name: str) -> None:
        times[name].append(_wall_microseconds(ways[name].step, device, repeats))

    on_gpu, deadline = device.type == "cuda", time.perf_counter() + _SECONDS * len(ways)
    for index in range(_MOST_ROUNDS if on_gpu else 1):
        for name in list(ways)[:: -1 if index % 2 else 1]:
            turn = functools.partial(take_turn, name)
            added = meters.peak_bytes(turn, device) if on_gpu else turn()  # the first may make an optimizer's state
            found[name]["peak_bytes"] = None if added is None else ways[name].held_bytes + added
        if index + 1 >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: {"microseconds": statistics.median(times[name]), **found[name]} for name in ways}


def make(workload: str, description: str, ways: Mapping[str, dict[str, Any]], bounds: Errors) -> Row:
    """Only our ways are judged. The others' errors are there for scale."""
    ours = {name: way for name, way in ways.items() if name.startswith(OURS)}
    right = all(way["routes"] and way["errors"][of] <= bound for way in ours.values() for of, bound in bounds.items())
    return {
        "workload": workload,
        "description": description,
        "right": right,
        "bounds": bounds,
        "ways": {**ours, **ways},
    }


def section(
    workloads: Mapping[str, Workload], device: torch.device, small: bool, skipped: list[str], torch_only: str = ""
) -> dict[str, Any]:
    """Run each workload that can run. All but `torch_only` need transformers."""
    version = importlib.metadata.version("transformers") if importlib.util.find_spec("transformers") else None
    rows: list[Row] = []
    for name, workload in output.progress(list(workloads.items()), "Whole models"):
        if name != torch_only and (version is None or TorchVersion(version) < _OLDEST_TRANSFORMERS):
            skipped.append(name)
            output.messages.print(f'Skipped {name}: it needs pip install "transformers>={_OLDEST_TRANSFORMERS}"')
            continue
        with output.unless_out_of_memory(name, skipped):
            rows += workload(device, small or device.type != "cuda", skipped)
        gc.collect()  # a model's hooks hold it in a cycle, and the next model needs its memory
        torch.cuda.empty_cache()
    return {"transformers": version, "rows": rows}


def costs(way: dict[str, Any]) -> dict[str, str]:
    peak = way["peak_bytes"]
    return {"a step": output.microseconds(way["microseconds"]), "peak": f"{peak / 2**30:.2f} GiB" if peak else ""}


def print_rows(rows: list[Row], figures: Callable[[dict[str, Any]], dict[str, str]] = costs) -> None:
    for row in rows:
        output.print_table(
            f"{row['workload']}: {'right' if row['right'] else 'WRONG'}",
            ["", *figures(row["ways"][OURS]), *(f"error of {of}" for of in row["bounds"]), "routes"],
            [
                (
                    name,
                    *figures(way).values(),
                    *(f"{way['errors'][of]:.1e}" for of in row["bounds"]),
                    ", ".join(sorted({route for routes in way["routes"].values() for route in routes})),
                )
                for name, way in row["ways"].items()
            ],
        )
        output.console.print(f"{row['description']}\n")
