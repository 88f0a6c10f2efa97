"""Views of the tables in a parameter, which carry gradients and can be written to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.transforms import ReverseOnly


def _split(weights: Tensor, tables: Sequence[tuple[int, int]]) -> list[Tensor]:
    parts = weights.view(-1).split([rows * width for rows, width in tables])
    return [part.view(table) for part, table in zip(parts, tables, strict=True)]


class _Views(ReverseOnly):
    """Autograd refuses a write to a view of a parameter, so it is not told that these are views."""

    op = "table_weights"

    @staticmethod
    def forward(ctx: Any, weights: Tensor, tables: Sequence[tuple[int, int]]) -> tuple[Tensor, ...]:
        ctx.shape = weights.shape
        return tuple([view.detach() for view in _split(weights.detach(), tables)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        flat = [gradient.to_dense().reshape(-1) for gradient in gradients]
        return torch.cat(flat).view(ctx.shape), None


def differentiable(weights: Tensor, tables: Sequence[tuple[int, int]]) -> list[Tensor]:
    return _split(weights, tables) if torch.compiler.is_compiling() else list(_Views.apply(weights, tables))
