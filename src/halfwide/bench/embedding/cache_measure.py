"""The measurements of `halfwide bench cache`: the step of `bench bags`, on tables in host memory."""

import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.embedding import measure, workloads
from halfwide.bench.embedding.measure import OURS, PEER, PEER_V2, Batches
from halfwide.bench.embedding.workloads import Workload
from halfwide.cli import output

SHARE = 0.05  # of the rows that the cache holds
BATCHES = 64  # many more than the cache holds, so that a warm one keeps missing
DENSE_SIDE, DENSE_PRODUCTS = 4096, 16  # square BF16 products stand for the rest of a model

Steps = dict[str, Callable[[], Any]]


class Variant(NamedTuple):
    algorithm: str | None  # None for no cache
    pipelined: bool = False


VARIANTS = {
    "host + 5% cache": Variant("lru"),
    "the same, LFU": Variant("lfu"),
    "prefetched beside a dense model": Variant("lru", pipelined=True),
    "host, no cache": Variant(None),
}


def _ours(workload: Workload, variant: Variant, device: torch.device) -> hw.nn.EmbeddingBags:
    cache = hw.Cache(SHARE, variant.algorithm) if variant.algorithm else None
    return measure.make_ours(workload, device, locations="cached" if cache else "host", cache=cache)


def _theirs(library: Any, workload: Workload, variant: Variant, device: torch.device) -> Any:
    """`uvm_host_mapped` pins its tables as ours are. Its cache has the tables' type."""
    return measure.make_fbgemm(
        library,
        workload,
        device,
        "MANAGED_CACHING" if variant.algorithm else "MANAGED",
        cache_algorithm=library.CacheAlgorithm[(variant.algorithm or "lru").upper()],
        cache_load_factor=SHARE,
        prefetch_pipeline=variant.pipelined,
        uvm_host_mapped=True,
    )


@contextlib.contextmanager
def _memory(found: dict[str, int], name: str, device: torch.device) -> Iterator[None]:
    """Note how much the block leaves allocated on the GPU, and the most that it held."""
    if device.type != "cuda":
        yield
        return
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    yield
    found[name] = torch.cuda.memory_allocated(device) - before
    found[f"{name}_peak"] = torch.cuda.max_memory_allocated(device) - before


def _distinct_keys(workload: Workload, indices: Tensor) -> Tensor:
    first_keys = workload.rows * torch.arange(len(workload.widths), device=indices.device)
    keys: Tensor = (indices.view(len(first_keys), -1) + first_keys[:, None]).unique()
    return keys


def _hit_rate(bags: Any, workload: Workload, batches: Batches, gradient: Tensor) -> float:
    """The share of each batch's distinct rows that are cached when it comes."""
    hits = rows = 0
    for batch in batches:
        keys = _distinct_keys(workload, batch[0])
        cached = bags.cached_rows() if isinstance(bags, hw.nn.EmbeddingBags) else bags.lxu_cache_state
        hits, rows = hits + int(torch.isin(keys, cached).sum()), rows + len(keys)
        bags(*batch).backward(gradient)
    return hits / rows


def _dense_model(device: torch.device) -> Callable[[], object]:
    square = torch.randn(2 * [DENSE_SIDE if device.type == "cuda" else 16], dtype=torch.bfloat16, device=device)
    return lambda: [square @ square for _ in range(DENSE_PRODUCTS)][-1]


def _pipeline(bags: Any, batches: Batches, gradient: Tensor, dense: Callable[[], object]) -> Callable[[], None]:
    """The next batch is prefetched on a side stream, between this one's forward pass and the dense model."""
    side = None if isinstance(bags, hw.nn.EmbeddingBags) else torch.cuda.Stream(gradient.device, priority=-1)

    def prefetch(batch: tuple[Tensor, Tensor]) -> None:
        if side is None:
            bags.prefetch(*batch)
            return
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            bags.prefetch(*batch, forward_stream=main)

    turns = itertools.pairwise(itertools.cycle(batches))
    prefetch(batches[0])
    if side is not None:  # after that, its backward pass waits
        torch.cuda.current_stream().wait_stream(side)

    def step() -> None:
        now, coming = next(turns)
        out = bags(*now)
        prefetch(coming)
        dense()
        out.backward(gradient)

    return step


def _bus_gb_per_s(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    far = torch.zeros(2**26, dtype=torch.uint8, pin_memory=True)
    near = far.to(device)
    return far.nbytes / timing.queued_microseconds({0: lambda: near.copy_(far, non_blocking=True)}, device)[0] / 1e3


def _overheads(found: dict[str, int], workload: Workload, line_bytes: int, gradient: Tensor) -> dict[str, int]:
    """GPU memory beyond the lines, the optimizer's state and the output: between steps, and at a step's peak."""
    if not found:
        return {}
    kept = found["module"] + found["steps"] - line_bytes - 4 * workload.rows * len(workload.widths)
    return {"kept_bytes": kept, "peak_bytes": kept - found["steps"] + found["steps_peak"] - gradient.nbytes}


def _describe_cache(
    bags: Any, workload: Workload, drawn: Batches, gradient: Tensor, memory: dict[str, int]
) -> dict[str, Any]:
    """LFU remembers a rotation, and its ties then decide what it hits. So new batches follow."""
    if isinstance(bags, hw.nn.EmbeddingBags):
        bags.cache_statistics(reset=True)  # the floor counts only warm steps
        line_bytes = math.prod(bags.cache_shape or ()) * workload.widths[0] * workload.dtype.itemsize
    else:
        line_bytes = bags.lxu_cache_weights.nbytes
    rates = [_hit_rate(bags, workload, half, gradient) for half in (drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :])]
    overheads = _overheads(memory, workload, line_bytes, gradient)
    return {"line_bytes": line_bytes, "hit_rate": rates[0], "hit_rate_on_new_batches": rates[1], **overheads}


