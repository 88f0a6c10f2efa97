"""A vocabulary split over a process group, in rank order."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.arguments import as_integer, check_group, check_kind
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.head.reducers import host_reduces


class _Share(ReverseOnly):
    op = "sharded head"

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (_Sum.apply(grad, ctx.group) if torch.is_grad_enabled() else _summed(grad, ctx.group)), None


def _summed(part: Tensor, group: Any) -> Tensor:
    total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(part.dtype)


class _Sum(ReverseOnly):
    """The backward pass of `_Share`, for a second derivative."""

    op = "sharded head"

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Share.apply(grad, ctx.group), None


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
            grad = _Share.apply(grad, ctx.group)
        return grad.narrow(-1, ctx.start, ctx.size), None, None


def as_shard_sizes(sizes: Sequence[int] | None, group: Any) -> tuple[int, ...] | None:
    check_group("group", group)
    if sizes is None:
        return None
    check_kind("shard_sizes", sizes, Iterable, "a list with each rank's number of rows")
    if group is None:
        raise ValueError(f"shard_sizes={list(sizes)} needs a group")
    return tuple([as_integer("each of shard_sizes", size, 0) for size in sizes])


def check_reduce_hidden_grad(choice: bool | None) -> None:
    if choice is not None:
        check_kind("reduce_hidden_grad", choice, bool, "True, False or None")


def reduces(hidden: Tensor, group: Any, choice: bool | None) -> bool:
    """Whether the sum of the gradient of `hidden` over the group is left to us. `choice` is `reduce_hidden_grad`."""
    check_reduce_hidden_grad(choice)
    return not host_reduces(hidden, group) if choice is None else choice


def share(tensor: Tensor, group: Any, choice: bool | None) -> Tensor:
    """Mark a tensor that every rank holds a copy of: its gradient is summed over the group, if `reduces` says so."""
    shared: Tensor = _Share.apply(tensor, group) if reduces(tensor, group, choice) else tensor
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
