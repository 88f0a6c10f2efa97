"""Tiles for the embedding kernels. They follow from the row widths and the wave size; nothing is searched."""

import collections
from dataclasses import dataclass
from typing import NamedTuple

from halfwide.embedding.layout import block_of
from halfwide.embedding.optimizers import ELEMENT, MOMENTS
from halfwide.embedding.problem import Problem

WIDEST_NARROW = 512  # a wider row would not fit in one wave's registers beside its gradient and its moments
WIDE_THREADS = 256
MOST_MERGED = 2**16  # lookups up to which two launches of our own beat the seven of a radix sort
MAX_WINDOW = 128


@dataclass(frozen=True)
class Tile:
    block: int  # the padded width
    rows: int
    depth: int  # loads of that many rows in flight at once
    features: int  # that have this padded width


class Group(NamedTuple):
    """Tiles that share a launch."""

    warps: int
    tiles: tuple[Tile, ...]

    def __str__(self) -> str:
        return f"{', '.join(f'{t.depth}x{t.rows}x{t.block}' for t in self.tiles)} in {self.warps} warps"


@dataclass(frozen=True)
class ForwardConfig:
    groups: tuple[Group, ...]
    sort: str | None  # "merge" or "radix", if a backward pass is to come

    def __str__(self) -> str:
        return "; ".join(map(str, self.groups)) + (f"; {self.sort} sort" if self.sort else "")


@dataclass(frozen=True)
class UpdateConfig:
    groups: tuple[Group, ...]
    window: int  # sorted lookups in one program

    def __str__(self) -> str:
        return f"{'; '.join(map(str, self.groups))}; windows of {self.window}"


def lanes(problem: Problem) -> int:
    """The interpreter has no waves, and gets the tiles of the narrower kind."""
    return problem.hardware.wave_size if problem.hardware.is_gpu else 32


def _groups(problem: Problem, per_lane: int, depth: int, warps: int = 1) -> tuple[Group, ...]:
    """Each lane holds `per_lane` elements of a tile, so narrow rows go many to a wave."""
    counts = sorted(collections.Counter(map(block_of, problem.layout.feature_widths)).items())
    groups = []
    for wide, waves in ((False, warps), (True, WIDE_THREADS // lanes(problem))):
        threads = waves * lanes(problem)
        tiles = tuple(
            Tile(block, max(1, min(threads, threads * per_lane // block)), depth, features)
            for block, features in counts
            if (block > WIDEST_NARROW) == wide
        )
        groups += [Group(waves, tiles)] if tiles else []
    return tuple(groups)


def for_forward(problem: Problem) -> ForwardConfig:
    vector = 16 // problem.dtype.itemsize
    short = problem.short_bags or problem.layout.pooling == "none"
    groups = _groups(problem, 4 * vector, 1) if short else _groups(problem, vector, 4)
    merges = problem.most_lookups <= MOST_MERGED and problem.layout.no_key < 2**31
    return ForwardConfig(groups, ("merge" if merges else "radix") if problem.training else None)


def for_update(problem: Problem) -> UpdateConfig:
    per_lane = 16 if ELEMENT in MOMENTS[problem.rule or "gradient"] else 32
    window = min(max(problem.most_lookups // 8192, 32), MAX_WINDOW)
    return UpdateConfig(_groups(problem, per_lane, 1), window)
