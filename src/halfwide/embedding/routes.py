"""The routes of the embedding ops, and the `triton` route's backends. Our kernels are the fastest wherever they run.

Both backends run the same lookup, update and cache kernels. `nvidia` adds what needs PTX or NVIDIA's compiler: the
radix sort, PDL, caps on registers, and the cache's programs of 1024 threads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from halfwide.dispatch import toolchain
from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.routes import Backend, Op, Route, ranked_op
from halfwide.embedding import alternatives, records
from halfwide.embedding.configs.cache import for_cache
from halfwide.embedding.configs.common import NVIDIA, Config
from halfwide.embedding.configs.forward import for_forward, for_sample_grad
from halfwide.embedding.configs.update import for_update
from halfwide.embedding.host import reference as cache
from halfwide.embedding.launch.cache import build_flush, build_prefetch
from halfwide.embedding.launch.forward import build_forward, build_sample_grad
from halfwide.embedding.launch.update import build_update
from halfwide.embedding.layout import KERNEL_TYPES, Layout
from halfwide.embedding.optimizers import Rule
from halfwide.embedding.problem import Gradient, Lookups, Problem, State
from halfwide.embedding.reference import bags


def _refuse_type(problem: Problem) -> str | None:
    if problem.dtype not in KERNEL_TYPES:
        return f"the kernels take FP32, FP16 and BF16 tables, not {problem.dtype}; use one of those for their speed"
    return None


def _refuse_nvidia(problem: Problem) -> str | None:
    if problem.hardware.vendor != "nvidia":
        return "its inline PTX needs an NVIDIA GPU"
    return "Triton's interpreter runs no PTX" if toolchain.interpreting() else None


def _op(
    name: str,
    configure: Callable[..., Config],
    build: Callable[..., Any],
    in_torch: Callable[[Problem], Any],
    to_try: Callable[[Problem, str], Sequence[Config]] = lambda problem, backend: (),
) -> Op[Problem]:
    """Both backends have the same tiles, so only those of the first that can run are tuned."""
    nvidia = Backend(
        name=NVIDIA,
        refuse=_refuse_nvidia,
        configure=partial(configure, backend=NVIDIA),
        alternatives=lambda problem: to_try(problem, NVIDIA),
        build=build,
    )
    portable: Backend[Problem] = Backend(
        name="portable",
        configure=partial(configure, backend="portable"),
        alternatives=lambda problem: to_try(problem, "portable") if _refuse_nvidia(problem) else (),
        build=build,
    )
    torch: Route[Problem] = Route("torch", build=lambda problem, config: in_torch(problem))
    routes = triton_route(nvidia, portable, refuse=_refuse_type), torch
    return ranked_op(name, routes, "our kernels move each row once, and keep no copy of it", records.tuning_key)


def _prepare_in_torch(
    layout: Layout, state: State, metadata: Tensor, lookups: Lookups, rule: Rule, scratch: object
) -> Callable[[Tensor], None]:
    """An update is made ready first, and gets its gradient later."""
    return lambda values: bags.update(layout, state, metadata, Gradient(values, lookups.as_tensors()), rule)


FORWARD = _op(
    "embedding_forward",
    for_forward,
    build_forward,
    lambda p: partial(bags.forward, p.layout, p.training),
    alternatives.for_forward,
)
UPDATE = _op(
    "embedding_update",
    for_update,
    build_update,
    lambda p: partial(_prepare_in_torch, p.layout),
    alternatives.for_update,
)
SAMPLE_GRAD = _op(
    "embedding_sample_grad", for_sample_grad, build_sample_grad, lambda p: partial(bags.sample_grad, p.layout)
)
PREFETCH = _op("embedding_prefetch", for_cache, build_prefetch, lambda p: partial(cache.prefetch, p))
FLUSH = _op("embedding_flush", for_cache, build_flush, lambda p: partial(cache.flush, p))
