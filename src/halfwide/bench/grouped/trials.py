"""The three GEMMs of an expert layer in BF16, each checked against float64 and set beside its peers."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide.bench.grouped import deepgemm, rehearsal, workloads
from halfwide.bench.grouped.deepgemm import DEEPGEMM
from halfwide.bench.grouped.workloads import Workload
from halfwide.bench.meters import Trial
from halfwide.bench.progress import log
from halfwide.bench.reports import OURS
from halfwide.bench.timing import Run
from halfwide.bench.variants import PORTABLE, first_line, on_portable
from halfwide.testing import judging
from halfwide.testing.gemm.cases import Case, tolerance

SEPARATE = "separate views"  # ours too, with a tensor for each expert
GRAPHED = "4 streams, graphed"
GROUPED = "torch._grouped_mm"

_CHECKED_FEATURES = 256  # at each end of a result, for two experts
_PEER_BOUND = 2**-7  # on the error of a peer whose operands we lay out. A slip in that would give about 1.


class Layer(NamedTuple):
    x: Tensor  # [tokens, in features]
    grad: Tensor  # [tokens, out features]
    counts: list[int]  # each expert's tokens
    sizes: Tensor  # the same on the device
    ends: Tensor  # their running total, which is what torch takes

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the weight: experts, out features, in features."""
        return len(self.counts), self.grad.shape[1], self.x.shape[1]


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
        if name.startswith(GROUPED) and rehearsal.is_fatal(device):
            continue
        try:
            (run := make())()
            peers[name] = run
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            log.warning("No %s here: %s", name, first_line(error))
    return peers


def _error(layer: Layer, pair: Callable[[int, slice], tuple[Tensor, Tensor, Tensor]]) -> float:
    """The worst over the fullest and the last expert. `pair` gives an expert's result and its two factors."""
    counts = layer.counts
    errors = []
    for expert in {counts.index(max(counts)), max(index for index, count in enumerate(counts) if count)}:
        result, a, b = pair(expert, slice(sum(counts[:expert]), sum(counts[: expert + 1])))
        for edge in (slice(_CHECKED_FEATURES), slice(-_CHECKED_FEATURES, None)):
            errors.append(judging.relative_error(result[:, edge], judging.exact_matmul(a, b[:, edge])))
    return judging.worst(errors)


def _wgrad_error(layer: Layer, out: Tensor, additions: int = 1) -> float:
    """Of a weight gradient that has been added to zero `additions` times."""
    return _error(layer, lambda expert, rows: (out[expert] / additions, layer.grad[rows].t(), layer.x[rows]))


def _trial(variants: dict[str, Run], layer: Layer, written: Tensor, error: float, matrix_bytes: float) -> Trial:
    """At the least, a GEMM moves the tokens' rows once, and `matrix_bytes` of weights or their gradients."""
    _, out_features, in_features = layer.shape
    longest_sum = max(layer.counts) if written.dim() == 3 else max(out_features, in_features)
    bound = tolerance(Case(0, 0, longest_sum, out_dtype=written.dtype), "triton")
    moved = layer.x.nbytes + layer.grad.nbytes + matrix_bytes
    return Trial(variants, error < bound, moved, operations=2 * layer.x.numel() * out_features, error=error)


def _busy_share(layer: Layer) -> float:
    return sum(map(bool, layer.counts)) / len(layer.counts)


def _checked(run: Run, error: float) -> Run:
    if not error < _PEER_BOUND:
        raise RuntimeError(f"its result is wrong, with a relative error of {error:.1e}")
    return run


def _deepgemm_wgrad(package: ModuleType, layer: Layer, out: Tensor) -> Run:
    run = deepgemm.grouped_wgrad(package, layer.grad, layer.x, deepgemm.padding(layer.counts, out.device), out)
    out.zero_()
    run()
    return _checked(run, _wgrad_error(layer, run(), additions=2))


def _accumulate(layer: Layer, extras: bool) -> Trial:
    x, grad, counts, sizes, ends = layer
    out = torch.zeros(layer.shape, device=x.device)
    views = list(out)[::-1]  # as Megatron lays them out; it gives the sizes as a list
    ours: dict[str, Callable[[], Any]] = {
        OURS: lambda: hw.grouped_wgrad(grad, x, sizes, out=out),
        SEPARATE: lambda: hw.grouped_wgrad(grad, x, counts, out=views),
    }
    errors = []
    for run in ours.values():
        out.zero_()
        run()
        errors.append(_wgrad_error(layer, run(), additions=2))
    makers: dict[str, Callable[[], Run]] = {
        GRAPHED: lambda: _graphed_streams(layer, out),
        f"{GROUPED} + add_": lambda: lambda: out.add_(_compat.grouped_mm(grad.t(), x, ends)),
    }
    if extras and (package := deepgemm.find(x.device)):
        makers[DEEPGEMM] = functools.partial(_deepgemm_wgrad, package, layer, out)
    moved = 2 * out.nbytes * _busy_share(layer)
    return _trial(ours | working(makers, x.device), layer, out, judging.worst(errors), moved)


def _wgrad(layer: Layer, extras: bool) -> Trial:
    """It has no extras: DeepGEMM only adds into FP32."""
    x, grad, _, sizes, ends = layer
    out = x.new_empty(layer.shape)
    ours = functools.partial(hw.grouped_wgrad, grad, x, sizes, out=out, accumulate=False)
    ours()
    error = _wgrad_error(layer, out)
    peers = working({GROUPED: lambda: lambda: _compat.grouped_mm(grad.t(), x, ends)}, x.device)
    return _trial({OURS: ours, **peers}, layer, out, error, out.nbytes)


def _forward_or_dgrad(layer: Layer, extras: bool, backward: bool = False) -> Trial:
    source = layer.grad if backward else layer.x
    weight = random(layer.x.device, *layer.shape)
    factor = weight if backward else weight.transpose(1, 2)
    ours = functools.partial(hw.grouped_mm, source, weight, layer.sizes, transposed=backward)

    def error_of(result: Tensor) -> float:
        return _error(layer, lambda expert, rows: (result[rows], source[rows], factor[expert]))

    def with_deepgemm(package: ModuleType) -> Run:
        pad = deepgemm.padding(layer.counts, source.device)
        run = deepgemm.grouped_mm(package, source, weight, pad, transposed=backward)
        return _checked(run, error_of(run()[pad.places]))

    result = ours()
    errors = [error_of(result)]
    variants: dict[str, Run] = {OURS: ours}
    if extras and not backward:
        variants[PORTABLE] = portable = on_portable(ours)
        errors.append(error_of(portable()))
    makers: dict[str, Callable[[], Run]] = {GROUPED: lambda: lambda: _compat.grouped_mm(source, factor, layer.ends)}
    if extras and (package := deepgemm.find(source.device)):
        makers[DEEPGEMM] = functools.partial(with_deepgemm, package)
    variants |= working(makers, source.device)
    return _trial(variants, layer, result, judging.worst(errors), weight.nbytes * _busy_share(layer))


# The parts of the report, each with its title and the function that makes its trial. That takes a layer, and whether
# to add the extras: DeepGEMM, and our portable forward pass.
PARTS: dict[str, tuple[str, Callable[[Layer, bool], Trial]]] = {
    "accumulate": ("Experts, weight gradient added into FP32", _accumulate),
    "forward": ("Experts, forward", _forward_or_dgrad),
    "dgrad": ("Experts, input gradient", functools.partial(_forward_or_dgrad, backward=True)),
    "wgrad": ("Experts, weight gradient in BF16", _wgrad),
    "decode": ("Experts, forward at decode size", _forward_or_dgrad),
}
