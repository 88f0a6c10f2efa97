"""Megatron's protocol for a weight whose gradient is added straight into its `main_grad`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def buffer_of(weight: Any) -> Tensor | None:
    """Fetched when it is written: wrappers move their buffers between passes, and Megatron's FSDP makes them late."""
    if hasattr(weight, "__fsdp_param__"):
        weight.main_grad = weight.get_main_grad()
    buffer = getattr(weight, "main_grad", None)
    return buffer if isinstance(buffer, Tensor) else None


def missing_buffer(setting: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{setting} adds to each weight's main_grad, and {name} has none; "
        f"set {name}.main_grad = torch.zeros_like({name}, dtype=torch.float32) before the backward pass"
    )


@functools.lru_cache(maxsize=32)
def _shared_dummy(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _dummy(weight: Any, large: bool) -> Tensor:
    if getattr(weight, "zero_out_wgrad", False):  # another use's gradient is added to this one, so it can't be shared
        zero: Tensor = weight.new_zeros(()).expand_as(weight)
        return zero
    if large:  # a head, or all experts together: a dense one would cost what main_grad saves
        return torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device, layout=torch.sparse_coo)
    return _shared_dummy(weight.shape, weight.dtype, weight.device).detach()  # autograd copies any but a new alias


@contextlib.contextmanager
def adding_to(weights: Sequence[Any], large: bool) -> Iterator[list[Tensor | None]]:
    """Around the writes to `main_grad`. Megatron's DDP wants a gradient on each weight, and a flag not to add it.

    These dummy gradients are allocated first, and the flags are set only if the block succeeds. A weight may be None.
    """
    dummies = [_dummy(weight, large) if hasattr(weight, "grad_added_to_main_grad") else None for weight in weights]
    yield dummies
    for weight, dummy in zip(weights, dummies, strict=True):
        if dummy is not None:
            weight.grad_added_to_main_grad = True
