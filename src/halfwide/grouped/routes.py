"""The routes of `grouped_mm` and `grouped_wgrad`. Our kernels are the fastest wherever they can run."""

from collections.abc import Callable

from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.grouped import blas, configs, reference
from halfwide.grouped.launch import route
from halfwide.grouped.problem import Launch, Problem


def _prefer(problem: Problem) -> Preference:
    if problem.hardware.is_gpu:
        return Preference(("triton", "blas", "torch"), "our kernel takes all experts in one launch, whatever the sizes")
    return Preference(("torch", "blas", "triton"), f"torch is the route for the {problem.hardware.name}")


def _op(name: str, plain: Callable[[Problem, None], Launch]) -> Op[Problem]:
    routes: dict[str, Route[Problem]] = {
        "triton": Route("triton", route.refuse, configs.configure, route.build, route.probe),
        "blas": Route("blas", blas.refuse, blas.configure, blas.build, blas.probe),
        "torch": Route("torch", lambda problem: None, lambda problem: None, plain),
    }
    return Op(name, routes, _prefer, str, keeps_route=lambda problem: True)


GROUPED_MM = _op("grouped_mm", reference.build_mm)
GROUPED_WGRAD = _op("grouped_wgrad", reference.build_wgrad)
