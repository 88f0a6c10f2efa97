"""The measurements of `halfwide bench cache`: the step of `bench bags`, on tables in host memory."""

import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.embedding import measure, workloads
from halfwide.bench.embedding.measure import PEER
from halfwide.bench.embedding.workloads import Batch, Workload
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row

SHARE = 0.05  # of the rows that the cache holds
BATCHES = 64  # many more than the cache holds, so that a warm one keeps missing
DENSE_SIDE, DENSE_PRODUCTS = 4096, 16  # the size and the count of the BF16 GEMMs that stand for the rest of a model


class Variant(NamedTuple):
    algorithm: str | None  # None for no cache
    pipelined: bool = False


VARIANTS = {
    "host + 5% cache": Variant("lru"),
    "the same, LFU": Variant("lfu"),
    "prefetched beside a dense model": Variant("lru", pipelined=True),
    "host, no cache": Variant(None),
}


def _module(who: str, workload: Workload, variant: Variant, device: torch.device) -> Any:
    """`uvm_host_mapped` pins FBGEMM's tables as ours are. Its cache has the tables' type."""
    if who == OURS:
        cache = hw.Cache(SHARE, variant.algorithm) if variant.algorithm else None
        return measure.make_ours(workload, device, locations="cached" if cache else "host", cache=cache)
    library = measure.find_fbgemm(device).library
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


def _hit_rate(bags: Any, workload: Workload, batches: list[Batch], gradient: Tensor) -> float:
    """The share of each batch's distinct rows that are cached when it comes."""
    hits = rows = 0
    for batch in batches:
        keys = _distinct_keys(workload, batch.indices)
        cached = bags.cached_rows() if isinstance(bags, hw.nn.EmbeddingBags) else bags.lxu_cache_state
        hits, rows = hits + int(torch.isin(keys, cached).sum()), rows + len(keys)
        bags(*batch).backward(gradient)
    return hits / rows


def _dense_model(device: torch.device) -> timing.Run:
    square = torch.randn(2 * [DENSE_SIDE if device.type == "cuda" else 16], dtype=torch.bfloat16, device=device)
    return lambda: [square @ square for _ in range(DENSE_PRODUCTS)][-1]


def _pipeline(bags: Any, batches: list[Batch], gradient: Tensor, dense: timing.Run) -> timing.Run:
    """The next batch is prefetched on a side stream, between this one's forward pass and the dense model."""
    side = None if isinstance(bags, hw.nn.EmbeddingBags) else torch.cuda.Stream(gradient.device, priority=-1)

    def prefetch(batch: Batch) -> None:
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
    pinned = torch.zeros(2**26, dtype=torch.uint8, pin_memory=True)
    copy = functools.partial(pinned.to(device).copy_, pinned, non_blocking=True)
    return pinned.nbytes / timing.queued_microseconds({"copy": copy}, device)["copy"] / 1e3


