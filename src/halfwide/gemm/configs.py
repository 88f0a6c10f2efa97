"""Which kernel and tile the `triton` route uses for a problem.

Only `chunk_length` affects the result's bits, and it never looks at the number of rows.
"""

from dataclasses import replace

from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.toolchain import has_gluon
from halfwide.gemm.problem import DECODE_ROWS, HEAD_COLUMNS, Problem
from halfwide.gemm.tiles import HOPPER_TILES, SAFE_TILE, Config, portable, tiles_for, tiles_to_try

# Tensor cores truncate, so one accumulator's error grows with K. Over 256 steps it stays under 1.3e-6 even when no
# product is negative, where the errors all point one way.
PRECISE_CHUNK = 256
SHORTEST_DEEP_CHUNK, LONGEST_DEEP_CHUNK = 1024, 2048
MAX_PARTIAL_BYTES = 64 * 2**20
MAX_SPLITS = 65535  # they lie along the grid's second axis
MAX_CHUNKED_TILE = 128 * 192  # two accumulators of this size take 192 of a thread's 240 registers
_BYTES_PER_NS = 2900
_STORE_NS = 0.15  # per element of a tile
_SPLIT_NS, _PARTIAL_NS = 5000, 0.004  # the second launch, and each element that it reads


def _is_deep(problem: Problem) -> bool:
    """So few columns for so long a K that, in a small batch, only splitting K fills the card."""
    return problem.k >= 8 * problem.n and problem.k > 2 * SHORTEST_DEEP_CHUNK


def chunk_length(problem: Problem) -> int:
    if problem.precise and problem.k > PRECISE_CHUNK:
        return PRECISE_CHUNK
    if not _is_deep(problem):
        return 0
    # Eight chunks where K allows: a power of two keeps the waves as full as the tiles alone would.
    return min(max(ceil_div(problem.k, 8 * 256) * 256, SHORTEST_DEEP_CHUNK), LONGEST_DEEP_CHUNK)


def _may_split(problem: Problem) -> bool:
    if not _is_deep(problem):
        return False
    chunks = ceil_div(problem.k, chunk_length(problem))
    return chunks <= MAX_SPLITS and 0 < chunks * problem.m * problem.n * 4 <= MAX_PARTIAL_BYTES


def is_router(problem: Problem) -> bool:
    """A weight with a few hundred long rows."""
    return problem.n <= 512 and problem.b.row_stride == 1 and _may_split(problem)


def tile_count(problem: Problem, config: Config) -> int:
    return ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)


def split_count(problem: Problem, config: Config) -> int:
    return ceil_div(problem.k, config.chunk) if config.split else 1


def _hopper_time(problem: Problem, config: Config, step_ns: float) -> float:
    """Whole waves of tiles, or a head's trip from memory, whichever is longer."""
    chunks = split_count(problem, config)
    waves = ceil_div(tile_count(problem, config) * chunks, problem.hardware.compute_units)
    depth = config.chunk if config.split else ceil_div(problem.k, config.block_k) * config.block_k
    multiplying = waves * (depth * step_ns + _STORE_NS * config.block_m * config.block_n)
    streaming = problem.n * problem.k * 2 / _BYTES_PER_NS if problem.n >= HEAD_COLUMNS else 0
    adding = _SPLIT_NS + _PARTIAL_NS * chunks * problem.m * problem.n if config.split else 0
    return max(multiplying, streaming) + adding


def has_registers(tile: Config, chunk: int) -> bool:
    return not chunk or tile.block_m * tile.block_n <= MAX_CHUNKED_TILE


def _hopper_kernel_times(problem: Problem, chunk: int) -> dict[Config, float]:
    """Each config of the Hopper kernel that can take the problem, with its estimated time."""
    if not has_gluon() or problem.out.column_stride != 1:
        return {}
    # Most edges are narrower than a line, and so need a `b` whose K is dense, as a weight's is.
    edges = problem.b.column_stride != 1
    return {
        (config := replace(tile, chunk=chunk, split=split)): _hopper_time(problem, config, step_ns)
        for tile, step_ns in HOPPER_TILES.items()
        if (edges or tile.block_n in (64, 128, 256)) and has_registers(tile, chunk)
        for split in {False, _may_split(problem)}
    }


def _hopper_config(problem: Problem, chunk: int) -> Config | None:
    m, n, k = problem.m, problem.n, problem.k
    if DECODE_ROWS // 2 < m <= 2 * DECODE_ROWS and is_router(problem):
        return replace(portable(16 if m <= DECODE_ROWS else 32, 64, 128, 4, 4, swap=True), split=True)
    # Up to 32 rows plain loads win: the copy engine is slow on a block that is mostly past the end.
    if m <= DECODE_ROWS // 2:
        if _may_split(problem):
            return replace(portable(16, 64, 128, 4, 4, swap=True), split=True)
        if n < 6144:  # too few 64-wide tiles to keep every multiprocessor reading
            return portable(16, 16, 256, 2, 6) if m <= 16 or n <= 2048 else portable(64, 32, 128, 4, 8)
        # Longer runs of the weight stream best, but only one such program fits on a multiprocessor.
        no_ragged_wave = n <= 64 * problem.hardware.compute_units or n >= HEAD_COLUMNS
        if m <= 16 and k >= 2048 and no_ragged_wave and not chunk:
            return portable(16, 64, 256, 4, 3, swap=True)
        return portable(16 if m <= 16 else 32, 64, 128, 4, 4, swap=True)
    # A row that starts mid-sector is best written in one piece, not in the Hopper kernel's strips.
    if not problem.out.vectorized and m >= 256 and n >= 8192 and not chunk:
        return portable(128, 256, 64, 8, 4)
    times = _hopper_kernel_times(problem, chunk)
    return min(times, key=times.__getitem__, default=None)


def _is_aligned_on_hopper(problem: Problem) -> bool:
    hopper = problem.hardware.family == "hopper" and tiles_for(problem.hardware)[0][1] != SAFE_TILE
    return hopper and problem.a.vectorized and problem.b.vectorized and problem.k > 0


def configure(problem: Problem) -> Config:
    chunk = chunk_length(problem)
    if _is_aligned_on_hopper(problem) and (config := _hopper_config(problem, chunk)):
        return replace(config, chunk=chunk)
    ladder = [(most_rows, tile) for most_rows, tile in tiles_for(problem.hardware) if has_registers(tile, chunk)]
    tile = next((tile for most_rows, tile in ladder if problem.m <= most_rows), ladder[-1][1])
    idle = 2 * tile_count(problem, tile) <= problem.hardware.compute_units
    return replace(tile, chunk=chunk, split=idle and _may_split(problem))


def alternatives(problem: Problem) -> list[Config]:
    """Every config that tuning may choose. They all sum K in the same order."""
    chunk = chunk_length(problem)
    tiles = [tile for tile in tiles_to_try(problem.hardware) if has_registers(tile, chunk)]
    found = [replace(tile, chunk=chunk, split=split) for tile in tiles for split in {False, _may_split(problem)}]
    if _is_aligned_on_hopper(problem):
        found += _hopper_kernel_times(problem, chunk)
    # Leave out tiles that are mostly padding, or that would read the weight many times over.
    fitting = [config for config in found if min(problem.m // 4, 64) <= config.block_m <= max(64, 2 * problem.m)]
    return list(dict.fromkeys([configure(problem), *fitting]))
