"""The grouped GEMMs that are simulated on each target.

Every target runs each of its tiles, and the binaries for large storages. The targets share out the cases of
`halfwide check`, which have each feature at two pairs of widths.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from triton.runtime import driver

from halfwide import hardware
from halfwide.grouped.configs import ROWS_FOR_LARGE_TILES, SplitKConfig
from halfwide.testing.grouped import cases
from halfwide.testing.grouped.cases import add_wgrad, dgrad, forward, wgrad
from halfwide.testing.grouped.operands import ExpertCase, Operands, make
from halfwide.tiling.configs import PRECISE_CHUNK, Config, has_registers, large_tiles, tile_for_rows, tiles_for
from tests.amd.targets import TARGETS, preferring, simulate, tensor_accesses
from tests.support.checks import moved
from tests.support.experts import check_operands, in_large_storages
from tests.support.stand_in import Launch
from tools.main_loops import spills_in_main_loop

LONG = 10**7  # multiplications; such cases are there to cross tiles, as the tiles' own cases do

LARGE = (
    forward((5, 0, 9), 24, 40, 17, bias=torch.bfloat16),
    dgrad((5, 0, 9), 24, 40, 17, torch.float16, storage="separate"),
    add_wgrad((5, 0, 9), 24, 40, 17),
    add_wgrad((5, 0, 9), 24, 40, 17, torch.float16, storage="separate"),
)
FAR_APART = forward((5, 0, 2), 3, 16), wgrad((5, 0, 2), 3, 16, accumulate=True)


def tile_cases(target: str) -> Iterator[tuple[ExpertCase, Config]]:
    """For each tile, cases that get it, leave a block part empty, and take enough steps to fill its pipeline."""
    fewer = 0
    for most, tile in tiles_for(hardware.from_target(target)):
        deep = (tile.num_stages + 1) * tile.block_k + 8
        # The tile goes by the average, so rows past the last group choose it at less cost than a group's would.
        sizes, tokens = (tile.block_m + 3, 5), 2 * max(2 * fewer, 16)
        yield forward(sizes, tile.block_n + 8, deep, tokens, bias=torch.bfloat16), tile
        yield dgrad(sizes, 24, deep, tokens, torch.float16, fp32=True, storage="reversed"), tile
        if most >= 64:  # a gradient's tile goes by its narrower side, and is never the smallest
            side = fewer + 8
            yield add_wgrad((0, deep), side, side, deep + 3, storage="reversed"), tile
            if has_registers(tile, PRECISE_CHUNK):
                case = add_wgrad((PRECISE_CHUNK + 9,), side, side, dtype=torch.float16, precise=True)
                yield case, tile_for_rows(hardware.from_target(target), side, PRECISE_CHUNK)
        fewer = most


def large_tile_cases(target: str) -> Iterator[tuple[ExpertCase, Config]]:
    """The gradient's experts have no rows, less than a block of them, whole blocks, and whole blocks and a tail."""
    for tile in large_tiles(hardware.from_target(target)):
        deep = (tile.num_stages + 1) * tile.block_k + 8
        sizes, tokens = (tile.block_m + 3, 5), ROWS_FOR_LARGE_TILES + 1  # plans round that up, to twice as many
        yield forward(sizes, tile.block_n - 8, deep, tokens, bias=torch.bfloat16), tile
        yield dgrad(sizes, tile.block_n - 8, deep - 8, tokens, torch.float16, fp32=True, storage="reversed"), tile
        if tile.block_n < 256 or target != "gfx942":
            yield add_wgrad((0, 5, tile.block_k, deep), tile.block_m - 8, tile.block_n - 8), tile


def shared_cases(target: str) -> list[ExpertCase]:
    """Cases that differ only in their sizes go together, since they can share a binary."""
    owners: dict[ExpertCase, str] = {}

    def owner(case: ExpertCase) -> str:
        variant = replace(case, sizes=(0,) * len(case.sizes), tokens=None, infected=())
        return owners.setdefault(variant, TARGETS[len(owners) % len(TARGETS)])

    return [case for case in cases.CASES if case.rows * case.n * case.k <= LONG and owner(case) == target]


def simulated(case: ExpertCase, operands: Operands, target: str) -> tuple[Config, list[Launch]]:
    """A list's members reach a kernel as bare addresses, so the simulator must be told of them."""
    outer = driver.active
    with simulate(target, operands.matrices if isinstance(operands.matrices, list) else ()) as gpu:
        call = check_operands(case, operands, "triton")
    outer.launches += gpu.launches
    return call.config, gpu.launches


def _check(case: ExpertCase, target: str, tile: Config | None = None) -> None:
    config, launches = simulated(case, make(case, "cpu"), target)
    assert tile in (None, config)
    assert isinstance(config, SplitKConfig) == (case in cases.SPLIT_K)
    assert len(launches) <= (3 if case in cases.SPLIT_K else 1)
    assert not tile or not spills_in_main_loop(launches[0].assembly)


def _check_large_tile(case: ExpertCase, target: str, tile: Config) -> None:
    with preferring(tile):
        _check(case, target, tile)


def _check_large(case: ExpertCase, target: str) -> None:
    """After the same call on small storages, whose plan must not be reused."""
    _, (usual,) = simulated(case, make(case, "cpu"), target)
    _, (large,) = simulated(case, in_large_storages(make(case, "cpu")), target)
    assert usual.binary != large.binary
    assert "global" in tensor_accesses(large)


def _check_far_apart(case: ExpertCase, target: str) -> None:
    """Offsets pass 2^31 elements: from the first expert to the last, within an expert, and within a group of rows."""
    operands = make(case, "cpu")
    x, y = (moved(rows, (2**29, 1)) for rows in (operands.x, operands.y))
    simulated(case, operands._replace(x=x, y=y, matrices=moved(operands.matrices, (2**10, 2**30, 1))), target)
    simulated(case, operands._replace(matrices=moved(operands.matrices, (2**30, case.k, 1))), target)


def checks_for(target: str) -> dict[str, Callable[[], None]]:
    tiles = {f"experts {case}": functools.partial(_check, case, target, tile) for case, tile in tile_cases(target)}
    large = {f"experts over 2 GiB {case}": functools.partial(_check_large, case, target) for case in LARGE}
    large |= {f"experts far apart {case}": functools.partial(_check_far_apart, case, target) for case in FAR_APART}
    for case, tile in large_tile_cases(target):
        tiles[f"experts large tile {tile}: {case}"] = functools.partial(_check_large_tile, case, target, tile)
    others = cases.SPLIT_K[0], *shared_cases(target)
    return large | tiles | {f"experts {case}": functools.partial(_check, case, target) for case in others}
