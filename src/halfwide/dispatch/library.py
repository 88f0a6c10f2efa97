"""halfwide's `torch.library` operators: defining one, skipping it in plain eager code, and explaining it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from halfwide.dispatch.arguments import check_kind
from halfwide.dispatch.trace import Call

_library = torch.library.Library("halfwide", "DEF")
_explainers: dict[Any, Callable[..., Call]] = {}

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforming = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], explain: Callable[..., Call] | None = None
) -> Callable[..., Any]:
    """Define an operator. `Library.define` costs a third of `custom_op` on each call."""

    def body(*args: Any) -> Any:
        # An exported graph calls the operator itself, with parameters that require gradients.
        if torch.is_grad_enabled():
            with torch.no_grad():
                return run(*args)
        return run(*args)

    name = _library.define(schema)
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"halfwide::{name}", fake, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.halfwide, name).default
    if explain:
        _explainers[operator] = explain
    return operator


def unobserved(first: torch.Tensor, second: torch.Tensor) -> bool:
    """True when no compiler, mode or subclass needs to see an operator, so that its body can be called directly."""
    return (
        not _compiling()
        and type(first) in _PLAIN
        and type(second) in _PLAIN
        and not (first.is_meta or _dispatch_modes() or _transforming() or _jit_tracing())
    )


def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` eagerly, breaking a compiled graph. As a decorator, `disable` would import the compiler."""
    return (torch.compiler.disable(function) if _compiling() else function)(*arguments)


class _Explained(Exception):
    pass


class _Explaining(TorchDispatchMode):
    """Stops at the first halfwide operator. A mode is local to its thread, so other threads keep running."""

    call: Call | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _explainers:
            return func(*args, **(kwargs or {}))
        self.call = _explainers[func](*args, **(kwargs or {}))
        raise _Explained


def computes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """False for meta and fake tensors, and within `explain`: there a call must change nothing."""
    if type(first) not in _PLAIN or first.is_meta or isinstance(second, torch._subclasses.FakeTensor):
        return False
    return not (_dispatch_modes() and any(isinstance(mode, _Explaining) for mode in _get_current_dispatch_mode_stack()))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    """Return the record that `trace` would give for `function(*args, **kwargs)`, without running the op.

    Meta tensors will do. Under `options(target=...)` the answer is that GPU's, wherever the tensors are.
    """
    check_kind("function", function, Callable, "callable")
    mode = _Explaining()
    try:
        with mode:
            function(*args, **kwargs)
    except _Explained:
        pass
    if mode.call is None:
        raise ValueError(f"{getattr(function, '__name__', type(function).__name__)} calls no halfwide op")
    return mode.call
