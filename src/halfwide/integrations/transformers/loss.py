"""A causal language model's `labels=` loss, from FP32 logits that are never stored.

During a call with labels, a stand-in takes the head's place and returns `DeferredLogits`, on which the model's own loss
code runs. Pickled models refer to `_Settings` and `_fused_forward` by name.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide.integrations.transformers import trainer
from halfwide.integrations.transformers.deferred import DeferredLogits, LogitTransform, unsupported
from halfwide.integrations.transformers.dependency import Model, language_model
from halfwide.integrations.transformers.head import check_not_rounded, head_of, is_fp32, places_of
from halfwide.integrations.transformers.layers import (
    Head,
    Outputs,
    is_full_precision,
    low_rank_input,
    read_head,
    run_head,
)
from halfwide.integrations.transformers.parallel import gathered, peek_at_weight, rows_of
from halfwide.integrations.transformers.wrapping import (
    ModuleStandIn,
    make_wrappable,
    stand_in_for,
    standing_in,
    wrap_forward,
)


class _Fields(NamedTuple):
    head_name: str  # the attribute of the head's parent
    labels_position: int | None  # among the forward's positional arguments
    batch_invariant: bool
    recompute: bool | None
    in_eval: bool
    max_scratch: int = hw.DEFAULT_SCRATCH


class _Settings(_Fields):
    def __new__(cls, *fields: Any) -> "_Settings":
        trainer.watch_trainers()  # here, since a process may get its model by unpickling it
        return super().__new__(cls, *fields)


class _StandIn(ModuleStandIn):
    """Takes the head's place during a call."""

    def __init__(self, module: torch.nn.Module, settings: _Settings) -> None:
        super().__init__(module)
        self._settings = settings
        self._called = False
        self._superseded = False  # by the stand-in of a wrapped forward further in, which then finishes the output

    def _is_invariant(self, head: Head) -> bool:
        return self._settings.batch_invariant or getattr(head.base, "batch_invariant", False)


class _DeferringHead(_StandIn):
    """For a call with labels."""

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        self._called = True
        head = read_head(self._module)
        options = {
            "batch_invariant": self._is_invariant(head),
            "recompute": self._settings.recompute,
            "max_scratch": self._settings.max_scratch,
        }
        return DeferredLogits(head, hidden, rows_of(head.base), LogitTransform.of(head), options)


class _WideHead(_StandIn):
    """For a Trainer that keeps the labels, and computes its own loss from the logits."""

    def __call__(self, hidden: Tensor) -> Any:
        if is_fp32(self._module):
            return self._module(hidden)
        head = read_head(self._module)
        if is_full_precision(hidden) and peek_at_weight(head.base).dtype == torch.float32:
            return self._module(hidden)
        invariant = self._is_invariant(head)

        def project(hidden: Tensor, weight: Tensor, targets: None, bias: Tensor | None, lora: Any) -> Outputs:
            logits = hw.logits(hidden, weight, bias, batch_invariant=invariant)
            if lora is None:
                return (logits,)
            if invariant:
                raise hw.RouteError("a LoRA's logits come from the vendor's SGEMM, which can't keep batch_invariant")
            with torch.autocast(hidden.device.type, enabled=False):
                return (logits + F.linear(low_rank_input(lora, hidden), gathered(lora.b).float()),)

        return run_head(head, project, hidden, None)[0]


def _without_logits(output: Any) -> Any:
    """A model's output, a tuple or a `ModelOutput`, with None in place of its deferred logits."""
    is_tuple = isinstance(output, tuple)
    if not isinstance(output[0] if is_tuple else output.get("loss"), Tensor):
        raise unsupported("it returns no loss for its labels")
    if is_tuple:
        return tuple([None if isinstance(item, DeferredLogits) else item for item in output])
    return type(output)(**{name: item for name, item in output.items() if not isinstance(item, DeferredLogits)})


def _fused_forward(
    forward: Callable[..., Any], model: Any, parent: Any, settings: _Settings, /, *args: Any, **kwargs: Any
) -> Any:
    if getattr(model, _compat.REPLICA_MARK, False):
        raise TypeError(
            "the fused loss does not run under nn.DataParallel, which Trainer uses when one process sees several GPUs; "
            "launch with torchrun or accelerate, or make one GPU visible"
        )
    wanted = trainer.step.wants
    # TRL's own path reads no logits.
    if kwargs.get("fused_lm_head") or wanted == trainer.PREDICTIONS or not (settings.in_eval or model.training):
        return forward(*args, **kwargs)
    position = settings.labels_position
    labels = args[position] if position is not None and position < len(args) else kwargs.get("labels")
    name = settings.head_name
    outer = stand_in_for(parent, name)
    if labels is None and (wanted is None or outer is not None):
        return forward(*args, **kwargs)
    if outer is None:
        check_not_rounded(model)
    else:
        outer._superseded = True
    head = (_WideHead if labels is None else _DeferringHead)(parent._modules[name], settings)
    output = standing_in(parent, name, head, lambda: forward(*args, **kwargs))
    if labels is None or head._superseded:
        return output
    if not head._called:
        raise unsupported(f"its forward never calls {name}")
    return _without_logits(output)


def use_fused_loss(
    model: Model,
    *,
    batch_invariant: bool = False,
    recompute: bool | None = None,
    in_eval: bool = True,
    max_scratch: int = hw.DEFAULT_SCRATCH,
) -> Model:
    """Make a model's `labels=` loss `halfwide.cross_entropy`, in place. Such a call returns None for its logits.

    Calls without labels are unchanged. A `Trainer` that computes its own loss gets FP32 logits, and one that collects
    predictions gets the model's own. Call it again after loading a checkpoint, or to change these settings.

    Args:
        model: A transformers causal language model, or a PEFT model around one.
        batch_invariant: Give a token's loss the same bits in any batch. It covers the head, not the layers below it.
        recompute, max_scratch: As for `halfwide.logprobs`. By default the call takes its fastest schedule that fits.
        in_eval: Whether to fuse in eval mode too. Turn it off where your own evaluation loop reads the logits.

    Returns:
        `model`, now an instance of a subclass with the same name.

    Raises:
        TypeError: It is no transformers model, its forward takes no labels, or its head is not served, as under DoRA
            or quantisation.
        ValueError: It has no language-model head.
        HostChangedError: transformers, PEFT or accelerate lacks something that this relies on.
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
    settings = _Settings(name, position, batch_invariant, recompute, in_eval, max_scratch)
    make_wrappable(parent)
    wrap_forward(inner, _fused_forward, parent, settings)
    return model
