"""The routes of `logprobs`, in both directions. Our kernels are the fastest wherever they can run."""

from halfwide.dispatch.routes import Route, ranked_op
from halfwide.head import passes, records, reference
from halfwide.head.launch.route import TRITON
from halfwide.head.problem import Problem

TORCH: Route[Problem] = Route("torch", build=lambda problem, _: passes.bind(problem, reference))
_WHY = "our kernels reduce each tile of logits while it is in registers"
LOGPROBS = ranked_op("logprobs", (TRITON, TORCH), _WHY, records.tuning_key)
