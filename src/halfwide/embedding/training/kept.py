"""A gradient that waits for `step()`, and the tensor through which the rest of torch sees it.

A fused module's only parameter is its empty anchor. While a gradient waits, `anchor.grad` is a `TableGradient`, so
`zero_grad`, a `GradScaler` and `clip_grad_norm_` reach the tables' gradient as they reach any other.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions

from halfwide import _compat
from halfwide.embedding import gradients, layout, optimizers, proxies
from halfwide.embedding.calls import Request
from halfwide.embedding.problem import Gradient
from halfwide.embedding.training.passes import Ledger

_orders = itertools.count()


class Rows(NamedTuple):
    module: int
    order: int  # a number for one list of rows


class RowValues(Tensor):
    """Values of only the rows that a batch looked up. Those of another batch may have the same size, and other rows.

    An op's result is of the same rows if it has as many elements. Values of a module's other rows are refused.
    """

    rows: Rows

    @classmethod
    def of(cls, values: Tensor, rows: Rows) -> Tensor:
        tagged = values.as_subclass(cls)
        tagged.rows = rows
        return tagged

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [value for value in _compat.tree_leaves((args, kwargs)) if isinstance(value, cls)]
        if len({value.rows for value in given}) > len({value.rows.module for value in given}):
            raise RuntimeError(
                "these gradients of fused tables come from different batches, so their elements are of different rows; "
                "let the backward passes add up in anchor.grad, or build the tables with optimizer=None"
            )

        def call() -> Any:
            by_size = {value.numel(): value.rows for value in given if value.numel() > 1}
            is_ambiguous = len({value.rows for value in given}) > len(by_size)

            def tag(result: Tensor) -> Tensor:
                rows = None if is_ambiguous or type(result) is not Tensor else by_size.get(result.numel())
                return result if rows is None else cls.of(result, rows)

            result = func(*args, **(kwargs or {}))
            return result if func in get_default_nowrap_functions() else _compat.tree_map_only(Tensor, tag, result)

        return _compat.without_subclasses(call)


class Kept:
    """The gradients of some backward passes. They stay as they came until something reads their sum."""

    def __init__(self, metadata: Tensor, request: Request, ledger: Ledger) -> None:
        self.ledger = ledger
        self.metadata = metadata
        self.request = request
        self.parts: list[Gradient] = []
        self.by_row: Gradient | None = None  # earlier parts, summed
        self._order = next(_orders)  # stands for the rows that `by_row` holds
        self.passes = 0
        self.is_scaled = False  # by a GradScaler, which has yet to undo that
        self.outlived: weakref.WeakSet[object] = weakref.WeakSet()  # optimizers that stepped since the last pass
        waiting[id(self)] = self

    def __bool__(self) -> bool:
        return bool(self.parts or self.by_row)

    def clear(self) -> None:
        self.parts, self.by_row = [], None
        self.passes = 0
        self.is_scaled = False

    def move(self, metadata: Tensor, request: Request) -> None:
        self.metadata, self.request = metadata, request
        self.parts = [gradients.moved(part, metadata.device) for part in self.parts]
        self.by_row = self.by_row and gradients.moved(self.by_row, metadata.device)

    def drop_rows(self, table: int, rows: Tensor) -> None:
        shape = layout.decode(self.request.layout)
        keys = rows.long() + shape.first_keys[table]
        self.parts = [gradients.without_rows(part, keys, shape.no_key) for part in self.parts]
        self.by_row = self.by_row and gradients.without_rows(self.by_row, keys, shape.no_key)

    def merged(self, request: Request, grad_scale: Tensor | None = None) -> tuple[Gradient, Request]:
        """All of it as one batch, divided by `grad_scale`, and the request that updates from that batch."""
        parts, by_row = self.parts, [self.by_row] if self.by_row else []
        if grad_scale is not None:
            parts, by_row = (
                [own._replace(values=own.values.float() / grad_scale) for own in group] for group in (parts, by_row)
            )
        rule = optimizers.decode(request.rule)
        if by_row and (limit := rule.max_gradient) is not None:  # the sums must not be clamped again
            parts = [own._replace(values=own.values.float().clamp(-limit, limit)) for own in parts]
            request = request._replace(rule=optimizers.encode(rule._replace(max_gradient=None)))
        return gradients.merge([*by_row, *parts], request)

    def elements(self) -> Tensor:
        """The summed gradient of each looked-up row, end to end and padded with zeros. An edit counts."""
        if self.parts:
            if self.is_scaled and optimizers.decode(self.request.rule).max_gradient is not None:
                raise RuntimeError(
                    "max_gradient clamps the unscaled gradient; call scaler.unscale_(optimizer) before reading it"
                )
            self.by_row = gradients.by_row(self.metadata, *self.merged(self.request))
            self.parts = []
            self._order = next(_orders)
        if not self.by_row:
            return self.metadata.new_zeros(1, dtype=torch.float32)
        return RowValues.of(self.by_row.values, Rows(id(self.ledger), self._order))

    def for_unscaling(self) -> list[Tensor]:
        """FP32 tensors of which the gradient is a sum. A scaler needs no more, and this saves the summing."""
        self.parts = [part._replace(values=part.values.float()) for part in self.parts]
        self.is_scaled = False
        return [own.values for own in (self.by_row, *self.parts) if own]


waiting: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()


class TableGradient(proxies.Proxy):
    """An op on it is an op on `Kept.elements`."""

    kept: Kept

    def resolve(self) -> Tensor:
        return self.kept.elements()

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("zero_", _compat.FOREACH_ZERO):
            others = _spread(args[0] if name == _compat.FOREACH_ZERO else args[:1], Kept.clear)
            return _compat.foreach_zero(others) if others else args[0]
        if name == _compat.FOREACH_UNSCALE:
            tensors = _spread(args[0], Kept.for_unscaling)
            return func(tensors, *args[1:]) if tensors else None
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise NotImplementedError(
                f"{name} can't combine the gradients of fused tables, since each rank's are of other rows; "
                "build replicated tables with optimizer=None"
            )
        return super().__torch_function__(func, types, args, kwargs)


def _spread(tensors: list[Tensor], replace: Callable[[Kept], list[Tensor] | None]) -> list[Tensor]:
    """The tensors, with each `TableGradient` replaced by those that `replace` gives for it."""
    groups = [replace(tensor.kept) or [] if isinstance(tensor, TableGradient) else [tensor] for tensor in tensors]
    return [tensor for group in groups for tensor in group]


@functools.cache
def _keep_out_of_graphs() -> None:
    """A compiled kernel would read the empty tensor, and so clip or step without the tables."""
    _compat.keep_out_of_graphs(TableGradient, RowValues)


def _outlast_accumulation(anchor: Tensor, kept: Kept) -> None:
    """Under `create_graph`, autograd adds to `.grad` out of place, which would leave a plain tensor there.

    The anchor gets such a gradient from any loss term over all parameters. It is empty, so the old `.grad` is the sum.
    """
    before: list[Tensor | None] = []

    def remember(_: Tensor) -> None:
        before[:] = [anchor.grad] if torch.is_grad_enabled() else []

    def restore(own: Tensor) -> None:
        if before and isinstance(gradient := before.pop(), TableGradient):
            own.grad = gradient

    is_trained = anchor.requires_grad
    anchor.requires_grad_()  # only then does torch take hooks
    hooks = anchor.register_hook(remember), anchor.register_post_accumulate_grad_hook(restore)
    anchor.requires_grad_(is_trained)
    _compat.reattach_hooks(anchor)
    for hook in hooks:
        weakref.finalize(kept, hook.remove)


def show(anchor: Tensor, kept: Kept) -> None:
    """Make `anchor.grad` stand for the kept gradient."""
    _keep_out_of_graphs()
    gradient = torch.empty_like(anchor).as_subclass(TableGradient)
    gradient.kept = kept
    anchor.grad = gradient
    _outlast_accumulation(anchor, kept)


# Without this, one such gradient would make torch clip all the others one at a time.
_compat.foreach_supported_types.append(TableGradient)
