"""The forward pass of an expert layer on a few tokens: eager wall time, and the replay of a CUDA graph."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.layers import peers, reference, training, workloads
from halfwide.bench.layers.peers import STOCK, Forward
from halfwide.bench.layers.workloads import Layer
from halfwide.bench.reports import OURS, Row, route_and_config
from halfwide.bench.variants import captured, unless_it_fails
from halfwide.testing import judging

_EAGER_CALLS = 10  # in a row, before the host waits for the device

Call = Callable[[], Tensor]


def _measure(name: str, layer: Layer, forwards: dict[str, Forward], exact: Tensor, skipped: list[str]) -> Row:
    device = layer.x.device
    on_gpu = device.type == "cuda"
    eager: dict[str, Call] = {variant: functools.partial(forward, layer) for variant, forward in forwards.items()}
    with hw.trace() as calls:
        errors = {variant: judging.relative_error(call(), exact) for variant, call in eager.items()}
    wall_times = timing.host_microseconds(eager, device, waits=True, repeats=_EAGER_CALLS if on_gpu else 1)
    graphs: dict[str, Call] = {}
    for variant, call in eager.items() if on_gpu else ():
        with unless_it_fails(f"a CUDA graph of {variant} on {name}, batch {len(layer.x)}", skipped):
            graphs[variant] = captured(call, device)
    for variant, replay in graphs.items():
        errors[variant] = judging.worst([errors[variant], judging.relative_error(replay(), exact)])
    return {
        "tokens": len(layer.x),
        **route_and_config(calls[0]),
        "errors": errors,
        "eager_microseconds": wall_times,
        "graphed_microseconds": timing.device_microseconds(graphs, device) if OURS in graphs else {},
    }


def measure(name: str, layer: Layer, skipped: list[str]) -> list[Row]:
    """A row for each of `DECODE_TOKENS`, on the layer's first tokens."""
    most = layer.on_tokens(slice(max(workloads.DECODE_TOKENS)))
    exact, _, _ = reference.of_tokens(most)
    forwards: dict[str, Forward] = {OURS: training.ours}
    with torch.no_grad():
        if make := peers.makers(layer).get(STOCK):
            with unless_it_fails(f"{STOCK} on {name}, at decode size", skipped):
                stock = make()
                stock(most)
                forwards[STOCK] = stock
        return [
            _measure(name, layer.on_tokens(slice(tokens)), forwards, exact[:tokens], skipped)
            for tokens in workloads.DECODE_TOKENS
        ]
