"""The measurements of `halfwide bench experts`: the three products of an expert layer, in BF16 with uneven loads."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.cli import judging, meters, output, timing
from halfwide.cli.grouped import workloads
from halfwide.cli.grouped.workloads import Workload

OURS, SEPARATE = "halfwide", "separate views"
GRAPHED, GROUPED, GROUPED_THEN_ADD = "4 streams, graphed", "torch._grouped_mm", "torch._grouped_mm + add_"

_PARTS = {
    "accumulate": "Experts, weight gradient added into FP32",
    "forward": "Experts, forward",
    "dgrad": "Experts, input gradient",
    "wgrad": "Experts, weight gradient in BF16",
    "decode": "Experts, forward at decode size",
}
_CHECKED_FEATURES = 256  # at each end of a result, for two experts
_ERROR_BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 2**-8}

Run = Callable[[], Any]


class Layer(NamedTuple):
    x: Tensor
    grad: Tensor
    counts: list[int]
    sizes: Tensor
    ends: Tensor  # as torch takes the sizes


def _layer(workload: Workload, device: torch.device) -> Layer:
    counts = workloads.uneven_sizes(workload)
    x, grad = (_random(device, sum(counts), width) for width in (workload.in_features, workload.out_features))
    sizes = torch.tensor(counts, device=device)
    return Layer(x, grad, counts, sizes, sizes.cumsum(0).int())


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _graphed_streams(layer: Layer, out: Tensor) -> Run:
    """The strongest peer, though no training step can use it: its sizes are fixed when the graph is captured."""
    streams, graph = [torch.cuda.Stream() for _ in range(4)], torch.cuda.CUDAGraph()
    each = zip(layer.x.split(layer.counts), layer.grad.split(layer.counts), out, strict=True)
    busy = [(x, grad, own) for x, grad, own in each if len(x)]

    def run() -> None:
        main = torch.cuda.current_stream()
        for stream in streams:
            stream.wait_stream(main)
        for turn, (x, grad, own) in enumerate(busy):
            with torch.cuda.stream(streams[turn % len(streams)]):
                torch.addmm(own, grad.t(), x, out_dtype=torch.float32, out=own)
        for stream in streams:
            main.wait_stream(stream)

    run()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _working(makers: dict[str, Callable[[], Run]], device: torch.device) -> dict[str, Run]:
    """The peers that this GPU and this build of torch can run."""
    peers = {}
    for name, make in makers.items() if device.type == "cuda" else ():
        try:
            (run := make())()
            peers[name] = run
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (RuntimeError, TypeError) as error:
            output.messages.print(f"No {name} here: {str(error).splitlines()[0]}")
    return peers


def _error(layer: Layer, pair: Callable[[int, slice], tuple[Tensor, Tensor, Tensor]]) -> float:
    """The worst over the fullest and the last expert. `pair` gives an expert's result and its two factors."""
    errors, counts = [], layer.counts
    for expert in {counts.index(max(counts)), max(index for index, count in enumerate(counts) if count)}:
        result, a, b = pair(expert, slice(sum(counts[:expert]), sum(counts[: expert + 1])))
        for edge in (slice(_CHECKED_FEATURES), slice(-_CHECKED_FEATURES, None)):
            errors.append(judging.relative_error(result[:, edge], judging.product(a, b[:, edge])))
    return float(torch.tensor(errors).max())  # unlike Python's, this keeps a NaN


def _race(
    runs: dict[str, Run], layer: Layer, written: Tensor, error: float, matrix_bytes: float, limits: dict[str, float]
) -> dict[str, Any]:
    """The floor moves the rows once and `matrix_bytes`, or does the arithmetic, whichever takes longer."""
    device = layer.x.device
    with hw.trace() as calls:
        _, extra_bytes = meters.with_extra_bytes(runs[OURS], device)
    times = timing.device_microseconds(runs, device, seconds=0.6)
    moving = (layer.x.nbytes + layer.grad.nbytes + matrix_bytes) / limits["read_gb_per_s"] / 1e3
    return {
        "route": calls[0].route,
        "config": calls[0].config and str(calls[0].config),
        "microseconds": times,
        "speedups": {name: spent / times[OURS] for name, spent in times.items() if name not in (OURS, SEPARATE)},
        "floor_microseconds": max(moving, 2 * layer.x.numel() * layer.grad.shape[1] / limits["tflops"] / 1e6),
        "extra_bytes": extra_bytes,
        "error": error,
        "right": error < _ERROR_BOUNDS[written.dtype],
    }


def _busy_share(layer: Layer) -> float:
    return sum(map(bool, layer.counts)) / len(layer.counts)


def _accumulate(layer: Layer, shape: tuple[int, ...], limits: dict[str, float]) -> dict[str, Any]:
    x, grad, counts, sizes, ends = layer
    out = torch.zeros(shape, device=x.device)
    views = list(out)[::-1]  # as Megatron lays them out; it gives the sizes as a list
    runs: dict[str, Run] = {
        OURS: lambda: hw.grouped_wgrad(grad, x, sizes, out=out),
        SEPARATE: lambda: hw.grouped_wgrad(grad, x, counts, out=views),
    }
    errors = []
    for run in runs.values():
        out.zero_()
        run()
        errors.append(_error(layer, functools.partial(_halved, layer, run())))
    makers: dict[str, Callable[[], Run]] = {
        GRAPHED: lambda: _graphed_streams(layer, out),
        GROUPED_THEN_ADD: lambda: lambda: out.add_(torch._grouped_mm(grad.t(), x, ends)),
    }
    error, moved = float(torch.tensor(errors).max()), 2 * out.nbytes * _busy_share(layer)
    return _race(runs | _working(makers, x.device), layer, out, error, moved, limits)


