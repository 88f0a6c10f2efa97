"""The configs that `halfwide tune` tries for the forward pass and the update, and that a tuning table may name.

Each is the rule's config with a knob or two halved or doubled. Each sums in a fixed order of its own, and the noise of
stochastic rounding does not follow the tile, so under one table a seeded run repeats its bits.

An entry names tiles by their widths alone. So tables in host memory follow it too, and keep the bits of device tables.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from halfwide.embedding.configs import forward, update
from halfwide.embedding.configs.common import Group
from halfwide.embedding.configs.forward import BagTile, ForwardConfig
from halfwide.embedding.configs.update import MAX_BLOCK, RowTile, UpdateConfig
from halfwide.embedding.problem import Problem

# The factors for (accumulators, unroll).
_FORWARD_FACTORS = (1, 2), (1, 0.5), (2, 1), (0.5, 1), (2, 0.5), (0.5, 2)
_MOST_UNROLL = 8
_MOST_IN_FLIGHT = 128  # elements that one thread of the forward pass holds
_ROOMY_REGISTERS = 128  # the cap for a thread that holds more than the rule gave it
_SHORTEST_BLOCK = 32  # sorted lookups, with the reach


@dataclass(frozen=True)
class TunedForward(ForwardConfig):
    def tunable(self) -> dict[str, Any]:
        """Its entry in a tuning table, which is a file format."""
        tiles = {
            f"{tile.block_d * tile.slices}": {"accumulators": tile.accumulators, "unroll": tile.unroll}
            for group in self.groups
            for tile in group.tiles
        }
        return {"backend": self.backend, "tiles": tiles}


@dataclass(frozen=True)
class TunedUpdate(UpdateConfig):
    def tunable(self) -> dict[str, Any]:
        """Its entry in a tuning table, which is a file format."""
        tiles = {
            f"{tile.block_d}": {"lanes": tile.lanes, "unroll": tile.unroll}
            for group in self.groups
            for tile in group.tiles
        }
        return {"backend": self.backend, "block": self.block_size, "tiles": tiles}


Tuned = TypeVar("Tuned", TunedForward, TunedUpdate)


def _besides(default: Tuned, configs: Iterable[Tuned]) -> list[Tuned]:
    return [config for config in dict.fromkeys(configs) if config != default]


def _scaled_bag_tile(tile: BagTile, threads: int, accumulators_by: float, unroll_by: float) -> BagTile:
    accumulators = min(max(1, int(tile.accumulators * accumulators_by)), threads)
    unroll = min(max(1, int(tile.unroll * unroll_by)), _MOST_UNROLL)
    if accumulators * unroll * tile.block_d > _MOST_IN_FLIGHT * threads:
        return tile
    bags = accumulators if tile.bags == tile.accumulators else 1
    return replace(tile, bags=bags, accumulators=accumulators, unroll=unroll)


def _scaled_bag_group(group: Group[BagTile], accumulators_by: float, unroll_by: float) -> Group[BagTile]:
    tiles = tuple(_scaled_bag_tile(tile, group.threads, accumulators_by, unroll_by) for tile in group.tiles)
    pairs = zip(tiles, group.tiles, strict=True)
    needs_room = any(new.accumulators * new.unroll > old.accumulators * old.unroll for new, old in pairs)
    return replace(group, tiles=tiles, registers=_ROOMY_REGISTERS if needs_room else group.registers)


def for_forward(problem: Problem, backend: str) -> list[TunedForward]:
    default = TunedForward(**vars(forward.for_forward(problem, backend)))
    unrolls = problem.layout.pooling != "none"
    return _besides(
        default,
        (
            replace(default, groups=tuple(_scaled_bag_group(group, accumulators, unroll) for group in default.groups))
            for accumulators, unroll in _FORWARD_FACTORS
            if unrolls or unroll == 1
        ),
    )


def _with_twice_the_lanes(tile: RowTile) -> RowTile:
    """A lane holds half as much of its row, and so needs fewer registers."""
    if tile.rows == 1 or 2 * tile.lanes * tile.vector > tile.block_d:
        return tile
    return replace(tile, lanes=2 * tile.lanes, rows=tile.rows // 2)


def _with_twice_the_unroll(tile: RowTile) -> RowTile:
    return replace(tile, unroll=2 * tile.unroll)


def _with_tiles(config: TunedUpdate, change: Callable[[RowTile], RowTile]) -> TunedUpdate:
    groups = (replace(group, tiles=tuple(map(change, group.tiles))) for group in config.groups)
    return replace(config, groups=tuple(groups))


def for_update(problem: Problem, backend: str) -> list[TunedUpdate]:
    default = TunedUpdate(**vars(update.for_update(problem, backend)))
    padded_size = default.block_size + default.reach  # a power of two
    sizes = [size for size in (padded_size // 2, 2 * padded_size) if _SHORTEST_BLOCK <= size <= MAX_BLOCK]
    more_lanes = _with_tiles(default, _with_twice_the_lanes)
    return _besides(
        default,
        [
            *(replace(default, block_size=size - default.reach) for size in sizes),
            more_lanes,
            _with_tiles(default, _with_twice_the_unroll),
            _with_tiles(more_lanes, _with_twice_the_unroll),
        ],
    )
