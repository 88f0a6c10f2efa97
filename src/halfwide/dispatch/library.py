"""halfwide's `torch.library` operators: defining one, skipping it in plain eager code, and explaining it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfwide import _compat
from halfwide._compat import count_dispatch_modes, dual_level, in_func_transform, in_jit_trace, is_zero_tensor
from halfwide.dispatch import transforms
from halfwide.dispatch.arguments import check_kind, check_no_gradient
from halfwide.dispatch.trace import Call

T = TypeVar("T")

_library = torch.library.Library("halfwide", "DEF")
_explainers: dict[Any, Callable[..., Call]] = {}
_formulas: dict[str, Callable[..., Any]] = {}

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_compiling = torch.compiler.is_compiling


def tensors_in(args: Sequence[Any]) -> list[Tensor]:
    values = [value for arg in args for value in (arg if isinstance(arg, list | tuple) else (arg,))]
    return [value for value in values if isinstance(value, Tensor)]


def _written_arguments(schema: str) -> list[int]:
    """The positions of the arguments that a schema marks as written to, as in `Tensor(a!) out`."""
    arguments, _ = schema.split("->")
    return [index for index, argument in enumerate(arguments.split(",")) if "!" in argument]


def _autograd_kernel(name: str, operator: Any, run: Callable[..., Any], has_results: bool) -> Callable[..., Any]:
    """What the dispatcher calls first. Without one, torch takes every derivative of the operator for zero."""

    def compute(keys: Any, args: Sequence[Any]) -> Any:
        with _compat.autograd_off():
            return operator.redispatch(_compat.keys_below_autograd(keys), *args)

    def kernel(keys: Any, *args: Any) -> Any:
        if not torch.is_grad_enabled() and dual_level() < 0:
            # A compiled graph calls this way, and is spared a second trip through the dispatcher.
            return run(*args) if _compat.only_device_is_left(_compat.key_bits(keys)) else compute(keys, args)
        tensors = tensors_in(args)
        records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if not (records or transforms.has_tangent(tensors)):
            return compute(keys, args)
        if name in _formulas and not in_func_transform():
            return _formulas[name](*args)
        transforms.check_no_tangent(name, tensors)
        if not has_results:
            check_no_gradient(name, tensors)
        return transforms.without_backward(name, lambda: compute(keys, args), tensors)

    return kernel


def _write_through_copies(operator: Any, args: Sequence[Any], negated: list[Tensor]) -> Any:
    """torch resolves a lazily negated argument that is written to only if the operator also returns it."""
    copies = {id(tensor): tensor.resolve_neg() for tensor in negated}
    result = operator(*_compat.tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), args))
    for tensor in negated:
        tensor.copy_(copies[id(tensor)])
    return result


def with_static_floats(values: Sequence[Any]) -> list[Any]:
    """While compiling, make each float a constant of the graph, as an operator's schema would in the end.

    With `dynamic=True` Dynamo makes every float symbolic, defaults included. One that it first reads inside an autograd
    Function or a checkpoint belongs to that subgraph, and Dynamo fails when a second call computes with it.
    """
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # which imports SymPy

    return [guard_scalar(value) if isinstance(value, float) else value for value in values]


def _for_any_tensor(name: str, operator: Any, written: list[int]) -> Callable[..., Any]:
    """The operator, made to write to lazily negated views, and to name a tensor subclass that it can't take."""

    def call(*args: Any) -> Any:
        if _compiling():
            return operator(*with_static_floats(args))
        if negated := [tensor for tensor in tensors_in([args[index] for index in written]) if tensor.is_neg()]:
            return _write_through_copies(operator, args, negated)
        try:
            return operator(*args)
        except (RuntimeError, TypeError, AssertionError) as error:
            kinds = {type(tensor).__name__ for tensor in tensors_in(args) if type(tensor) not in _PLAIN}
            if not (kinds and f"halfwide.{name}" in str(error)):
                raise
            raise TypeError(
                f"halfwide's {name} can't take a tensor of type {' or '.join(sorted(kinds))}; "
                "pass a plain tensor, such as to_local(), full_tensor() or dequantize() gives"
            ) from error

    return call


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    explain: Callable[..., Call] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Callable[..., Any]:
    """Define an operator. `Library.define` costs a third of `custom_op` on each call.

    `run` computes it, `fake` gives its results' shapes and types, and `explain` gives the record of a call without
    making it. Taking a derivative of the operator itself raises, unless `differentiate_with` gives it a formula.
    """

    def body(*args: Any) -> Any:
        # An exported graph calls the operator itself, with parameters that require gradients.
        if torch.is_grad_enabled():
            with torch.no_grad():
                return run(*args)
        return run(*args)

    name = _library.define(schema, tags=tags)
    operator = getattr(torch.ops.halfwide, name).default
    written = _written_arguments(schema)
    has_results = not schema.endswith("-> ()")
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, _autograd_kernel(name, operator, run, has_results), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_library)
    vmap_rule = transforms.refuse_vmap if written else transforms.map_in_turn
    torch.library.register_vmap(operator, functools.partial(vmap_rule, name, operator), lib=_library)
    if explain:
        _explainers[operator] = explain
    return _for_any_tensor(name, operator, written)


