"""The provided operators with no FBGEMM at hand: against loops in Python, on bad input, and on a GPU."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from halfwide.integrations.fbgemm.provided import operators, pooled
from tests.integrations.without_fbgemm.cases import OURS, assert_same, cases, variants, with_gradients
from tests.support.checks import no_waiting

pytestmark = pytest.mark.usefixtures("stock_torch")

VARIANTS = variants()


def ours(case):
    return case.call(OURS)


def of(op):
    return [case for same in VARIANTS.values() for case in same if case.op == op]


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int64)


def test_every_operator_has_a_case():
    assert {case.op for case in cases()} == set(operators.OPERATORS)


def test_selecting_samples_of_every_feature():
    def by_loops(case):
        values, lengths, _, samples, batch, *more = case.arguments
        bags = [first + sample for first in range(0, len(lengths), batch) for sample in samples.tolist()]
        values, *weights = (
            torch.cat([each.split(lengths.tolist())[bag] for bag in bags]) for each in (values, *more[:1])
        )
        return [values, lengths[bags], *weights]

    for case in of("keyed_jagged_index_select_dim1"):
        assert_same(with_gradients(case, ours), with_gradients(case, by_loops))


def test_deduplication_keeps_each_index_with_its_table():
    for case in of("jagged_unique_indices"):
        *_, offsets, ids = case.arguments
        batch = (len(offsets) - 1) // 4
        lengths, distinct, reverse = [], [], []
        for first, end in (0, 2 * batch), (2 * batch, 3 * batch), (3 * batch, 4 * batch):
            looked_up = ids[offsets[first] : offsets[end]].tolist()
            own = sorted(set(looked_up))
            reverse += [len(distinct) + own.index(each) for each in looked_up]
            distinct += own
            lengths += [len(own[bag :: end - first]) for bag in range(end - first)]
        assert_same(ours(case), (ints(*lengths), ints(0, *lengths).cumsum(0), ints(*distinct), ints(*reverse)))


def test_a_repeated_16_bit_row_sums_its_gradient_in_fp32():
    """In BF16 the sum would stop at 256."""
    row = torch.zeros(4, dtype=torch.bfloat16, requires_grad=True)
    OURS.batch_index_select_dim0(row, torch.zeros(1024, dtype=torch.int64), [1024], [1], [4], True).sum().backward()
    assert row.grad.tolist() == [1024] * 4


def test_a_segments_sum_is_its_own():
    sums = OURS.segment_sum_csr(1, ints(1, 2, 3, 5), torch.tensor([7, 1e30, torch.inf, 0.25, 0.5, 7]))
    assert_same(sums, torch.tensor([1e30, torch.inf, 0.75]))


def test_a_batch_without_samples():
    none, features = ints(), ints(0, 1, 2)
    permuted = OURS.permute_2D_sparse_data(ints(1, 0, 1), none.view(2, 0), none, None, 0)
    assert_same(permuted, (none.view(3, 0), none, None))
    assert_same(
        OURS.block_bucketize_sparse_features(none, none, True, True, ints(4, 4), 2), (none, none, None, none, none)
    )
    assert_same(OURS.jagged_unique_indices(features, features, ints(0), none), (none, ints(0), none, none))
    assert OURS.jagged_to_padded_dense(none, [ints(0)], [3]).shape == (0, 3)
    assert OURS.segment_sum_csr(1, ints(0), none.float()).shape == (0,)


def test_an_order_made_during_evaluation_trains():
    with torch.inference_mode():
        swap = pooled.PermutePooledEmbeddingsSplit([1, 2], [1, 0])
    matrix = torch.zeros(1, 3, requires_grad=True)
    swap(matrix).backward(torch.tensor([[1.0, 2.0, 3.0]]))
    assert matrix.grad.tolist() == [[3, 1, 2]]


def test_a_feature_gets_the_gradient_of_each_of_its_copies():
    matrix = torch.zeros(1, 3, requires_grad=True)
    regrouped = OURS.regroup_keyed_tensor([matrix], [["a", "b", "c"]], [[1, 1, 1]], [["c", "a"], ["c"]])
    _, permuted, _ = OURS.permute_2D_sparse_data(ints(2, 0, 2), ints(1, 1, 1).view(3, 1), matrix.flatten())
    for result in torch.cat(regrouped, 1).flatten(), permuted:
        assert torch.autograd.grad(result, matrix, torch.tensor([1.0, 2.0, 4.0]))[0].tolist() == [[2, 0, 5]]


THREE = ints(5, 6, 7)
MATRIX = torch.zeros(2, 3)
BUCKETIZE = ints(1, 2), THREE, False, False


@pytest.mark.parametrize(
    ("op", "arguments", "error", "words"),
    [
        ("permute_1D_sparse_data", (ints(2), ints(1, 2), THREE), IndexError, "permute must be from 0 to 1, got 2"),
        ("permute_1D_sparse_data", (ints(0), ints(1, 3), THREE), ValueError, "add up to at most 3, got 4"),
        ("permute_1D_sparse_data", (ints(0), ints(-1, 3), THREE), ValueError, "must not be negative"),
        ("permute_1D_sparse_data", (ints(0), ints(1, 2), THREE, None, 2), ValueError, "add up to 2, got 1"),
        ("permute_1D_sparse_data", (ints(0), ints(1, 2), THREE, MATRIX), ValueError, "number of weights"),
        ("permute_2D_sparse_data", (ints(0), ints(1, 2), THREE), ValueError, "lengths must be 2-D"),
        ("invert_permute", (ints(1, 1),), ValueError, "must be a permutation"),
        ("invert_permute", (MATRIX,), TypeError, "int32 or int64"),
        ("offsets_range", (ints(0, 2, 1), 3), ValueError, "must not decrease"),
        ("block_bucketize_sparse_features", (*BUCKETIZE, THREE, 2), ValueError, "a batch for each block size"),
        ("block_bucketize_sparse_features", (*BUCKETIZE, ints(-4), 2), ValueError, "must not be negative"),
        ("block_bucketize_sparse_features", (*BUCKETIZE, ints(4), 0), ValueError, "my_size must be at least 1"),
        ("block_bucketize_sparse_features", (*BUCKETIZE, ints(4).int(), 2), TypeError, "the type of indices"),
        ("jagged_to_padded_dense", (THREE, [ints(0, 4)], [2]), IndexError, "offsets must be from 0 to 3"),
        ("jagged_to_padded_dense", (THREE, [ints(0, 3)], [-1]), ValueError, "max_lengths must have a size"),
        ("batch_index_select_dim0", (MATRIX, ints(1, 0), [1, 1], [1, 1], [3, 3], True), IndexError, "0 to 0, got 1"),
        ("regroup_keyed_tensor", ([MATRIX], [["a"]], [[3]], [["b"]]), ValueError, "the feature 'b'"),
        ("regroup_keyed_tensor", ([MATRIX], [["a"]], [[2]], [["a"]]), ValueError, r"the widths \[2\], got \[3\]"),
    ],
)
def test_bad_input_is_named(op, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(OURS, op)(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_a_gpu_gives_the_cpus_results_and_waits_only_for_a_size(name):
    for case in VARIANTS[name]:
        on_gpu = case.to("cuda")
        found = with_gradients(on_gpu, ours)
        assert_same(tree_map_only(torch.Tensor, torch.Tensor.cpu, found), with_gradients(case, ours))
        if not case.waits:
            with no_waiting():
                with_gradients(on_gpu, ours)
