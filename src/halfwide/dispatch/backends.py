"""The `triton` route of any op, built from its table of backends."""

from collections.abc import Callable
from typing import Any

from halfwide.dispatch.routes import Backend, P, Route, pick_backend
from halfwide.dispatch.toolchain import probe_triton, refuse_triton


def triton_route(*backends: Backend[P], refuse: Callable[[P], str | None] = lambda problem: None) -> Route[P]:
    """`backends` go from the fastest to `portable`. `refuse` holds the limits that all of them share.

    Each config names its backend in a field `backend`.
    """
    table = {backend.name: backend for backend in backends}

    def refuse_route(problem: P) -> str | None:
        if reason := refuse(problem) or refuse_triton(problem.hardware, problem.device):
            return reason
        for backend in backends:
            if not (reason := backend.refuse(problem)):
                break
        return reason

    def alternatives(problem: P) -> list[Any]:
        willing = [backend for backend in backends if not backend.refuse(problem)]
        return [config for backend in willing for config in backend.alternatives(problem)]

    return Route(
        name="triton",
        refuse=refuse_route,
        configure=lambda problem: pick_backend(table, problem).configure(problem),
        build=lambda problem, config: table[config.backend].build(problem, config),
        probe=lambda problem: probe_triton(problem.hardware, problem.device.type),
        alternatives=alternatives,
        backends=table,
    )
