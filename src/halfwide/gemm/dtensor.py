"""A linear layer whose weight is a DTensor, as tensor parallelism leaves it: each rank multiplies its own shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    """By its name, since the module that defines it is slow to import, and absent from some builds."""
    return type(tensor).__name__ == "DTensor"


def linear_on_shards(matmul: Callable[..., Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """Return `x @ weight.T + bias` as a DTensor, from `matmul(x, weight, bias)` of plain tensors.

    The result is split by columns where the weight is split by rows. Where the weight is split by columns, the ranks'
    partial results are summed in the type that `matmul` returns.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = weight.device_mesh
    by_rows, by_columns, whole = Shard(0), Shard(1), Replicate()
    by_last = Shard(x.ndim - 1)
    if not is_dtensor(x) or not all(place in (by_rows, by_columns, whole) for place in weight.placements):
        raise TypeError(
            f"a DTensor weight must be replicated or sharded plainly, and needs a DTensor input; got "
            f"{weight.placements} and a {type(x).__name__}. Call the module that FSDP2 or tensor parallelism was given"
        )

    def placed(if_rows: Any, if_columns: Any) -> list[Any]:
        return [{by_rows: if_rows, by_columns: if_columns, whole: whole}[place] for place in weight.placements]

    local_x = x.redistribute(mesh, placed(whole, by_last)).to_local(grad_placements=placed(Partial(), by_last))
    summed = by_columns in weight.placements  # then the bias is added once, after the sum
    local_bias = None if bias is None or summed else bias.redistribute(mesh, weight.placements).to_local()
    local = matmul(local_x, weight.to_local(), local_bias)
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    stride = torch.empty(shape, device="meta").stride()
    result = DTensor.from_local(local, mesh, placed(by_last, Partial()), shape=shape, stride=stride)
    if summed:
        result = result.redistribute(mesh, placed(by_last, whole))
    return result + bias if summed and bias is not None else result
