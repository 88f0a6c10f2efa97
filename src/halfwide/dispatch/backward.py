"""What the running backward pass was asked for, and whether an earlier one is still running.

`ctx.needs_input_grad` is fixed by the forward pass. `backward(inputs=...)` and `autograd.grad` may want less, and
autograd drops whatever else a Function returns. It can't undo a side effect, so a Function that has one asks here.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat

NO_PASS = _compat.NO_PASS
current_pass = _compat.current_pass  # the number of autograd's running graph task, or NO_PASS
wants_everything = _compat.wants_everything  # false under `backward(inputs=...)` and `autograd.grad`

# By the pass's number. Autograd holds the only strong reference to each callback, so a pass that fails drops out too.
_watched: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward with a side effect. Compiled, it would get one answer from `asked` for all passes.

    Dynamo finds it under compiled autograd, and when a compiled function calls `backward()`.
    """
    disabled = _compat.disable_dynamo(function)  # which imports the compiler when it is first called

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (disabled if _compat.COMPILER_MODULE in sys.modules else function)(*args)

    return call


def _reaches(node: Any) -> bool | None:
    """Whether this pass sends a gradient to `node`. None for a leaf whose gradient `autograd.grad` will return."""
    try:
        reaches: bool = _compat.will_execute(node)
    except NotImplementedError:  # this torch has no way to ask
        raise
    except RuntimeError:  # torch refuses the question for exactly those leaves
        return None
    return reaches


def asked(ctx: Any) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less the inputs whose gradient the running pass has no use for."""
    needs: tuple[bool, ...] = ctx.needs_input_grad
    # A compiler traces one backward graph for every later pass.
    if torch.compiler.is_compiling() or wants_everything() or not hasattr(ctx, "next_functions"):
        return needs
    nodes = (node for node, _ in ctx.next_functions if node is not None)  # one for each input that needs a gradient
    return tuple([need and _reaches(next(nodes)) is not False for need in needs])


def _all_needed(ctx: Any) -> Any:
    return ctx.needs_input_grad


# `asked`, for a backward with no side effect. Where torch has no way to ask, that may as well make every gradient.
worth_computing = asked if _compat.CAN_ASK_ENGINE else _all_needed


def wants(tensor: Tensor) -> bool:
    """Whether the running pass wants this tensor's gradient. For code that has no `ctx`, such as an operator's body."""
    return wants_everything() or _reaches(torch.autograd.graph.get_gradient_edge(tensor).node) is not False


def may_be_returned(tensor: Tensor) -> bool:
    """Whether `autograd.grad` may hand this gradient, or one made from it, to its caller. It then refuses None."""
    if wants_everything():
        return False
    return not tensor.is_leaf or _reaches(torch.autograd.graph.get_gradient_edge(tensor).node) is None


def in_function_forward() -> bool:
    """In a Function's `forward`, such as a reentrant checkpoint. That turns off forward AD; `no_grad` doesn't."""
    return not (torch.is_inference_mode_enabled() or _compat.is_forward_grad_enabled())


def watch_pass() -> int:
    """The number of the running pass, for which `is_running` holds from now until it ends."""
    number = current_pass()

    def forget() -> None:
        _watched.pop(number, None)

    if number not in _watched:
        _compat.queue_callback(forget)
        _watched[number] = forget
    return number


def is_running(number: int) -> bool:
    """Whether a watched pass has yet to end. It may be waiting for the pass of a reentrant checkpoint."""
    return number in _watched
