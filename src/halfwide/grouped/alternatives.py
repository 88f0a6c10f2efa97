"""The configs that `halfwide tune` tries for the grouped GEMMs, and that a tuning table may name.

Each is the rule's config with another tile, and so keeps its accumulator promotion and its split-K.

A `batch_invariant` call has none. It shares its key with plain calls, whose tiles `tune` never compares bit for bit.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from halfwide.grouped import configs
from halfwide.grouped.problem import Problem
from halfwide.tiling.configs import Config, has_registers, tiles_to_try
from halfwide.tiling.launch import refuse_grid
from halfwide.tiling.operands import DECODE_ROWS
from halfwide.tiling.sm90 import sm90

# (block_m, block_n, block_k)
_SM90_MATMUL_SHAPES = (64, 64, 128), (64, 128, 128), (64, 256, 64), (128, 128, 64), (128, 256, 64)
_SM90_WGRAD_SHAPES = (128, 128, 64), (128, 256, 32), (128, 256, 64)
_MOST_STAGES = 8
_BARRIER_BYTES = 1024  # of shared memory, with the work-tile queue


def _heights(problem: Problem) -> range:
    """Leave out tiles that are mostly padding, or that would read an operand many times over."""
    rows = configs.oriented(problem).y.columns if problem.wgrad else problem.x.rows // problem.experts.count
    shortest = DECODE_ROWS if problem.wgrad else min(rows // 2, 2 * DECODE_ROWS)
    return range(shortest, max(DECODE_ROWS, 2 * rows) + 1)


def _with_tiles(problem: Problem, default: Config, tiles: Iterable[Config]) -> list[Config]:
    if problem.batch_invariant:
        return []

    def is_usable(tile: Config) -> bool:
        programs = configs.most_tiles(configs.oriented(problem), tile, problem.x.rows)
        fits = has_registers(tile, default.k_chunk) and not refuse_grid(problem.hardware, programs, tile)
        return fits and tile.block_m in _heights(problem)

    others = [replace(tile, k_chunk=default.k_chunk) for tile in tiles if is_usable(tile)]
    if isinstance(default, configs.SplitKConfig):
        others = [configs.SplitKConfig(**vars(tile), splits=default.splits) for tile in others]
    return list(dict.fromkeys([default, *others]))


def for_portable(problem: Problem) -> list[Config]:
    return _with_tiles(problem, configs.configure_portable(problem), tiles_to_try(problem.hardware))


def _sm90_tile(problem: Problem, block_m: int, block_n: int, block_k: int) -> Config:
    """With all the stages that fit beside the epilogue's two buffers. Each warp has 16 rows."""
    adds_in_l2 = problem.accumulate and problem.written.dtype == torch.float32
    epilogue_bytes = 2 * block_m * (256 if adds_in_l2 else 128)
    stage_bytes = (block_m + block_n) * block_k * 2
    stages = (problem.hardware.shared_memory - _BARRIER_BYTES - epilogue_bytes) // stage_bytes
    return sm90(block_m, block_n, block_k, block_m // 16, min(stages, _MOST_STAGES))


def for_sm90(problem: Problem) -> list[Config]:
    tiles = [_sm90_tile(problem, *shape) for shape in (_SM90_WGRAD_SHAPES if problem.wgrad else _SM90_MATMUL_SHAPES)]
    return _with_tiles(problem, configs.configure_sm90(problem), [tile for tile in tiles if tile.num_stages > 1])
