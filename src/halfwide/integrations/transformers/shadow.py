"""Replacing a module's attribute for the length of one call."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def shadowed(owner: Any, name: str, value: Any, call: Callable[[], Result]) -> Result:
    """Run `call` while `owner.<name>` is `value`. A child module of that name stays registered, with its parameters."""
    attributes = owner.__dict__
    hidden = attributes.get(name)
    attributes[name] = value
    try:
        return call()
    finally:
        if hidden is None:
            del attributes[name]
        else:
            attributes[name] = hidden
