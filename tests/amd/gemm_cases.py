"""The GEMMs that are simulated on each target."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from halfwide import hardware
from halfwide.gemm import configs
from halfwide.gemm.launch.route import TRITON
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.tiling.configs import Config, large_tiles, tiles_for
from tests.amd.targets import preferring
from tests.support.checks import check_case

# A shared case with more multiplications than this takes 5 to 50 seconds, so it runs on one target, not on all.
LONG = 10**7
TAKE_LONG_CASES = "gfx1201", "gfx90a", "gfx942", "gfx1100", "gfx950"


def planned(case: Case, target: str) -> Config:
    return TRITON.configure(cases.problem(case, hardware.from_target(target), torch.device("cpu")))


def config_table(target: str) -> list[tuple[int, Config]]:
    """Each of the target's tiles, with a number of rows that gets it and leaves its last block part empty."""
    rungs = tiles_for(hardware.from_target(target))
    if target == "gfx1030":
        rungs = (*((tile.block_m, tile) for tile in configs.RDNA2_DECODE_TILES), *rungs)
    fewest = [1, *(most + 1 for most, _ in rungs[:-1])]
    return [(max(least, min(least + 10, most - 1)), tile) for least, (most, tile) in zip(fewest, rungs, strict=True)]


def large_table(target: str) -> list[Config]:
    return [configs.RDNA2_FP16_TILE] if target == "gfx1030" else large_tiles(hardware.from_target(target))


def large_cases(target: str) -> Iterator[tuple[Case, Config]]:
    """Each large tile with a tail of K, with none, and with nothing else; and in the backward layouts."""
    for tile in large_table(target):
        whole = (tile.num_stages + 1) * tile.block_k
        dtype = torch.float16 if target == "gfx1030" else torch.bfloat16
        yield Case(tile.block_m - 5, tile.block_n + 16, whole + 16, dtype, bias=dtype), tile
        yield Case(tile.block_m + 5, tile.block_n - 16, whole, torch.float16, b="rows"), tile
        yield Case(tile.block_m - 5, tile.block_n - 8, 8, torch.float16), tile
        if tile.block_n < 256 or target != "gfx942":
            shape = tile.block_m - 16, tile.block_n - 16, whole + 3
            yield Case(*shape, dtype, a="columns", b="rows", out="rows", beta=1.0), tile


def _tile_cases(target: str) -> Iterator[Case]:
    """Each tile whole, chunked and split. Multiples of 16 keep the wide, pipelined loads that real shapes get."""
    for rows, tile in config_table(target):
        enough_to_pipeline = (tile.num_stages + 1) * tile.block_k + 16
        yield Case(rows, tile.block_n + 16, enough_to_pipeline, bias=torch.bfloat16)
        yield Case(rows, 48, 2 * configs.PRECISE_CHUNK + 16, torch.float16, precise=True)
        yield Case(rows, 48, 2 * configs.SHORTEST_DEEP_CHUNK + 16, torch.float16)


def _shared_cases(target: str) -> Iterator[Case]:
    turns = itertools.cycle(TAKE_LONG_CASES)
    return (case for case in cases.CASES if case.m * case.n * case.k <= LONG or next(turns) == target)


def cases_for(target: str) -> list[Case]:
    by_config: dict[Config, Case] = {}  # a tile that is too large to chunk gives way to one that has its case already
    for case in _tile_cases(target):
        by_config.setdefault(planned(case, target), case)
    return [*by_config.values(), *_shared_cases(target)]


def _check(case: Case, target: str) -> None:
    assert check_case(case, "cpu", "triton").config == planned(case, target)


def _check_large(case: Case, tile: Config) -> None:
    with preferring(tile):
        assert check_case(case, "cpu", "triton").config == tile


def checks_for(target: str) -> dict[str, Callable[[], None]]:
    checks = {f"mm {case}": functools.partial(_check, case, target) for case in cases_for(target)}
    for case, tile in large_cases(target):
        checks[f"mm large tile {tile}: {case}"] = functools.partial(_check_large, case, tile)
    return checks
