"""The calls of FBGEMM's operators that one rank makes in a training step of TorchRec 1.8, under each plan.

Each feature has a table of its own. Tables, or their two column shards, are dealt to the ranks in turn, and the calls
are those of the rank with the most lookups.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.bench.embedding.workloads import MULTI_HOT

RANKS = 8
_ROWS = 2_000_000  # of each table
_COLUMN_SHARDS = 2

_ONE_HOT = (1,) * 26


class Workload(NamedTuple):
    bags: tuple[int, ...]  # the lookups in each bag of each feature
    batch: int  # of each rank
    width: int = 128
    has_sequences: bool = True


WORKLOADS = {
    "one-hot 2048": Workload(_ONE_HOT, 2048),
    "multi-hot 2048": Workload(MULTI_HOT, 2048),
    "one-hot 65536": Workload(_ONE_HOT, 65536),
    "multi-hot 65536": Workload(MULTI_HOT, 65536, has_sequences=False),  # one rank's would fill 29 GB
}


class Step(NamedTuple):
    plan: str
    is_pooled: bool = True

    def __str__(self) -> str:
        return self.plan if self.is_pooled else f"{self.plan} sequences"


_SHARDED = "table-wise", "row-wise", "column-wise"
# A data-parallel step makes the same call with and without pooling.
STEPS = *map(Step, _SHARDED), Step("data-parallel"), *(Step(plan, is_pooled=False) for plan in _SHARDED)


class Library(NamedTuple):
    ops: Any  # a namespace of `torch.ops`
    permuting_class: Any  # its `PermutePooledEmbeddingsSplit`


def _listed(results: Any) -> list[Tensor | None]:
    return [results] if isinstance(results, Tensor) else list(results)


class Call(NamedTuple):
    bind: Callable[[Library], Callable[[], Any]]
    comparable: Callable[[Any], list[Tensor | None]] = _listed  # from its results, what all libraries must agree on


def _operator(name: str, *arguments: Any, **options: Any) -> Call:
    return Call(lambda library: functools.partial(getattr(library.ops, name), *arguments, **options))


def _lengths(bags: list[int], batch: int, device: torch.device) -> Tensor:
    return torch.tensor(bags, dtype=torch.int32, device=device).unsqueeze(1).repeat(1, batch)


def _indices(lengths: Tensor) -> Tensor:
    generator = torch.Generator(lengths.device).manual_seed(0)
    return torch.randint(_ROWS, (int(lengths.sum()),), generator=generator, device=lengths.device)


def _permute(order: Tensor, lengths: Tensor, values: Tensor) -> Call:
    return _operator("permute_2D_sparse_data", order, lengths, values, None, int(lengths[order].sum()))


def _with_sorted_bags(results: Any) -> list[Tensor | None]:
    """For pooled tables, FBGEMM's GPU kernel leaves the indices of a bag in any order."""
    lengths, indices, *others = results
    bags = torch.repeat_interleave(lengths).long()
    return [lengths, (bags * _ROWS + indices).sort().values, *others]


def _bucketize(lengths: Tensor, is_pooled: bool) -> tuple[Call, Tensor]:
    """The call, and lengths like those that a rank then receives."""
    indices = _indices(lengths)
    block_size = _ROWS // RANKS
    call = _operator(
        "block_bucketize_sparse_features",
        lengths.view(-1),
        indices,
        bucketize_pos=False,
        sequence=not is_pooled,
        block_sizes=indices.new_full((len(lengths),), block_size),
        total_num_blocks=None,
        my_size=RANKS,
        weights=None,
        batch_size_per_feature=None,
        max_B=-1,
        block_bucketize_pos=None,
        keep_orig_idx=False,
    )
    new_bags = indices // block_size * lengths.numel() + torch.repeat_interleave(lengths.view(-1))
    received = torch.bincount(new_bags, minlength=RANKS * lengths.numel()).int().view(-1, lengths.size(1))
    return call._replace(comparable=_with_sorted_bags) if is_pooled else call, received


def _permute_columns(shards: list[int], workload: Workload, device: torch.device) -> Call:
    """Forward and backward, from the ranks' order of shards to the tables'."""
    widths = [workload.width // _COLUMN_SHARDS] * len(shards)
    order = sorted(range(len(shards)), key=shards.__getitem__)
    pooled = torch.randn(workload.batch, sum(widths), device=device, requires_grad=True)
    gradient = torch.randn_like(pooled)

    def both_passes(module: Any) -> tuple[Tensor, ...]:
        permuted = module(pooled)
        return permuted, *torch.autograd.grad(permuted, pooled, gradient)

    return Call(lambda library: functools.partial(both_passes, library.permuting_class(widths, order, device=device)))


def _return_sequences(recat: Tensor, lengths: Tensor, width: int) -> dict[str, Call]:
    """The embeddings go back to the ranks' order before their all-to-all, and their gradients come the other way."""
    inverse = recat.argsort().int()
    embeddings = torch.randn(int(lengths.sum()) * width, device=lengths.device)
    return {
        "invert": _operator("invert_permute", recat),
        "permute embeddings": _permute(inverse, lengths[recat] * width, embeddings),
        "permute gradients": _permute(recat, lengths * width, embeddings),
    }


def calls_of(workload: Workload, step: Step, device: torch.device) -> dict[str, Call]:
    """By name, in the step's order."""
    lengths = _lengths(list(workload.bags), workload.batch, device)
    if step.plan == "data-parallel":
        return {"offsets": _operator("asynchronous_complete_cumsum", lengths.view(-1))}

    calls = {}
    splits = _COLUMN_SHARDS if step.plan == "column-wise" else 1
    shards_by_rank = [list(range(rank, splits * len(lengths), RANKS)) for rank in range(RANKS)]
    shards = [shard for own in shards_by_rank for shard in own]
    if step.plan == "row-wise":
        calls["bucketize"], received = _bucketize(lengths, step.is_pooled)
    else:
        order = torch.tensor(shards, dtype=torch.int32, device=device) // splits
        calls["permute to send"] = _permute(order, lengths, _indices(lengths))
        busiest = max(([workload.bags[shard // splits] for shard in own] for own in shards_by_rank), key=sum)
        received = _lengths(busiest * RANKS, workload.batch, device)

    recat = torch.arange(len(received), dtype=torch.int32, device=device).view(RANKS, -1).T.flatten()
    calls["permute received"] = _permute(recat, received, _indices(received))
    calls["offsets"] = _operator("asynchronous_complete_cumsum", received[recat].view(-1))
    if not step.is_pooled:
        calls |= _return_sequences(recat, received, workload.width // splits)
    elif splits > 1:
        calls["permute columns"] = _permute_columns(shards, workload, device)
    return calls
