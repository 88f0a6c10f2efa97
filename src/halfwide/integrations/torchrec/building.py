"""Making TorchRec build our tables. It has no hook for that: it calls FBGEMM's classes by their global names."""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from halfwide.integrations import fbgemm
from halfwide.integrations.hosts import FBGEMM, TORCHREC
from halfwide.integrations.torchrec import tables

Plan = Mapping[str, Any]  # a ParameterSharding for each table's name

_HOST_LOCATIONS = {
    "fused_uvm": fbgemm.EmbeddingLocation.MANAGED,
    "fused_uvm_caching": fbgemm.EmbeddingLocation.MANAGED_CACHING,
}

_plan: contextvars.ContextVar[Plan | None] = contextvars.ContextVar("halfwide_torchrec_plan", default=None)
_lock = threading.Lock()


def _located(spec: tuple[Any, ...], compute_kernel: str) -> tuple[Any, ...]:
    """On the CPU, TorchRec asks for HOST whatever the plan says."""
    rows, width, location, compute = spec
    if compute.name == "CPU" and compute_kernel in _HOST_LOCATIONS:
        location = type(location)[_HOST_LOCATIONS[compute_kernel].name]
    return rows, width, location, compute


def _arguments(name: str, stock: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What TorchRec passes to one of FBGEMM's constructors, by name. `fused_params` arrive this way too."""
    try:
        return dict(inspect.signature(getattr(fbgemm, name)).bind(*args, **kwargs).arguments)
    except TypeError as error:
        message = f"halfwide's {name} {error}"
    try:
        inspect.signature(stock).bind(*args, **kwargs)
    except TypeError:
        raise TypeError(f"{message}; check fused_params {TORCHREC.versions()}") from None
    raise FBGEMM.changed(f"the tables' constructor has other arguments: {message}")


def _split(plan: Plan, given: dict[str, Any]) -> tables.SplitTables:
    if (names := given.get("table_names")) is None or not set(names) <= set(plan):
        raise TORCHREC.changed(f"the tables' constructor gets table_names={names}, for a plan of {list(plan)}")
    specs = zip(given["embedding_specs"], names, strict=True)
    given["embedding_specs"] = [_located(spec, plan[name].compute_kernel) for spec, name in specs]
    try:
        return tables.SplitTables(**given)
    except Exception as error:
        error.add_note(f"while building the tables {names}")
        raise


def _dense(plan: Plan, given: dict[str, Any]) -> tables.DenseTables:
    return tables.DenseTables(**given)


_BUILDERS = {"SplitTableBatchedEmbeddingBagsCodegen": _split, "DenseTableBatchedEmbeddingBagsCodegen": _dense}


class _Switch:
    """Stands under the name of one of FBGEMM's classes, and acts as that class for all but the threads in `ours`."""

    def __init__(self, name: str, stock: type) -> None:
        self.name, self.stock, self.users = name, stock, 0

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if (plan := _plan.get()) is None:
            return self.stock(*args, **kwargs)
        return _BUILDERS[self.name](plan, _arguments(self.name, self.stock, args, kwargs))

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.stock)


@contextlib.contextmanager
def _switched(name: str) -> Iterator[None]:
    """Threads share one switch, and the last to leave removes it. The lock is free while one waits for other ranks."""
    kernels = TORCHREC.module(tables.KERNELS)
    with _lock:
        found = TORCHREC.find(tables.KERNELS, name)
        switch = found if isinstance(found, _Switch) else _Switch(name, found)
        switch.users += 1
        setattr(kernels, name, switch)
    try:
        yield
    finally:
        with _lock:
            switch.users -= 1
            if not switch.users:
                setattr(kernels, name, switch.stock)


@contextlib.contextmanager
def ours(plan: Plan) -> Iterator[None]:
    """Within this, the tables that TorchRec builds in this thread are halfwide's."""
    with contextlib.ExitStack() as stack:
        for name in _BUILDERS:
            stack.enter_context(_switched(name))
        stack.callback(_plan.reset, _plan.set(plan))
        yield
