"""The shape of one call's input: checking it, and where each of its bags goes in the output."""

import functools
import itertools
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.records import type_name
from halfwide.embedding.layout import Layout

MAX_LOOKUPS = 2**31 - 2**16  # positions are 32-bit, and kernels count up to a tile past the last
INDEX_TYPES = (torch.int32, torch.int64)
# A plan serves the mean lengths of a bag up to each of these. They lie between the usual lengths, so few jobs need two.
LENGTHS = 2, 6, 18, 28, 48, 320, 1536, 6144, 2**31

_captured: list[Tensor] = []  # pinned memory that a CUDA graph copies from at each replay


class Batch(NamedTuple):
    lookups: int
    bags: int
    size: int  # bags of one feature; with a variable batch, the most that one feature has on one rank
    sizes: Sequence[int] | None  # of a variable batch: by feature, then by rank
    ranks: int
    out_shape: tuple[int, ...]

    @property
    def length(self) -> int:
        """The mean length of a bag, rounded up as coarsely as tiles depend on it."""
        for most in LENGTHS:
            if self.lookups <= most * self.bags:
                return most
        return most

    @property
    def source_dtype(self) -> torch.dtype:
        """The type of an offset into the output."""
        elements = self.out_shape[0] * (self.out_shape[1] if len(self.out_shape) == 2 else 1)
        return torch.int32 if elements < 2**31 else torch.int64


def _as_size(size: int) -> int:
    """NumPy's integers become Python's. `measure` refuses what is neither."""
    return int(size) if not isinstance(size, int) and isinstance(size, numbers.Integral) else size


def flatten_sizes(batch_sizes: Sequence[Sequence[int]], features: int) -> list[int]:
    lists = isinstance(batch_sizes, list | tuple) and all(isinstance(sizes, list | tuple) for sizes in batch_sizes)
    if not lists:
        raise TypeError(f"batch_sizes must be a list for each feature, of a size for each rank; got {batch_sizes!r}")
    lengths = [len(sizes) for sizes in batch_sizes]
    if len(lengths) != features or not 0 < min(lengths) == max(lengths):
        raise ValueError(f"batch_sizes must hold {features} lists with one size for each rank, got lengths {lengths}")
    return [_as_size(size) for sizes in batch_sizes for size in sizes]


def plain(name: str, tensor: Tensor) -> Tensor:
    """Kernels read memory as it lies, and a subclass or a lazy view may hold something else there."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_neg() or _compat.is_zero_tensor(tensor)):
        return tensor
    refusal = TypeError(f"{name} is a {type(tensor).__name__}, which can't be read as a plain tensor; pass one")
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    try:
        copy.copy_(tensor)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise (error if isinstance(error, torch.OutOfMemoryError) else refusal) from error
    return copy


def _check_vector(name: str, tensor: Tensor, device: torch.device, types: tuple[torch.dtype, ...]) -> None:
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension, got shape {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the tables are on {device}")
    if tensor.dtype not in types:
        wanted = " or ".join(type_name(dtype) for dtype in types)
        raise TypeError(f"{name} must be {wanted}, got {tensor.dtype}")


def check_inputs(
    layout: Layout, device: torch.device, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None
) -> None:
    _check_vector("indices", indices, device, INDEX_TYPES)
    _check_vector("offsets", offsets, device, INDEX_TYPES)
    if sample_weights is not None:
        if layout.pooling == "none":
            raise ValueError("per_sample_weights need sum or mean pooling; without it, scale the output's rows")
        _check_vector("per_sample_weights", sample_weights, device, (torch.float32,))
        if sample_weights.shape != indices.shape:
            raise ValueError(f"per_sample_weights has {sample_weights.numel()} values for {indices.numel()} indices")


def measure(layout: Layout, lookups: int, offsets: int, sizes: Sequence[int] | None) -> Batch:
    """Describe a call from the lengths of its indices and offsets, or say why they don't fit the layout."""
    features, bags = len(layout.features), offsets - 1
    # An exported program is checked when it runs. A check now would put a bound on its dynamic sizes.
    if not _compat.in_export() and (lookups > MAX_LOOKUPS or bags > MAX_LOOKUPS):
        raise ValueError(f"one call takes at most {MAX_LOOKUPS} indices and as many bags, got {lookups} and {bags}")
    if sizes is None:
        if bags < 0 or bags % features:
            raise ValueError(f"offsets must have {features} * batch + 1 entries for {features} features, got {offsets}")
        size, ranks = bags // features, 1
        shape: tuple[int, ...] = (size, layout.columns[-1])
    else:
        if any(not isinstance(size, int | torch.SymInt) or size < 0 for size in sizes):
            raise ValueError(f"batch_sizes must be integers that are not negative, got {list(sizes)}")
        if (total := sum(sizes)) != bags:
            raise ValueError(f"batch_sizes add up to {total} bags, but offsets has {offsets} entries, not one more")
        size, ranks = functools.reduce(torch.sym_max, sizes), len(sizes) // features
        shape = (sum(size * layout.feature_widths[part // ranks] for part, size in enumerate(sizes)),)
    return Batch(lookups, bags, size, sizes, ranks, (lookups, layout.widths[0]) if layout.pooling == "none" else shape)


def variable_batch(layout: Layout, batch: Batch, device: torch.device) -> Tensor | None:
    """[features * ranks, 3]: each one's first bag, count of bags, and start in the output. None for an even batch."""
    if batch.sizes is None:
        return None
    starts = [0] * len(batch.sizes)
    end = 0
    for rank, feature in itertools.product(range(batch.ranks), range(len(layout.features))):
        part = feature * batch.ranks + rank
        starts[part], end = end, end + batch.sizes[part] * layout.feature_widths[feature]
    rows = list(zip(itertools.accumulate(batch.sizes, initial=0), batch.sizes, starts, strict=False))
    on_cpu = torch.tensor(rows, dtype=torch.int64, device="cpu")
    if device.type != "cuda":
        return on_cpu.to(device)
    on_cpu = on_cpu.pin_memory()  # a copy from pageable memory may wait for the device
    if torch.cuda.is_current_stream_capturing():
        _captured.append(on_cpu)
    return on_cpu.to(device, non_blocking=True)
