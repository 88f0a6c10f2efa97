"""Reordering the features of [batch, total width] pooled embeddings, as column-wise sharding needs."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from halfwide.adapters import jagged
from halfwide.integrations.fbgemm.provided import checks, indexing


def _gather_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    gathered = jagged.permute_columns(matrix, columns)
    return matrix.index_select(1, columns) if gathered is None else gathered


class _PermuteColumns(torch.autograd.Function):
    """Backward gathers by the inverse, where that of `index_select` would fill a tensor and add to it atomically."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, columns: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(columns, inverse)
        return _gather_columns(matrix, columns)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _, inverse = ctx.saved_tensors
        return _gather_columns(gradient, inverse), None, None


def _permute_columns(pooled_embs: Tensor, columns: Tensor, inverse: Tensor) -> Tensor:
    checks.check_dims("pooled_embs", pooled_embs, 2)
    checks.check_size("the width of pooled_embs", pooled_embs.size(1), columns.numel())
    device = pooled_embs.device
    permuted: Tensor = _PermuteColumns.apply(pooled_embs, columns.to(device), inverse.to(device))
    return permuted


def permute_pooled_embs_auto_grad(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Feature i of the result is feature `permute_list[i]`.

    `offset_dim_list` and `inv_offset_dim_list` hold the first column of each feature, in the input and in the result,
    and then the end. `inv_permute_list` follows from the rest.
    """
    checks.check_dims("pooled_embs", pooled_embs, 2)
    checks.check_permutation("permute_list", permute_list)
    width = pooled_embs.size(1)
    for name, offsets in ("offset_dim_list", offset_dim_list), ("inv_offset_dim_list", inv_offset_dim_list):
        checks.check_size(f"the length of {name}", offsets.numel(), permute_list.numel() + 1)
        if checks.is_readable(offsets):
            checks.check_lengths(f"the widths in {name}", offsets.diff(), width)
    starts = inv_offset_dim_list[:-1]
    columns = indexing.shifted_positions(starts, offset_dim_list.index_select(0, permute_list) - starts, width)
    return _permute_columns(pooled_embs, columns, indexing.inverse_of(columns, columns.dtype))


@torch.inference_mode(False)  # TorchRec builds these in its first forward pass, which may be an evaluation
def _column_orders(widths: list[int], permute: list[int], device: torch.device | None) -> tuple[Tensor, Tensor]:
    """The input's column for each of the result's, and the inverse of that."""
    if sorted(permute) != list(range(len(widths))):
        raise ValueError(f"permute must be a permutation of the {len(widths)} features, got {permute}")
    starts = [0, *itertools.accumulate(widths)]
    order = [column for feature in permute for column in range(starts[feature], starts[feature + 1])]
    columns = torch.tensor(order, dtype=torch.int64, device=device)
    return columns, indexing.inverse_of(columns, torch.int64)


class PermutePooledEmbeddings:
    """A fixed order of features, which takes one launch in each direction. As in FBGEMM, it is no module.

    Args:
        embs_dims: The width of each feature of the input.
        permute: Feature i of the result is feature `permute[i]`.
        device: Where the inputs will be.
    """

    def __init__(self, embs_dims: list[int], permute: list[int], device: torch.device | None = None) -> None:
        self.columns, self.inverse = _column_orders(embs_dims, permute, device)

    def __call__(self, pooled_embs: Tensor) -> Tensor:
        return _permute_columns(pooled_embs, self.columns, self.inverse)


class PermutePooledEmbeddingsSplit(nn.Module):
    """`PermutePooledEmbeddings` as a module, with the same arguments."""

    columns: Tensor
    inverse: Tensor

    def __init__(self, embs_dims: list[int], permute: list[int], device: torch.device | None = None) -> None:
        super().__init__()
        columns, inverse = _column_orders(embs_dims, permute, device)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("inverse", inverse, persistent=False)

    def forward(self, pooled_embs: Tensor) -> Tensor:
        return _permute_columns(pooled_embs, self.columns, self.inverse)
