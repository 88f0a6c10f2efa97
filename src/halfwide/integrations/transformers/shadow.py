"""Replacing a module's attribute for the length of one call."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def shadowed(owner: Any, name: str, value: Any, call: Callable[[], Result]) -> Result:
    """Run `call` while `owner.<name>` is `value`. No registration hook sees the change."""
    # A child is replaced where it is, since torch 2.11 can't compile the removal of an attribute.
    attributes = owner._modules if name in owner._modules else owner.__dict__
    hidden = attributes.get(name)
    attributes[name] = value
    try:
        return call()
    finally:
        if hidden is None:
            del attributes[name]
        else:
            attributes[name] = hidden