def _halved(layer: Layer, added_twice: Tensor, expert: int, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    return added_twice[expert] / 2, layer.grad[rows].t(), layer.x[rows]


def _wgrad(layer: Layer, shape: tuple[int, ...], limits: dict[str, float]) -> dict[str, Any]:
    x, grad, _, sizes, ends = layer
    out = x.new_empty(shape)
    ours = functools.partial(hw.grouped_wgrad, grad, x, sizes, out=out, accumulate=False)
    ours()
    error = _error(layer, lambda expert, rows: (out[expert], grad[rows].t(), x[rows]))
    peers = _working({GROUPED: lambda: lambda: torch._grouped_mm(grad.t(), x, ends)}, x.device)
    return _race({OURS: ours, **peers}, layer, out, error, out.nbytes, limits)


def _product(layer: Layer, shape: tuple[int, ...], limits: dict[str, float], backward: bool = False) -> dict[str, Any]:
    source, weight = layer.grad if backward else layer.x, _random(layer.x.device, *shape)
    factor = weight if backward else weight.transpose(1, 2)
    ours = functools.partial(hw.grouped_mm, source, weight, layer.sizes, transposed=backward)
    result = ours()
    error = _error(layer, lambda expert, rows: (result[rows], source[rows], factor[expert]))
    peers = _working({GROUPED: lambda: lambda: torch._grouped_mm(source, factor, layer.ends)}, source.device)
    return _race({OURS: ours, **peers}, layer, result, error, weight.nbytes * _busy_share(layer), limits)


def _host_times(device: torch.device) -> dict[str, float]:
    """For 128 experts so small that the device keeps up with the host."""
    layer = _layer(Workload(128, 1024, 64, 64), device)
    x, grad, counts, sizes, ends = layer
    weight, out = _random(device, 128, 64, 64), torch.zeros(128, 64, 64, device=device)
    weights, views, factor = list(weight), list(out), weight.transpose(1, 2)
    runs: dict[str, Run] = {
        "grouped_mm, stacked": lambda: hw.grouped_mm(x, weight, sizes),
        "grouped_mm, lists": lambda: hw.grouped_mm(x, weights, counts),
        "grouped_wgrad, stacked": lambda: hw.grouped_wgrad(grad, x, sizes, out=out),
        "grouped_wgrad, lists": lambda: hw.grouped_wgrad(grad, x, counts, out=views),
    }
    peers = _working({GROUPED: lambda: lambda: torch._grouped_mm(x, factor, ends)}, device)
    return timing.host_microseconds(runs | peers, device)


def _summary(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    by_peer = {name: [row["speedups"][name] for row in rows if name in row["speedups"]] for name in rows[0]["speedups"]}
    return {name: {"geomean": statistics.geometric_mean(own), "worst": min(own)} for name, own in by_peer.items()}


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "experts" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    measures: dict[str, Callable[..., dict[str, Any]]] = {"accumulate": _accumulate, "wgrad": _wgrad}
    measures["dgrad"] = functools.partial(_product, backward=True)
    parts = {}
    for part, title in _PARTS.items():
        rows = []
        chosen = workloads.DECODING if part == "decode" else workloads.TRAINING
        for name, workload in output.progress(list(chosen.items()), title):
            own = workloads.shrunk(workload) if small or device.type != "cuda" else workload
            shape = own.experts, own.out_features, own.in_features
            with output.unless_out_of_memory(f"{name}, {part}", skipped):
                rows.append({"workload": name, **measures.get(part, _product)(_layer(own, device), shape, limits)})
        if rows:
            parts[part] = {"title": title, "against": _summary(rows), "rows": rows}
    return {"parts": parts, "host_microseconds": _host_times(device) if device.type == "cuda" else {}}


def print_report(experts: dict[str, Any]) -> None:
    for part in experts["parts"].values():
        timed = list(part["rows"][0]["microseconds"])
        summaries = [
            f"{own['geomean']:.2f}x the speed of {peer}, and {own['worst']:.2f}x at worst"
            for peer, own in part["against"].items()
        ]
        output.print_table(
            f"{part['title']}: {'; '.join(summaries) or 'no peer runs on this device'}",
            ["workload", "route", *timed, "floor", "error"],
            [
                (
                    row["workload"],
                    row["route"],
                    *(output.microseconds(row["microseconds"].get(name)) for name in timed),
                    output.microseconds(row["floor_microseconds"]),
                    f"{row['error']:.1e}" if row["right"] else "WRONG",
                )
                for row in part["rows"]
            ],
        )
    if host := experts["host_microseconds"]:
        times = [(name, output.microseconds(spent)) for name, spent in host.items()]
        output.print_table("Host time a call, 128 experts", ["call", "time"], times)
