"""Wrapping a model's forward or its decoding loops for good, and standing in for its head on one thread.

accelerate, TRL and PEFT assign to `forward`, save it and put it back, so a wrapper that is kept there gets lost. Here
the module gets a subclass of the same name, as under FSDP2, which wraps the class's forward and every one that is
assigned later. The wrappers are data on the module, so they follow it through deepcopy and pickle.

One call may pass several wrapped forwards, one inside the other. A wrapper must allow for that.
Pickled models refer to `_Wrapper`, `_new` and `_run` by name.
"""

import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")
Forward = Callable[..., Any]

_DECODING_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")  # `generate` looks these up on the class


class _Wrapper(NamedTuple):
    function: Forward
    settings: tuple[Any, ...]


class _StandIn(NamedTuple):
    parent: Any
    name: str
    value: Any


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stand_ins: list[_StandIn] = []  # innermost last


_thread = _Thread()


class _Wrapped:
    """The first base of a wrapped module's class. The second is the class that the module had."""

    _halfwide_wrappers: tuple[_Wrapper, ...] = ()
    _halfwide_decoding: _Wrapper | None = None

    def __getattr__(self, name: str) -> Any:
        value = stand_in_for(self, name)
        return super().__getattr__(name) if value is None else value  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _around(self, value) if name == "forward" else value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle finds a class by its name, which leads to the stock one."""
        _constructor, _arguments, *state = tuple(super().__reduce_ex__(protocol))
        return _new, (type(self)._halfwide_stock,), *state  # type: ignore[attr-defined]


def _run(module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    for wrapper in module._halfwide_wrappers:
        forward = functools.partial(wrapper.function, forward, module, *wrapper.settings)
    return forward(*args, **kwargs)


def _wrap_method(function: Forward) -> Forward:
    @functools.wraps(function)  # generate and Trainer read the signature
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, functools.partial(function, self), *args, **kwargs)

    return forward


_METHOD_CODE = _wrap_method(_run).__code__  # a mark that, unlike an attribute, `functools.wraps` does not copy


def unwrapped(forward: Any) -> Any:
    """A forward as it was assigned, before `_around`."""
    if isinstance(forward, MethodType) and getattr(forward, "__code__", None) is _METHOD_CODE:
        return MethodType(forward.__wrapped__, forward.__self__)  # type: ignore[attr-defined]
    if isinstance(forward, functools.partial) and forward.func is _run:
        _module, assigned = forward.args
        return assigned
    return forward


def _around(module: Any, forward: Any) -> Any:
    """A method stays a method, and anything else becomes a partial, so that a copy of the module calls the copy."""
    if unwrapped(forward) is not forward:
        return forward
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(_wrap_method(forward.__func__), module)
    around = functools.partial(_run, module, forward)
    vars(around)["__wrapped__"] = forward
    return around


def _wrap_loop(name: str, function: Forward) -> Forward:
    @functools.wraps(function)
    def loop(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (wrapper := self._halfwide_decoding) is None:
            return function(self, *args, **kwargs)
        return wrapper.function(name, functools.partial(function, self), self, *wrapper.settings, *args, **kwargs)

    return loop


@functools.cache
def _subclass(stock: Any) -> Any:
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    members = {"forward": _wrap_method(stock.forward), "_halfwide_stock": stock}
    members |= {name: _wrap_loop(name, getattr(stock, name)) for name in _DECODING_LOOPS if hasattr(stock, name)}
    return type(stock.__name__, (_Wrapped, stock), names | members)


def _new(stock: Any) -> Any:
    return object.__new__(_subclass(stock))


def make_wrappable(module: Any) -> None:
    """Give a module the subclass, unless it has it."""
    if not isinstance(module, _Wrapped):
        stock: Any = type(module)
        module.__class__ = _subclass(stock)
        if "forward" in vars(module):
            module.forward = vars(module)["forward"]


def wrap_forward(module: Any, function: Forward, *settings: Any) -> None:
    """Send each call through `function(forward, module, *settings, ...)`. Doing so again replaces the settings."""
    make_wrappable(module)
    others = [wrapper for wrapper in module._halfwide_wrappers if wrapper.function is not function]
    module._halfwide_wrappers = (*others, _Wrapper(function, settings))


def wrap_decoding(model: Any, function: Forward, *settings: Any) -> None:
    """Send each decoding loop of `generate` through `function(its name, loop, model, *settings, ...)`."""
    make_wrappable(model)
    model._halfwide_decoding = _Wrapper(function, settings)


class ModuleStandIn:
    """A value for `standing_in` that passes for a module in everything but being called."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def stand_in_for(parent: Any, name: str) -> Any:
    """What this thread sees in place of a child, or None."""
    for stand_in in _thread.stand_ins[::-1]:
        if stand_in.parent is parent and stand_in.name == name:
            return stand_in.value
    return None


def standing_in(parent: Any, name: str, value: Any, call: Callable[[], Result]) -> Result:
    """Run `call`, during which this thread alone finds `value` as `parent.<name>`. The module is not changed."""
    make_wrappable(parent)
    stand_ins = _thread.stand_ins
    depth = len(stand_ins)
    try:
        stand_ins.append(_StandIn(parent, name, value))
        return call()
    finally:
        while len(stand_ins) > depth:
            stand_ins.pop()
