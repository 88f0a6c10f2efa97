"""What a `Trainer` wants of the model that it is calling.

The call itself does not tell. `Trainer` passes labels whether or not it will read the logits, and withholds them when
it computes a loss of its own. So its methods are wrapped to note that, for their thread. Nothing else changes.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from halfwide.integrations.dependencies import TRANSFORMERS

LOSS = "loss"
PREDICTIONS = "predictions"

# A subclass may replace any one of these without calling it.
_TRAINING = ("training_step", "compute_loss")
_EVALUATING = ("evaluation_loop", "prediction_step")


class _Step(threading.local):
    def __init__(self) -> None:
        self.wants: str | None = None  # None outside a Trainer


step = _Step()


def _noting(method: Callable[..., Any], evaluates: bool) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def noted(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = step.wants
        loss_only = before != PREDICTIONS  # prediction_step calls compute_loss too
        if evaluates:
            asked = signature.bind(trainer, *args, **kwargs).arguments.get("prediction_loss_only")
            loss_only = trainer.args.prediction_loss_only if asked is None else asked
        try:
            step.wants = LOSS if loss_only else PREDICTIONS
            return method(trainer, *args, **kwargs)
        finally:
            step.wants = before

    return noted


@functools.cache
def watch_trainers() -> None:
    """From now on, every `Trainer` sets `step.wants`."""
    trainer = TRANSFORMERS.find("trainer", "Trainer")
    methods = {name: TRANSFORMERS.read(trainer, name) for name in (*_TRAINING, *_EVALUATING)}
    for name in _EVALUATING:
        TRANSFORMERS.check_takes(methods[name], "prediction_loss_only")
    for name, method in methods.items():
        setattr(trainer, name, _noting(method, evaluates=name in _EVALUATING))
