"""The arguments of `reset_embedding_weight_momentum`, with which TorchRec gives rows to new ids."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.layout import Layout

Rows = list[tuple[int, Tensor]]  # a table, and rows of it


def rows_of(layout: Layout, indices: Tensor, offsets: Tensor, features: Tensor, spans: Tensor) -> Rows:
    """Span `spans[i]` of `indices` names rows in the table of feature `features[i]`."""
    given = dict(pruned_indices=indices, pruned_indices_offsets=offsets, logical_table_ids=features, buffer_ids=spans)  # noqa: C408
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1:
            raise TypeError(f"{name} must be a flat tensor of int32 or int64, got {tensor!r}")
    if len(features) != len(spans):
        raise ValueError(f"logical_table_ids has {len(features)} entries, and buffer_ids {len(spans)}")
    ends, found = offsets.tolist(), []
    for feature, span in zip(features.tolist(), spans.tolist(), strict=True):
        if not 0 <= feature < len(layout.features):
            raise IndexError(f"logical_table_ids names feature {feature}, and there are {len(layout.features)}")
        if not 0 <= span < len(ends) - 1 or not 0 <= ends[span] <= ends[span + 1] <= len(indices):
            raise IndexError(f"buffer_ids names span {span}, which pruned_indices_offsets {ends} does not give")
        table, rows = layout.features[feature], indices[ends[span] : ends[span + 1]]
        if len(outside := rows[(rows < 0) | (rows >= layout.rows[table])]):
            raise IndexError(f"pruned_indices names row {int(outside[0])}, and table {table} has {layout.rows[table]}")
        found.append((table, rows))
    return found


def zero_rows(weights: Sequence[Tensor], states: Sequence[Sequence[Tensor]], pruned: Rows) -> None:
    for table, rows in pruned:
        for values in (weights[table], *states[table]):
            values[rows.to(values.device)] = values.new_zeros(())
