"""The routes of `logprobs`, in both directions. Our kernels are the fastest wherever they can run."""

from halfwide.dispatch.routes import Op, Preference, Route
from halfwide.head import reference, schedule
from halfwide.head.launch.route import TRITON
from halfwide.head.problem import Problem


def _prefer(problem: Problem) -> Preference:
    if problem.hardware.is_gpu:
        return Preference(("triton", "torch"), "our kernels reduce each tile of logits while it is in registers")
    return Preference(("torch", "triton"), f"torch is the route for the {problem.hardware.name}")


TORCH: Route[Problem] = Route(
    "torch", refuse=lambda _: None, configure=lambda _: None, build=lambda problem, _: schedule.bind(problem, reference)
)
LOGPROBS = Op("logprobs", {"triton": TRITON, "torch": TORCH}, _prefer, tuning_key=str, keeps_route=lambda _: True)
