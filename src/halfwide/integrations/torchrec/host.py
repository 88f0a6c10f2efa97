"""Reaching into TorchRec, and saying so plainly where it is not what this was written for."""

import importlib
import inspect
from typing import Any

WRITTEN_FOR = "1.8"


def changed(what: str) -> RuntimeError:
    try:
        found = importlib.import_module("torchrec.version").__version__
    except ImportError:
        found = "this version"
    return RuntimeError(f"halfwide's sharders are written for TorchRec {WRITTEN_FOR}, and in {found} {what}")


def module(name: str) -> Any:
    """`torchrec.distributed.<name>`."""
    try:
        importlib.import_module("torchrec")
    except ImportError as error:
        needs = f"torchrec {WRITTEN_FOR}, and a build of FBGEMM for this torch"
        raise ImportError(f"halfwide.integrations.torchrec needs {needs}: {error}") from error
    try:
        return importlib.import_module(f"torchrec.distributed.{name}")
    except ImportError as error:
        raise changed(f"there is no torchrec.distributed.{name}") from error


def find(home: str, name: str, *methods: str) -> Any:
    """`torchrec.distributed.<home>.<name>`, which must have the `methods` that a subclass here overrides."""
    if (found := getattr(module(home), name, None)) is None:
        raise changed(f"there is no torchrec.distributed.{home}.{name}")
    for method in methods:
        if not hasattr(found, method):
            raise changed(f"{name} has no {method}")
    return found


def read(record: Any, name: str) -> Any:
    if not hasattr(record, name):
        raise changed(f"{type(record).__name__} has no {name}")
    return getattr(record, name)


def arguments(ours: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What TorchRec passes to one of FBGEMM's constructors, by name. `fused_params` arrive this way too."""
    try:
        return dict(inspect.signature(ours).bind(*args, **kwargs).arguments)
    except TypeError as error:
        cause = f"check fused_params, and that this is TorchRec {WRITTEN_FOR}"
        raise TypeError(f"halfwide's {ours.__name__} {error}; {cause}") from None
