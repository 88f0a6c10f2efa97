"""Deduplicating the indices of each table, for `use_index_dedup`."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.provided import checks
from halfwide.integrations.fbgemm.provided.offsets import asynchronous_complete_cumsum


class Deduplicated(NamedTuple):
    lengths: Tensor
    offsets: Tensor
    indices: Tensor
    reverse_indices: Tensor  # where each index of the input is in `indices`


def jagged_unique_indices(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> Deduplicated:
    """Each table's distinct indices, in order, spread evenly over the bags of all its features.

    As FBGEMM's does, this waits for the device twice. An index outside its table stays with that table, whose own
    check of bounds then meets it.

    Args:
        hash_size_cumsum: [features + 1]: the rows of all tables before each feature's, and then of all.
        hash_size_offsets: [features + 1]: the features between two neighbours share a table.
        offsets: [features * batch + 1].
        indices: [lookups].
    """
    feature_count = hash_size_cumsum.numel() - 1
    batch_size = (offsets.numel() - 1) // max(feature_count, 1)
    checks.check_integers("indices", indices)
    checks.check_size("the length of hash_size_offsets", hash_size_offsets.numel(), feature_count + 1)
    checks.check_size("the number of offsets", offsets.numel(), feature_count * batch_size + 1)
    checks.check_offsets("hash_size_offsets", hash_size_offsets, feature_count)
    if checks.is_readable(offsets):
        checks.check_lengths("the bags' lengths", offsets.diff(), indices.numel())

    def count_to(end: int) -> Tensor:
        return torch.arange(end, device=indices.device)

    # For each feature, the range of features that share its table. The first of them names the table.
    features = count_to(feature_count)
    after = torch.searchsorted(hash_size_offsets, features, right=True)
    first = hash_size_offsets[after - 1]
    end = hash_size_offsets[after]

    feature_ends = offsets[1:].view(feature_count, batch_size)[:, -1:].flatten().contiguous()
    feature_of = torch.searchsorted(feature_ends, count_to(indices.numel()), right=True)
    table_of = first[feature_of]
    keys = hash_size_cumsum[table_of] + indices
    table_rows = hash_size_cumsum[end] - hash_size_cumsum[first]
    if ((indices >= 0) & (indices < table_rows[feature_of])).all():
        distinct, reverse = keys.unique(return_inverse=True)
    else:  # the key of an index outside its table may be that of another table's row
        distinct, reverse = torch.stack([table_of, indices], 1).unique(dim=0, return_inverse=True)

    def once_each(of_lookups: Tensor) -> Tensor:
        return of_lookups.new_empty(distinct.size(0)).scatter_(0, reverse, of_lookups)

    tables = once_each(table_of)
    counts = torch.searchsorted(tables, end) - torch.searchsorted(tables, first)
    bags_of_table = ((end - first) * batch_size).unsqueeze(1)
    bags_from_here = ((end - features) * batch_size).unsqueeze(1) - count_to(batch_size)
    # The first bags of a table take one more each, until the remainder is used up.
    lengths = ((counts.unsqueeze(1) + bags_from_here - 1) // bags_of_table).flatten().to(offsets.dtype)
    return Deduplicated(
        lengths=lengths,
        offsets=asynchronous_complete_cumsum(lengths),
        indices=once_each(indices),
        reverse_indices=reverse,
    )
