"""What surrounds a fused module without telling it: loss scalers, data-parallel wrappers and other optimizers.

Each would spoil an update silently. torch has global hooks for the last two. A `GradScaler` has none, so two of its
methods are wrapped. Nothing here is installed until a module needs it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from halfwide.dispatch import backward
from halfwide.dispatch.library import outside_graph
from halfwide.embedding import kept
from halfwide.embedding.kept import TableGradient

GROUP_MARK = "table_format"  # the key by which a `TableOptimizer`'s groups are known, whoever wraps it

# Loss scalers

_scaled_passes: set[int] = set()


def in_scaled_pass() -> bool:
    """Whether the running backward pass went through `GradScaler.scale`."""
    if _scaled_passes:
        _scaled_passes.difference_update([own for own in list(_scaled_passes) if not backward.is_running(own)])
    return bool(_scaled_passes)


def _note_scaled_pass(gradients: Any) -> None:
    in_scaled_pass()  # forgets those that have ended
    _scaled_passes.add(backward.watch_pass())


def _mark_scaled(losses: Any) -> None:
    for loss in tree_leaves(losses):
        if isinstance(loss, Tensor) and loss.grad_fn is not None:
            loss.grad_fn.register_prehook(_note_scaled_pass)


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def marking(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaler.is_enabled():
            outside_graph(_mark_scaled, scaled)
        return scaled

    return marking


def _sparing_tables(unscale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unscale)
    def sparing_tables(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> Any:
        with _hidden_from(optimizer):
            return unscale(scaler, optimizer)

    return sparing_tables


_wrapped_scalers: set[type] = set()


def _wrap_scalers(kind: type) -> None:
    if kind not in _wrapped_scalers:
        _wrapped_scalers.add(kind)
        for name, wrap in (("scale", _marking), ("unscale_", _sparing_tables)):
            if name in vars(kind):
                setattr(kind, name, wrap(vars(kind)[name]))
    subclass: type
    for subclass in kind.__subclasses__():
        _wrap_scalers(subclass)


# Data parallelism

_wrappers: Any = WeakIdKeyDictionary()  # for each anchor, a weak reference to the DDP that it is in


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        for parameter in child.parameters():
            if not parameter.numel():
                _wrappers[parameter] = weakref.ref(parent)


def _leaves_alone(wrapper: Any, module: nn.Module, keeps_gradient: bool) -> bool:
    if wrapper.process_group.size() == 1 and not (keeps_gradient and wrapper.gradient_as_bucket_view):
        return True
    own = [name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))]
    paths = [path for path, child in wrapper.module.named_modules() if child is module]
    return bool(paths) and all(f"{paths[0]}.{name}".lstrip(".") in wrapper.parameters_to_ignore for name in own)


def check_not_replicated(module: nn.Module, anchor: Tensor | None, keeps_gradient: bool) -> None:
    wrapper = None
    if "_is_fsdp_managed_module" in vars(module):
        if keeps_gradient or anchor is None or torch.distributed.get_world_size() > 1:
            wrapper = "FSDP"
    elif _wrappers and anchor in _wrappers:
        ddp = _wrappers[anchor]()
        if ddp is not None and not _leaves_alone(ddp, module, keeps_gradient):
            wrapper = "DistributedDataParallel"
    if wrapper:
        raise RuntimeError(
            f"tables with a fused optimizer can't train inside {wrapper}, which has no gradient of theirs to average. "
            "For replicas, build them with optimizer=None and use a torch optimizer. For tables that each rank owns "
            "alone, keep the module outside the wrapped one"
        )


@functools.cache
def _hook_modules() -> None:
    nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def watch_scalers_and_wrappers() -> None:
    _wrap_scalers(torch.amp.GradScaler)
    _hook_modules()


# Other optimizers. `AdamW(model.parameters())` holds the anchors too, and must not step or unscale their gradients.

_hidden: dict[int, tuple[Tensor, TableGradient]] = {}  # by the anchor's id


def _parameters(optimizer: Optimizer) -> Iterable[Tensor]:
    groups = optimizer.param_groups if kept.waiting else []
    return (parameter for group in groups if GROUP_MARK not in group for parameter in group["params"])


def _hide(optimizer: Optimizer, only_outlived: bool = False) -> None:
    for parameter in _parameters(optimizer):
        gradient = parameter.grad
        if type(gradient) is TableGradient and (gradient.kept.ledger.outlived_a_step or not only_outlived):
            _hidden[id(parameter)] = parameter, gradient
            parameter.grad = None


def reveal() -> None:
    """Put back all that is hidden. An optimizer that raised may have left some."""
    while _hidden:
        anchor, gradient = _hidden.popitem()[1]
        if anchor.grad is None:
            anchor.grad = gradient


@contextlib.contextmanager
def _hidden_from(optimizer: Optimizer, only_outlived: bool = False) -> Iterator[None]:
    _hide(optimizer, only_outlived)
    try:
        yield
    finally:
        reveal()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args` start with the optimizer. A closure runs the backward pass inside the step, and may clip."""

    def revealing(closure: Callable[[], Any]) -> Any:
        reveal()
        loss = closure()
        _hide(optimizer)
        return loss

    _hide(optimizer)
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(revealing, kwargs["closure"])}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(revealing, args[1])), kwargs
    return None


def _zero_grad(owner: weakref.ref[Optimizer], *args: Any, **kwargs: Any) -> None:
    """After its own step, an optimizer is only tidying up, and the tables' step may be yet to come."""
    optimizer: Any = owner()
    with _hidden_from(optimizer, only_outlived=True):
        type(optimizer).zero_grad(optimizer, *args, **kwargs)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _hidden and "zero_grad" not in vars(optimizer):
        vars(optimizer)["zero_grad"] = functools.partial(_zero_grad, weakref.ref(optimizer))
    reveal()
    for own in kept.waiting:
        own.ledger.outlived_a_step |= bool(own)


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
