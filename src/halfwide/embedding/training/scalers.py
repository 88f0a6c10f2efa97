"""Telling whether a `GradScaler` has scaled the gradient that reaches fused tables.

torch has no hook for this, so a scaler's methods are wrapped once a fused module exists. There are two signs. The
running backward pass went through a scaled loss. Or the thread that looked the rows up has scaled something and not yet
unscaled it, which catches a backward that is split in two, and a scaled seed.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from halfwide._compat import overflow_flags, scaler_device, tree_leaves
from halfwide.dispatch import backward
from halfwide.dispatch.library import outside_graph
from halfwide.embedding.training.other_optimizers import hidden_from
from halfwide.embedding.training.passes import Ledger

in_use = False  # until a scaler first scales something
_scaled_passes: set[int] = set()
_scaling: dict[int, weakref.ref[torch.amp.GradScaler]] = {}  # by thread, from `scale` until `unscale_` or `update`


def is_scaled(ledger: Ledger) -> bool:
    """For the gradient that the running backward pass brings to the ledger's module."""
    if (scaler := _scaling.get(ledger.thread)) is not None and scaler() is not None:
        return True
    return bool(_scaled_passes) and not _scaled_passes.isdisjoint([backward.current_pass(), *ledger.recomputing()])


def _note_scaled_pass(gradients: Any) -> None:
    _scaled_passes.difference_update([own for own in list(_scaled_passes) if not backward.is_running(own)])
    _scaled_passes.add(backward.watch_pass())


def _note_scaling(scaler: torch.amp.GradScaler, losses: Any) -> None:
    global in_use
    in_use = True
    _scaling[threading.get_ident()] = weakref.ref(scaler)
    for loss in tree_leaves(losses):
        if isinstance(loss, Tensor) and loss.grad_fn is not None:
            loss.grad_fn.register_prehook(_note_scaled_pass)


def _end_scaling() -> None:
    _scaling.pop(threading.get_ident(), None)


def _init(stock: Callable[..., Any], scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
    watch()  # a subclass may be newer than the tables
    stock(scaler, *args, **kwargs)


def _scale(stock: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    scaled = stock(scaler, outputs)
    if scaler.is_enabled():
        outside_graph(_note_scaling, scaler, scaled)
    return scaled


def _unscale(stock: Callable[..., Any], scaler: torch.amp.GradScaler, optimizer: Optimizer) -> Any:
    if scaler.is_enabled():
        outside_graph(_end_scaling)
    with hidden_from(optimizer):
        return stock(scaler, optimizer)


def _share_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer, process_groups: Sequence[Any]) -> None:
    """One rank's shard may overflow alone. Its scale would then part from those of the ranks that send it gradients."""
    if (flags := overflow_flags(scaler, optimizer)) is None:
        scaler.unscale_(optimizer)
        flags = overflow_flags(scaler, optimizer)
    assert flags is not None
    shared = torch.zeros((), device=scaler_device(scaler))
    for flag in flags.values():
        shared += flag.reshape(()).to(shared.device)
    for group in process_groups:
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, group)
    flags.clear()
    flags[shared.device] = shared


def _step(
    stock: Callable[..., Any], scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    if scaler.is_enabled() and (process_groups := getattr(optimizer, "_table_process_groups", ())):
        outside_graph(_share_overflow, scaler, optimizer, process_groups)
    return stock(scaler, optimizer, *args, **kwargs)


def _update(stock: Callable[..., Any], scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
    if scaler.is_enabled():
        outside_graph(_end_scaling)
    return stock(scaler, *args, **kwargs)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "__init__": _init,
    "scale": _scale,
    "unscale_": _unscale,
    "step": _step,
    "update": _update,
}
_watched: weakref.WeakSet[type] = weakref.WeakSet()


def _wrapped(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def watch(kind: type = torch.amp.GradScaler) -> None:
    """Wrap the methods of a class of scalers, and of all its subclasses."""
    if kind not in _watched:
        _watched.add(kind)
        for name in _WRAPPERS.keys() & vars(kind).keys():
            setattr(kind, name, _wrapped(vars(kind)[name], _WRAPPERS[name]))
    subclass: type
    for subclass in kind.__subclasses__():
        watch(subclass)
