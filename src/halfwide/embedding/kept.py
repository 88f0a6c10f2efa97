"""A gradient that waits for `step()`, and the tensor through which the rest of torch sees it.

A fused module's only parameter is its empty anchor. While a gradient waits, `anchor.grad` is a `TableGradient`, so
`zero_grad`, a `GradScaler` and `clip_grad_norm_` reach the tables' gradient as they reach any other.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.embedding import gradients, optimizers, proxies
from halfwide.embedding.calls import Request
from halfwide.embedding.passes import Ledger
from halfwide.embedding.problem import Gradient
from halfwide.embedding.row_values import Rows, RowValues

_orders = itertools.count()


class Kept:
    """The gradients of some backward passes. They stay as they came until something reads their sum."""

    def __init__(self, directory: Tensor, request: Request, ledger: Ledger) -> None:
        self.ledger = ledger
        self.directory = directory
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
        self.parts, self.by_row, self.passes, self.is_scaled = [], None, 0, False

    def move(self, directory: Tensor, request: Request) -> None:
        self.directory, self.request = directory, request
        self.parts = [gradients.moved(part, directory.device) for part in self.parts]
        self.by_row = self.by_row and gradients.moved(self.by_row, directory.device)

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
            self.by_row, self.parts = gradients.by_row(self.directory, *self.merged(self.request)), []
            self._order = next(_orders)
        if not self.by_row:
            return self.directory.new_zeros(1, dtype=torch.float32)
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
        if name in ("zero_", "_foreach_zero_"):
            others = _spread(args[0] if name == "_foreach_zero_" else args[:1], Kept.clear)
            return _compat.foreach_zero(others) if others else args[0]
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            tensors = _spread(args[0], Kept.for_unscaling)
            return func(tensors, *args[1:]) if tensors else None
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise NotImplementedError(
                f"{name} can't combine the gradients of fused tables, since each rank's are of other rows; "
                "build replicated tables with optimizer=None"
            )
        return super().__torch_function__(func, types, args, kwargs)


def _spread(tensors: list[Tensor], replace: Callable[[Kept], list[Tensor] | None]) -> list[Tensor]:
    groups = [replace(tensor.kept) or [] if isinstance(tensor, TableGradient) else [tensor] for tensor in tensors]
    return [tensor for group in groups for tensor in group]


@functools.cache
def _keep_out_of_graphs() -> None:
    """A compiled kernel would read the empty tensor, and so clip or step without the tables."""
    import torch._dynamo.config

    torch._dynamo.config.nontraceable_tensor_subclasses.update((TableGradient, RowValues))


def _outlast_accumulation(anchor: Tensor, kept: Kept) -> None:
    """Under `create_graph`, autograd adds to `.grad` out of place, which would leave a plain tensor there.

    The anchor gets such a gradient from any loss term over all parameters. It is empty, so the old `.grad` is the sum.
    """
    owner = kept.ledger.module
    before: list[Tensor | None] = []

    def remember(_: Tensor) -> None:
        module = owner()
        before[:] = [module._anchor.grad] if module is not None and torch.is_grad_enabled() else []

    def restore(own: Tensor) -> None:
        if before and isinstance(gradient := before.pop(), TableGradient):
            own.grad = gradient

    is_trained = anchor.requires_grad
    anchor.requires_grad_()  # only then does torch take hooks
    hooks = anchor.register_hook(remember), anchor.register_post_accumulate_grad_hook(restore)
    anchor.requires_grad_(is_trained)
    for hook in hooks:
        weakref.finalize(kept, hook.remove)


def show(anchor: Tensor, kept: Kept) -> None:
    _keep_out_of_graphs()
    gradient = torch.empty_like(anchor).as_subclass(TableGradient)
    gradient.kept = kept
    anchor.grad = gradient
    _outlast_accumulation(anchor, kept)


# Without this, one such gradient would make torch clip all the others one at a time.
_compat.foreach_supported_types.append(TableGradient)
