"""The routes of the jagged ops. The kernels take the forms of a usual training step, and `torch` takes any.

The `torch` route is the caller's own code, which `torch.compile` and autograd must see. So its launcher only returns
None.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.routes import Backend, Op, Preference, Route, ranked_op
from halfwide.jagged import launch
from halfwide.jagged.configs import Config
from halfwide.jagged.problem import Problem


class Takes(NamedTuple):
    """What the kernels take for one operand."""

    dtypes: tuple[torch.dtype, ...]
    dims: tuple[int, ...] = (1,)


class JaggedOp(NamedTuple):
    op: Op[Problem]
    operands: tuple[str, ...]


_INTEGERS = Takes((torch.int32, torch.int64))
_NUMBERS = Takes((*_INTEGERS.dtypes, torch.float16, torch.bfloat16, torch.float32, torch.float64))


def _op(name: str, build: Callable[[Problem, Config], Any], takes: Mapping[str, Takes]) -> JaggedOp:
    def refuse(problem: Problem) -> str | None:
        for operand, own in problem.operands:
            if own.dtype not in takes[operand].dtypes or own.dims not in takes[operand].dims:
                return f"the kernels take no {own.dims}-D {operand} of {own.dtype}"
            if own.device != problem.device:
                return f"the kernels need {operand} on {problem.device}, not on {own.device}"
            if own.needs_gradient:
                return f"the kernels give no gradient for {operand}"
        return problem.obstacle

    kernels = triton_route(Backend("portable", configure=lambda problem: Config(), build=build), refuse=refuse)
    in_torch: Route[Problem] = Route("torch", build=lambda problem, config: lambda *arguments: None)
    ranked = ranked_op(name, (kernels, in_torch), "our kernels take the fewest launches", tuning_key=str)

    def prefer(problem: Problem) -> Preference:
        """A form that has no kernel is no fallback, and gets no warning."""
        if problem.hardware.is_gpu and (reason := refuse(problem)):
            return Preference(("torch", "triton"), reason)
        return ranked.prefer(problem)

    return JaggedOp(replace(ranked, prefer=prefer), tuple(takes))


OFFSETS = _op("jagged_offsets", launch.build_offsets, {"lengths": _INTEGERS})
PERMUTE = _op(
    "jagged_permute",
    launch.build_permute,
    {"permute": _INTEGERS, "lengths": _INTEGERS._replace(dims=(1, 2)), "values": _NUMBERS, "weights": _NUMBERS},
)
BUCKETIZE = _op(
    "jagged_bucketize",
    launch.build_bucketize,
    {"lengths": _INTEGERS._replace(dims=(1, 2)), "indices": _INTEGERS, "block_sizes": _INTEGERS, "weights": _NUMBERS},
)
INVERT = _op("jagged_invert", launch.build_invert, {"permute": _INTEGERS})
COLUMNS = _op("jagged_columns", launch.build_columns, {"matrix": _NUMBERS._replace(dims=(2,)), "columns": _INTEGERS})
