"""The measurements of `halfwide bench` on matrix products."""

import functools
from typing import Any

import torch

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.gemm import peers
from halfwide.bench.gemm.workloads import Suite
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.testing.judging import relative_error

# (tokens, out features, in features), and whether the call is batch-invariant. Each is a different way to
# launch; the shapes are small, so that the device keeps up with the host.
_HOST_CALLS = {
    "head, 1 token": ((1, 16384, 64), False),
    "head, 64 tokens": ((64, 16384, 64), False),
    "projection": ((256, 256, 256), False),
    "batch_invariant, 256 tokens": ((256, 10240, 128), True),
    "batch_invariant, split K, 1 token": ((1, 64, 4096), True),
    "batch_invariant, split K, 128 tokens": ((128, 320, 10240), True),
}


def work(case: Case) -> tuple[int, int]:
    """The fewest bytes moved, and the operations."""
    return 2 * case.k * (case.m + case.n) + 4 * case.m * case.n, 2 * case.m * case.n * case.k


def measure(case: Case, suite: Suite, device: torch.device, limits: dict[str, float]) -> dict[str, Any]:
    """Check one case against float64, then time it beside its peers."""
    operands = cases.make(case, device)
    x, weight = operands.a, operands.b.t()
    ours = functools.partial(hw.linear, x, weight, precise=case.precise, batch_invariant=case.batch_invariant)
    others = {name: functools.partial(peer, x, weight) for name, peer in peers.available(device, case.dtype).items()}
    # Without the vendor's call, the cast is the only other way to an FP32 result.
    peer = peers.VENDOR if peers.VENDOR in others else peers.CAST

    with hw.options(route=suite.route or ()):
        with hw.trace() as calls:
            result, extra_bytes = meters.with_extra_bytes(ours, device)
        rows = cases.spread_rows(case.m, device)
        exact = cases.exact(case, operands._replace(a=x[rows]))
        error, finite = relative_error(result[rows], exact), bool(result.sum().isfinite())
        invariant = not case.batch_invariant or torch.equal(ours.func(x[-1:], weight, **ours.keywords), result[-1:])
        del result
        peer_error = relative_error(others[peer]()[rows], exact)
        times = timing.device_microseconds({"halfwide": ours, peer: others[peer]}, device)
        if suite.cast and peer != peers.CAST:  # on its own, or its long runs would cool the card for whoever is next
            times |= timing.device_microseconds({peers.CAST: others[peers.CAST]}, device, seconds=0.05)

    return {
        "shape": [case.m, case.n, case.k],
        "route": calls[0].route,
        "config": None if calls[0].config is None else str(calls[0].config),
        "right": finite and invariant and error <= cases.tolerance(case, calls[0].route),
        "error": error if finite else None,
        "peer_error": peer_error,
        "extra_bytes": extra_bytes,
        "microseconds": times,
        "floor_microseconds": meters.floor_microseconds(limits, *work(case)),
        "peer": peer,
        "speedup": times[peer] / times["halfwide"],
    }


def host_times(device: torch.device) -> list[dict[str, Any]]:
    """The host's time for a call, beside that of `torch.mm` on the same operands. Only a GPU runs apart from it."""
    if device.type != "cuda":
        return []
    out_dtype = {"out_dtype": torch.float32} if peers.VENDOR in peers.available(device, torch.bfloat16) else {}
    rows = []
    for name, (shape, batch_invariant) in _HOST_CALLS.items():
        a, b, _, _ = cases.make(Case(*shape), device)
        rivals = {
            "halfwide": functools.partial(hw.mm, a, b, batch_invariant=batch_invariant),
            "torch.mm": functools.partial(torch.mm, a, b, **out_dtype),
        }
        call = hw.explain(rivals["halfwide"])
        times = timing.host_microseconds(rivals, device)
        ratio = times["halfwide"] / times["torch.mm"]
        rows.append({"call": name, "shape": list(shape), "route": call.route, "microseconds": times, "ratio": ratio})
    return rows
