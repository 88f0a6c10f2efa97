"""Replacing a module's attribute for the length of one call, or wrapping its forward for good."""

import functools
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


def without(wrapper: Callable[..., Any], forward: Any) -> Any:
    """The forward that `wrap_forward` gave to `wrapper`, or this one if it has no such wrapper."""
    return forward.args[0] if isinstance(forward, functools.partial) and forward.func is wrapper else forward


def wrap_forward(module: Any, wrapper: Callable[..., Any], *settings: Any) -> None:
    """Make `wrapper(forward, *settings, ...)` the module's forward. Doing so again replaces the settings."""
    forward = without(wrapper, module.forward)
    # A partial, unlike a closure, follows the module through deepcopy and pickle.
    module.forward = functools.partial(wrapper, forward, *settings)
    module.forward.__wrapped__ = forward  # generate and Trainer read the signature
