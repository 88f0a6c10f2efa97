"""What every `autograd.Function` needs: a gradient's type, and an error for a second derivative that it lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradient_dtype(tensor: Tensor) -> torch.dtype:
    """A leaf whose `grad_dtype` is another type gets the FP32 sums, and not sums that were rounded to its own type."""
    if torch.compiler.is_compiling() or not tensor.is_leaf or tensor.grad_dtype in (tensor.dtype, None):
        return tensor.dtype
    return torch.float32


def shared_gradient_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """For tensors of one type whose gradients are made together. If any wants the FP32 sums, all get them."""
    dtype = tensors[0].dtype
    return dtype if all(gradient_dtype(tensor) == dtype for tensor in tensors) else torch.float32


class _NoSecondDerivative(torch.autograd.Function):
    """Hands `gradients` on as functions of `sources`, and raises if a later pass goes back through them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(what: str, gradients: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple([gradient.detach() for gradient in gradients])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.what = inputs[0]

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> Any:
        raise NotImplementedError(
            f"{ctx.what} has no second derivative, which a gradient of its gradient needs; "
            "detach the first gradient, or compute this term with torch's own ops"
        )


class _Unpacked:
    """A `ctx` that holds on to its saved tensors, since a checkpoint lets them be unpacked only once."""

    def __init__(self, ctx: Any) -> None:
        vars(self).update(_ctx=ctx, saved_tensors=ctx.saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)


def first_order(what: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a `backward` that can't itself be differentiated. `what` names the op in the error.

    Under `create_graph=True` the gradients are still made, and only a pass back through them raises. torch's
    `once_differentiable` does that only if an upstream gradient requires a gradient, which that of a loss does not.

    The error lies on the way to the upstream gradients and to the saved tensors. So the forward pass must give
    `save_for_backward` each input that the gradients depend on, and not just a copy that it made.
    """

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def guarded(ctx: Any, *upstream: Any) -> Any:
            if not torch.is_grad_enabled():
                return backward(ctx, *upstream)
            unpacked = _Unpacked(ctx)
            with torch.no_grad():
                found = backward(unpacked, *upstream)
            sources = [source for source in (*upstream, *unpacked.saved_tensors) if isinstance(source, Tensor)]
            return _tied(what, found, sources) if isinstance(found, tuple) else _tied(what, (found,), sources)[0]

        return guarded

    return decorate


def _tied(what: str, found: tuple[Tensor | None, ...], sources: list[Tensor]) -> tuple[Tensor | None, ...]:
    gradients = [gradient for gradient in found if gradient is not None]
    if not gradients:
        return found
    tied = iter(_NoSecondDerivative.apply(what, gradients, *sources))
    return tuple([None if gradient is None else next(tied) for gradient in found])
