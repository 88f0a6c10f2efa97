"""The three products of an expert layer in BF16, each checked against float64 and set beside its peers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench.grouped import workloads
from halfwide.bench.grouped.workloads import Workload
from halfwide.cli import output
from halfwide.testing import judging
from halfwide.testing.gemm.cases import Case, tolerance

OURS, SEPARATE = "halfwide", "separate views"
GRAPHED, GROUPED, GROUPED_THEN_ADD = "4 streams, graphed", "torch._grouped_mm", "torch._grouped_mm + add_"

_CHECKED_FEATURES = 256  # at each end of a result, for two experts

Run = Callable[[], Any]


class Layer(NamedTuple):
    x: Tensor
    grad: Tensor
    counts: list[int]
    sizes: Tensor
    ends: Tensor  # as torch takes the sizes

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.counts), self.grad.shape[1], self.x.shape[1]


class Trial(NamedTuple):
    """A product that has been checked, with its rivals."""

    runs: dict[str, Run]
    error: float
    right: bool
    moved_bytes: float
    operations: float


def make_layer(workload: Workload, device: torch.device) -> Layer:
    counts = workloads.uneven_sizes(workload)
    x, grad = (random(device, sum(counts), width) for width in (workload.in_features, workload.out_features))
    sizes = torch.tensor(counts, device=device)
    return Layer(x, grad, counts, sizes, sizes.cumsum(0).int())


def random(device: torch.device, *shape: int) -> Tensor:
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


def working(makers: dict[str, Callable[[], Run]], device: torch.device) -> dict[str, Run]:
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


def _trial(runs: dict[str, Run], layer: Layer, written: Tensor, error: float, matrix_bytes: float) -> Trial:
    """At the least, a product moves the rows once and `matrix_bytes`."""
    moved, operations = layer.x.nbytes + layer.grad.nbytes + matrix_bytes, 2 * layer.x.numel() * layer.grad.shape[1]
    longest_sum = max(layer.counts) if written.dim() == 3 else max(layer.shape[1:])
    bound = tolerance(Case(0, 0, longest_sum, out_dtype=written.dtype), "triton")
    return Trial(runs, error, error < bound, moved, operations)


def _busy_share(layer: Layer) -> float:
    return sum(map(bool, layer.counts)) / len(layer.counts)


def _accumulate(layer: Layer) -> Trial:
    x, grad, counts, sizes, ends = layer
    out = torch.zeros(layer.shape, device=x.device)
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
    return _trial(runs | working(makers, x.device), layer, out, error, moved)


def _halved(layer: Layer, added_twice: Tensor, expert: int, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    return added_twice[expert] / 2, layer.grad[rows].t(), layer.x[rows]


def _wgrad(layer: Layer) -> Trial:
    x, grad, _, sizes, ends = layer
    out = x.new_empty(layer.shape)
    ours = functools.partial(hw.grouped_wgrad, grad, x, sizes, out=out, accumulate=False)
    ours()
    error = _error(layer, lambda expert, rows: (out[expert], grad[rows].t(), x[rows]))
    peers = working({GROUPED: lambda: lambda: torch._grouped_mm(grad.t(), x, ends)}, x.device)
    return _trial({OURS: ours, **peers}, layer, out, error, out.nbytes)


def _product(layer: Layer, backward: bool = False) -> Trial:
    source, weight = layer.grad if backward else layer.x, random(layer.x.device, *layer.shape)
    factor = weight if backward else weight.transpose(1, 2)
    ours = functools.partial(hw.grouped_mm, source, weight, layer.sizes, transposed=backward)
    result = ours()
    error = _error(layer, lambda expert, rows: (result[rows], source[rows], factor[expert]))
    peers = working({GROUPED: lambda: lambda: torch._grouped_mm(source, factor, layer.ends)}, source.device)
    return _trial({OURS: ours, **peers}, layer, result, error, weight.nbytes * _busy_share(layer))


OF_PART: dict[str, Callable[[Layer], Trial]] = {
    "accumulate": _accumulate,
    "forward": _product,
    "dgrad": functools.partial(_product, backward=True),
    "wgrad": _wgrad,
    "decode": _product,
}
