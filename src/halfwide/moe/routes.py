"""The routes of `moe` and `grouped_mlp`, and the rule for their order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from halfwide.dispatch.buffers import upload
from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.moe import composed, records
from halfwide.moe.launch.route import TRITON
from halfwide.moe.problem import Operands, Problem


def _why_not_fused(problem: Problem) -> str | None:
    if problem.activation is None:
        return "the kernels fuse only their own activations; pass a name or an Activation in place of a function"
    if problem.partly_frozen:
        return "the kernels write every expert's main_grad, and some of these experts are frozen"
    return None


def _refuse_other_route(name: str, problem: Problem) -> str | None:
    if problem.forward_route in (None, name):
        return None
    return f"the forward pass ran on {problem.forward_route}, and only that route can read what it kept"


def _build_uploading(problem: Problem, config: Any) -> Callable[..., Any]:
    """The kernels read the sizes on the device. Only they get a list uploaded: `composed` may want it on the host."""
    launch = TRITON.build(problem, config)
    if problem.top_k is not None:
        return launch

    def on_device(operands: Operands) -> Operands:
        sizes = operands.choices
        return operands if isinstance(sizes, Tensor) else operands._replace(choices=upload(sizes, problem.device))

    if problem.wanted is None:
        return lambda operands: launch(on_device(operands))
    return lambda grad, operands, *others: launch(grad, on_device(operands), *others)


def _prefer(problem: Problem) -> Preference:
    fused_first = ("triton", "composed")
    if route := problem.forward_route:
        return Preference(fused_first if route == "triton" else fused_first[::-1], "the forward pass took this route")
    if why := _why_not_fused(problem):
        return Preference(fused_first[::-1], why)
    if not problem.hardware.is_gpu:
        return Preference(fused_first[::-1], f"composed is the route for the {problem.hardware.name}")
    return Preference(fused_first, "our kernels fuse the gather, the activation and the weighting into the GEMMs")


_FUSED = replace(
    TRITON,
    refuse=lambda problem: _why_not_fused(problem) or _refuse_other_route("triton", problem) or TRITON.refuse(problem),
    build=_build_uploading,
)
_COMPOSED = Route("composed", build=composed.build, refuse=lambda problem: _refuse_other_route("composed", problem))

MOE = Op(
    "moe", {"triton": _FUSED, "composed": _COMPOSED}, _prefer, records.tuning_key, keeps_route=lambda problem: True
)
