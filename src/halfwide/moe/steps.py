"""The six GEMMs of an expert layer, each described as the grouped GEMM that it is, so that it can share their tiles.

forward   up          pre = x @ gate_up.T, and the activation
          down        y = act @ down.T
backward  dact        the activation's gradient, grad @ down, and from it that of pre
          down_wgrad  grad.T @ act
          up_wgrad    dpre.T @ x
          dx          dpre @ gate_up
"""

from dataclasses import replace

from halfwide.grouped import problem as grouped
from halfwide.grouped.problem import Experts
from halfwide.moe.problem import Problem, Target
from halfwide.tiling.operands import Matrix

WGRADS = ("down_wgrad", "up_wgrad")
READ_TOKENS = ("up", "dact", *WGRADS)  # the steps with an operand that has a row for each token, and must be gathered


def _transposed(experts: Experts) -> Experts:
    return replace(experts, layouts=tuple(layout.transposed for layout in experts.layouts))


def gemms_of(problem: Problem) -> dict[str, grouped.Problem]:
    """Those that this pass runs."""

    def dense(columns: int, aligned: bool = True) -> Matrix:
        return Matrix(problem.rows, columns, columns, 1, problem.x.dtype, aligned)

    def gemm(x: Matrix, y: Matrix, experts: Experts, target: Target | None = None) -> grouped.Problem:
        return grouped.Problem(
            x=x,
            y=y,
            experts=experts,
            wgrad=target is not None,
            allocates_y=False,
            transposed=False,
            sizes_on_device=True,
            sizes_stride=1,
            bias=None,
            accumulate=target is not None and target.accumulate,
            precise=False,
            hardware=problem.hardware,
            device=problem.device,
        )

    wanted = problem.wanted
    x = dense(problem.x.columns, problem.x.aligned)
    pre = dense(problem.gate_up.matrix.rows)
    act = dense(problem.down.matrix.columns)
    y = dense(problem.down.matrix.rows, wanted is None or wanted.grad_aligned)
    if wanted is None:
        return {"up": gemm(x, pre, problem.gate_up), "down": gemm(act, y, problem.down)}
    gemms = {}
    if wanted.x or wanted.weights or wanted.gate_up or wanted.down or wanted.gate_up_bias:
        gemms["dact"] = gemm(y, act, _transposed(problem.down))
    if wanted.down:
        gemms["down_wgrad"] = gemm(act, y, wanted.down.experts, wanted.down)
    if wanted.gate_up:
        gemms["up_wgrad"] = gemm(x, pre, wanted.gate_up.experts, wanted.gate_up)
    if wanted.x:
        gemms["dx"] = gemm(pre, dense(x.columns), _transposed(problem.gate_up))
    return gemms
