"""Which tile each backend of the grouped GEMMs uses for a problem, and when a weight gradient takes split-K."""

from dataclasses import dataclass, replace

import torch

from halfwide.dispatch.launcher import ceil_div
from halfwide.grouped.problem import Problem
from halfwide.tiling.configs import PRECISE_CHUNK, Config, fastest_tile, large_tiles_for, portable, tile_for_rows
from halfwide.tiling.operands import DECODE_ROWS
from halfwide.tiling.sm90 import refuse_sm90, sm90

LONG_EXPERT = 8192  # rows, from which split-K's two extra launches may pay
ROWS_FOR_LARGE_TILES = 512  # of the average expert. Each ends in a part-empty tile, which is more than a shorter gains.
_SHORTEST_SPLIT = 2048  # rows

WIDE_SM90_TILE = sm90(128, 256, 64, 8, 4)
SHORT_SM90_TILE = sm90(64, 128, 128, 4, 4)

# For adding to a gradient, by family. Two such programs fit on a multiprocessor, and hide each other's stores.
_PORTABLE_ADDING_TILES = {"hopper": portable(128, 128, 32, 4, 4)}


@dataclass(frozen=True, kw_only=True)
class SplitKConfig(Config):
    """For a weight gradient by `kernels.split_k`. `splits` counts those of all experts together."""

    splits: int

    def __str__(self) -> str:
        return f"{super().__str__()}, split-K into {self.splits}"


def _tokens_per_expert(problem: Problem) -> int:
    """On average, and up to twice too many: the plan knows neither the sizes nor the exact count of tokens."""
    return problem.x.rows // problem.experts.count


def most_tiles(problem: Problem, config: Config, tokens: int) -> int:
    """Whatever the sizes are. In `grouped_mm` each expert may end in a part-empty tile, but no tile is empty."""
    experts = problem.experts.count
    if problem.wgrad:
        return experts * ceil_div(problem.y.columns, config.block_m) * ceil_div(problem.x.columns, config.block_n)
    return min(ceil_div(tokens, config.block_m) + experts, tokens) * ceil_div(problem.y.columns, config.block_n)


def oriented(problem: Problem) -> Problem:
    """The problem as the kernels get it. A gradient whose columns are dense is made as its transpose, `x.T @ y`."""
    if not problem.wgrad or problem.experts.matrix.column_stride == 1:
        return problem
    experts = replace(problem.experts, layouts=tuple(layout.transposed for layout in problem.experts.layouts))
    return replace(problem, x=problem.y, y=problem.x, experts=experts, transposed=True)


def _split_k(problem: Problem, tile: Config) -> SplitKConfig | None:
    """If whole experts would fill at most half of a wave. One wave of splits is best, unless they are too coarse."""
    experts = problem.experts.count
    tiles = most_tiles(problem, tile, problem.x.rows) // experts  # of one expert
    wave = problem.hardware.compute_units
    if not (problem.wgrad and 0 < 2 * tiles * experts <= wave and _tokens_per_expert(problem) >= LONG_EXPERT):
        return None
    splits = wave // tiles if wave // tiles >= 4 * experts else 2 * wave // tiles
    return SplitKConfig(**vars(tile), splits=min(splits, experts + problem.x.rows // _SHORTEST_SPLIT))


def _enlarged(problem: Problem, tile: Config) -> Config:
    """A large tile in place of `tile`, if the experts together have enough of those to fill the card."""
    hardware, experts = problem.hardware, problem.experts
    if problem.wgrad:
        large = large_tiles_for(hardware, problem.y.transposed, problem.x)
        return fastest_tile(hardware, [tile, *large], problem.y.columns, problem.x.columns, experts.count)
    rows = _tokens_per_expert(problem)
    if experts.mixed:
        return tile
    large = large_tiles_for(hardware, problem.x, experts.matrix.transposed)
    large = [other for other in large if other.block_m <= tile.block_m or rows >= ROWS_FOR_LARGE_TILES]
    return fastest_tile(hardware, [tile, *large], rows, problem.y.columns, experts.count)


def configure_portable(problem: Problem) -> Config:
    """The tiles of `mm`. A weight gradient's rows are features, so its tile goes by the weight's shape."""
    problem = oriented(problem)
    rows = max(min(problem.x.columns, problem.y.columns), 64) if problem.wgrad else _tokens_per_expert(problem)
    tile = tile_for_rows(problem.hardware, rows, PRECISE_CHUNK if problem.precise else 0)
    if problem.accumulate and not problem.precise and problem.hardware.family in _PORTABLE_ADDING_TILES:
        tile = _PORTABLE_ADDING_TILES[problem.hardware.family]
    elif not problem.precise and rows > DECODE_ROWS:
        tile = _enlarged(problem, tile)
    return _split_k(problem, tile) or tile


def refuse_sm90_kernels(problem: Problem) -> str | None:
    if reason := refuse_sm90(problem.hardware):
        return reason
    if problem.experts.mixed:
        return "one TMA descriptor serves all experts, so their matrices must have the same strides"
    matrix = problem.experts.matrix
    if not (problem.x.suits_tma and problem.y.suits_tma and (matrix.suits_tma or matrix.transposed.suits_tma)):
        return "TMA needs operands that are not empty, and whose rows are dense and start and end on 16-byte boundaries"
    return None


def configure_sm90(problem: Problem) -> Config:
    problem = oriented(problem)
    has_few_rows = _tokens_per_expert(problem) <= 128
    wide = WIDE_SM90_TILE
    narrow = sm90(128, 128, 64, 8, 5)
    if not problem.wgrad:
        # With few rows the time is that of reading the weights, and runs of 256 bytes stream best.
        return SHORT_SM90_TILE if has_few_rows else wide
    if problem.precise:
        promoted = replace(narrow, k_chunk=PRECISE_CHUNK)
        return _split_k(problem, promoted) or promoted
    if split := _split_k(problem, wide):
        return split
    adds_in_l2 = problem.accumulate and problem.written.dtype == torch.float32
    waits_for_memory = adds_in_l2 and has_few_rows  # small tiles spread their stores more evenly
    if waits_for_memory or most_tiles(problem, wide, problem.x.rows) < problem.hardware.compute_units:
        return narrow
    return sm90(128, 256, 32, 8, 6 if adds_in_l2 else 8)  # six stages leave the epilogue room for half a tile
