"""Which tile each backend of `mm` uses for a problem.

Only `k_chunk` affects the result's bits, and it never looks at the number of rows.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch

from halfwide.dispatch.launcher import ceil_div
from halfwide.gemm.problem import HEAD_COLUMNS, Problem
from halfwide.tiling.configs import (
    PRECISE_CHUNK,
    SAFE_TILE,
    Config,
    fastest_tile,
    has_registers,
    large_tiles_for,
    loads_wide,
    portable,
    tile_for_rows,
    tiles_for,
    tiles_to_try,
)
from halfwide.tiling.operands import DECODE_ROWS
from halfwide.tiling.sm90 import refuse_sm90, sm90, step_nanoseconds

SHORTEST_DEEP_CHUNK = 1024
LONGEST_DEEP_CHUNK = 2048
MAX_PARTIAL_BYTES = 64 * 2**20
MAX_SPLITS = 65535  # they lie along the grid's second axis

# On a tie the first wins: 256-byte runs of the weight stream from memory best.
SM90_TILES = (
    sm90(64, 128, 128, 4, 4),
    sm90(64, 96, 128, 4, 5),
    sm90(64, 80, 128, 4, 6),
    sm90(64, 64, 128, 4, 6),
    sm90(64, 32, 128, 4, 8),
    sm90(64, 160, 64, 4, 7),
    sm90(64, 192, 64, 4, 6),
    sm90(128, 256, 64, 8, 4),
    sm90(128, 192, 64, 8, 5),
    sm90(128, 160, 64, 8, 5),
    sm90(128, 128, 64, 8, 6),
    sm90(128, 96, 64, 8, 7),
    sm90(128, 320, 32, 8, 7),
)

# Without matrix cores a row of padding costs as much as a real one, so a few rows get a tile that is no taller. Each
# thread still walks K in order for its own columns, and a row has the same bits as in a taller tile.
RDNA2_DECODE_TILES = (
    portable(1, 64, 64, 2, 1),
    portable(2, 64, 64, 2, 1),
    portable(4, 64, 64, 4, 1),
    portable(8, 64, 64, 4, 1),
)
RDNA2_FP16_TILE = portable(128, 128, 16, 8, 2)  # `v_dot2` takes FP16 in pairs, in half the registers that BF16 needs

# The rest of the cost model, measured on an H100.
_BYTES_PER_NS = 2900
_STORE_NS = 0.15  # for each element of a tile
_REDUCE_LAUNCH_NS = 5000  # split-K's second kernel
_REDUCE_NS = 0.004  # for each element that it reads


def _is_deep(problem: Problem) -> bool:
    """So few columns for so long a K that, in a small batch, only split-K fills the card."""
    return problem.k >= 8 * problem.n and problem.k > 2 * SHORTEST_DEEP_CHUNK


def k_chunk(problem: Problem) -> int:
    if problem.precise and problem.k > PRECISE_CHUNK:
        return PRECISE_CHUNK
    if not _is_deep(problem):
        return 0
    # Eight chunks where K allows: a power of two keeps the waves as full as the tiles alone would.
    return min(max(ceil_div(problem.k, 8 * 256) * 256, SHORTEST_DEEP_CHUNK), LONGEST_DEEP_CHUNK)


def _may_split(problem: Problem) -> bool:
    if not _is_deep(problem):
        return False
    splits = ceil_div(problem.k, k_chunk(problem))
    return splits <= MAX_SPLITS and 0 < splits * problem.m * problem.n * 4 <= MAX_PARTIAL_BYTES


def is_router(problem: Problem) -> bool:
    """A weight with a few hundred long rows."""
    return problem.n <= 512 and problem.b.row_stride == 1 and _may_split(problem)


def tile_count(problem: Problem, config: Config) -> int:
    return ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)


def split_count(problem: Problem, config: Config) -> int:
    return ceil_div(problem.k, config.k_chunk) if config.split_k else 1


def _variants(problem: Problem, tiles: Iterable[Config]) -> list[Config]:
    """Each tile with and without split-K, where that is allowed. They all sum K in the same order."""
    chunk = k_chunk(problem)
    return [
        replace(tile, k_chunk=chunk, split_k=split_k)
        for tile in tiles
        if has_registers(tile, chunk)
        for split_k in {False, _may_split(problem)}
    ]


def _worth_timing(problem: Problem, default: Config, configs: list[Config]) -> list[Config]:
    """Leave out tiles that are mostly padding, or that would read the weight many times over."""
    fitting = [config for config in configs if min(problem.m // 4, 64) <= config.block_m <= max(64, 2 * problem.m)]
    return list(dict.fromkeys([default, *fitting]))


def _suits_tma(problem: Problem) -> bool:
    return problem.a.vectorized and problem.b.vectorized and problem.k > 0


def _has_full_shared_memory(problem: Problem) -> bool:
    return all(tile != SAFE_TILE for _, tile in tiles_for(problem.hardware))


# The portable backend


def _portable_tile_that_beats_tma(problem: Problem) -> Config | None:
    """For the problems on which plain loads and stores were measured to win, on an H100 or an H200."""
    if not (problem.hardware.has_wgmma and _has_full_shared_memory(problem) and _suits_tma(problem)):
        return None
    m, n, k = problem.m, problem.n, problem.k
    is_chunked = k_chunk(problem) > 0
    has_long_rows = k >= 2048 and not is_chunked
    # An H200's memory is kept busy only if another program reads while one starts or ends.
    needs_two_programs = problem.hardware.is_h200 and n >= HEAD_COLUMNS
    if DECODE_ROWS // 2 < m <= 2 * DECODE_ROWS and is_router(problem):
        return replace(portable(16 if m <= DECODE_ROWS else 32, 64, 128, 4, 4, swap_ab=True), split_k=True)
    # TMA is slow on a block that is mostly past the end.
    if m <= DECODE_ROWS // 2:
        if _may_split(problem):
            return replace(portable(16, 64, 128, 4, 4, swap_ab=True), split_k=True)
        if n < 6144:  # too few 64-wide tiles to keep every multiprocessor reading
            return portable(16, 16, 256, 2, 6) if m <= 16 or n <= 2048 else portable(64, 32, 128, 4, 8)
        # Longer runs of the weight stream best, but only one such program fits on a multiprocessor.
        no_ragged_wave = n <= 64 * problem.hardware.compute_units or n >= HEAD_COLUMNS
        if m <= 16 and has_long_rows and no_ragged_wave and not needs_two_programs:
            return portable(16, 64, 256, 4, 3, swap_ab=True)
        return portable(16 if m <= 16 else 32, 64, 128, 4, 4, swap_ab=True)
    if m <= DECODE_ROWS and has_long_rows and needs_two_programs:
        return portable(64, 64, 128, 4, 3, swap_ab=True)
    # A row that starts mid-sector is best written in one piece, and not in the sm90 kernel's subtiles.
    if not problem.out.vectorized and m >= 256 and n >= 8192 and not is_chunked:
        return portable(128, 256, 64, 8, 4)
    return None


def _decode_tiles(problem: Problem) -> list[Config]:
    if problem.hardware.family != "rdna2":
        return []
    return [tile for tile in RDNA2_DECODE_TILES if problem.m <= tile.block_m]


def _large_tiles(problem: Problem) -> list[Config]:
    if k_chunk(problem):  # none has room for a second accumulator
        return []
    if problem.hardware.family == "rdna2":
        suits = problem.a.dtype == torch.float16 and loads_wide(problem.a) and loads_wide(problem.b)
        return [RDNA2_FP16_TILE] if suits else []
    return large_tiles_for(problem.hardware, problem.a, problem.b)


def _portable_tile(problem: Problem) -> Config:
    if decode_tiles := _decode_tiles(problem):
        return replace(decode_tiles[0], k_chunk=k_chunk(problem))
    tile = tile_for_rows(problem.hardware, problem.m, k_chunk(problem))
    if problem.m <= DECODE_ROWS:
        return tile
    return fastest_tile(problem.hardware, [tile, *_large_tiles(problem)], problem.m, problem.n)


def configure_portable(problem: Problem) -> Config:
    if measured := _portable_tile_that_beats_tma(problem):
        return replace(measured, k_chunk=k_chunk(problem))
    tile = _portable_tile(problem)
    leaves_half_idle = 2 * tile_count(problem, tile) <= problem.hardware.compute_units
    return replace(tile, split_k=leaves_half_idle and _may_split(problem))


def portable_alternatives(problem: Problem) -> list[Config]:
    tiles = *tiles_to_try(problem.hardware), *_decode_tiles(problem)[:1], *_large_tiles(problem)
    return _worth_timing(problem, configure_portable(problem), _variants(problem, tiles))


# The sm90 backend


def refuse_sm90_kernel(problem: Problem) -> str | None:
    if reason := refuse_sm90(problem.hardware):
        return reason
    if not _has_full_shared_memory(problem):
        return "this GPU has too little shared memory for its tiles"
    if not _suits_tma(problem):
        return "TMA needs operands that are not empty, and whose rows or columns start on 16-byte boundaries"
    if problem.out.column_stride != 1:
        return "it writes only an output whose rows are dense"
    return None


def sm90_loses(problem: Problem) -> str | None:
    if _portable_tile_that_beats_tma(problem):
        return "plain loads and stores beat TMA at decode size, and on unaligned rows of the output"
    return None


def _sm90_nanoseconds(problem: Problem, config: Config) -> float:
    """Whole waves of tiles, or a head's trip from memory, whichever is longer."""
    splits = split_count(problem, config)
    waves = ceil_div(tile_count(problem, config) * splits, problem.hardware.compute_units)
    steps = config.k_chunk if config.split_k else ceil_div(problem.k, config.block_k) * config.block_k
    multiplying = waves * (steps * step_nanoseconds(config) + _STORE_NS * config.block_m * config.block_n)
    streaming = problem.n * problem.k * 2 / _BYTES_PER_NS if problem.n >= HEAD_COLUMNS else 0
    reducing = _REDUCE_LAUNCH_NS + _REDUCE_NS * splits * problem.m * problem.n if config.split_k else 0
    return max(multiplying, streaming) + reducing


def _sm90_configs(problem: Problem) -> list[Config]:
    # Most edges are narrower than the 128-byte swizzle, and so need a `b` whose K is dense, as a weight's is.
    allows_edge = problem.b.column_stride != 1
    return _variants(problem, (tile for tile in SM90_TILES if allows_edge or tile.block_n in (64, 128, 256)))


def configure_sm90(problem: Problem) -> Config:
    return min(_sm90_configs(problem), key=functools.partial(_sm90_nanoseconds, problem))


def sm90_alternatives(problem: Problem) -> list[Config]:
    return _worth_timing(problem, configure_sm90(problem), _sm90_configs(problem))
