"""Which kernel and tile each GEMM of an expert layer takes, and whether it gathers its tokens as it loads them.

All tiles sum K in the same order, and so give a token the same output in any batch.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

from halfwide.grouped import configs as grouped_configs
from halfwide.grouped import problem as grouped
from halfwide.moe.problem import Problem
from halfwide.moe.steps import READ_TOKENS, WGRADS, gemms_of
from halfwide.tiling.configs import Config

CONSUMER_ROWS = 64  # of a tile, for each consumer warpgroup of the sm90 `moe_matmul`
PRE_COLUMNS = 128  # of a subtile of the pre-activation there: 64 gates and their ups, or 128 ungated features
# Gathering adds about 9% to an sm90 weight gradient, and spreading the tokens first costs the same at any width. So
# that is cheaper from this width of the other operand.
_SPREAD_FROM_COLUMNS = 4096


class Step(NamedTuple):
    name: str
    tile: Config
    gathers: bool  # it reads tokens by their rows. A weight gradient that doesn't has them spread to the rows first.

    @property
    def dynamic(self) -> bool:
        """Whether it is a persistent kernel that draws its tiles from a counter."""
        return self.tile.backend == "sm90" and (self.name in WGRADS or self.tile.block_m > CONSUMER_ROWS)


@dataclass(frozen=True)
class LayerConfig:
    """A step whose operands or sizes don't suit `backend` has a portable tile."""

    backend: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "; ".join(f"{step.name}: {step.tile}{', gathering' * step.gathers}" for step in self.steps) or "no GEMM"

    def tunable(self) -> dict[str, dict[str, str | int | bool]]:
        """Its entry in a tuning table, which is a file format."""
        return {step.name: step.tile.tunable() for step in self.steps}


def _has_tokens(problem: Problem, name: str) -> bool:
    return problem.top_k is not None and name in READ_TOKENS


def without_split_k(tile: Config) -> Config:
    """Split-K allocates, which a pass must not do once it has written a gradient. Only tiny experts would take it."""
    return Config(**{field.name: getattr(tile, field.name) for field in fields(Config)})


def _portable_step(problem: Problem, name: str, gemm: grouped.Problem) -> Step:
    """A weight gradient would gather along its sum, with a load in each trip of the main loop that others wait for."""
    tile = without_split_k(grouped_configs.configure_portable(gemm))
    return Step(name, tile, _has_tokens(problem, name) and name not in WGRADS)


def configure_portable(problem: Problem) -> LayerConfig:
    return LayerConfig("portable", tuple(_portable_step(problem, *each) for each in gemms_of(problem).items()))


def _sm90_step(problem: Problem, name: str, gemm: grouped.Problem) -> Step:
    has_whole_halves = problem.down.matrix.columns % 8 == 0
    if grouped_configs.refuse_sm90_kernels(gemm) or not has_whole_halves:
        return _portable_step(problem, name, gemm)
    tile = without_split_k(grouped_configs.configure_sm90(gemm))
    if name not in WGRADS and gemm.x.rows > CONSUMER_ROWS * gemm.experts.count:
        tile = grouped_configs.WIDE_SM90_TILE  # a short expert's second warpgroup sits out, so it costs little
    by_row = gemm.x if name == "down_wgrad" else gemm.y
    spreads = name in WGRADS and by_row.columns >= _SPREAD_FROM_COLUMNS
    return Step(name, tile, _has_tokens(problem, name) and not spreads)


def configure_sm90(problem: Problem) -> LayerConfig:
    return LayerConfig("sm90", tuple(_sm90_step(problem, *each) for each in gemms_of(problem).items()))
