"""Between a jagged tensor and a padded dense one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.provided import checks


def _dense_rows(offsets: Sequence[Tensor], max_lengths: Sequence[int], count: int) -> Tensor:
    """For each of `count` jagged rows, its row in the flattened dense tensor, or the one past the end if it has none.

    Args:
        offsets: For each jagged dimension, outermost first, where the children of each of its parents start.
        max_lengths: The dense size of each jagged dimension.
        count: The children of the innermost.
    """
    counts = [*(inner.numel() - 1 for inner in offsets[1:]), count]
    capacity = offsets[0].numel() - 1
    rows = None
    for starts, max_length, child_count in zip(offsets, max_lengths, counts, strict=True):
        checks.check_offsets("offsets", starts, child_count)
        # One spare child, past every parent, is in turn the parent of whatever lies past the next offsets.
        children = torch.arange(child_count + 1, device=starts.device)
        parents = torch.searchsorted(starts[1:].contiguous(), children, right=True)
        places = children - starts[parents]
        capacity = capacity * max_length
        rows = (parents if rows is None else rows[parents]) * max_length + places
        rows = rows.where((places >= 0) & (places < max_length) & (rows < capacity), capacity)
    assert rows is not None
    return rows.narrow(0, 0, count)


def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    """[rows, ...] values, to [batch, *max_lengths, ...]. A longer segment is cut short."""
    if not offsets or len(offsets) != len(max_lengths) or any((length < 0) is True for length in max_lengths):
        raise ValueError(f"max_lengths must have a size for each of the {len(offsets)} offsets, got {max_lengths}")
    shape = offsets[0].numel() - 1, *max_lengths
    capacity = math.prod(shape)
    dense = values.new_full((capacity + 1, *values.shape[1:]), padding_value)  # the last row takes what is cut off
    dense.index_copy_(0, _dense_rows(offsets, max_lengths, values.size(0)), values)
    return dense.narrow(0, 0, capacity).view(*shape, *values.shape[1:])


def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """[rows, width] values, to [batch, max_sequence_length, width], padded with zeros."""
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length])


def dense_to_jagged(dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None) -> tuple[Tensor, list[Tensor]]:
    """The reverse, and the offsets. Rows that `dense` lacks are zeros. Without `total_L` it waits for the device."""
    levels = len(x_offsets)
    if not 0 < levels < dense.dim():
        raise ValueError(f"dense must have a dimension for each of the {levels} offsets, got {list(dense.shape)}")
    checks.check_size("the batch size of dense", dense.size(0), x_offsets[0].numel() - 1)
    count: Any = x_offsets[-1][-1].item() if total_L is None else total_L  # `int` would refuse a traced size
    rows = dense.flatten(0, levels)
    rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    return rows.index_select(0, _dense_rows(x_offsets, dense.shape[1 : levels + 1], count)), x_offsets
