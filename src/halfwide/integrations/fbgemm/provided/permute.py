"""Reordering the segments of a jagged tensor. A segment may be left out, or taken more than once.

Where the size of the result is optional and is not given, an operator waits for the device to learn it, as FBGEMM's
does.
"""

from typing import Any, NamedTuple

from torch import Tensor

from halfwide.adapters import jagged
from halfwide.integrations.fbgemm.provided import checks, indexing


class Jagged(NamedTuple):
    lengths: Tensor
    values: Tensor
    weights: Tensor | None


def _sources(ends: Tensor, lengths: Tensor, values: Tensor, total: int | None) -> Tensor:
    """Where in `values` each element of the result lies, from each chosen segment's end there and its length."""
    size: Any = lengths.sum().item() if total is None else total  # `int` would refuse a traced size
    checks.check_lengths("the lengths of the chosen segments", lengths, size)
    dtype = indexing.index_type(size, values.size(0))
    lengths = lengths.to(dtype)
    new_ends = lengths.cumsum(0, dtype=dtype)
    return indexing.shifted_positions(new_ends - lengths, ends.to(dtype) - new_ends, size)


def _gathered(lengths: Tensor, sources: Tensor, values: Tensor, weights: Tensor | None) -> Jagged:
    checks.check_dims("values", values, 1)
    checks.check_weights(weights, values)
    return Jagged(
        lengths=lengths,
        values=indexing.select(values, sources),
        weights=None if weights is None else indexing.select(weights, sources),
    )


def _check_segments(permute: Tensor, lengths: Tensor, values: Tensor) -> None:
    checks.check_integers("permute", permute)
    checks.check_integers("lengths", lengths, dims=None)
    checks.check_within("permute", permute, lengths.size(0))
    checks.check_lengths("lengths", lengths, values.numel(), exactly=False)


def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Jagged:
    """Segment i of the result is segment `permute[i]`. `weights` may have a row for each value."""
    lengths = lengths.flatten()
    if permuted := jagged.permute_segments(permute, lengths, values, weights, permuted_lengths_sum):
        return Jagged(*permuted)
    _check_segments(permute, lengths, values)
    ends = lengths.cumsum(0, dtype=indexing.index_type(values.numel()))
    new_lengths = lengths.index_select(0, permute)
    sources = _sources(ends.index_select(0, permute), new_lengths, values, permuted_lengths_sum)
    return _gathered(new_lengths, sources, values, weights)


def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Jagged:
    """`lengths` is [features, batch], and feature i of the result is feature `permute[i]`."""
    checks.check_dims("lengths", lengths, 2)
    if permuted := jagged.permute_segments(permute, lengths, values, weights, permuted_lengths_sum):
        return Jagged(*permuted)
    _check_segments(permute, lengths, values)
    # A feature's bags stay together, so each feature moves as one segment.
    sizes = lengths.sum(1, dtype=indexing.index_type(values.numel()))
    ends = sizes.cumsum(0, dtype=sizes.dtype)
    sources = _sources(ends.index_select(0, permute), sizes.index_select(0, permute), values, permuted_lengths_sum)
    return _gathered(lengths.index_select(0, permute), sources, values, weights)


def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Jagged:
    """The same with flat lengths, of which each feature has `stride`."""
    permuted = permute_2D_sparse_data(permute, lengths.reshape(-1, stride), values, weights, permuted_lengths_sum)
    return permuted._replace(lengths=permuted.lengths.flatten())


def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """The samples `indices` of every feature: their values, their lengths, and their weights if there are any."""
    checks.check_integers("lengths", lengths)
    checks.check_integers("indices", indices)
    checks.check_size("the number of offsets", offsets.numel(), lengths.numel() + 1)
    checks.check_offsets("offsets", offsets, values.numel())
    checks.check_within("indices", indices, batch_size)

    def of_samples(of_bags: Tensor) -> Tensor:
        return of_bags.reshape(-1, batch_size).index_select(1, indices).flatten()

    new_lengths = of_samples(lengths)
    sources = _sources(of_samples(offsets[1:]), new_lengths, values, selected_lengths_sum)
    selected = _gathered(new_lengths, sources, values, weights)
    return [selected.values, selected.lengths, *([] if selected.weights is None else [selected.weights])]


def jagged_index_select_2d_forward_v2(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: int | None = None,
) -> Tensor:
    """The segments `indices` of [rows, width] values. Both lists of offsets hold the segments' ends."""
    checks.check_integers("indices", indices)
    checks.check_offsets("input_offsets", input_offsets, values.size(0))
    checks.check_size("the number of output_offsets", output_offsets.numel(), indices.numel())
    checks.check_within("indices", indices, input_offsets.numel())
    lengths = output_offsets.diff(prepend=output_offsets.new_zeros(1))
    sources = _sources(input_offsets.index_select(0, indices), lengths, values, num_dense_output_rows)
    return indexing.select(values, sources)


def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    """From an order of segments, the order of their elements."""
    checks.check_integers("permute", permute)
    checks.check_size("the length of output_offset", output_offset.numel(), permute.numel() + 1)
    checks.check_offsets("output_offset", output_offset, output_size)
    checks.check_within("permute", permute, input_offset.numel() - 1)
    starts = output_offset[:-1]
    return indexing.shifted_positions(starts, input_offset.index_select(0, permute) - starts, output_size)


def invert_permute(permute: Tensor) -> Tensor:
    """The permutation that undoes `permute`."""
    if (inverse := jagged.invert_permute(permute)) is not None:
        return inverse
    checks.check_permutation("permute", permute)
    return indexing.inverse_of(permute, permute.dtype)
