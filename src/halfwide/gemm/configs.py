"""Which kernel and tile the `triton` route uses for a problem.

Only `chunk_length` affects the result's bits, and it never looks at the number of rows.
"""

from dataclasses import dataclass, replace

from halfwide.dispatch.toolchain import has_gluon
from halfwide.gemm.problem import DECODE_ROWS, HEAD_COLUMNS, Problem

# Tensor cores truncate, so one accumulator's error grows with K. Over 256 steps it stays under 1.3e-6 even when no
# product is negative, where the errors all point one way.
PRECISE_CHUNK = 256
SHORTEST_DEEP_CHUNK, LONGEST_DEEP_CHUNK = 1024, 2048
MAX_PARTIAL_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Config:
    kernel: str  # "portable" or "hopper"
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    swap: bool = False  # the weight is the matrix instruction's left operand
    chunk: int = 0  # steps of K after which the accumulator is added out; 0 is never
    split: bool = False  # each chunk has its own program, and a second kernel adds them

    def __str__(self) -> str:
        tile = f"{self.kernel} {self.block_m}x{self.block_n}x{self.block_k}, {self.warps} warps, {self.stages} stages"
        chunks = f", K {'split' if self.split else 'added out'} every {self.chunk}" if self.chunk else ""
        return tile + (", swapped" if self.swap else "") + chunks


def _portable(block_m: int, block_n: int, block_k: int, warps: int, stages: int, swap: bool = False) -> Config:
    return Config("portable", block_m, block_n, block_k, warps, stages, swap)


# Tiles for up to 16 rows, up to 64, and more. A family's tiles all compile to one matrix instruction, which is what
# batch invariance rests on, and fit its smallest card's shared memory.
FAMILY_TILES = {
    "cdna": (_portable(16, 64, 128, 4, 2), _portable(64, 64, 128, 4, 2), _portable(128, 128, 64, 8, 2)),
    "rdna2": (_portable(16, 64, 32, 4, 1), _portable(32, 64, 16, 4, 1), _portable(64, 64, 16, 8, 1)),
    "rdna3": (_portable(16, 64, 64, 4, 1), _portable(64, 64, 64, 4, 1), _portable(128, 64, 32, 8, 1)),
    "rdna4": (_portable(16, 64, 64, 4, 1), _portable(64, 64, 64, 4, 1), _portable(128, 64, 32, 8, 1)),
    "ampere": (_portable(16, 64, 128, 4, 4), _portable(64, 64, 64, 4, 4), _portable(128, 128, 32, 8, 4)),
    "hopper": (_portable(16, 64, 128, 4, 4, True), _portable(64, 64, 128, 4, 4), _portable(128, 128, 64, 8, 4)),
    "blackwell": (_portable(64, 64, 128, 4, 4), _portable(64, 64, 128, 4, 4), _portable(128, 128, 64, 8, 4)),
}
# An unknown GPU, or one with less shared memory than its family, gets one tile that fits in 48 KiB.
SAFE_TILES = (_portable(64, 64, 32, 4, 2),) * 3

# The Hopper kernel's tiles, each with the nanoseconds that it takes per step of K on an H100.
# On a tie the first wins: 256-byte runs of the weight stream from memory best.
HOPPER_TILES = {
    Config("hopper", 64, 128, 128, 4, 4): 3.6,
    Config("hopper", 64, 96, 128, 4, 5): 3.2,
    Config("hopper", 64, 80, 128, 4, 6): 3.1,
    Config("hopper", 64, 64, 128, 4, 6): 2.9,
    Config("hopper", 64, 32, 128, 4, 8): 2.6,
    Config("hopper", 64, 160, 64, 4, 7): 4.2,
    Config("hopper", 64, 192, 64, 4, 6): 5.0,
    Config("hopper", 128, 256, 64, 8, 4): 10.0,
    Config("hopper", 128, 192, 64, 8, 5): 7.9,
    Config("hopper", 128, 160, 64, 8, 5): 7.1,
    Config("hopper", 128, 128, 64, 8, 6): 5.6,
    Config("hopper", 128, 96, 64, 8, 7): 4.7,
    Config("hopper", 128, 320, 32, 8, 7): 13.4,
}
MAX_CHUNKED_TILE = 128 * 192  # two accumulators of this size take 192 of a thread's 240 registers
_BYTES_PER_NS = 2900
_STORE_NS = 0.15  # per element of a tile
_SPLIT_NS, _PARTIAL_NS = 5000, 0.004  # the second launch, and each element that it reads


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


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
    return 0 < ceil_div(problem.k, chunk_length(problem)) * problem.m * problem.n * 4 <= MAX_PARTIAL_BYTES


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


def _hopper_kernel_config(problem: Problem, chunk: int) -> Config:
    # An edge is a narrow block of columns, which the copy engine reads at full speed only from a weight's rows.
    edges = problem.b.column_stride != 1
    times = {
        (config := replace(tile, chunk=chunk, split=split)): _hopper_time(problem, config, step_ns)
        for tile, step_ns in HOPPER_TILES.items()
        if (edges or tile.block_n in (64, 128, 256)) and not (chunk and tile.block_m * tile.block_n > MAX_CHUNKED_TILE)
        for split in {False, _may_split(problem)}
    }
    return min(times, key=times.__getitem__)


def _hopper_config(problem: Problem, chunk: int) -> Config | None:
    """For operands that allow 16-byte loads."""
    m, n, k = problem.m, problem.n, problem.k
    # Up to 32 rows plain loads win: the copy engine is slow on a block that is mostly past the end.
    if m <= DECODE_ROWS // 2:
        if _may_split(problem):
            return replace(_portable(16, 64, 128, 4, 4, True), split=True)
        if n < 6144:  # too few 64-wide tiles to keep every multiprocessor reading
            return _portable(16, 16, 256, 2, 6) if m <= 16 or n <= 2048 else _portable(64, 32, 128, 4, 8)
        # Longer runs of the weight stream best, but only one such program fits on a multiprocessor.
        no_ragged_wave = n <= 64 * problem.hardware.compute_units or n >= HEAD_COLUMNS
        if m <= 16 and k >= 2048 and no_ragged_wave and not chunk:
            return _portable(16, 64, 256, 4, 3, True)
        return _portable(16 if m <= 16 else 32, 64, 128, 4, 4, True)
    # A row that starts mid-sector is best written in one piece, not in the Hopper kernel's strips.
    if problem.out.column_stride != 1 or not problem.out.vectorized:
        if m >= 256 and n >= 8192 and not chunk:
            return _portable(128, 256, 64, 8, 4)
        if problem.out.column_stride != 1:
            return None
    return _hopper_kernel_config(problem, chunk)


def configure(problem: Problem) -> Config:
    chunk, hardware = chunk_length(problem), problem.hardware
    tiles = FAMILY_TILES.get(hardware.family, SAFE_TILES)
    if any(tile.stages * (tile.block_m + tile.block_n) * tile.block_k * 2 > hardware.shared_memory for tile in tiles):
        tiles = SAFE_TILES
    elif hardware.family == "hopper" and problem.a.vectorized and problem.b.vectorized and problem.k:
        config = _hopper_config(problem, chunk)
        if config and (config.kernel == "portable" or has_gluon()):
            return replace(config, chunk=chunk)
    few, some, many = tiles
    tile = few if problem.m <= 16 else some if problem.m <= DECODE_ROWS else many
    idle = 2 * tile_count(problem, tile) <= hardware.compute_units
    return replace(tile, chunk=chunk, split=idle and _may_split(problem))
