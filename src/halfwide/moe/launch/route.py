"""The `triton` route of an expert layer: what it refuses, and its table of backends."""

from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.routes import Backend, Route
from halfwide.grouped.configs import most_tiles, oriented
from halfwide.grouped.launch.route import MAX_DIMENSION
from halfwide.moe import alternatives, configs
from halfwide.moe.launch import forward, rows
from halfwide.moe.launch.backward import BackwardPass
from halfwide.moe.problem import Backward, Forward, Problem
from halfwide.moe.steps import gemms_of
from halfwide.tiling.configs import SAFE_TILE
from halfwide.tiling.launch import refuse_grid, refuse_size
from halfwide.tiling.sm90 import refuse_sm90


def _refuse(problem: Problem) -> str | None:
    gemms = gemms_of(problem)
    if problem.gate_up.mixed or problem.down.mixed or any(gemm.experts.mixed for gemm in gemms.values()):
        return "the matrices in a list of experts must all have the same strides"
    widths = problem.x.columns, problem.gate_up.matrix.rows, problem.down.matrix.rows
    if reason := refuse_size(MAX_DIMENSION, problem.rows, *widths):
        return reason
    blocks, _ = rows.token_blocks(max(widths))
    grids = [(problem.x.rows * blocks, SAFE_TILE)]  # which has as many threads as a token's program, or more
    for step in configs.configure_portable(problem).steps:
        grids.append((most_tiles(oriented(gemms[step.name]), step.tile, problem.rows), step.tile))
    return next(filter(None, (refuse_grid(problem.hardware, *grid) for grid in grids)), None)


def _build(problem: Problem, config: configs.LayerConfig) -> Forward | Backward:
    return forward.bind(problem, config) if problem.wanted is None else BackwardPass(problem, problem.wanted, config)


TRITON: Route[Problem] = triton_route(
    Backend(
        name="sm90",
        refuse=lambda p: refuse_sm90(p.hardware),
        configure=configs.configure_sm90,
        alternatives=alternatives.for_sm90,
        build=_build,
    ),
    Backend(
        name="portable", configure=configs.configure_portable, alternatives=alternatives.for_portable, build=_build
    ),
    refuse=_refuse,
)