def differentiate_with(name: str, formula: Callable[..., Any]) -> None:
    """`formula` takes the operator's arguments, and applies an `autograd.Function`. An exported program then trains."""
    _formulas[name] = formula


def unobserved(*tensors: Tensor | None) -> bool:
    """True when nothing needs to see an operator, so that its body can be called directly. Pass all of its tensors.

    A kernel reads memory as it lies. A subclass, a lazily negated view and a lazy zero hold something else there, and
    only the dispatcher makes plain tensors of them. The first tensor alone says whether the call is on the meta device.
    """
    if _compiling() or count_dispatch_modes() or in_jit_trace() or in_func_transform():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg() or is_zero_tensor(tensor)):
            return False
    return dual_level() < 0 and (tensors[0] is None or not tensors[0].is_meta)


def still_unobserved(gradient: Tensor) -> bool:
    """`unobserved`, with fewer calls, for the eager backward pass of a forward pass that was unobserved."""
    if type(gradient) is not Tensor or dual_level() >= 0:
        return False
    return not (gradient.is_neg() or is_zero_tensor(gradient) or count_dispatch_modes() or in_func_transform())


def outside_graph(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` eagerly, breaking a compiled graph. As a decorator, `disable` would import the compiler."""
    return (torch.compiler.disable(function) if _compiling() else function)(*arguments)


class _Explained(Exception):
    pass


class _Explaining(_compat.TorchDispatchMode):  # type: ignore[misc]
    """Stops at the first halfwide operator. A mode is local to its thread, so other threads keep running."""

    call: Call | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _explainers:
            return func(*args, **(kwargs or {}))
        self.call = _explainers[func](*args, **(kwargs or {}))
        raise _Explained


def computes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """False for meta and fake tensors, and within `explain`: there a call must change nothing."""
    if type(first) not in _PLAIN or first.is_meta or isinstance(second, _compat.FakeTensor):
        return False
    return not (count_dispatch_modes() and any(isinstance(mode, _Explaining) for mode in _compat.dispatch_modes()))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    """Return the record that `trace` would give for `function(*args, **kwargs)`, without running the op.

    Meta tensors will do. Under `options(target=...)` the answer is that GPU's, wherever the tensors are.

    Args:
        function: an op, a module, or anything else that calls an op. It is stopped at the first one.
        *args, **kwargs: its arguments.

    Returns:
        The route and config that the op would take, why, and why the other routes refused.

    Raises:
        TypeError: `function` is not callable.
        ValueError: it calls no halfwide op.
        RouteError: the call itself would raise this.
    """
    check_kind("function", function, Callable, "callable")
    mode = _Explaining()
    with contextlib.suppress(_Explained), mode:
        function(*args, **kwargs)
    if mode.call is None:
        raise ValueError(f"{getattr(function, '__name__', type(function).__name__)} calls no halfwide op")
    return mode.call
