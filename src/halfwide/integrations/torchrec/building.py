"""Making TorchRec build our tables, for the plans that they serve.

TorchRec has no hook for that. It calls FBGEMM's classes by their global names, so those are rebound while it shards.
"""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from halfwide.integrations import fbgemm
from halfwide.integrations.dependencies import FBGEMM, TORCHREC
from halfwide.integrations.torchrec import tables

Plan = Mapping[str, Any]  # a ParameterSharding for each table's name

COMPUTE_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")
_HOST_LOCATIONS = {"fused_uvm": "MANAGED", "fused_uvm_caching": "MANAGED_CACHING"}  # members of EmbeddingLocation

_plan: contextvars.ContextVar[Plan | None] = contextvars.ContextVar("halfwide_torchrec_plan", default=None)
_lock = threading.Lock()


def check_plan(plan: Plan, env: Any) -> None:
    """Every rank sees the whole plan, so all refuse together and none is left waiting."""
    replicated = isinstance(env, TORCHREC.find("distributed.types", "ShardingEnv2D"))
    if replicated and TORCHREC.read(env, "sharding_strategy").name == "FULLY_SHARDED":
        raise NotImplementedError("halfwide does not serve ShardingStrategy.FULLY_SHARDED; use TorchRec's own sharder")
    for table, sharding in plan.items():
        if TORCHREC.read(sharding, "compute_kernel") not in COMPUTE_KERNELS:
            raise NotImplementedError(
                f"table {table!r}: halfwide does not serve the compute kernel {sharding.compute_kernel!r}; "
                f"choose one of {COMPUTE_KERNELS}, or give its collection TorchRec's own sharder"
            )
        if replicated and sharding.compute_kernel == "fused_uvm_caching":
            raise NotImplementedError(
                f"table {table!r}: DMPCollection.sync() averages host memory without flushing, and would miss "
                "every row in the cache of 'fused_uvm_caching'; choose 'fused_uvm' or 'fused'"
            )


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


def _split_tables(plan: Plan, given: dict[str, Any]) -> tables.SplitTables:
    if (names := given.get("table_names")) is None or not set(names) <= set(plan):
        raise TORCHREC.changed(f"the tables' constructor gets table_names={names}, for a plan of {list(plan)}")
    specs = []
    for (rows, width, location, compute), name in zip(given["embedding_specs"], names, strict=True):
        if compute.name == "CPU" and plan[name].compute_kernel in _HOST_LOCATIONS:
            # On the CPU, TorchRec asks for HOST whatever the plan says.
            location = type(location)[_HOST_LOCATIONS[plan[name].compute_kernel]]
        specs.append((rows, width, location, compute))
    try:
        return tables.SplitTables(**given | {"embedding_specs": specs})
    except Exception as error:
        error.add_note(f"while building the tables {names}")
        raise


class _Switch:
    """Stands under the name of one of FBGEMM's classes, and acts as that class for all but the threads in `ours`."""

    def __init__(self, name: str, stock: type) -> None:
        self.name = name
        self.stock = stock
        self.users = 0

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if (plan := _plan.get()) is None:
            return self.stock(*args, **kwargs)
        given = _arguments(self.name, self.stock, args, kwargs)
        return _split_tables(plan, given) if self.name == tables.SPLIT else tables.DenseTables(**given)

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
    with _switched(tables.SPLIT), _switched(tables.DENSE), contextlib.ExitStack() as stack:
        stack.callback(_plan.reset, _plan.set(plan))
        yield
