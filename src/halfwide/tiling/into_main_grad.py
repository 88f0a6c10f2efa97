"""For integrations, which call only the public ops: a weight's gradient into its `main_grad`, by any such op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.backward import asked, in_function_forward, never_compiled
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.tiling import main_grad

__all__ = ["IntoMainGrad", "ReverseOnly", "note_use"]

_SETTING = "fuse_wgrad_accumulation"

# (the product's gradient, main_grad, whether to add to it, *the tensors that were saved for it)
Write = Callable[..., None]


def note_use(weight: Tensor) -> None:
    """Call before each eager product. One without gradients may be a reentrant checkpoint's, and is then repeated."""
    if torch.is_grad_enabled() or in_function_forward():
        main_grad.check_outside_ddp(_SETTING, [weight])
        main_grad.begin_use([weight])


@first_order(f"a layer with {_SETTING}")
def _gradients(ctx: Any, grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Of the product and of the weight. The product's own backward pass takes the weight for a constant."""
    if not asked(ctx)[1]:
        return grad, None
    buffer = main_grad.buffer_of(weight)
    if buffer is None:
        raise main_grad.missing_buffer(_SETTING, "weight")
    with main_grad.adding_to([weight], large=True) as (dummy,), main_grad.writing([weight], [buffer]) as (overwrite,):
        ctx.write(grad, buffer, not overwrite, *ctx.saved_tensors)
    return grad, dummy


class IntoMainGrad(ReverseOnly):
    """Passes on the product of a detached weight. In backward, `write` puts its gradient in `main_grad`."""

    op = _SETTING

    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor, write: Write, *saved: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.weight, ctx.write = weight, write  # a saved tensor may come back without its attributes
        return product.detach()  # otherwise it comes back as a view, which can't be changed in place

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, ctx.weight), *[None] * (len(ctx.needs_input_grad) - 2)
