"""Splitting each bag among the ranks that hold its rows, for row-wise sharding.

Each index gets a *bucket*, which is a rank, and a new index within that rank's shard. An index within its table goes
by blocks of consecutive rows. Any other, as all are where the block size is 0, is read as unsigned and dealt out by its
remainder. The result is ordered by bucket, feature and sample, and a bag keeps the order of its indices.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.adapters import jagged
from halfwide.integrations.fbgemm.provided import checks, indexing


class Bucketized(NamedTuple):
    lengths: Tensor  # [buckets * bags]
    indices: Tensor
    weights: Tensor | None
    positions: Tensor | None  # where each index stood in its bag
    unbucketize_permute: Tensor | None  # where each index of the input has gone


class _Placed(NamedTuple):
    buckets: Tensor
    indices: Tensor


def _unsigned_divmod(indices: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """`divmod` of the indices' bits as unsigned numbers, which torch can't divide."""
    largest = torch.iinfo(indices.dtype).max
    if isinstance(divisor, int) and divisor.bit_count() == 1:
        shift = divisor.bit_length() - 1
        quotient = (indices >> shift) & (largest >> (shift - 1)) if shift else indices
        return quotient, indices & (divisor - 1)
    # Half of an index fits the signed type. Twice that half's quotient is right, or short by one.
    estimate = (((indices >> 1) & largest) // divisor) << 1
    rest = indices - estimate * divisor
    return estimate + rest // divisor, rest % divisor


def _place_evenly(indices: Tensor, block_sizes: Tensor, blocks: Tensor | None, buckets: int) -> _Placed:
    """Every rank has as many blocks, by default one. `block_sizes` and `blocks` have an entry for each index."""
    if blocks is None:
        shard_rows = block_sizes
        dealt_indices, dealt_buckets = _unsigned_divmod(indices, buckets)
    else:
        blocks_in_shard = blocks // buckets
        shard_rows = block_sizes * blocks_in_shard
        dealt_indices, dealt_blocks = _unsigned_divmod(indices, blocks)
        dealt_buckets = dealt_blocks // blocks_in_shard
    divisor = shard_rows.clamp(min=1)
    shards = indices // divisor
    in_table = (shards.clamp(0, buckets - 1) == shards) & (shard_rows > 0)
    return _Placed(
        buckets=shards.where(in_table, dealt_buckets), indices=(indices % divisor).where(in_table, dealt_indices)
    )


def _place_by_bounds(
    indices: Tensor, features: Tensor, block_sizes: Tensor, blocks: Tensor | None, bounds: Tensor
) -> _Placed:
    """Shards are uneven. `bounds` is [features, buckets + 1]: the first row of each shard, and then the end."""
    buckets = bounds.size(1) - 1
    block_count = buckets if blocks is None else blocks
    is_unbounded = block_sizes == 0  # such an index stands for the first row of the block that it is dealt to
    unbounded_indices, dealt_blocks = _unsigned_divmod(indices, block_count)
    rows = torch.where(is_unbounded, dealt_blocks * bounds[features, buckets] // block_count, indices)

    # Search each feature's own bounds for the last that is at most the row.
    shards = torch.zeros_like(features)
    for bit in reversed(range(buckets.bit_length())):
        further = (shards + (1 << bit)).clamp(max=buckets)
        shards = further.where(bounds[features, further] <= rows, shards)

    in_table = (rows >= 0) & (shards < buckets)
    dealt_indices, dealt_buckets = _unsigned_divmod(indices, buckets)
    bounded_indices = (indices - bounds[features, shards]).where(in_table, dealt_indices)
    return _Placed(
        buckets=shards.where(in_table, dealt_buckets),
        indices=unbounded_indices.where(is_unbounded, bounded_indices),
    )


def _features_of(bags: Tensor, bag_count: int, feature_count: int, batch_sizes: Tensor | None) -> Tensor:
    """The feature of each of `bags`."""
    if batch_sizes is None:
        batch_size = bag_count // max(feature_count, 1)
        checks.check_size("the number of lengths, a batch for each block size,", bag_count, batch_size * feature_count)
        return bags // batch_size
    checks.check_size("the length of batch_size_per_feature", batch_sizes.numel(), feature_count)
    checks.check_lengths("batch_size_per_feature", batch_sizes, bag_count)
    return torch.searchsorted(batch_sizes.cumsum(0, dtype=bags.dtype), bags, right=True)


def _check_blocks(
    indices: Tensor, block_sizes: Tensor, buckets: int, blocks: Tensor | None, bounds: list[Tensor] | None
) -> None:
    if buckets < 1:
        raise ValueError(f"my_size must be at least 1, got {buckets}")
    checks.check_dims("block_sizes", block_sizes, 1)
    for name, tensors in (
        ("block_sizes", [block_sizes]),
        ("total_num_blocks", [blocks]),
        ("block_bucketize_pos", bounds),
    ):
        for each in tensors or ():
            if each is not None and each.dtype != indices.dtype:
                raise TypeError(f"{name} must have the type of indices, {indices.dtype}, got {each.dtype}")
    if checks.is_readable(block_sizes) and (block_sizes < 0).any():
        raise ValueError(f"block_sizes must not be negative, got {block_sizes.tolist()}; do they need int64 indices?")
    if bounds:
        checks.check_size("the length of block_bucketize_pos", len(bounds), block_sizes.numel())
        for each in bounds:
            checks.check_size("the length of a tensor in block_bucketize_pos", each.numel(), buckets + 1)
    if blocks is not None:
        checks.check_size("the length of total_num_blocks", blocks.numel(), block_sizes.numel())
        if not bounds and checks.is_readable(blocks) and ((blocks < 1) | (blocks % buckets != 0)).any():
            raise ValueError(f"total_num_blocks must be positive multiples of {buckets}, got {blocks.tolist()}")


def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: list[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> Bucketized:
    """Split the bags into `my_size` buckets.

    Args:
        lengths: [bags], feature by feature.
        indices: [lookups].
        bucketize_pos: Whether to return `positions`.
        sequence: Whether to return `unbucketize_permute`.
        block_sizes: [features]: the rows in a block.
        my_size: The number of buckets.
        weights: [lookups, ...]: these move with the indices.
        batch_size_per_feature: [features], where the batch size varies.
        max_B: The largest of those, which only FBGEMM's launch needs.
        block_bucketize_pos: For each feature, [my_size + 1] bounds of uneven shards.
        keep_orig_idx: Leave the indices as they are.
        total_num_blocks: [features] or [1, features]: the blocks of all ranks together. By default each rank has one.
        keep_orig_idx_per_feature: [features], bool: this overrides `keep_orig_idx`.
    """
    bucket_count = int(my_size)
    buckets = jagged.Buckets(
        ranks=bucket_count, with_positions=bucketize_pos, with_places=sequence, keeps_indices=keep_orig_idx
    )
    is_even = total_num_blocks is None and not block_bucketize_pos
    is_plain = is_even and batch_size_per_feature is None and keep_orig_idx_per_feature is None
    if bucketized := jagged.bucketize(lengths, indices, block_sizes, weights, buckets, is_plain):
        return Bucketized(*bucketized)

    lengths = lengths.flatten()
    checks.check_integers("lengths", lengths)
    checks.check_integers("indices", indices)
    checks.check_lengths("lengths", lengths, indices.numel())
    checks.check_weights(weights, indices)
    _check_blocks(indices, block_sizes, bucket_count, total_num_blocks, block_bucketize_pos)

    bag_count = lengths.numel()
    bags = torch.repeat_interleave(lengths, output_size=indices.numel())
    features = _features_of(bags, bag_count, block_sizes.numel(), batch_size_per_feature)
    sizes = block_sizes.index_select(0, features)
    blocks = None if total_num_blocks is None else total_num_blocks.flatten().index_select(0, features)
    if block_bucketize_pos:
        bounds = torch.stack(block_bucketize_pos).to(indices.device, non_blocking=indices.is_cuda)
        placed = _place_by_bounds(indices, features, sizes, blocks, bounds)
    else:
        placed = _place_evenly(indices, sizes, blocks, bucket_count)
    if keep_orig_idx_per_feature is not None:
        new_indices = indices.where(keep_orig_idx_per_feature.index_select(0, features), placed.indices)
    else:
        new_indices = indices if keep_orig_idx else placed.indices

    # The input is in the order of its bags already. A radix sort makes one pass for each byte of its keys.
    order = placed.buckets.to(torch.uint8 if bucket_count <= 256 else torch.int32).argsort(stable=True)
    new_bags = placed.buckets.long() * bag_count + bags
    ones = lengths.new_ones(()).expand(new_bags.shape)
    positions = None
    if bucketize_pos:
        starts = lengths.cumsum(0) - lengths
        positions = (order - starts[bags[order]]).to(indices.dtype)
    return Bucketized(
        lengths=lengths.new_zeros(bucket_count * bag_count).scatter_add_(0, new_bags, ones),
        indices=new_indices.index_select(0, order),
        weights=None if weights is None else weights.index_select(0, order),
        positions=positions,
        unbucketize_permute=indexing.inverse_of(order, indices.dtype) if sequence else None,
    )


def block_bucketize_sparse_features_2d_weights(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor,
    weights_dim: int = 1,
    *others: Any,
) -> Bucketized:
    """The same for [lookups, weights_dim] weights. `others` are the arguments from `batch_size_per_feature` on."""
    checks.check_dims("weights", weights, 2)
    checks.check_size("weights_dim", weights_dim, weights.size(1))
    return block_bucketize_sparse_features(
        lengths, indices, bucketize_pos, sequence, block_sizes, my_size, weights, *others
    )
