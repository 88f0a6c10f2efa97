"""The forward arguments that `hw.nn.EmbeddingBags` lacks: `feature_requires_grad` and `vbe_output`.

Neither waits for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.adapters import scatter_into

BatchSizes = Sequence[Sequence[int]]

_captured: list[Tensor] = []  # host memory that a CUDA graph reads again at each replay


def as_lists(batch_sizes: Any) -> Any:
    """Lists of Python's integers for NumPy's arrays and integers, whose sums could wrap. The lookup checks the rest."""
    if isinstance(batch_sizes, list | tuple):
        return [size if type(size) is int else as_lists(size) for size in batch_sizes]
    return batch_sizes.tolist() if type(batch_sizes).__module__ == "numpy" else batch_sizes


def _feature_ends(offsets: Tensor, features: int, batch_sizes: BatchSizes | None) -> Tensor:
    """Where each feature's lookups end, once offsets that run backwards have been repaired.

    The last offset is repaired to the number of lookups. So the last feature with a bag takes all the rest, and the
    result stops before it.
    """
    if batch_sizes is None:
        batch = (offsets.numel() - 1) // features
        return offsets.unfold(0, batch + 1, batch).amax(1).cummax(0).values[: features - 1]
    largest = []
    first_bag = 0
    for sizes in batch_sizes:
        largest.append(offsets[first_bag : first_bag + sum(sizes) + 1].amax())
        first_bag += sum(sizes)
    last_with_bags = max([feature for feature, sizes in enumerate(batch_sizes) if sum(sizes) > 0])
    return torch.stack(largest).cummax(0).values[:last_with_bags]


class _ZeroSomeFeatures(torch.autograd.Function):
    """The work is all in backward, by when the lookup has validated the batch."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, offsets: Tensor, wanted: Tensor, batch_sizes: BatchSizes | None) -> Tensor:
        ctx.save_for_backward(offsets, wanted)
        ctx.batch_sizes = batch_sizes
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        offsets, wanted = ctx.saved_tensors
        if offsets.numel() > 1:
            ends = _feature_ends(offsets, wanted.numel(), ctx.batch_sizes)
            lookups = torch.arange(grad.numel(), device=grad.device)
            feature = torch.bucketize(lookups, ends, right=True)
            grad = torch.where(wanted[feature] != 0, grad, 0)
        return grad, None, None, None


def with_gradient_only_for(
    feature_requires_grad: Tensor, weights: Tensor, offsets: Tensor, features: int, batch_sizes: BatchSizes | None
) -> Tensor:
    """The same per-sample weights, whose gradient is zero in the features that don't want one."""
    if not isinstance(feature_requires_grad, Tensor):
        raise TypeError(f"feature_requires_grad must be a tensor, got {type(feature_requires_grad).__name__}")
    if feature_requires_grad.shape != (features,):
        shape = list(feature_requires_grad.shape)
        raise ValueError(f"feature_requires_grad must have one entry for each of {features} features, got {shape}")
    if not isinstance(weights, Tensor) or not weights.requires_grad:
        return weights
    wanted = feature_requires_grad.to(weights.device, non_blocking=weights.is_cuda)
    masked: Tensor = _ZeroSomeFeatures.apply(weights, offsets, wanted, batch_sizes)
    return masked


def _check_buffer(buffer: Tensor, starts: Tensor, output: Tensor, ranks: int, features: int) -> None:
    if buffer.dtype != output.dtype:
        raise TypeError(f"vbe_output must have the output's dtype, {output.dtype}, got {buffer.dtype}")
    if buffer.dim() != 1 or buffer.numel() < output.numel():
        raise ValueError(f"vbe_output must be flat, with at least {output.numel()} elements, got {list(buffer.shape)}")
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"vbe_output_offsets must be int32 or int64, got {starts.dtype}")
    if starts.shape != (ranks, features):
        raise ValueError(f"vbe_output_offsets must be [{ranks} ranks, {features} features], got {list(starts.shape)}")
    if buffer.device != output.device or starts.device != output.device:
        devices = f"{buffer.device} and {starts.device}"
        raise ValueError(f"vbe_output and vbe_output_offsets must be on {output.device}, got {devices}")


def _check_blocks(starts: list[int], lengths: list[int], capacity: int) -> None:
    free_from = 0
    for start, length in sorted((start, length) for start, length in zip(starts, lengths, strict=True) if length):
        if start < free_from or start + length > capacity:
            block = f"a block of {length} at {start}"
            raise ValueError(f"vbe_output_offsets puts {block}, over another or outside vbe_output's {capacity}")
        free_from = start + length


def _sent_to(device: torch.device, values: list[int]) -> Tensor:
    on_host = torch.tensor(values, dtype=torch.int64, device="cpu")
    if device.type == "cuda" and not torch.compiler.is_compiling():
        on_host = on_host.pin_memory()  # a copy from pageable memory may wait for the device
        if torch.cuda.is_current_stream_capturing():
            _captured.append(on_host)
    return on_host.to(device, non_blocking=True)


def write_blocks(
    output: Tensor, buffer: Tensor | None, starts: Tensor | None, batch_sizes: BatchSizes | None, widths: Sequence[int]
) -> Tensor:
    """Copy each (rank, feature) block of `output` to its start in `buffer`. Autograd chains through the buffer."""
    if not isinstance(buffer, Tensor) or not isinstance(starts, Tensor) or batch_sizes is None:
        raise ValueError("vbe_output and vbe_output_offsets must both be tensors, with batch_size_per_feature_per_rank")
    ranks = len(batch_sizes[0])
    _check_buffer(buffer, starts, output, ranks, len(widths))
    lengths = [sizes[rank] * width for rank in range(ranks) for sizes, width in zip(batch_sizes, widths, strict=True)]
    if starts.is_cpu and not torch.compiler.is_compiling():  # on a GPU, `scatter_into` asserts the range
        _check_blocks(starts.flatten().tolist(), lengths, buffer.numel())
    sizes = _sent_to(output.device, lengths)
    ends = sizes.cumsum(0)
    elements = torch.arange(output.numel(), device=output.device)
    shifts = starts.flatten() - (ends - sizes)
    places = elements + shifts[torch.bucketize(elements, ends, right=True)]
    return scatter_into(buffer, places, output, "vbe_output_offsets puts a block outside vbe_output")
