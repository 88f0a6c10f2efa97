"""One kind of head for all the models that a trainer compares.

GKD and its like call the student and the teacher for their logits. Were only one head FP32, the other's rounding would
be a difference to learn. No function of TRL's sees every teacher, so this watches what a trainer stores.
"""

from collections.abc import Callable
from typing import Any

import torch

from halfwide.integrations.hosts import TRANSFORMERS
from halfwide.integrations.transformers.head import is_fp32, promises_of, use_fp32_head

_COMPARED = ("model", "teacher_model", "ref_model")


def _language_models(trainer: Any) -> list[Any]:
    """Those with a head, inside any wrappers of PEFT's, DeepSpeed's or torch's."""
    stored = [value for name in _COMPARED if isinstance(value := vars(trainer).get(name), torch.nn.Module)]
    if len(stored) < 2:
        return []
    kind = TRANSFORMERS.find("modeling_utils", "PreTrainedModel")
    models: list[Any] = [next((m for m in value.modules() if isinstance(m, kind)), None) for value in stored]
    return [model for model in models if model is not None and model.get_output_embeddings() is not None]


def _match_heads(trainer: Any) -> None:
    models = _language_models(trainer)
    heads = [model.get_output_embeddings() for model in models]
    wide = next(filter(is_fp32, heads), None)
    for model, head in zip(models, heads, strict=True):
        if wide is not None and not is_fp32(head):
            # An adapter's logits can't be batch-invariant, and only a bare head is sure to have none.
            promises = promises_of(wide) if isinstance(head, torch.nn.Linear) else set()
            use_fp32_head(model, **dict.fromkeys(promises, True))


def matching_heads(set_attribute: Callable[..., None]) -> Callable[..., None]:
    """A trainer's `__setattr__`. It looks after every assignment, since the student's head may change last."""

    def __setattr__(trainer: Any, name: str, value: Any) -> None:
        set_attribute(trainer, name, value)
        _match_heads(trainer)

    return __setattr__
