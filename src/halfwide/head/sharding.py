"""A vocabulary split over a process group, in rank order."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.arguments import as_integer, check_group, check_kind
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.head.problem import MAX_SIZE
from halfwide.head.reducers import caller_reduces


class Shards(NamedTuple):
    group: Any
    counts: tuple[int, ...]  # each rank's classes


class _Replicate(ReverseOnly):
    """The identity, whose gradient is summed over the group: Megatron's copy to the tensor-parallel region.

    With `transposed` it is the sum, whose gradient is the identity. A second derivative needs that.
    """

    op = "sharded head"

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, transposed: bool) -> Tensor:
        ctx.group, ctx.transposed = group, transposed
        return _all_reduce(tensor, group) if transposed else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.transposed or torch.is_grad_enabled():
            return _Replicate.apply(grad, ctx.group, not ctx.transposed), None, None
        return _all_reduce(grad, ctx.group), None, None


def _all_reduce(part: Tensor, group: Any) -> Tensor:
    total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(part.dtype)


class _Gather(ReverseOnly):
    op = "sharded head"

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any, sizes: Sequence[int]) -> Tensor:
        rank = dist.get_rank(group)
        ctx.start, ctx.size = sum(sizes[:rank]), sizes[rank]
        ctx.group = group
        # Collectives want equal sizes on every rank.
        padded = local if sizes[rank] == max(sizes) else F.pad(local, (0, max(sizes) - sizes[rank]))
        shards = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(shards, padded, group=group)
        return torch.cat([shard[..., :size] for shard, size in zip(shards, sizes, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():  # a second derivative needs every rank's columns
            grad = _Replicate.apply(grad, ctx.group, False)
        return grad.narrow(-1, ctx.start, ctx.size), None, None


def as_shard_sizes(sizes: Sequence[int] | None, group: Any) -> tuple[int, ...] | None:
    check_group("group", group)
    if sizes is None:
        return None
    check_kind("shard_sizes", sizes, Iterable, "a list with each rank's number of rows")
    if group is None:
        raise ValueError(f"shard_sizes={list(sizes)} needs a group")
    return tuple([as_integer("each of shard_sizes", size, 0) for size in sizes])


def check_reduce_hidden_grad(reduce: bool | None) -> None:
    if reduce is not None:
        check_kind("reduce_hidden_grad", reduce, bool, "True, False or None")


def reduces(hidden: Tensor, group: Any, reduce: bool | None) -> bool:
    """Whether the sum of the gradient of `hidden` over the group is left to us. `reduce` is `reduce_hidden_grad`."""
    check_reduce_hidden_grad(reduce)
    return not caller_reduces(hidden, group) if reduce is None else reduce


def replicate(tensor: Tensor, group: Any, reduce: bool | None) -> Tensor:
    """Mark a tensor that every rank holds a copy of: its gradient is summed over the group, if `reduces` says so."""
    shared: Tensor = _Replicate.apply(tensor, group, False) if reduces(tensor, group, reduce) else tensor
    return shared


def all_gather(local: Tensor, group: Any) -> Tensor:
    """Each rank's tensor, stacked in rank order."""
    shards = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, local, group=group)
    return torch.stack(shards)


def _sizes_of(rows: int, device: torch.device, group: Any, sizes: Sequence[int] | None) -> tuple[int, ...]:
    """Each rank's count of rows. Without `sizes`, ask the ranks, which waits for the device."""
    ranks = dist.get_world_size(group)
    if sizes is None:
        return tuple(all_gather(torch.full((1,), rows, dtype=torch.int64, device=device), group)[:, 0].tolist())
    if len(sizes) != ranks or sizes[dist.get_rank(group)] != rows:
        raise ValueError(f"shard_sizes must list {ranks} ranks' sizes, with {rows} for this one, got {list(sizes)}")
    return tuple(sizes)


def place(weight: Tensor, group: Any, sizes: Any, vocab_size: int | None) -> tuple[int, int, tuple[int, ...]]:
    """The id of this rank's first row, its count of rows that are no padding, and that count for each rank."""
    sizes = as_shard_sizes(sizes, group)
    sizes = (weight.shape[0],) if group is None else _sizes_of(weight.shape[0], weight.device, group, sizes)
    rows = sum(sizes)
    if not 0 < rows <= MAX_SIZE:
        raise ValueError(f"the vocabulary must have 1 to {MAX_SIZE} rows of weight, got {rows}")
    classes = sizes
    if vocab_size is not None:
        vocab_size = as_integer("vocab_size", vocab_size)
        if not 0 < vocab_size <= rows:
            raise ValueError(f"vocab_size must be between 1 and the {rows} rows of weight, got {vocab_size}")
        classes = tuple([max(0, min(size, vocab_size - sum(sizes[:rank]))) for rank, size in enumerate(sizes)])
    rank = 0 if group is None else dist.get_rank(group)
    return sum(sizes[:rank]), classes[rank], classes


def gather_logits(local: Tensor, group: Any, sizes: Sequence[int] | None) -> Tensor:
    """Join each rank's logits along the vocabulary."""
    gathered: Tensor = _Gather.apply(local, group, _sizes_of(local.shape[-1], local.device, group, sizes))
    return gathered
