"""Moving rows to their experts and back, by a gather in both directions."""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.transforms import ReverseOnly


class _Gather(ReverseOnly):
    op = "experts"

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None, None


def gather_rows(source: Tensor, index: Tensor, places: Tensor, copies: int) -> Tensor:
    """`source[index]`, where `index` takes each row `copies` times, and `places` lists where they go, row after row.

    Knowing that, backward is a gather too. Autograd's own would add with atomics, in a different order each run.
    """
    if not (torch.is_grad_enabled() and source.requires_grad):
        return source.index_select(0, index)
    rows: Tensor = _Gather.apply(source, index, places, copies)
    return rows
