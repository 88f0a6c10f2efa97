"""From the input forms of torch's modules to the flat indices and offsets of the embedding ops.

The ops take an index of -1 for "no row", and let the first bag start anywhere. torch refuses both. So each is turned,
on the device, into a value that the ops' own bounds check reports.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.arguments import check_tensor
from halfwide.embedding.batch import INDEX_TYPES
from halfwide.embedding.steps import room_for

NO_ROW = -1
_OUT_OF_BOUNDS = -2
_UNPOOLED_BAG = 32  # lookups


class Bags(NamedTuple):
    indices: Tensor  # [lookups], never `NO_ROW`
    offsets: Tensor  # [bags + 1]
    sample_weights: Tensor | None = None  # [lookups], FP32
    length: int | None = None  # of every bag, where the input's shape gives it


def _check_dense(name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor)
    if tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, or for input one with layout torch.jagged; got a nested one")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the weight is on {device}")


def _flat_indices(indices: Tensor) -> Tensor:
    if indices.dtype not in INDEX_TYPES:
        raise TypeError(f"input must be int32 or int64, got {indices.dtype}")
    flat = indices if indices.dim() == 1 else indices.reshape(-1)
    return torch.threshold(flat, NO_ROW, _OUT_OF_BOUNDS)  # one launch, where a comparison and a fill would take two


def single_rows(indices: Tensor, device: torch.device) -> Bags:
    """Short bags for a lookup without pooling. The ops share out their work by bags, so one long bag would be slow.

    A tape fixes the count of bags. So in eager code they fill its room, and the last few are empty.
    """
    _check_dense("input", indices, device)
    lookups = indices.numel()
    if torch.compiler.is_compiling() or type(lookups) is not int:
        offsets = torch.arange(lookups + 1, device=device)
    else:
        room = room_for(lookups)
        offsets = torch.arange(0, room + 1, _UNPOOLED_BAG, device=device)
        if lookups < room:
            offsets.clamp_(max=lookups)
    return Bags(_flat_indices(indices), offsets)


def _jagged_offsets(nested: Any) -> Tensor:
    if not nested.is_contiguous():
        raise ValueError("a jagged input must be contiguous: neither transposed, nor made with lengths")
    offsets: Tensor = nested.offsets()
    return offsets


def map_nested(look_up: Callable[[Tensor], Tensor], nested: Tensor) -> Tensor:
    """`look_up` of a nested tensor's indices, nested in the same way."""
    if nested.layout is not torch.jagged:
        parts = nested.unbind()
        rows = look_up(torch.cat([part.reshape(-1) for part in parts])).split([part.numel() for part in parts])
        return torch.nested.as_nested_tensor([own.unflatten(0, p.shape) for own, p in zip(rows, parts, strict=True)])
    offsets = _jagged_offsets(nested)
    return torch.nested.nested_tensor_from_jagged(look_up(nested.values()), offsets)


def _from_jagged(nested: Tensor, sample_weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The indices, the offsets with the last one, and the per-sample weights."""
    if nested.dim() != 2:
        raise ValueError(f"a jagged input must have two dimensions, got shape {tuple(nested.shape)}")
    if sample_weights is not None:
        if not (isinstance(sample_weights, Tensor) and sample_weights.is_nested):
            raise ValueError("per_sample_weights must be jagged, since input is")
        if sample_weights.shape != nested.shape:
            raise ValueError("jagged per_sample_weights must be made with the very offsets tensor of input")
        sample_weights = sample_weights.values()
    return nested.values(), _jagged_offsets(nested), sample_weights


def _flat_weights(sample_weights: Tensor, indices: Tensor) -> Tensor:
    _check_dense("per_sample_weights", sample_weights, indices.device)
    if not sample_weights.is_floating_point():
        raise TypeError(f"per_sample_weights must be a floating-point tensor, got {sample_weights.dtype}")
    if sample_weights.shape != indices.shape:
        raise ValueError(
            f"per_sample_weights must have input's shape, {tuple(indices.shape)}; got {tuple(sample_weights.shape)}"
        )
    return sample_weights.reshape(-1).float()


def _all_offsets(offsets: Tensor, lookups: int, has_last: bool) -> Tensor:
    """[bags + 1]. If the first of `offsets` is not 0, the result has a negative first entry or a wrong last one."""
    if offsets.dim() != 1:
        raise ValueError(f"offsets must have one dimension, got shape {tuple(offsets.shape)}")
    bags = offsets.shape[0] - int(has_last)
    if bags < 0:
        raise ValueError("offsets is empty, and with include_last_offset it must end at the count of indices")
    if bags == 0 and lookups > 0:
        raise ValueError(f"offsets gives no bag to hold the {lookups} indices")
    if has_last:
        return offsets.sub(offsets[:1].abs(), alpha=2)
    return torch.cat([offsets, offsets[:1] + lookups]) if bags else offsets.new_zeros(1)


def _promoted(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """torch takes a narrower integer type for one of the two."""
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    if dtype not in INDEX_TYPES or torch.bool in (indices.dtype, offsets.dtype):
        raise TypeError(f"input and offsets must be int32 or int64, got {indices.dtype} and {offsets.dtype}")
    return indices.to(dtype), offsets.to(dtype)


def bags(
    indices: Tensor, offsets: Tensor | None, sample_weights: Tensor | None, has_last: bool, device: torch.device
) -> Bags:
    """From the arguments of `EmbeddingBag.forward`. `has_last` is its `include_last_offset`."""
    if isinstance(indices, Tensor) and indices.layout is torch.jagged:
        indices, offsets, sample_weights = _from_jagged(indices, sample_weights)
        has_last = True
    _check_dense("input", indices, device)
    if sample_weights is not None:
        sample_weights = _flat_weights(sample_weights, indices)
    if indices.dim() == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input has two dimensions, since each of its rows is a bag")
        count, length = indices.shape
        if length == 0:
            even = torch.zeros(count + 1, dtype=torch.int64, device=device)
        else:
            even = torch.arange(0, (count + 1) * length, length, device=device)
        return Bags(_flat_indices(indices), even, sample_weights, length)
    if indices.dim() != 1:
        raise ValueError(f"input must have one or two dimensions, got shape {tuple(indices.shape)}")
    if offsets is None:
        raise ValueError("offsets must be given when input has one dimension")
    _check_dense("offsets", offsets, device)
    if indices.dtype not in INDEX_TYPES or offsets.dtype not in INDEX_TYPES:
        indices, offsets = _promoted(indices, offsets)
    return Bags(_flat_indices(indices), _all_offsets(offsets, indices.shape[0], has_last), sample_weights)


def reworded(error: IndexError, rows: int) -> IndexError:
    """The ops' report of a fault, which speaks of features and of `bounds`, in the terms of torch's modules."""
    if str(error).startswith("offsets"):
        found = "offsets were out of bounds: they must start at 0, never fall, and end within the indices"
        found += ", or with include_last_offset at their count"
    else:
        found = f"an index was out of bounds: it must be at least 0 and below num_embeddings, which is {rows}"
    return IndexError(f"{found}. That batch trains no row")
