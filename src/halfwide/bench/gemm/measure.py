"""The measurements of `halfwide bench` on GEMMs."""

import functools
from collections.abc import Callable

import torch

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.gemm import peers
from halfwide.bench.gemm.workloads import Suite
from halfwide.bench.meters import Trial
from halfwide.bench.progress import Track, measured, unless_out_of_memory
from halfwide.bench.reports import OURS, Limits, Report, Row, route_and_config, summarise
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case, Operands
from halfwide.testing.judging import relative_error

# Each is launched differently. The shapes are small, so that the device keeps up with the host.
_HOST_CALLS = {
    "head, 1 token": Case(1, 16384, 64),
    "head, 64 tokens": Case(64, 16384, 64),
    "projection": Case(256, 256, 256),
    "batch_invariant, 256 tokens": Case(256, 10240, 128, batch_invariant=True),
    "batch_invariant, split K, 1 token": Case(1, 64, 4096, batch_invariant=True),
    "batch_invariant, split K, 128 tokens": Case(128, 320, 10240, batch_invariant=True),
}


def make_trial(linear: Callable[..., torch.Tensor], case: Case, operands: Operands) -> tuple[Trial, Row]:
    """Check `linear(x, weight)` against float64. Return its trial beside one peer, and the start of its row."""
    x, weight = operands.a, operands.b.t()
    ours = functools.partial(linear, x, weight, **case.promises)
    with hw.trace() as calls:
        result, extra_bytes = meters.with_extra_bytes(ours, x.device)
    rows = cases.spread_rows(case.m, x.device)
    exact = cases.exact(case, operands._replace(a=x[rows]))
    error = relative_error(result[rows], exact)
    finite = bool(result.sum().isfinite())
    invariant = not case.batch_invariant or torch.equal(linear(x[-1:], weight, **case.promises), result[-1:])
    right = finite and invariant and error <= cases.tolerance(case, calls[0].route)
    del result

    available = peers.available(x.device, case.dtype)
    # Without the vendor's call, only the cast gives an FP32 result.
    peer = peers.VENDOR if peers.VENDOR in available else peers.CAST
    variants: dict[str, timing.Run] = {OURS: ours, peer: functools.partial(available[peer], x, weight)}
    moved_bytes = 2 * case.k * (case.m + case.n) + 4 * case.m * case.n
    return Trial(variants, right, moved_bytes, operations=2 * case.m * case.n * case.k), {
        "shape": [case.m, case.n, case.k],
        **route_and_config(calls[0]),
        "right": right,
        "error": error if finite else None,
        "peer_error": relative_error(available[peer](x, weight)[rows], exact),
        "extra_bytes": extra_bytes,
    }


def _measure(case: Case, suite: Suite, device: torch.device, limits: Limits) -> Row:
    operands = cases.make(case, device)
    with hw.options(route=suite.route or ()):
        trial, row = make_trial(hw.linear, case, operands)
        _, peer = trial.variants
        times = timing.device_microseconds(trial.variants, device)
    if suite.cast and peer != peers.CAST:  # on its own, or its long runs would cool the card for whoever is next
        cast = functools.partial(peers.available(device, case.dtype)[peers.CAST], operands.a, operands.b.t())
        times |= timing.device_microseconds({peers.CAST: cast}, device, seconds=0.05)
    floor = meters.floor_microseconds(limits, trial.moved_bytes, trial.operations)
    speedup = times[peer] / times[OURS]
    return row | {"microseconds": times, "floor_microseconds": floor, "peer": peer, "speedup": speedup}


def run(suite: Suite, device: torch.device, limits: Limits, skipped: list[str], track: Track) -> Report | None:
    """One of the report's "suites", or None if no case of it fits in the device's memory."""
    rows = []
    for case in track(suite.cases, suite.title):
        with unless_out_of_memory(str(case), skipped):
            rows.append(measured(_measure(case, suite, device, limits)))
    return {"title": suite.title, **summarise([row["speedup"] for row in rows]), "rows": rows} if rows else None


def host_times(device: torch.device) -> list[Row]:
    """The host's time for a call, beside that of `torch.mm` on the same operands. Only a GPU runs apart from it."""
    if device.type != "cuda":
        return []
    out_dtype = {"out_dtype": torch.float32} if peers.VENDOR in peers.available(device, torch.bfloat16) else {}
    rows = []
    for name, case in _HOST_CALLS.items():
        a, b, _, _ = cases.make(case, device)
        variants = {
            OURS: functools.partial(hw.mm, a, b, batch_invariant=case.batch_invariant),
            "torch.mm": functools.partial(torch.mm, a, b, **out_dtype),
        }
        call = hw.explain(variants[OURS])
        times = timing.host_microseconds(variants, device)
        ratio = times[OURS] / times["torch.mm"]
        shape = [case.m, case.n, case.k]
        rows.append({"call": name, "shape": shape, "route": call.route, "microseconds": times, "ratio": ratio})
    return rows