def _cache_figures(bags: Any, workload: Workload, drawn: list[Batch], gradient: Tensor, memory: dict[str, int]) -> Row:
    """A cache's size, hit rates and overheads. The steps so far have rotated through the first half of `drawn`.

    LFU learns such a rotation by heart, so the rate is also taken on the second half, which is new to it.
    """
    if isinstance(bags, hw.nn.EmbeddingBags):
        bags.cache_statistics(reset=True)  # the floor counts only warm steps
        line_bytes = math.prod(bags.cache_shape or ()) * workload.widths[0] * workload.dtype.itemsize
    else:
        line_bytes = bags.lxu_cache_weights.nbytes
    figures = {"line_bytes": line_bytes, "hit_rate": _hit_rate(bags, workload, drawn[: len(drawn) // 2], gradient)}
    figures["hit_rate_on_new_batches"] = _hit_rate(bags, workload, drawn[len(drawn) // 2 :], gradient)
    if memory:  # the GPU's, beyond the lines, the optimizer's state and the output
        built = memory["module"] - line_bytes - 4 * workload.rows * len(workload.widths)
        figures |= {"kept_bytes": built + memory["steps"], "peak_bytes": built + memory["steps_peak"] - gradient.nbytes}
    return figures


def _floor(ours: hw.nn.EmbeddingBags, workload: Workload, indices: Tensor, bus: float | None) -> float | None:
    """The rows that go towards the device in a step, at the rate of a plain copy. Those that go back overlap them."""
    rows = 2.0 * len(_distinct_keys(workload, indices))
    if ours.cache_shape:
        counted = ours.cache_statistics()
        rows = (counted.missed_rows + counted.unplaced_rows) / counted.batches
    return bus and rows * workload.widths[0] * workload.dtype.itemsize / bus / 1e3


def _gathers(ours: hw.nn.EmbeddingBags, workload: Workload, device: torch.device) -> dict[str, float]:
    """What the host's memory allows: torch reading as many rows as a step misses, and doing nothing else."""
    counted = ours.cache_statistics()
    rows = ours.get_buffer("host_weights").view(-1, workload.widths[0])
    picks = torch.randint(len(rows), (counted.missed_rows // counted.batches,), device=device)
    orders = {"at random": picks, "in order": picks.sort().values}
    gathers = {order: functools.partial(rows.index_select, 0, own) for order, own in orders.items()}
    return timing.queued_microseconds(gathers, device)


def _measure(name: str, workload: Workload, drawn: list[Batch], device: torch.device, bus: float | None) -> Row:
    variant = VARIANTS[name]
    batches = drawn[: len(drawn) // 2]
    memory: dict[str, dict[str, int]] = {OURS: {}, PEER: {}} if measure.find_fbgemm(device).library else {OURS: {}}
    gradient = measure.make_gradient(workload, device)
    dense = _dense_model(device)
    make_step = functools.partial(_pipeline, dense=dense) if variant.pipelined else measure.stepper
    modules: dict[str, Any] = {}
    steps: dict[str, timing.Run] = {}
    for who, found in memory.items():
        with _memory(found, "module", device):
            modules[who] = _module(who, workload, variant, device)
        with _memory(found, "steps", device):
            steps[who] = make_step(modules[who], batches, gradient)
            for _ in batches if variant.algorithm else batches[:1]:
                steps[who]()

    row: Row = {"workload": name}
    if variant.pipelined:  # kernels overlap, so the sum of their times means nothing
        times = timing.queued_microseconds(steps | {"dense model": dense}, device)
        floor = times.pop("dense model")
        row["step"] = measure.comparison(times, times.get(PEER), floor)
    else:
        if variant.algorithm:
            row["caches"] = {who: _cache_figures(modules[who], workload, drawn, gradient, memory[who]) for who in steps}
            row["gather_microseconds"] = _gathers(modules[OURS], workload, device)
        if PEER in modules:  # both kernels draw from one rotation, or the second would find the first one's rows
            steps |= measure.with_each_kernel(modules[PEER], steps[PEER])
        row["step"] = measure.benchmark(steps, device, _floor(modules[OURS], workload, batches[0].indices, bus))
    return row | measure.describe_verdict(measure.judge(modules[OURS], drawn[-1], gradient))


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "cache" section."""
    workload = workloads.shrunk(workloads.HOSTED) if small or device.type != "cuda" else workloads.HOSTED
    drawn = workloads.make_batches(workload, device, 2 * BATCHES if device.type == "cuda" else 8)
    bus = _bus_gb_per_s(device)
    rows = []
    for name in track(VARIANTS, "Tables in host memory"):
        with unless_out_of_memory(name, skipped):
            rows.append(measured(_measure(name, workload, drawn, device, bus)))
    return {
        "fbgemm": measure.find_fbgemm(device).version,
        "lookups": workload.lookups,
        "bus_gb_per_s": bus,
        "rows": rows,
    }
