"""The configs that `halfwide tune` tries for a pass of an expert layer, and that a tuning table may name.

Each is the rule's config with other tiles. A pass has two sets of steps, whose members change their tile together, and
every tile of one set is paired with every tile of the other. So a dozen kernels make some dozens of configs.
"""

import itertools
from collections.abc import Callable

from halfwide.grouped import alternatives as grouped_alternatives
from halfwide.grouped import configs as grouped_configs
from halfwide.grouped import problem as grouped
from halfwide.moe import configs
from halfwide.moe.configs import LayerConfig, Step
from halfwide.moe.problem import Problem
from halfwide.moe.steps import WGRADS, gemms_of
from halfwide.tiling.configs import Config

_SETS = ("up",), ("down",), ("dact", "dx"), WGRADS

Tiles = Callable[[Step, grouped.Problem], list[Config]]  # those that a step may have


def _with_tiles(problem: Problem, default: LayerConfig, tiles_for: Tiles) -> list[LayerConfig]:
    """A `batch_invariant` call keeps the rule's, which are known to give a token the same bits."""
    if problem.batch_invariant:
        return [default]
    gemms = gemms_of(problem)
    choices: list[list[dict[str, Step]]] = []  # for each set, each way of changing its steps
    for names in _SETS:
        allowed = {step: tiles_for(step, gemms[step.name]) for step in default.steps if step.name in names}
        tiles = dict.fromkeys(itertools.chain(*allowed.values()))
        changes = [{step.name: step._replace(tile=tile) for step in allowed if tile in allowed[step]} for tile in tiles]
        choices.append([{}, *changes])
    found = []
    for changes_of_sets in itertools.product(*choices):
        changed = {name: step for change in changes_of_sets for name, step in change.items()}
        found.append(LayerConfig(default.backend, tuple(changed.get(step.name, step) for step in default.steps)))
    return list(dict.fromkeys(found))


def _portable_tiles(step: Step, gemm: grouped.Problem) -> list[Config]:
    return [configs.without_split_k(tile) for tile in grouped_alternatives.for_portable(gemm)]


def _sm90_tiles(step: Step, gemm: grouped.Problem) -> list[Config]:
    """The sm90 `moe_matmul` is written for two tiles. Other steps keep the rule's."""
    if step.tile.backend != "sm90" or step.name in WGRADS:
        return []
    return [grouped_configs.SHORT_SM90_TILE, grouped_configs.WIDE_SM90_TILE]


def for_portable(problem: Problem) -> list[LayerConfig]:
    return _with_tiles(problem, configs.configure_portable(problem), _portable_tiles)


def for_sm90(problem: Problem) -> list[LayerConfig]:
    return _with_tiles(problem, configs.configure_sm90(problem), _sm90_tiles)
