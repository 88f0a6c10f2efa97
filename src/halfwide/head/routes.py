"""The routes of `logprobs`, in both directions. Our kernels are the fastest wherever they can run."""

import functools
from collections.abc import Callable
from typing import Any

from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.head import blocking, configs, reference, sweeps
from halfwide.head.launch import route
from halfwide.head.problem import Problem, Steps


def _prefer(problem: Problem) -> Preference:
    if problem.hardware.is_gpu:
        return Preference(("triton", "torch"), "our kernels reduce each tile of logits while it is in registers")
    return Preference(("torch", "triton"), f"torch is the route for the {problem.hardware.name}")


def _swept(build: Callable[[Problem, Any], Steps]) -> Callable[[Problem, Any], Callable[..., Any]]:
    def build_pass(problem: Problem, config: Any) -> Callable[..., Any]:
        sweep: Callable[..., Any] = sweeps.backward if problem.backward else sweeps.forward
        return functools.partial(sweep, problem, build(problem, config), blocking.SCRATCH_BYTES)

    return build_pass


LOGPROBS: Op[Problem] = Op(
    "logprobs",
    {
        "triton": Route("triton", route.refuse, configs.configure, _swept(route.build), route.probe),
        "torch": Route("torch", lambda problem: None, lambda problem: None, _swept(reference.build)),
    },
    _prefer,
    str,
    keeps_route=lambda problem: True,
)
