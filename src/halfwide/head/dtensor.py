"""A head whose weight is a DTensor, as tensor parallelism leaves it. Its call becomes one with `group=`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.launcher import ceil_div
from halfwide.gemm.dtensor import is_dtensor
from halfwide.head.lora import LoRA


class Local(NamedTuple):
    """This rank's plain tensors, and the keywords that tie them to the other ranks'."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    group: Any
    shard_sizes: Sequence[int] | None
    reduce_hidden_grad: bool | None


def check_no_group(group: Any, shard_sizes: Sequence[int] | None) -> None:
    if group is not None or shard_sizes is not None:
        raise ValueError("weight is a DTensor, which knows its own shards; leave out group and shard_sizes")


def _vocabulary_dim(weight: Any) -> int | None:
    """The dimension of the mesh that the vocabulary is split over, or None if each rank has all of it."""
    from torch.distributed.tensor import Shard

    split = [dim for dim, place in enumerate(weight.placements) if not place.is_replicate()]
    if len(split) > 1 or (split and weight.placements[split[0]] != Shard(0)):
        raise TypeError(
            f"weight is a DTensor placed as {weight.placements}, but must be Shard(0) on at most one dimension of its "
            "mesh and replicated on the others; under FSDP2, make this call inside the forward of its unit"
        )
    return split[0] if split and weight.device_mesh.size(split[0]) > 1 else None


@_compat.constant_in_graphs
def _is_data_parallel(name: str | None, ranks: tuple[int, ...]) -> bool:
    """Whether FSDP2 shards anything over the mesh dimension that has this name and these ranks."""
    distinct = set(_compat.fsdp_shard_dims())  # a model's units mostly share one mesh
    return any(_identify(mesh, dim) == (name, ranks) for mesh, dim in distinct)


def _identify(mesh: Any, dim: int) -> tuple[str | None, tuple[int, ...]]:
    name = mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else None
    return name, tuple(dist.get_process_group_ranks(mesh.get_group(dim)))


def _whole(name: str, tensor: Any, weight: Any, vocabulary_dim: int | None) -> Any:
    """All of a tensor that has no axis of classes, such as hidden states that are split by sequence."""
    from torch.distributed.tensor import Replicate

    if not is_dtensor(tensor):
        return tensor
    if tensor.device_mesh != weight.device_mesh:
        raise ValueError(f"{name} is on {tensor.device_mesh}, but weight is on {weight.device_mesh}")
    mesh = weight.device_mesh
    for dim, place in enumerate(tensor.placements):
        if dim != vocabulary_dim and mesh.size(dim) > 1 and not place.is_replicate():
            raise TypeError(
                f"{name} is placed as {tensor.placements}, but may be split only over the ranks that split the "
                "vocabulary; give both tensors on that dimension of the mesh alone"
            )
    return _moved(tensor, mesh, (Replicate(),) * mesh.ndim).to_local()


def _moved(tensor: Any, mesh: Any, placements: tuple[Any, ...]) -> Any:
    is_there = (tensor.device_mesh, tensor.placements) == (mesh, placements)
    return tensor if is_there else tensor.redistribute(mesh, placements)


def placed_like(name: str, tensor: Any, weight: Any) -> Any:
    """A tensor with a row for each class, split as the weight is. A plain one is taken to be whole on every rank."""
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, Tensor) or tensor.shape[:1] != weight.shape[:1]:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"{name} must have a row for each of the DTensor weight's {weight.shape[0]}, got {got}")
    split: Any = tensor if is_dtensor(tensor) else DTensor.from_local(tensor, weight.device_mesh)
    return _moved(split, weight.device_mesh, weight.placements)


def localize(hidden: Tensor, weight: Any, bias: Tensor | None, reduce_hidden_grad: bool | None) -> Local:
    mesh, dim = weight.device_mesh, _vocabulary_dim(weight)
    if is_dtensor(hidden):  # autograd takes the gradient of a full tensor to be whole on every rank
        if reduce_hidden_grad is False and hidden.requires_grad and torch.is_grad_enabled():
            raise ValueError("the gradient of a DTensor is always summed; leave out reduce_hidden_grad=False")
        reduce_hidden_grad = True
    elif dim is not None and _is_data_parallel(*_identify(mesh, dim)):  # then each rank has other hidden states
        raise TypeError(
            "weight is a DTensor that FSDP2 has not gathered; make this call inside the forward of its unit. If these "
            "ranks do hold the same hidden states, pass those as a replicated DTensor"
        )
    sizes = None
    if dim is not None:  # as `torch.chunk` cuts
        rows, ranks = weight.shape[0], mesh.size(dim)
        most = ceil_div(rows, ranks)
        sizes = [max(0, min(most, rows - most * rank)) for rank in range(ranks)]
    return Local(
        hidden=_whole("hidden", hidden, weight, dim),
        weight=weight.to_local(),
        bias=None if bias is None else placed_like("bias", bias, weight).to_local(),
        group=None if dim is None else mesh.get_group(dim),
        shard_sizes=sizes,
        reduce_hidden_grad=reduce_hidden_grad,
    )


def localize_lora(lora: LoRA, weight: Any) -> LoRA:
    dim = _vocabulary_dim(weight)
    return LoRA(
        a=_whole("lora.a", lora.a, weight, dim),
        b=placed_like("lora.b", lora.b, weight).to_local(),
        scaling=lora.scaling,
        input=_whole("lora.input", lora.input, weight, dim),
    )
