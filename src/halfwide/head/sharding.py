"""A vocabulary split over a process group, in rank order."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.arguments import as_integer, check_group, check_kind


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ctx.group)
        return total.to(grad.dtype), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any, sizes: Sequence[int]) -> Tensor:
        rank = dist.get_rank(group)
        ctx.start, ctx.size = sum(sizes[:rank]), sizes[rank]
        # Collectives want equal sizes on every rank.
        padded = local if sizes[rank] == max(sizes) else F.pad(local, (0, max(sizes) - sizes[rank]))
        shards = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(shards, padded, group=group)
        return torch.cat([shard[..., :size] for shard, size in zip(shards, sizes, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.narrow(-1, ctx.start, ctx.size), None, None


def as_shard_sizes(sizes: Sequence[int] | None, group: Any) -> tuple[int, ...] | None:
    check_group("group", group)
    if sizes is None:
        return None
    check_kind("shard_sizes", sizes, Iterable, "a list with each rank's number of rows")
    if group is None:
        raise ValueError(f"shard_sizes={list(sizes)} needs a group")
    return tuple([as_integer("each of shard_sizes", size, 0) for size in sizes])


def share(hidden: Tensor, group: Any) -> Tensor:
    """Mark hidden states that every rank holds a copy of: their gradient is summed over the group."""
    shared: Tensor = _Share.apply(hidden, group)
    return shared


def from_all(local: Tensor, group: Any) -> Tensor:
    """Each rank's tensor, stacked in rank order."""
    shards = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, local, group=group)
    return torch.stack(shards)


def sizes_of(mine: int, device: torch.device, group: Any, sizes: Sequence[int] | None) -> tuple[int, ...]:
    """Each rank's count of rows. Without `sizes`, ask the ranks, which waits for the device."""
    if group is None:
        return (mine,)
    ranks = dist.get_world_size(group)
    if sizes is None:
        return tuple(from_all(torch.full((1,), mine, dtype=torch.int64, device=device), group)[:, 0].tolist())
    if len(sizes) != ranks or sizes[dist.get_rank(group)] != mine:
        raise ValueError(f"shard_sizes must list {ranks} ranks' sizes, with {mine} for this one, got {list(sizes)}")
    return tuple(sizes)


def gather(local: Tensor, group: Any, sizes: Sequence[int] | None) -> Tensor:
    """Join each rank's logits along the vocabulary."""
    gathered: Tensor = _Gather.apply(local, group, sizes_of(local.shape[-1], local.device, group, sizes))
    return gathered
