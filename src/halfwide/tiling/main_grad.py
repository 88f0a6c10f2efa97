"""Megatron's protocol for a weight whose gradient is added straight into its `main_grad`.

The forward pass calls `begin_use`. If `backward.asked` says that the weight's gradient is wanted, the backward pass is

    with adding_to([weight], large) as (dummy,), writing([weight], [buffer]) as (overwrite,):
        ...  # overwrite `buffer`, or add to it
    return dummy

A weight may be used several times in a microbatch that overwrites its buffer. Only the first write overwrites.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import backward
from halfwide.dispatch.replicas import ddp_of

# Kept on the weight, since several layers may share it.
_STEP_START = "_halfwide_step_start"  # the use that had `is_first_microbatch`, until its overwrite is done
_RECOMPUTED_IN = "_halfwide_recomputed_in"  # the outermost backward pass that repeated a forward pass of the weight
_LAST_WRITE = "_halfwide_last_write"  # under `overwrite_main_grad`: (outermost pass, pass, the buffer's address)

_uses = itertools.count(1)


class Origin(NamedTuple):
    """Where a contribution to `main_grad` comes from."""

    use: int  # from `begin_use`
    outermost_pass: int


def buffer_of(weight: Any) -> Tensor | None:
    """Fetched when it is written: wrappers move their buffers between passes, and Megatron's FSDP makes them late."""
    if hasattr(weight, "__fsdp_param__"):
        weight.main_grad = weight.get_main_grad()
    buffer = getattr(weight, "main_grad", None)
    return buffer if isinstance(buffer, Tensor) else None


def check_main_grad(buffer: Tensor, shape: Sequence[int], device: torch.device, name: str = "main_grad") -> None:
    """`shape` and `device` are the weight's."""
    if buffer.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {buffer.dtype}")
    if (buffer.shape, buffer.device) != (shape, device):
        got = f"{tuple(buffer.shape)} on {buffer.device}"
        raise ValueError(f"{name} must have the weight's shape {tuple(shape)} on {device}, got {got}")


def missing_buffer(setting: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{setting} adds to each weight's main_grad, and {name} has none; "
        f"set {name}.main_grad = torch.zeros_like({name}, dtype=torch.float32) before the backward pass. "
        "FSDP2, tensor parallelism and parametrizations compute with another tensor, so under them turn it off"
    )


def check_outside_ddp(setting: str, weights: Sequence[Any]) -> None:
    """Call in the forward pass. DDP averages only what autograd puts in `.grad`, so its replicas would drift apart."""
    ddp = ddp_of(weights[0]) if weights else None
    if ddp is None or not ddp.require_backward_grad_sync or ddp.process_group.size() == 1:
        return
    trained = {id(weight) for weight in weights if weight.requires_grad}
    if not trained.isdisjoint(map(id, _compat.ddp_parameters(ddp))):
        raise RuntimeError(
            f"torch's DistributedDataParallel never sees the gradients of {setting}, and would not average them; "
            "turn it off, or average them yourself and name the weights in model._ddp_params_and_buffers_to_ignore"
        )


def begin_use(weights: Sequence[Any], starts_step: bool = False) -> int:
    """Call in each eager forward pass, with gradients or without. Returns a number that grows with each call.

    `starts_step` says that each `main_grad` is stale. The first write of this use or a later one replaces it.
    """
    use = next(_uses)
    if backward.current_pass() != backward.NO_PASS:
        for weight in weights:
            if not backward.is_running(getattr(weight, _RECOMPUTED_IN, backward.NO_PASS)):
                setattr(weight, _RECOMPUTED_IN, backward.watch_pass())
    for weight in weights if starts_step else ():
        setattr(weight, _STEP_START, min(use, getattr(weight, _STEP_START, None) or use))
    return use


def outermost_pass(weight: Any) -> int:
    """The number of the caller's `backward()`. A reentrant checkpoint recomputes in it, and then starts another."""
    enclosing: int = getattr(weight, _RECOMPUTED_IN, backward.NO_PASS)
    return enclosing if backward.is_running(enclosing) else backward.current_pass()


