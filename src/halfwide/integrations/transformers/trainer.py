"""What a `Trainer` wants of the model that it is calling.

The call itself does not tell. `Trainer` passes labels whether or not it will read the logits, and withholds them when
it computes a loss of its own. So its methods are wrapped to note that, for their thread. They do nothing else anew.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from halfwide.integrations.hosts import TRANSFORMERS

LOSS = "loss"
PREDICTIONS = "predictions"

# A subclass may replace any one of these without calling it.
_TRAINING = ("training_step", "compute_loss")
_EVALUATING = ("evaluation_loop", "prediction_step")


class _Step(threading.local):
    def __init__(self) -> None:
        self.wants: str | None = None  # None outside a Trainer


step = _Step()


def _in_training(*args: Any, **kwargs: Any) -> str:
    return step.wants or LOSS  # prediction_step calls compute_loss too


def _in_evaluation(signature: inspect.Signature, trainer: Any, /, *args: Any, **kwargs: Any) -> str:
    loss_only = signature.bind(trainer, *args, **kwargs).arguments.get("prediction_loss_only")
    if loss_only is None:
        loss_only = trainer.args.prediction_loss_only
    return LOSS if loss_only else PREDICTIONS


def _noting(method: Callable[..., Any], wants: Callable[..., str]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(*args: Any, **kwargs: Any) -> Any:
        before = step.wants
        try:
            step.wants = wants(*args, **kwargs)
            return method(*args, **kwargs)
        finally:
            step.wants = before

    return noted


@functools.cache
def watch_trainers() -> None:
    """From now on, every `Trainer` sets `step.wants`."""
    trainer = TRANSFORMERS.find("trainer", "Trainer")
    noted = {name: _noting(TRANSFORMERS.read(trainer, name), _in_training) for name in _TRAINING}
    for name in _EVALUATING:
        method = TRANSFORMERS.read(trainer, name)
        TRANSFORMERS.check_takes(method, "prediction_loss_only")
        noted[name] = _noting(method, functools.partial(_in_evaluation, inspect.signature(method)))
    for name, method in noted.items():
        setattr(trainer, name, method)
