"""halfwide's `torch.library` operators: defining one, skipping it in plain eager code, and explaining it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from halfwide._compat import tree_map_only
from halfwide.dispatch import transforms
from halfwide.dispatch.arguments import check_kind, check_no_gradient
from halfwide.dispatch.trace import Call

_library = torch.library.Library("halfwide", "DEF")
_explainers: dict[Any, Callable[..., Call]] = {}
_formulas: dict[str, Callable[..., Any]] = {}

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset


def _tensors_in(args: Sequence[Any]) -> list[Tensor]:
    values = [value for arg in args for value in (arg if isinstance(arg, list | tuple) else (arg,))]
    return [value for value in values if isinstance(value, Tensor)]


@functools.cache
def _only_device_is_left(key_bits: int) -> bool:
    """Whether no subclass, mode or lazy view lies between autograd and the operator's body."""
    keys = torch._C.DispatchKeySet.from_raw_repr(key_bits) & _BELOW_AUTOGRAD
    return keys.highestPriorityTypeId() in (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def _autograd_kernel(operator: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """What the dispatcher calls first. Without one, torch takes every derivative of the operator for zero."""
    name = operator._opname

    def compute(keys: Any, args: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & _BELOW_AUTOGRAD, *args)

    def kernel(keys: Any, *args: Any) -> Any:
        if not torch.is_grad_enabled() and forward_ad._current_level < 0:
            # As from a compiled graph, which is spared a second trip through the dispatcher.
            return run(*args) if _only_device_is_left(keys.raw_repr()) else compute(keys, args)
        tensors = _tensors_in(args)
        records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if not (records or transforms.has_tangent(tensors)):
            return compute(keys, args)
        if name in _formulas and not transforms.in_func_transform():
            return _formulas[name](*args)
        transforms.check_no_tangent(name, tensors)
        if not operator._schema.returns:
            check_no_gradient(name, tensors)
        return transforms.without_backward(name, lambda: compute(keys, args), tensors)

    return kernel


def _write_through_copies(operator: Any, args: Sequence[Any], negated: list[Tensor]) -> Any:
    """torch resolves a lazily negated argument that is written to only if the operator also returns it."""
    copies = {id(tensor): tensor.resolve_neg() for tensor in negated}
    result = operator(*tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), args))
    for tensor in negated:
        tensor.copy_(copies[id(tensor)])
    return result


def _for_any_tensor(operator: Any) -> Callable[..., Any]:
    """The operator, with a way or an error of ours for the tensors that the dispatcher can't make plain."""
    name = operator._opname
    written = [index for index, argument in enumerate(operator._schema.arguments) if argument.is_write]

    def call(*args: Any) -> Any:
        if _compiling():
            return operator(*args)
        if negated := [tensor for tensor in _tensors_in([args[index] for index in written]) if tensor.is_neg()]:
            return _write_through_copies(operator, args, negated)
        try:
            return operator(*args)
        except (RuntimeError, TypeError, AssertionError) as error:
            kinds = {type(tensor).__name__ for tensor in _tensors_in(args) if type(tensor) not in _PLAIN}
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

    Taking a derivative of the operator itself raises, unless `differentiate_with` gives it a formula.
    """

    def body(*args: Any) -> Any:
        # An exported graph calls the operator itself, with parameters that require gradients.
        if torch.is_grad_enabled():
            with torch.no_grad():
                return run(*args)
        return run(*args)

    name = _library.define(schema, tags=tags)
    operator = getattr(torch.ops.halfwide, name).default
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, _autograd_kernel(operator, run), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_library)
    if operator._schema.is_mutable:
        torch.library.register_vmap(operator, functools.partial(transforms.refuse_vmap, name), lib=_library)
    else:
        torch.library.register_vmap(operator, functools.partial(transforms.map_in_turn, name, operator), lib=_library)
    if explain:
        _explainers[operator] = explain
    return _for_any_tensor(operator)


def differentiate_with(name: str, formula: Callable[..., Any]) -> None:
    """`formula` takes the operator's arguments, and applies an `autograd.Function`. An exported program then trains."""
    _formulas[name] = formula


def unobserved(*tensors: Tensor | None) -> bool:
    """True when nothing needs to see an operator, so that its body can be called directly. Pass all of its tensors.

    A kernel reads memory as it lies. A subclass, a lazily negated view and a lazy zero hold something else there, and
    only the dispatcher makes plain tensors of them. The first tensor alone says whether the call is on the meta device.
    """
    if _compiling() or _dispatch_modes() or transforms.in_func_transform() or _jit_tracing():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg() or tensor._is_zerotensor()):
            return False
    return forward_ad._current_level < 0 and (tensors[0] is None or not tensors[0].is_meta)


def still_unobserved(gradient: Tensor) -> bool:
    """`unobserved`, with fewer calls, for the eager backward of a forward pass that was."""
    if type(gradient) is not Tensor or forward_ad._current_level >= 0:
        return False
    return not (gradient.is_neg() or gradient._is_zerotensor() or _dispatch_modes() or transforms.in_func_transform())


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
