"""The head's algorithms, each over the `steps.Steps` of a route.

`forward` and `backward` are the passes of the statistics and the losses, with `kept` and `early` for two of their
schedules. `listed` and `draws` work on stored logits. Every backward pass ends in `sweeps`.
"""

import functools
from collections.abc import Callable
from typing import Any

from halfwide.head.passes import backward, draws, early, forward, listed
from halfwide.head.problem import SAMPLE, STATISTICS, Operands, Problem, Request
from halfwide.head.steps import Steps


def _statistics(problem: Problem, steps: Steps, operands: Operands, request: Request, *arguments: Any) -> Any:
    """Schedules share a plan, and with it their tile, so that the forward bits can't follow the schedule."""
    run: Callable[..., Any]
    if request.early:
        run = early.backward if problem.backward else early.forward
    else:
        run = backward.run if problem.backward else forward.run
    return run(problem, steps, operands, request, *arguments)


def bind(problem: Problem, steps: Steps) -> Callable[..., Any]:
    """A plan's launcher: the problem's pass, on a route's steps."""
    run: Callable[..., Any] = _statistics
    if problem.task == SAMPLE:
        run = draws.run
    elif problem.task != STATISTICS:
        run = listed.backward if problem.backward else listed.forward
    return functools.partial(run, problem, steps)
