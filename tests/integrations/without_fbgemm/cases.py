"""Seeded calls of each provided operator, and a way to make one that also gives its gradients."""

import itertools
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from halfwide.integrations.fbgemm.provided import operators

operators.register("halfwide_fbgemm")
OURS = torch.ops.halfwide_fbgemm  # so that a real FBGEMM can be loaded beside them

WIDTHS = [4, 12, 8, 4]
KEYS = [["a", "b"], ["c", "d"]]
KEY_WIDTHS = [WIDTHS[:2], WIDTHS[2:]]


class Case(NamedTuple):
    op: str
    label: str
    arguments: tuple
    options: tuple = ()  # pairs of a keyword and its value
    waits: bool = False  # the size of its result depends on values, so FBGEMM's waits for the device too

    def __str__(self):
        return f"{self.op}-{self.label}"

    def to(self, device):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), self)

    def given(self, **options):
        return self._replace(options=tuple(options.items()))

    def call(self, ops):
        return getattr(ops, self.op)(*self.arguments, **dict(self.options))


def floats_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def with_gradients(case, call):
    """The results of `call(case)`, and the gradient of each float input for upstream gradients that all differ."""
    case = tree_map_only(torch.Tensor, lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()), case)
    results = call(case)
    if not (outputs := [output for output in floats_in(results) if output.requires_grad]):
        return results, None
    upstream = [torch.arange(each.numel(), device=each.device).view(each.shape).to(each.dtype) for each in outputs]
    return results, torch.autograd.grad(outputs, floats_in(case), upstream, materialize_grads=True)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths.flatten().tolist())], dtype=lengths.dtype)


class Draws:
    def __init__(self, seed, dtype):
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype

    def below(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator, dtype=self.dtype)

    def floats(self, *shape):
        """Eighths, whose sums are exact in any order."""
        return torch.randint(-99, 99, shape, generator=self.generator) / 8

    def listed(self, *numbers):
        return torch.tensor(numbers, dtype=self.dtype)


def _offset_cases(draws, lengths):
    for kind in "complete", "inclusive", "exclusive":
        yield Case(f"asynchronous_{kind}_cumsum", "flat", (lengths.flatten(),))
        yield Case(f"asynchronous_{kind}_cumsum", "2d", (lengths,))
    offsets, total = offsets_of(lengths), int(lengths.sum())
    yield Case("offsets_range", "complete", (offsets, total))
    yield Case("offsets_range", "open", (offsets, total + 3))
    yield Case("segment_sum_csr", "floats", (1, offsets, draws.floats(total)))
    yield Case("segment_sum_csr", "integers", (3, offsets, draws.below(9, 3 * total)))


def _permute_cases(draws, lengths):
    total, batch = int(lengths.sum()), lengths.size(1)
    ids, weights = draws.below(99, total), draws.floats(total)
    for label, order in {"repeated": [3, 3, 1, 0, 3], "permuted": [2, 0, 3, 1]}.items():
        order = torch.tensor(order, dtype=torch.int32)
        size = int(lengths[order].sum())
        yield Case("permute_2D_sparse_data", label, (order, lengths, ids, weights, size))
        yield Case("permute_2D_sparse_data_input1D", label, (order, lengths.flatten(), ids, batch, None, size))
        yield Case("permute_1D_sparse_data", label, (order, lengths.sum(1).to(ids.dtype), ids, weights, size))
    yield Case("permute_2D_sparse_data", "unsized", (order, lengths, draws.floats(total), weights), waits=True)
    bags = draws.below(lengths.numel(), 30).int()
    yield Case("permute_1D_sparse_data", "unsized", (bags, lengths.flatten(), ids), waits=True)

    order = torch.tensor([2, 0, 3, 1], dtype=draws.dtype)
    sizes = lengths.sum(1).to(draws.dtype)
    yield Case("invert_permute", "permuted", (order,))
    yield Case("expand_into_jagged_permute", "permuted", (order, offsets_of(sizes), offsets_of(sizes[order]), total))

    samples = draws.below(batch, 9)
    jagged = weights, lengths.flatten(), offsets_of(lengths), samples, batch
    size = int(lengths[:, samples].sum())
    yield Case("keyed_jagged_index_select_dim1", "weighted", (*jagged, draws.floats(total), size))
    yield Case("keyed_jagged_index_select_dim1", "unsized", jagged, waits=True)
    ends = offsets_of(lengths)[1:].long(), offsets_of(lengths.flatten()[bags])[1:].long()
    yield Case("jagged_index_select_2d_forward_v2", "unsized", (draws.floats(total, 2), bags, *ends), waits=True)


