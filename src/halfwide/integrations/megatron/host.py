"""Reaching into megatron-core, and saying so plainly where it is not what this was written for."""

import importlib
import inspect
from typing import Any

WRITTEN_FOR = "0.19"


def changed(what: str) -> RuntimeError:
    found = getattr(importlib.import_module("megatron.core"), "__version__", "of unknown version")
    return RuntimeError(f"halfwide's expert layers are written for megatron-core {WRITTEN_FOR}, and in {found} {what}")


def find(module: str, name: str, *takes: str) -> Any:
    """`megatron.core.<module>.<name>`, which must have the parameters `takes`."""
    try:
        importlib.import_module("megatron.core")
    except ImportError as error:
        raise ImportError(f"halfwide.integrations.megatron needs megatron-core {WRITTEN_FOR}: {error}") from error
    try:
        found = getattr(importlib.import_module(f"megatron.core.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise changed(f"there is no megatron.core.{module}.{name}") from error
    for parameter in takes:
        if parameter not in inspect.signature(found).parameters:
            raise changed(f"{name} takes no {parameter}")
    return found


def read(record: Any, name: str) -> Any:
    """A field that decides what is computed. A default for a renamed one would train wrongly without a word."""
    if not hasattr(record, name):
        raise changed(f"{type(record).__name__} has no {name}")
    return getattr(record, name)
