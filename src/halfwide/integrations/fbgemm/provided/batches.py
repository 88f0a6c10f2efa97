"""Expanding the distinct samples of a variable batch to the whole batch."""

import math

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.provided import checks, indexing


def group_index_select_dim0(input_group: list[Tensor], indices_group: list[Tensor]) -> list[Tensor]:
    """The rows of each input that its own indices name."""
    checks.check_size("the length of indices_group", len(indices_group), len(input_group))
    for rows, indices in zip(input_group, indices_group, strict=True):
        checks.check_within("indices", indices, rows.size(0))
    return [indexing.select(rows, indices) for rows, indices in zip(input_group, indices_group, strict=True)]


def _select_side_by_side(inputs: Tensor, indices: Tensor, rows: list[int], widths: list[int]) -> Tensor:
    """One gather for all the features, of chunks as wide as divides every width. `indices` is [features, batch]."""
    if checks.is_readable(indices):
        for own, count in zip(indices, rows, strict=True):
            checks.check_within("indices", own, count)
    chunk = math.gcd(*widths)
    plan = []  # for each chunk of an output row: its feature, where that feature's row 0 has it, and the row stride
    start = 0
    for feature, (count, width) in enumerate(zip(rows, widths, strict=True)):
        stride = width // chunk
        plan += [(feature, start + place, stride) for place in range(stride)]
        start += count * stride
    features, starts, strides = indexing.upload(plan, torch.int64, inputs).unbind(1)
    sources = torch.addcmul(starts, indices.T.index_select(1, features), strides)
    return indexing.select(inputs.reshape(-1, chunk), sources.flatten()).flatten()


def batch_index_select_dim0(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: list[int],
    input_rows: list[int],
    input_columns: list[int],
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """Select rows from a matrix for each feature.

    Args:
        inputs: The [input_rows[f], input_columns[f]] matrices, flat and end to end.
        indices: The `input_num_indices[f]` row numbers of each, end to end.
        input_num_indices: See `indices`.
        input_rows: See `inputs`.
        input_columns: See `inputs`.
        permute_output_dim_0_1: Lay the results side by side, and not end to end. They must have as many rows.

    Returns:
        The results, flat.
    """
    feature_count = len(input_num_indices)
    checks.check_size("the length of input_rows", len(input_rows), feature_count)
    checks.check_size("the length of input_columns", len(input_columns), feature_count)
    sizes = [rows * width for rows, width in zip(input_rows, input_columns, strict=True)]
    checks.check_integers("indices", indices)
    checks.check_size("the size of inputs", inputs.numel(), sum(sizes))
    checks.check_size("the number of indices", indices.numel(), sum(input_num_indices))
    if not feature_count:
        return inputs.flatten().clone()
    if permute_output_dim_0_1:
        batch_size = input_num_indices[0]
        for count in input_num_indices:
            checks.check_size("with permute_output_dim_0_1, each of input_num_indices", count, batch_size)
        if checks.is_eager(inputs) and any(input_columns):  # traced sizes can't be uploaded
            return _select_side_by_side(inputs, indices.reshape(feature_count, batch_size), input_rows, input_columns)
    parts = zip(inputs.flatten().split(sizes), input_rows, input_columns, strict=True)
    matrices = [part.view(rows, width) for part, rows, width in parts]
    selected = group_index_select_dim0(matrices, list(indices.split(input_num_indices)))
    if permute_output_dim_0_1:
        return torch.cat(selected, 1).flatten()
    return torch.cat([rows.flatten() for rows in selected])