def _holds_this_pass(weight: Any, buffer: Tensor, origin: Origin) -> bool:
    """Whether the buffer still has what another use of the weight wrote for the same call of `backward()`."""
    outermost, inner, address = getattr(weight, _LAST_WRITE, (None, None, None))
    if outermost != origin.outermost_pass or address != buffer.data_ptr():
        return False
    if inner == backward.current_pass() != backward.NO_PASS:  # a weight's hooks run after all its uses in one pass
        return True
    # Between two checkpoints or delayed gradients, FSDP's hook may have taken the buffer, the dummy and the flag.
    return getattr(weight, "grad_added_to_main_grad", True) or weight.grad is not None


@contextlib.contextmanager
def writing(weights: Sequence[Any], buffers: Sequence[Tensor], origin: Origin | None = None) -> Iterator[list[bool]]:
    """Around the writes to the weights' buffers. Gives, for each, whether to overwrite it rather than add to it.

    A write counts only if the block succeeds. `origin` is for a use that may start a step, or is written late.
    """
    if origin is None:
        origin = Origin(0, outermost_pass(weights[0]) if weights else backward.NO_PASS)
    overwrite = []
    started = []  # the weights whose step this write starts
    stamped = []  # those under `overwrite_main_grad`, each with its buffer's address
    for weight, buffer in zip(weights, buffers, strict=True):
        start = getattr(weight, _STEP_START, None)
        stale = start is not None and start <= origin.use
        if stale:
            started.append(weight)
        if getattr(weight, "overwrite_main_grad", False):
            stale = stale or not _holds_this_pass(weight, buffer, origin)
            stamped.append((weight, buffer.data_ptr()))
        overwrite.append(stale)
    yield overwrite
    for weight in started:
        setattr(weight, _STEP_START, None)
    for weight, address in stamped:
        setattr(weight, _LAST_WRITE, (origin.outermost_pass, backward.current_pass(), address))


def grad_dtype_of(weight: Tensor) -> torch.dtype:
    """The type in which autograd keeps this tensor's gradient."""
    return (weight.is_leaf and weight.grad_dtype) or weight.dtype


@functools.lru_cache(maxsize=32)
def _shared_dummy(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _dummy(weight: Any, large: bool) -> Tensor | None:
    """Zeros for autograd, where Megatron's hooks or the caller of `autograd.grad` must be given a gradient."""
    returned = backward.may_be_returned(weight)
    if not (returned or hasattr(weight, "grad_added_to_main_grad")):
        return None
    shape, dtype, device = weight.shape, grad_dtype_of(weight), weight.device
    used_elsewhere = getattr(weight, "zero_out_wgrad", False)  # that use's gradient is added to this one
    if not weight.is_leaf or (used_elsewhere and not returned):  # few backward formulas take a sparse tensor
        return torch.zeros((), dtype=dtype, device=device).expand(shape)
    if used_elsewhere:  # pipeline schedules keep what `autograd.grad` returns, and add to it in place
        return torch.zeros(shape, dtype=dtype, device=device)
    if large or returned:  # a dense one would cost what main_grad saves, and the shared one must not be handed out
        return torch.zeros(shape, dtype=dtype, device=device, layout=torch.sparse_coo)
    return _shared_dummy(shape, dtype, device).detach()  # autograd copies any but a new alias


@contextlib.contextmanager
def adding_to(weights: Sequence[Any], large: bool) -> Iterator[list[Tensor | None]]:
    """Gives what backward returns for each weight. Megatron's DDP wants a gradient, and a flag not to add it.

    These dummy gradients are allocated first, and the flags are set only if the block succeeds. A weight may be None.
    `large` is for a head, or all experts together, whose dummy is an empty sparse tensor.
    """
    dummies = [None if weight is None else _dummy(weight, large) for weight in weights]
    yield dummies
    for weight, dummy in zip(weights, dummies, strict=True):
        if dummy is not None and hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
