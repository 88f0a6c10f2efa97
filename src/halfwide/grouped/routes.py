"""The routes of `grouped_mm` and `grouped_wgrad`, and the rule for which is fastest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.grouped import blas, records, reference
from halfwide.grouped.launch.route import TRITON
from halfwide.grouped.problem import Launch, Problem

_PRODUCTS_TO_HIDE_A_LAUNCH = 2**33  # about 20 microseconds on the fastest cards


def _build_allocating(route: Route[Problem], problem: Problem, config: Any) -> Callable[..., Any]:
    """A route only writes to y. Where the call has none, this launcher also allocates it, and returns it."""
    launch = route.build(problem, config)
    new = make_allocator(problem.device)
    n, dtype = problem.y.columns, problem.y.dtype

    def into_new(x: Tensor, _: None, matrices: Any, sizes: Any, bias: Tensor | None) -> Tensor:
        y = new((x.shape[0], n), (n or 1, 1), dtype)
        launch(x, y, matrices, sizes, bias)
        return y

    return into_new if problem.allocates_y else launch


def _prefer(problem: Problem) -> Preference:
    hardware = problem.hardware
    if not hardware.is_gpu:
        return Preference(("torch", "blas", "triton"), f"torch is the route for the {hardware.name}")
    if hardware.family == "blackwell" and blas.configure(problem).grouped:
        why = f"the vendor's grouped kernel is tuned for {hardware.arch}, where ours has not been timed"
        return Preference(("blas", "triton", "torch"), why)
    fallbacks = ("torch", "blas") if blas.loses_to_widening(problem) else ("blas", "torch")
    return Preference(("triton", *fallbacks), "our kernel takes all experts in one launch, whatever the sizes")


def _is_paced_by_the_device(problem: Problem) -> bool:
    """Whether the vendor's route is one call, or calls so long that the host keeps ahead. Tuning sees no host time."""
    products = problem.x.rows // problem.experts.count * problem.x.columns * problem.y.columns  # of the average expert
    return blas.configure(problem).grouped or products >= _PRODUCTS_TO_HIDE_A_LAUNCH


def _op(name: str, build_reference: Callable[[Problem, None], Launch]) -> Op[Problem]:
    vendor = Route(
        "blas",
        build=blas.build,
        refuse=blas.refuse,
        configure=blas.configure,
        probe=blas.probe,
        table_may_choose=_is_paced_by_the_device,
    )
    plain = Route("torch", build=build_reference, table_may_choose=lambda problem: False)  # it may wait
    routes = {route.name: replace(route, build=partial(_build_allocating, route)) for route in (TRITON, vendor, plain)}
    return Op(name, routes, _prefer, records.tuning_key, keeps_route=lambda problem: problem.batch_invariant)


GROUPED_MM = _op("grouped_mm", reference.build_mm)
GROUPED_WGRAD = _op("grouped_wgrad", reference.build_wgrad)
