"""Calibration's race: timing `mm`'s routes once, on scratch tensors, in the middle of a user's program.

It must leave no mark on that program. So it draws from a generator of its own, makes no plan and no record in a trace,
and drops a route that fails.
"""

import functools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from halfwide import _compat, hardware
from halfwide.dispatch import races, toolchain
from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.options import decode
from halfwide.dispatch.plans import OutOfScratch
from halfwide.dispatch.records import type_name
from halfwide.dispatch.routes import Route
from halfwide.gemm import calibration
from halfwide.gemm.problem import Problem, Request, describe
from halfwide.gemm.routes import MM

COLUMNS, DEPTH = 4096, 2048
MOST_ROWS = 4096
_UNITS_PER_256_ROWS = 4  # a small card gets fewer rows, so that its race is as short
_CALLS = 4  # in one reading, so that the launch and the wait hardly count
_ROUNDS = 5
_SECONDS = 0.25  # for each result type, after which no round starts
_CHECKED = 64  # rows and columns, in the result's last corner
_TOLERANCE = 2**-7  # of the largest checked value: twice BF16's rounding

Call = Callable[[], Tensor]


def _may_run_now(problem: Problem) -> bool:
    """The race waits for the device, which a capture forbids, and its launches must not land in a traced graph."""
    device = problem.device
    if device.type != "cuda" or problem.hardware != hardware.from_device(device):
        return False
    if torch.compiler.is_compiling() or _compat.in_jit_trace() or torch.cuda.get_sync_debug_mode():
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def _is_steered(options_key: str) -> bool:
    """A user who forces or avoids something may have a reason not to want every route run."""
    options = decode(options_key)
    return any(op == MM.name for op, _ in (*options.route, *options.avoid, *options.backend))


def _checked_call(route: Route[Problem], problem: Problem, x: Tensor, weight: Tensor, out: Tensor) -> Call | None:
    """The route's call, compiled and run once. None if it refuses, fails or is wrong."""
    if route.refuse(problem) or route.probe(problem):
        return None
    out.fill_(math.nan)
    try:
        launch = route.build(problem, route.configure(problem))
        call = functools.partial(launch, x, weight, None, out, Request(out.dtype, transpose_b=True))
        call()
    except (OutOfScratch, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception:  # whatever Triton's compilers raise; the user's call may never have needed this route
        return None
    exact = x[-_CHECKED:].cpu().double() @ weight[-_CHECKED:].cpu().double().t()
    error = (out[-_CHECKED:, -_CHECKED:].cpu() - exact).abs().max()
    return call if error <= _TOLERANCE * exact.abs().max() else None


def _microseconds(call: Call, device: torch.device) -> float:
    """By the host's clock, since some HIP runtimes give false event times."""
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    wait()
    return round((time.perf_counter() - start) / _CALLS * 1e6, 1)


def _times(x: Tensor, weight: Tensor, out_dtype: torch.dtype, card: hardware.Hardware) -> dict[str, float]:
    """Each route's best time. Other work on the card can only add to a reading."""
    out = x.new_empty(len(x), len(weight), dtype=out_dtype)
    problem = describe(x, weight, None, out, Request(out_dtype, transpose_b=True), card)
    calls = {name: call for name, route in MM.routes.items() if (call := _checked_call(route, problem, x, weight, out))}
    best = dict.fromkeys(calls, math.inf)
    deadline = time.perf_counter() + _SECONDS
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            best[name] = min(best[name], _microseconds(call, x.device))
        if time.perf_counter() > deadline:
            break
    return best


def _race(dtype: torch.dtype, card: hardware.Hardware, device: torch.device) -> races.Race:
    """A linear layer, with an FP32 result and with a 16-bit one. The vendor has other kernels for each."""
    rows = min(MOST_ROWS, 256 * ceil_div(card.compute_units, _UNITS_PER_256_ROWS))
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(rows, DEPTH, dtype=dtype, device=device, generator=generator)
    weight = torch.randn(COLUMNS, DEPTH, dtype=dtype, device=device, generator=generator)
    return {type_name(result): _times(x, weight, result, card) for result in (torch.float32, dtype)}


def run_if_due(problem: Problem, options_key: str) -> None:
    """Call this before planning a problem that is about to run."""
    path = calibration.file_for(problem)
    if path is None or _is_steered(options_key) or not _may_run_now(problem):
        return
    setup = calibration.setup_of(problem)
    with toolchain.first_use:
        if setup in races.known(path):
            return
        try:
            races.save(path, setup, _race(problem.a.dtype, problem.hardware, problem.device))
        except (OutOfScratch, torch.OutOfMemoryError):
            races.known(path)[setup] = {}  # this process keeps to the rule, and a later one tries again
