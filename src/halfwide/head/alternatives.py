"""The configs that `halfwide tune` tries for the head, and that a tuning table may name.

A `batch_invariant` call has none. A token's bits follow the tile, and must not follow the batch or a machine's table.
Other calls may have one tile forward and another backward: all of a GPU's tiles give a logit the same bits.
"""

from dataclasses import dataclass, replace
from typing import Any

from halfwide.head import configs
from halfwide.head.problem import ALIGN, Problem
from halfwide.tiling.configs import Config, is_widest, tiles_for, tiles_to_try
from halfwide.tiling.operands import DECODE_ROWS, Matrix
from halfwide.tiling.sm90 import sm90

# Each leaves shared memory for the epilogue's two buffers.
_SM90_DECODE_TILES = sm90(64, 256, 64, 4, 5), sm90(64, 128, 128, 4, 4)
_SM90_TALL_TILES = sm90(128, 256, 64, 8, 4), sm90(128, 128, 64, 8, 6)
_SM90_GRADIENT_TILES = sm90(128, 256, 64, 8, 4), sm90(128, 192, 64, 8, 4)
_DECODE_WARPS = 4


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(Config):
    """The logits' tile, and one for the gradient GEMMs in place of the rule's."""

    gradient_tile: Config

    def __str__(self) -> str:
        return f"{super().__str__()}; gradients {self.gradient_tile}"

    def tunable(self) -> dict[str, Any]:
        return super().tunable() | {"gradients": self.gradient_tile.tunable()}


def gradient_config(config: Config, by_rule: Config, out: Matrix) -> Config:
    """For a gradient GEMM that writes `out`. A thin one keeps the rule's tile, and every one keeps its backend."""
    if not isinstance(config, BackwardConfig) or min(out.rows, out.columns) <= DECODE_ROWS:
        return by_rule
    return config.gradient_tile if config.gradient_tile.backend == by_rule.backend else by_rule


def _configs(problem: Problem, default: Config, tiles: list[Config], gradient_tiles: list[Config]) -> list[Config]:
    """Backward, a tile is tried for the logits alone, for the gradients alone, and for both."""
    if problem.batch_invariant:
        return []
    if not problem.backward:
        return list(dict.fromkeys([default, *tiles]))
    if problem.flags.saves_exp:  # no GEMM makes the logits again
        tiles = []
    pairs = [(default, tile) for tile in gradient_tiles] + [(tile, tile) for tile in gradient_tiles if tile in tiles]
    both = [BackwardConfig(**vars(logits), gradient_tile=gradients) for logits, gradients in pairs]
    return list(dict.fromkeys([default, *tiles, *both]))


def for_sm90(problem: Problem) -> list[Config]:
    is_decode = problem.tokens <= DECODE_ROWS
    tiles = _SM90_DECODE_TILES if is_decode else _SM90_TALL_TILES
    gradient_tiles = () if is_decode else _SM90_GRADIENT_TILES
    return _configs(problem, configs.configure_sm90(problem), list(tiles), list(gradient_tiles))


def _portable_logit_tiles(problem: Problem, default: Config) -> list[Config]:
    """Those of `mm` whose width suits the head. For a few tokens they are cut down to the batch."""
    wide = [tile for tile in tiles_to_try(problem.hardware) if tile.block_n % ALIGN == 0]
    # A LoRA has an accumulator of its own.
    tiles = [tile for tile in (default, *wide) if not (problem.rank and is_widest(tile))]
    if problem.tokens > DECODE_ROWS:
        return [tile for tile in tiles if min(default.block_m, DECODE_ROWS) <= tile.block_m <= problem.tokens]
    shortest = min(tile.block_m for _, tile in tiles_for(problem.hardware))  # that has the family's matrix instruction
    height = max(problem.tokens, shortest)
    narrow = [tile for tile in tiles if tile.block_n == ALIGN]
    return [replace(tile, block_m=min(tile.block_m, height), num_warps=_DECODE_WARPS) for tile in narrow]


def _portable_gradient_tiles(problem: Problem) -> list[Config]:
    """dgrad reads whole blocks of K from rows that are padded only to ALIGN."""
    if problem.tokens <= DECODE_ROWS:
        return []
    return [tile for tile in tiles_to_try(problem.hardware) if tile.block_m > DECODE_ROWS and tile.block_k <= ALIGN]


def for_portable(problem: Problem) -> list[Config]:
    """Beside sm90 only for the forward pass. Nor with a LoRA, which the two backends add in different orders."""
    if not configs.refuse_sm90_logits(problem) and (problem.backward or problem.rank):
        return []
    default = configs.configure_portable(problem)
    return _configs(problem, default, _portable_logit_tiles(problem, default), _portable_gradient_tiles(problem))