def _bucketize_cases(draws, lengths):
    """Some indices lie past their table, and some are negative or as large as their type allows."""
    total, limits = int(lengths.sum()), torch.iinfo(draws.dtype)
    ids = draws.below(80, total) - 8
    ids[::7] = limits.max - draws.below(9, total)[::7]
    ids[::11] = limits.min + draws.below(9, total)[::11]
    block_sizes = draws.listed(5, 0, 17, 1)

    def case(label, buckets, **options):
        arguments = lengths.flatten(), ids, True, True, block_sizes, buckets
        return Case("block_bucketize_sparse_features", label, arguments).given(**options)

    for buckets in 1, 2, 3, 8, 300:
        yield case(f"{buckets}-ranks", buckets, weights=draws.floats(total))
    plain = lengths.flatten(), ids.long(), False, False, block_sizes.long(), 4
    yield Case("block_bucketize_sparse_features", "pooled", plain)
    yield case("kept", 3, keep_orig_idx=True)
    yield case("some-kept", 3, keep_orig_idx_per_feature=torch.tensor([True, False, False, True]))
    blocks = draws.listed([6, 9, 3, 12])  # TorchRec gives them two dimensions
    yield case("blocks", 3, total_num_blocks=blocks)
    sizes = draws.listed(1, 0, lengths.numel() - 3, 2)
    yield case("variable", 3, batch_size_per_feature=sizes, max_B=int(sizes.max()))
    bounds = list(draws.listed([0, 3, 3, 30], [0, 16, 24, 36], [0, 20, 40, 51], [0, 0, 5, 12]))
    yield case("uneven", 3, block_bucketize_pos=bounds)
    yield case("uneven-blocks", 3, block_bucketize_pos=bounds, total_num_blocks=blocks)
    arguments = *case("", 3).arguments, draws.floats(total, 5), 5
    yield Case("block_bucketize_sparse_features_2d_weights", "blocks", arguments).given(total_num_blocks=blocks)


def _unique_cases(draws, lengths):
    """The first two features share a table. TorchRec has two ways to say so."""
    offsets, total = offsets_of(lengths).long(), int(lengths.sum())
    rows = torch.tensor([0, 0, 6, 12, 18])
    for label, features, ids in [
        ("within", [0, 2, 2, 3, 4], draws.below(6, total)),
        ("outside", [0, 0, 2, 3, 4], draws.below(12, total) - 3),
    ]:
        yield Case("jagged_unique_indices", label, (rows, torch.tensor(features), offsets, ids.long()), waits=True)


def _padding_cases(draws, lengths):
    offsets, total = offsets_of(lengths), int(lengths.sum())
    nested = [draws.listed(0, 3, 3, lengths.numel()), offsets]
    yield Case("jagged_to_padded_dense", "ids", (draws.below(99, total), [offsets], [6], -1.0))
    yield Case("jagged_to_padded_dense", "cut", (draws.floats(total, 3), [offsets], [2], 0.5))
    yield Case("jagged_to_padded_dense", "nested", (draws.floats(total, 3), nested, [4, 2]))
    yield Case("jagged_2d_to_dense", "cut", (draws.floats(total, 3), offsets, 2))
    yield Case("dense_to_jagged", "sized", (draws.floats(lengths.numel(), 5, 3), [offsets], total))
    yield Case("dense_to_jagged", "nested", (draws.floats(3, lengths.numel(), 5, 3), nested), waits=True)


def _pooled_cases(draws, batch):
    order, widths = torch.tensor([2, 0, 3, 1]), torch.tensor(WIDTHS)
    arguments = draws.floats(batch, sum(WIDTHS)), offsets_of(widths), order, offsets_of(widths[order]), order.argsort()
    yield Case("permute_pooled_embs_auto_grad", "permuted", arguments)
    yield Case("permute_pooled_embs_auto_grad_split", "permuted", arguments)

    pooled = [draws.floats(batch, sum(each)) for each in KEY_WIDTHS]
    for label, groups in {"once": ["ca", "db"], "repeated": ["ca", "a", "bcad"]}.items():
        keys = KEYS, KEY_WIDTHS, list(map(list, groups))
        yield Case("kt_regroup_arguments", label, (pooled[0], *keys))
        yield Case("permute_multi_embedding", label, (pooled, *OURS.kt_regroup_arguments(pooled[0], *keys)))
        yield Case("regroup_keyed_tensor", label, (pooled, *keys))

    rows = [3, 1, 5, 2]
    matrices = [draws.floats(count, width) for count, width in zip(rows, WIDTHS, strict=True)]
    flat = torch.cat([matrix.flatten() for matrix in matrices])
    indices = [draws.below(count, batch).long() for count in rows]
    yield Case("group_index_select_dim0", "repeated", (matrices, indices))
    yield Case("batch_index_select_dim0", "side-by-side", (flat, torch.cat(indices), [batch] * 4, rows, WIDTHS, True))
    yield Case("batch_index_select_dim0", "end-to-end", (flat, torch.cat(indices), [batch] * 4, rows, WIDTHS))


def cases(seed=0, dtype=torch.int64, longest=4):
    """Over four features, one of which has only empty bags. With `longest=0` they all have."""
    draws = Draws(seed, dtype)
    lengths = draws.below(longest + 1, 4, 5 + seed)
    lengths[seed % 4] = 0
    makers = _offset_cases, _permute_cases, _bucketize_cases, _unique_cases, _padding_cases
    return [
        *(case for make in makers for case in make(draws, lengths)),
        *_pooled_cases(draws, lengths.size(1)),
        Case("is_uvm_tensor", "plain", (lengths,)),
    ]


def variants():
    """Each case by its name, for several seeds, both integer types, and a batch with no values."""
    batches = [cases(seed, dtype) for seed in range(4) for dtype in (torch.int32, torch.int64)]
    return {str(same[0]): same for same in zip(*batches, cases(longest=0), strict=True)}


def assert_same(ours, theirs):
    ours, theirs = tree_leaves(ours), tree_leaves(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
