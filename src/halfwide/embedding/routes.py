"""The routes of the embedding ops. Our kernels are the fastest wherever they can run."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfwide.dispatch import toolchain
from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.embedding import configs, reference
from halfwide.embedding.host import reference as host_reference
from halfwide.embedding.launch import cache, forward, update
from halfwide.embedding.layout import KERNEL_TYPES, Layout
from halfwide.embedding.optimizers import Rule
from halfwide.embedding.problem import Gradient, Lookups, Problem, State


def _refuse_kernels(problem: Problem) -> str | None:
    if problem.dtype not in KERNEL_TYPES:
        return f"the kernels take FP32, FP16 and BF16 tables, not {problem.dtype}; use one of those for their speed"
    return toolchain.refuse_triton(problem.hardware, problem.device)


def _probe_kernels(problem: Problem) -> str | None:
    return toolchain.probe_triton(problem.hardware, problem.device.type)


def _prefer(problem: Problem) -> Preference:
    if problem.hardware.is_gpu:
        return Preference(("triton", "torch"), "our kernels move each row once, and keep no copy of it")
    return Preference(("torch", "triton"), f"torch is the route for the {problem.hardware.name}")


def _op(
    name: str,
    configure: Callable[[Problem], Any],
    build: Callable[[Problem, Any], Callable[..., Any]],
    plain: Callable[[Problem], Callable[..., Any]],
) -> Op[Problem]:
    routes = {
        "triton": Route("triton", _refuse_kernels, configure, build, _probe_kernels),
        "torch": Route("torch", lambda problem: None, lambda problem: None, lambda problem, config: plain(problem)),
    }
    return Op(name, routes, _prefer, str, keeps_route=lambda problem: True)


def _prepare_reference(
    layout: Layout, state: State, directory: Tensor, lookups: Lookups, rule: Rule, scratch: object
) -> Callable[[Tensor], None]:
    """An update is made ready first, and gets its gradient later."""
    return lambda values: reference.update(layout, state, directory, Gradient(values, lookups.as_tensors()), rule)


FORWARD = _op(
    "embedding_forward",
    configs.for_forward,
    forward.build_forward,
    lambda problem: functools.partial(reference.forward, problem.layout, problem.training),
)
UPDATE = _op(
    "embedding_update",
    configs.for_update,
    update.build_update,
    lambda problem: functools.partial(_prepare_reference, problem.layout),
)
SAMPLE_GRAD = _op(
    "embedding_sample_grad",
    configs.for_sample_grad,
    forward.build_sample_grad,
    lambda problem: functools.partial(reference.sample_grad, problem.layout),
)
PREFETCH = _op(
    "embedding_prefetch",
    configs.for_cache,
    cache.build_prefetch,
    lambda problem: functools.partial(host_reference.prefetch, problem),
)
FLUSH = _op(
    "embedding_flush",
    configs.for_cache,
    cache.build_flush,
    lambda problem: functools.partial(host_reference.flush, problem),
)
