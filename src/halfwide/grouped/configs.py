"""Which kernel and tile the `triton` route uses for a grouped problem."""

from dataclasses import replace

from halfwide.gemm.configs import PRECISE_CHUNK, has_registers
from halfwide.gemm.tiles import Config, tiles_for
from halfwide.grouped.problem import Problem


def tokens_per_expert(problem: Problem) -> int:
    """On average, and up to twice too many: the plan knows neither the sizes nor the exact count of tokens."""
    return problem.x.rows // problem.experts.count


def _portable(problem: Problem) -> Config:
    """The tiles of `mm`. A weight gradient's rows are features, so its tile goes by the weight's shape."""
    chunk = PRECISE_CHUNK if problem.precise else 0
    ladder = [(most, tile) for most, tile in tiles_for(problem.hardware) if has_registers(tile, chunk)]
    rows = max(min(problem.x.columns, problem.y.columns), 64) if problem.wgrad else tokens_per_expert(problem)
    tile = next((tile for most, tile in ladder if rows <= most), ladder[-1][1])
    return replace(tile, chunk=chunk)


def configure(problem: Problem) -> Config:
    return _portable(problem)
