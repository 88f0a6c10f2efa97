"""A causal language model's `labels=` loss, from FP32 logits that are never stored."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.gemm.modules import Model
from halfwide.integrations.transformers.deferred import DeferredLogits, Squash, unsupported
from halfwide.integrations.transformers.head import head_of, places_of
from halfwide.integrations.transformers.host import language_model
from halfwide.integrations.transformers.layers import read_head
from halfwide.integrations.transformers.shadow import shadowed, wrap_forward


class _Settings(NamedTuple):
    head_name: str
    labels_position: int | None
    batch_invariant: bool
    recompute: bool
    in_eval: bool


class _DeferringHead:
    """Takes the head's place during a call with labels, and passes for it in everything but being called."""

    def __init__(self, module: torch.nn.Module, settings: _Settings) -> None:
        self._module, self._settings, self._called = module, settings, False

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        self._called = True
        head = read_head(self._module)
        invariant = self._settings.batch_invariant or getattr(head.base, "batch_invariant", False)
        options = {"batch_invariant": invariant, "recompute": self._settings.recompute}
        return DeferredLogits(head, hidden, head.base.weight.shape[0], Squash.of(head), options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        loss, kept = output[0], tuple([None if isinstance(item, DeferredLogits) else item for item in output])
    else:
        fields = {name: item for name, item in output.items() if not isinstance(item, DeferredLogits)}
        loss, kept = fields.get("loss"), type(output)(**fields)
    if not isinstance(loss, Tensor):
        raise unsupported("it returns no loss for its labels")
    return kept


def _fused_forward(
    forward: Callable[..., Any], model: Any, parent: Any, settings: _Settings, /, *args: Any, **kwargs: Any
) -> Any:
    position = settings.labels_position
    labels = args[position] if position is not None and position < len(args) else kwargs.get("labels")
    # TRL's own path reads no logits, and an outer wrapper like this one may be deferring them already.
    taken = kwargs.get("fused_lm_head") or isinstance(getattr(parent, settings.head_name), _DeferringHead)
    if labels is None or taken or not (settings.in_eval or model.training):
        return forward(*args, **kwargs)
    head = _DeferringHead(getattr(parent, settings.head_name), settings)
    output = shadowed(parent, settings.head_name, head, lambda: forward(*args, **kwargs))
    if not head._called:
        raise unsupported(f"its forward never calls {settings.head_name}")
    return _without_logits(output)


def use_fused_loss(
    model: Model, *, batch_invariant: bool = False, recompute: bool = True, in_eval: bool = True
) -> Model:
    """Make a model's `labels=` loss `halfwide.cross_entropy`, in place. Such a call returns None for its logits.

    Calls without labels are unchanged. Call it again after loading a checkpoint, or to change these settings.

    batch_invariant, recompute: as in `cross_entropy`.
    in_eval: whether to fuse in eval mode too. Turn it off where metrics read the logits.
    """
    inner = language_model(model)  # PEFT's wrappers call its `forward` directly, so that is what has to change
    head = head_of(inner)
    read_head(head)
    parent, name = places_of(head, inner)[0]
    parameters = inspect.signature(type(inner).forward).parameters
    if "labels" not in parameters:
        raise TypeError(f"{type(inner).__name__}.forward takes no labels")
    by_name = parameters["labels"].kind is inspect.Parameter.KEYWORD_ONLY
    position = None if by_name else list(parameters).index("labels") - 1
    wrap_forward(inner, _fused_forward, inner, parent, _Settings(name, position, batch_invariant, recompute, in_eval))
    return model
