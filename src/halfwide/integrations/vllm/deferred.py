"""Running a step of vLLM's without its logits.

While a step is deferred, `LogitsProcessor` returns its operands in place of the logits, and `Sampler` hands them to us.
All that lies around the two is vLLM's own code. The operands are no tensor, so a model or a runner that does anything
to the logits on their way fails, and is found out. No table of models is needed.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class HeadCall:
    """The operands of a `LogitsProcessor`."""

    processor: Any
    lm_head: Any
    hidden: Tensor
    bias: Tensor | None


class NeedsLogitsError(Exception):
    """The step can't be deferred. The message says why."""


@dataclass
class Step:
    sample: Callable[[HeadCall], Any]  # gives the sampler's output
    has_left_head: bool = False
    has_reached_sampler: bool = False


class _Thread(threading.local):
    step: Step | None = None


thread = _Thread()


def run(stock_step: Callable[[], Any], sample: Callable[[HeadCall], Any]) -> Any:
    """The result of `stock_step`, with `sample` for its head and sampler. Until those, it must change nothing."""
    step = thread.step = Step(sample)
    try:
        return stock_step()
    except Exception as error:
        if step.has_left_head and not step.has_reached_sampler:
            raise NeedsLogitsError(f"the model or its runner works on the logits ({error})") from error
        raise
    finally:
        thread.step = None
