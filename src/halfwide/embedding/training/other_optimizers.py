"""Keeping a waiting gradient from other optimizers.

`AdamW(model.parameters())` holds the anchors too, and must neither step nor unscale their gradients. So torch's global
hooks hide those for as long as it runs. Nothing is installed until a gradient first waits.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from halfwide.dispatch.library import outside_graph
from halfwide.embedding.training import kept
from halfwide.embedding.training.kept import TableGradient

GROUP_MARK = "table_format"  # the key by which a `TableOptimizer`'s groups are known, whoever wraps it


class _Hidden(NamedTuple):
    anchor: Tensor
    gradient: TableGradient
    optimizer_id: int


_hidden: dict[int, _Hidden] = {}  # by the anchor's id


def _hide(optimizer: Optimizer, only_outlived: bool = False) -> None:
    groups = optimizer.param_groups if kept.waiting else []
    for parameter in (own for group in groups if GROUP_MARK not in group for own in group["params"]):
        gradient = parameter.grad
        if type(gradient) is TableGradient and (not only_outlived or optimizer in gradient.kept.outlived):
            _hidden[id(parameter)] = _Hidden(parameter, gradient, id(optimizer))
            parameter.grad = None


def reveal(anchor: Tensor | None) -> None:
    """Put back the anchor's gradient, if it is hidden. An optimizer that raised may have left it so."""
    if (hidden := _hidden.pop(id(anchor), None)) and hidden.anchor.grad is None:
        hidden.anchor.grad = hidden.gradient


def _reveal_all(optimizer: Optimizer) -> list[TableGradient]:
    """Only what was hidden from this one: another may be stepping on another thread."""
    own = [hidden for hidden in list(_hidden.values()) if hidden.optimizer_id == id(optimizer)]
    for hidden in own:
        reveal(hidden.anchor)
    return [hidden.gradient for hidden in own]


@contextlib.contextmanager
def hidden_from(optimizer: Optimizer, only_outlived: bool = False) -> Iterator[None]:
    outside_graph(_hide, optimizer, only_outlived)
    try:
        yield
    finally:
        outside_graph(_reveal_all, optimizer)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args` start with the optimizer. A closure runs the backward pass inside the step, and may clip."""

    def revealing(closure: Callable[[], Any]) -> Any:
        _reveal_all(optimizer)
        loss = closure()
        _hide(optimizer)
        return loss

    _hide(optimizer)
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(revealing, kwargs["closure"])}
    match args:
        case (first, closure) if callable(closure):
            return (first, functools.partial(revealing, closure)), kwargs
    return None


def _zero_grad(owner: weakref.ref[Optimizer], *args: Any, **kwargs: Any) -> None:
    """After its own step, an optimizer is only tidying up, and the tables' step may be yet to come."""
    optimizer: Any = owner()
    with hidden_from(optimizer, only_outlived=True):
        type(optimizer).zero_grad(optimizer, *args, **kwargs)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for gradient in _reveal_all(optimizer):
        gradient.kept.outlived.add(optimizer)
        vars(optimizer).setdefault("zero_grad", functools.partial(_zero_grad, weakref.ref(optimizer)))
    for reference in kept.waiting.valuerefs():
        if own := reference():
            own.ledger.outlived_a_step = True


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(lambda *args: outside_graph(_before_step, *args))
    register_optimizer_step_post_hook(lambda *args: outside_graph(_after_step, *args))
