"""Calls of the provided operators that the jagged kernels take, and comparing them with the torch route."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import halfwide as hw
from halfwide.dispatch import plans
from halfwide.integrations.fbgemm.provided.pooled import PermutePooledEmbeddingsSplit
from halfwide.jagged import configs
from halfwide.testing.judging import Verdict
from tests.integrations.without_fbgemm.cases import OURS, Case, Draws, assert_same, with_gradients
from tests.support.checks import runs_on

INT32, INT64 = torch.int32, torch.int64
COLUMNS = "PermutePooledEmbeddingsSplit"  # a class, where other cases name an operator


def cumsum(count, dtype=INT32):
    """Sums of int64 lengths pass 2^32."""
    lengths = Draws(count, dtype).below(2**40 if dtype == INT64 else 99, count)
    return Case("asynchronous_complete_cumsum", f"{count}-{dtype}", (lengths,))


def _bag_lengths(draws, longest, batch):
    return torch.stack([draws.below(own + 1, batch) for own in longest])


def permute(longest, batch, order=None, length_type=INT32, value_type=INT64, weight_type=None):
    """Each feature's bags have up to its `longest` values. With no `order` of features, random bags are chosen."""
    draws = Draws(batch, length_type)
    lengths = _bag_lengths(draws, longest, batch)
    if order is None:
        lengths = lengths.flatten()
    chosen = torch.tensor(order, dtype=INT32) if order else draws.below(len(lengths), len(lengths) + 3).int()
    values = draws.below(2**20, int(lengths.sum())).to(value_type)
    weights = weight_type and draws.floats(len(values)).to(weight_type)
    arguments = chosen, lengths, values, weights, int(lengths[chosen].sum())
    return Case(f"permute_{lengths.dim()}D_sparse_data", f"{len(longest)}x{batch}-{value_type}", arguments)


def bucketize(longest, batch, ranks, length_type=INT32, index_type=INT64, everything=False, keeps_indices=False):
    """Some indices lie past their table, and some are negative or as large as their type allows."""
    lengths = _bag_lengths(Draws(batch, length_type), longest, batch).flatten()
    draws, limits = Draws(ranks, index_type), torch.iinfo(index_type)
    ids = draws.below(20 * ranks, int(lengths.sum())) - 2
    ids[::7] = limits.max - draws.below(limits.max, len(ids[::7]))
    ids[::11] = limits.min + draws.below(9, len(ids[::11]))
    block_sizes = draws.listed(17, 0, limits.max // 512, 1, 20)[: len(longest)]
    weights = draws.floats(len(ids)) if everything else None
    arguments = lengths, ids, everything, everything, block_sizes, ranks, weights
    case = Case("block_bucketize_sparse_features", f"{len(longest)}x{batch}-{ranks}-ranks", arguments)
    return case.given(keep_orig_idx=keeps_indices)


def invert(count, dtype=INT32):
    order = torch.randperm(count, generator=torch.Generator().manual_seed(count), dtype=dtype)
    return Case("invert_permute", f"{count}-{dtype}", (order,))


def columns(rows, dtype=torch.float32):
    widths = [4, 130, 1, 64, 77]
    return Case(COLUMNS, f"{rows}-{dtype}", (Draws(rows, INT32).floats(rows, sum(widths)).to(dtype), widths))


def results_of(case, ops=OURS, permuting_class=PermutePooledEmbeddingsSplit):
    if case.op != COLUMNS:
        return case.call(ops)
    matrix, widths = case.arguments
    module = permuting_class(widths, [2, 0, 4, 3, 1], matrix.device)
    return with_gradients(case, lambda case: module(case.arguments[0]))


def by_kernels(case, device):
    with runs_on("triton"):
        return _on_cpu(results_of(case.to(device)))


def by_torch(case):
    with hw.options(route="torch"), runs_on("torch"):
        return _on_cpu(results_of(case))


def _on_cpu(results):
    return [leaf if leaf is None else leaf.cpu() for leaf in tree_leaves(results)]


def check(case, device):
    assert_same(by_kernels(case, device), by_torch(case))


@contextlib.contextmanager
def planned_as_large():
    """A few thousand values then take the paths of millions: a launch for the spans' sums, and spans of many tiles."""
    with mock.patch.multiple(configs, MOST_SPANS=2, MOST_REREAD=0), mock.patch.dict(plans.cache, clear=True):
        yield


def spoiled(case):
    """The case with its integers, all but the values themselves, made too large or negative here and there."""
    arguments = list(case.arguments)
    draws = Draws(0, INT64)
    for place in {"invert_permute": [0], "block_bucketize_sparse_features": [0, 4]}.get(case.op, [0, 1]):
        tensor = arguments[place] = arguments[place].clone()
        limits = torch.iinfo(tensor.dtype)
        bad = torch.tensor([-1, 5000, -7000, limits.max, limits.min, 2**30], dtype=tensor.dtype)
        some = tensor.view(-1)[1::3]
        some.copy_(bad[draws.below(len(bad), len(some))])
    return case._replace(label=f"{case.label}-spoiled", arguments=tuple(arguments))


def verify(make_case, device):
    """For the sanitizer, whose cases are functions. A spoiled one has no right result."""
    case = make_case()
    with hw.trace() as calls:
        found = by_kernels(case, device)
    try:
        if not case.label.endswith("spoiled"):
            assert_same(found, by_torch(case))
    except AssertionError as error:
        return Verdict(calls, error=1.0, fault=str(error))
    return Verdict(calls, error=0.0, fault=None)


_FEATURES = functools.partial(permute, (3, 0, 90), 130, [2, 0, 1, 2], weight_type=torch.float32)
_BAGS = functools.partial(permute, (3, 0, 9), 400)
_BUCKETS = functools.partial(bucketize, (3, 0, 40), 70, 6, everything=True)
_INVERSE = functools.partial(invert, 1100)
SANITIZED = (
    functools.partial(cumsum, 70_000),
    functools.partial(columns, 19),
    *(_FEATURES, _BAGS, _BUCKETS, _INVERSE),
    *(lambda make=make: spoiled(make()) for make in (_FEATURES, _BAGS, _BUCKETS, _INVERSE)),
)
