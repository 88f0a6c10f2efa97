"""The operators, under FBGEMM's schemas.

Each is a composite of torch's own operators. So it runs on any device, and gets its gradient and its meta and fake
implementations from them. In eager code, those of a usual training step first offer their call to halfwide's kernels.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.provided import batches, bucketize, offsets, padding, permute, pooled, regroup, unique


class Operator(NamedTuple):
    function: Callable[..., Any]
    arguments: str
    results: str = "Tensor"


def _is_uvm_tensor(t: Tensor) -> bool:
    """Whether FBGEMM's allocator of managed memory made it. halfwide's host tables are in pinned memory."""
    return False


_JAGGED = "(Tensor, Tensor, Tensor?)"
_PERMUTE = "Tensor permute, Tensor lengths, Tensor values"
_PERMUTE_OPTIONS = "Tensor? weights=None, SymInt? permuted_lengths_sum=None"
_BUCKETIZE = "Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, SymInt my_size"
_BUCKETIZE_OPTIONS = (
    "Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, "
    "bool keep_orig_idx=False, Tensor? total_num_blocks=None, Tensor? keep_orig_idx_per_feature=None"
)
_GROUPS = "str[][] keys, int[][] lengths, str[][] groups"
_PERMUTE_POOLED = Operator(
    pooled.permute_pooled_embs_auto_grad,
    "Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, Tensor inv_offset_dim_list, "
    "Tensor inv_permute_list",
)

OPERATORS = {
    "asynchronous_complete_cumsum": Operator(offsets.asynchronous_complete_cumsum, "Tensor t_in"),
    "asynchronous_exclusive_cumsum": Operator(offsets.asynchronous_exclusive_cumsum, "Tensor t_in"),
    "asynchronous_inclusive_cumsum": Operator(offsets.asynchronous_inclusive_cumsum, "Tensor t_in"),
    "batch_index_select_dim0": Operator(
        batches.batch_index_select_dim0,
        "Tensor inputs, Tensor indices, SymInt[] input_num_indices, SymInt[] input_rows, SymInt[] input_columns, "
        "bool permute_output_dim_0_1=False",
    ),
    "block_bucketize_sparse_features": Operator(
        bucketize.block_bucketize_sparse_features,
        f"{_BUCKETIZE}, Tensor? weights=None, {_BUCKETIZE_OPTIONS}",
        "(Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    ),
    "block_bucketize_sparse_features_2d_weights": Operator(
        bucketize.block_bucketize_sparse_features_2d_weights,
        f"{_BUCKETIZE}, Tensor weights, SymInt weights_dim=1, {_BUCKETIZE_OPTIONS}",
        "(Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    ),
    "dense_to_jagged": Operator(
        padding.dense_to_jagged,
        "Tensor dense, Tensor[] x_offsets, SymInt? total_L=None",
        "(Tensor, Tensor[])",
    ),
    "expand_into_jagged_permute": Operator(
        permute.expand_into_jagged_permute,
        "Tensor permute, Tensor input_offset, Tensor output_offset, SymInt output_size",
    ),
    "group_index_select_dim0": Operator(
        batches.group_index_select_dim0,
        "Tensor[] input_group, Tensor[] indices_group",
        "Tensor[]",
    ),
    "invert_permute": Operator(permute.invert_permute, "Tensor permute"),
    "is_uvm_tensor": Operator(_is_uvm_tensor, "Tensor t", "bool"),
    "jagged_2d_to_dense": Operator(
        padding.jagged_2d_to_dense,
        "Tensor values, Tensor offsets, SymInt max_sequence_length",
    ),
    "jagged_index_select_2d_forward_v2": Operator(
        permute.jagged_index_select_2d_forward_v2,
        "Tensor values, Tensor indices, Tensor input_offsets, Tensor output_offsets, int? num_dense_output_rows=None",
    ),
    "jagged_to_padded_dense": Operator(
        padding.jagged_to_padded_dense,
        "Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0.",
    ),
    "jagged_unique_indices": Operator(
        unique.jagged_unique_indices,
        "Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, Tensor indices",
        "(Tensor, Tensor, Tensor, Tensor)",
    ),
    "keyed_jagged_index_select_dim1": Operator(
        permute.keyed_jagged_index_select_dim1,
        "Tensor values, Tensor lengths, Tensor offsets, Tensor indices, SymInt batch_size, Tensor? weights=None, "
        "SymInt? selected_lengths_sum=None",
        "Tensor[]",
    ),
    "kt_regroup_arguments": Operator(
        regroup.kt_regroup_arguments,
        f"Tensor embs, {_GROUPS}",
        "(Tensor, Tensor, Tensor, int[])",
    ),
    "offsets_range": Operator(offsets.offsets_range, "Tensor offsets, SymInt range_size"),
    "permute_1D_sparse_data": Operator(permute.permute_1D_sparse_data, f"{_PERMUTE}, {_PERMUTE_OPTIONS}", _JAGGED),
    "permute_2D_sparse_data": Operator(permute.permute_2D_sparse_data, f"{_PERMUTE}, {_PERMUTE_OPTIONS}", _JAGGED),
    "permute_2D_sparse_data_input1D": Operator(
        permute.permute_2D_sparse_data_input1D,
        f"{_PERMUTE}, SymInt stride, {_PERMUTE_OPTIONS}",
        _JAGGED,
    ),
    "permute_multi_embedding": Operator(
        regroup.permute_multi_embedding,
        "Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, Tensor out_shapes, SymInt[] out_lengths",
        "Tensor[]",
    ),
    "permute_pooled_embs_auto_grad": _PERMUTE_POOLED,
    "permute_pooled_embs_auto_grad_split": _PERMUTE_POOLED,
    "regroup_keyed_tensor": Operator(regroup.regroup_keyed_tensor, f"Tensor[] pooled_embs, {_GROUPS}", "Tensor[]"),
    "segment_sum_csr": Operator(offsets.segment_sum_csr, "SymInt batch_size, Tensor csr_seg, Tensor values"),
}

# The others that TorchRec names.
ABSENT = (
    # Quantised inference
    "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf",
    "all_to_one_device",
    "block_bucketize_sparse_features_inference",
    "merge_pooled_embeddings",
    "sum_reduce_to_one",
    # Zero-collision hashing
    "create_zch_buffer",
    "zero_collision_hash",
    # In-training pruning
    "init_address_lookup",
    "prune_embedding_tables",
    "remap_indices_update_utils",
    # Object pools in managed memory
    "new_unified_tensor",
)


@functools.cache  # which also keeps the library alive, and so its operators
def register(namespace: str) -> torch.library.Library:
    """Define them all in `torch.ops.<namespace>`. Under a name of its own, they can be compared with FBGEMM's."""
    library = torch.library.Library(namespace, "FRAGMENT")
    for name, operator in OPERATORS.items():
        library.define(f"{name}({operator.arguments}) -> {operator.results}")
        library.impl(name, operator.function, "CompositeImplicitAutograd")
    return library