def _floor(ours: hw.nn.EmbeddingBags, workload: Workload, indices: Tensor, bus: float | None) -> float | None:
    """The rows that go towards the device in a step, at the rate of a plain copy. Those that go back overlap them."""
    rows = 2.0 * len(_distinct_keys(workload, indices))
    if ours.cache_shape:
        counted = ours.cache_statistics()
        rows = (counted.missed_rows + counted.unplaced_rows) / counted.batches
    return bus and rows * workload.widths[0] * workload.dtype.itemsize / bus / 1e3


def _gathers(ours: hw.nn.EmbeddingBags, device: torch.device) -> dict[str, float]:
    """What the host's memory allows: torch reading as many rows as a step misses, and doing nothing else."""
    counted, rows = ours.cache_statistics(), ours.get_buffer("host_weights").view(-1, ours.tables[0][1])
    picks = torch.randint(len(rows), (counted.missed_rows // counted.batches,), device=device)
    orders = {"at random": picks, "in order": picks.sort().values}
    return timing.queued_microseconds(
        {name: functools.partial(rows.index_select, 0, own) for name, own in orders.items()}, device
    )


def _race_pipelines(steps: Steps, dense: Callable[[], object], device: torch.device) -> dict[str, Any]:
    """Kernels overlap, so the sum of their times means nothing. The floor is the dense model alone."""
    times = timing.queued_microseconds(steps | {"dense model": dense}, device)
    peer, floor = times.get(PEER), times.pop("dense model")
    speedup = peer and peer / times[OURS]
    return {"microseconds": times, "peer_microseconds": peer, "floor_microseconds": floor, "speedup": speedup}


def _measure(name: str, workload: Workload, drawn: Batches, device: torch.device, bus: float | None) -> dict[str, Any]:
    variant, (library, _), batches = VARIANTS[name], measure.find_fbgemm(device), drawn[: len(drawn) // 2]
    gradient, dense = measure.make_gradient(workload, device), _dense_model(device)
    make_step = functools.partial(_pipeline, dense=dense) if variant.pipelined else measure.stepper
    modules: dict[str, Any] = {}
    steps: Steps = {}
    memory: dict[str, dict[str, int]] = {who: {} for who in (OURS, PEER)[: 2 if library else 1]}
    for who, found in memory.items():
        with _memory(found, "module", device):
            modules[who] = (
                _ours(workload, variant, device) if who == OURS else _theirs(library, workload, variant, device)
            )
        with _memory(found, "steps", device):
            steps[who] = make_step(modules[who], batches, gradient)
            for _ in batches if variant.algorithm else batches[:1]:
                steps[who]()

    row: dict[str, Any] = {"workload": name}
    if variant.pipelined:
        row["step"] = _race_pipelines(steps, dense, device)
    else:
        if variant.algorithm:
            row["caches"] = {
                who: _describe_cache(modules[who], workload, drawn, gradient, memory[who]) for who in modules
            }
            row["gather_microseconds"] = _gathers(modules[OURS], device)
        if library:  # both kernels draw from one rotation, or the second would find the first one's rows
            steps |= {who: measure.with_kernel(modules[PEER], who == PEER_V2, steps[PEER]) for who in (PEER, PEER_V2)}
        row["step"] = measure.race(steps, device, _floor(modules[OURS], workload, batches[0][0], bus))
    return row | measure.describe_verdict(measure.judge(modules[OURS], drawn[-1], gradient))


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "cache" section."""
    workload = workloads.shrunk(workloads.HOSTED) if small or device.type != "cuda" else workloads.HOSTED
    drawn = workloads.make_batches(workload, device, 2 * BATCHES if device.type == "cuda" else 8)
    bus, rows = _bus_gb_per_s(device), []
    for name in output.progress(list(VARIANTS), "Tables in host memory"):
        with output.unless_out_of_memory(name, skipped):
            rows.append(_measure(name, workload, drawn, device, bus))
    return {
        "fbgemm": measure.find_fbgemm(device)[1],
        "lookups": workload.lookups,
        "bus_gb_per_s": bus,
        "rows": rows,
    }


def print_report(cache: dict[str, Any]) -> None:
    peer = (
        f"beside FBGEMM {cache['fbgemm']}"
        if cache["fbgemm"]
        else "with no peer, as FBGEMM is not installed for this device"
    )
    measure.print_races(f"Tables in host memory, a training step, {peer}", cache["rows"], "step")
    for row in cache["rows"][:1]:
        if gathers := row.get("gather_microseconds"):
            times = ", and ".join(f"{output.microseconds(spent)} {order}" for order, spent in gathers.items())
            output.console.print(f"torch reads the rows that a step of {row['workload']} misses in {times}.\n")
    output.print_table(
        "Their caches. Memory is the GPU's, beyond the lines and the optimizer's state",
        ["workload", "module", "lines", "hit rate", "on new batches", "memory kept", "at a step's peak"],
        [
            (
                row["workload"],
                who,
                output.mebibytes(own["line_bytes"]),
                *(f"{own[rate]:.2%}" for rate in ("hit_rate", "hit_rate_on_new_batches")),
                *(output.mebibytes(own.get(part)) for part in ("kept_bytes", "peak_bytes")),
            )
            for row in cache["rows"]
            for who, own in row.get("caches", {}).items()
        ],
    )
