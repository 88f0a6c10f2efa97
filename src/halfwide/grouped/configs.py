"""Which kernel and tile the `triton` route uses for a grouped problem."""

from dataclasses import dataclass, replace

import torch

from halfwide.dispatch.launcher import ceil_div
from halfwide.grouped.problem import Problem
from halfwide.tiling.configs import PRECISE_CHUNK, Config, has_registers, portable, tiles_for
from halfwide.tiling.sm90 import refuse_sm90

LONG_EXPERT = 8192  # rows, from which a weight gradient's second and third launch may pay
_SHORTEST_PIECE = 2048


@dataclass(frozen=True, kw_only=True)
class InPieces(Config):
    """See `kernels.pieces`."""

    pieces: int

    def __str__(self) -> str:
        return f"{super().__str__()}, in {self.pieces} pieces"


def tokens_per_expert(problem: Problem) -> int:
    """On average, and up to twice too many: the plan knows neither the sizes nor the exact count of tokens."""
    return problem.x.rows // problem.experts.count


def _portable(problem: Problem) -> Config:
    """The tiles of `mm`. A weight gradient's rows are features, so its tile goes by the weight's shape."""
    if problem.wgrad and problem.hardware.family == "hopper" and not problem.precise:
        return portable(128, 128, 32, 4, 4)  # two programs fit on a multiprocessor, and hide each other's stores
    chunk = PRECISE_CHUNK if problem.precise else 0
    ladder = [(most, tile) for most, tile in tiles_for(problem.hardware) if has_registers(tile, chunk)]
    rows = max(min(problem.x.columns, problem.y.columns), 64) if problem.wgrad else tokens_per_expert(problem)
    tile = next((tile for most, tile in ladder if rows <= most), ladder[-1][1])
    return replace(tile, k_chunk=chunk)


def oriented(problem: Problem) -> Problem:
    """The gradient of a transposed matrix is `x.T @ y`. With the roles swapped, its rows are dense for the stores."""
    if not problem.wgrad or problem.experts.matrix.column_stride == 1:
        return problem
    experts = replace(problem.experts, layouts=tuple(layout.transposed for layout in problem.experts.layouts))
    return replace(problem, x=problem.y, y=problem.x, experts=experts, transposed=True)


def _suits_hopper(problem: Problem) -> bool:
    matrix = problem.experts.matrix
    if refuse_sm90(problem.hardware) or problem.experts.mixed:
        return False
    dense = matrix if matrix.column_stride == 1 else matrix.transposed
    return all(operand.suits_tma for operand in (problem.x, problem.y, dense))


def _hopper(problem: Problem) -> Config:
    if not problem.wgrad:
        # With few rows the time is that of reading the weights, and runs of 256 bytes stream best.
        few_rows = tokens_per_expert(problem) <= 128
        return Config("sm90", 64, 128, 128, 4, 4) if few_rows else Config("sm90", 128, 256, 64, 8, 4)
    wide_tiles = problem.experts.count * ceil_div(problem.y.columns, 128) * ceil_div(problem.x.columns, 256)
    adds_in_l2 = problem.accumulate and problem.written.dtype == torch.float32
    waits_for_memory = adds_in_l2 and tokens_per_expert(problem) <= 128  # small tiles spread their stores more evenly
    if problem.precise or waits_for_memory or wide_tiles < problem.hardware.compute_units:
        return Config("sm90", 128, 128, 64, 8, 5, k_chunk=PRECISE_CHUNK if problem.precise else 0)
    return Config("sm90", 128, 256, 32, 8, 6 if adds_in_l2 else 8)  # six stages leave room to stage half a tile


def _in_pieces(problem: Problem, config: Config) -> InPieces | None:
    """If whole experts would fill less than half of a wave. One wave of pieces is best, unless they are too coarse."""
    tile = Config("sm90", 128, 256, 64, 8, 4) if config.backend == "sm90" and not problem.precise else config
    tiles = ceil_div(problem.y.columns, tile.block_m) * ceil_div(problem.x.columns, tile.block_n)
    experts, units = problem.experts.count, problem.hardware.compute_units
    if not 0 < 2 * tiles * experts <= units or tokens_per_expert(problem) < LONG_EXPERT:
        return None
    room = units // tiles if units // tiles >= 4 * experts else 2 * units // tiles
    return InPieces(**vars(tile), pieces=min(room, experts + problem.x.rows // _SHORTEST_PIECE))


def configure(problem: Problem) -> Config:
    problem = oriented(problem)
    config = _hopper(problem) if _suits_hopper(problem) else _portable(problem)
    return (problem.wgrad and _in_pieces(problem, config)) or config
