"""A GEMM kernel's config, and the table of portable configs for each GPU."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.toolchain import triton_release
from halfwide.hardware import Hardware
from halfwide.tiling.operands import Matrix

ANY_ROWS = sys.maxsize

# Tensor cores truncate, so one accumulator's error grows with K. Promoted every 256 steps, it stays under 1.3e-6 even
# when no term is negative, where the errors all point one way.
PRECISE_CHUNK = 256
MAX_PROMOTED_TILE = 128 * 192  # two accumulators of this size take 192 of a thread's 240 registers
WIDEST_TILE = 256 * 256  # one accumulator of this size takes half of a CDNA wave's registers

_STORED_BACKENDS = {"sm90": "hopper"}  # as version 1 of the tuning table spells them


@dataclass(frozen=True)
class Config:
    """One compiled variant of a GEMM kernel. A program makes a [block_m, block_n] tile, block_k steps of K at a time.

    With `k_chunk`, the result is the sum, in order, of the GEMMs over each chunk of K. One program forms them all by
    accumulator promotion, or with `split_k` each has a program of its own. Both give the same bits.
    """

    backend: str
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap_ab: bool = False  # the weight is the matrix instruction's left operand
    k_chunk: int = 0
    split_k: bool = False

    def __str__(self) -> str:
        parts = [
            f"{self.backend} {self.block_m}x{self.block_n}x{self.block_k}",
            f"{self.num_warps} warps",
            f"{self.num_stages} stages",
        ]
        if self.swap_ab:
            parts.append("A and B swapped")
        if self.k_chunk:
            parts.append(f"{'split-K' if self.split_k else 'promoted'} every {self.k_chunk}")
        return ", ".join(parts)

    def tunable(self) -> dict[str, str | int | bool]:
        """Its entry in a tuning table, which is a file format. `k_chunk` decides the result's bits, and is left out."""
        return {
            "kernel": _STORED_BACKENDS.get(self.backend, self.backend),
            "block_m": self.block_m,
            "block_n": self.block_n,
            "block_k": self.block_k,
            "warps": self.num_warps,
            "stages": self.num_stages,
            "swap": self.swap_ab,
            "split": self.split_k,
        }


def portable(
    block_m: int, block_n: int, block_k: int, num_warps: int, num_stages: int, swap_ab: bool = False
) -> Config:
    return Config("portable", block_m, block_n, block_k, num_warps, num_stages, swap_ab)


def has_registers(tile: Config, k_chunk: int) -> bool:
    """Whether a thread has room for the second accumulator that promotion needs."""
    return not k_chunk or tile.block_m * tile.block_n <= MAX_PROMOTED_TILE


ConfigTable = tuple[tuple[int, Config], ...]  # (the most rows, the tile for them), in rising order

# Narrow tiles stream a weight with enough programs to fill the card. Wide ones reuse what they load.
_WMMA = (
    (16, portable(16, 64, 64, 4, 2)),
    (64, portable(64, 64, 64, 4, 2)),
    (ANY_ROWS, portable(128, 128, 32, 8, 2)),
)

# By family. A family's tiles, its large ones included, all compile to the same matrix instruction, which is what batch
# invariance rests on. None spills registers inside its main loop, on any supported Triton.
_TABLES: dict[str, ConfigTable] = {
    "cdna": (
        (16, portable(16, 64, 128, 4, 2)),
        (64, portable(64, 64, 128, 4, 2)),
        (ANY_ROWS, portable(128, 128, 64, 8, 2)),
    ),
    # No matrix cores: operands sit in registers as FP32, so K is walked in short steps.
    "rdna2": (
        (16, portable(16, 64, 32, 4, 1)),
        (64, portable(32, 64, 16, 4, 1)),
        (ANY_ROWS, portable(128, 64, 16, 8, 1)),
    ),
    "rdna3": _WMMA,
    "rdna4": _WMMA,
    "ampere": (
        (16, portable(16, 64, 128, 4, 4)),
        (64, portable(64, 64, 64, 4, 4)),
        (ANY_ROWS, portable(128, 128, 32, 8, 4)),
    ),
    "hopper": (
        (16, portable(16, 64, 128, 4, 4, swap_ab=True)),
        (64, portable(64, 64, 128, 4, 4)),
        (ANY_ROWS, portable(128, 128, 64, 8, 4)),
    ),
    # Under 64 rows Triton would drop to Ampere's instruction.
    "blackwell": ((64, portable(64, 64, 128, 4, 4)), (ANY_ROWS, portable(128, 128, 64, 8, 4))),
}
# In place of the largest tile, where a second accumulator leaves no registers for a prefetch.
_PROMOTED_TILES = {"rdna3": portable(128, 128, 32, 8, 1), "rdna4": portable(128, 128, 64, 8, 1)}
SAFE_TILE = portable(64, 64, 32, 4, 2)  # fits in 48 KiB

# By architecture, else by family: tiles for an output that has enough of them to fill the card. On CDNA a 128 x 128
# tile keeps LDS as busy as the matrix cores, and each doubling of its area reads less for each multiply.
_LARGE_TILES = {
    "cdna": (portable(256, 128, 64, 8, 2),),
    "gfx90a": (portable(256, 128, 32, 8, 2),),  # from a K of 64, Triton 3.6 moves B's load in among the multiplies
    "gfx942": (portable(256, 128, 64, 8, 2), portable(256, 256, 64, 8, 2)),
    "gfx950": (portable(256, 128, 64, 8, 3), portable(256, 256, 32, 8, 3)),  # its 160 KiB hold a third stage
    "hopper": (portable(128, 256, 64, 8, 4),),
}
# What a tile of twice the area is taken to gain. An H100 shows 1.2 to 1.3. AMD's model, Origami, gives 1.1 to 1.5.
_GAIN_PER_DOUBLING = 1.25

# What `halfwide tune` tries besides the tiles above. Tuning tables name these, so a tile that was released stays.
_WMMA_EXTRAS = (
    portable(16, 64, 64, 4, 1),
    portable(64, 64, 64, 4, 1),
    portable(16, 32, 128, 2, 2),
    portable(16, 64, 128, 4, 2),
    portable(32, 64, 64, 4, 2),
    portable(64, 128, 64, 8, 1),
    portable(128, 64, 32, 4, 2),
)
_EXTRAS = {
    "cdna": (
        portable(16, 32, 256, 2, 2),
        portable(16, 128, 128, 4, 2),
        portable(32, 64, 128, 4, 2),
        portable(64, 128, 128, 4, 2),
        portable(128, 128, 128, 8, 2),
        portable(128, 256, 64, 8, 2),
        portable(256, 128, 64, 8, 2),
        portable(256, 256, 64, 8, 2),
    ),
    "rdna2": (portable(16, 32, 64, 2, 1), portable(16, 128, 16, 4, 1), portable(64, 64, 16, 4, 1)),
    "rdna3": (*_WMMA_EXTRAS, portable(128, 128, 32, 8, 1)),
    "rdna4": (*_WMMA_EXTRAS, portable(128, 128, 64, 8, 1), portable(128, 128, 64, 8, 2)),
    "ampere": (
        portable(16, 16, 256, 2, 4),
        portable(16, 32, 256, 4, 3),
        portable(32, 64, 128, 4, 4),
        portable(64, 128, 64, 4, 4),
        portable(128, 128, 64, 4, 3),
        portable(128, 256, 64, 8, 3),
    ),
    "hopper": (
        portable(16, 16, 256, 2, 6),
        portable(16, 64, 256, 4, 3, swap_ab=True),
        portable(32, 64, 128, 4, 4, swap_ab=True),
        portable(64, 32, 128, 4, 8),
        portable(64, 128, 128, 4, 3),
        portable(128, 256, 64, 8, 4),
    ),
    "blackwell": (portable(64, 128, 128, 4, 4), portable(128, 256, 64, 8, 4)),
}


def _fits(tile: Config, hardware: Hardware) -> bool:
    buffers = (
        max(1, tile.num_stages - 1) if hardware.vendor == "amd" else tile.num_stages
    )  # AMD keeps one stage in registers
    return buffers * (tile.block_m + tile.block_n) * tile.block_k * 2 <= hardware.shared_memory


def tiles_for(hardware: Hardware) -> ConfigTable:
    """An unknown GPU, or one with less shared memory than its kin, gets the safe tile alone."""
    table = _TABLES.get(hardware.family)
    return table if table and all(_fits(tile, hardware) for _, tile in table) else ((ANY_ROWS, SAFE_TILE),)


def has_async_copy(hardware: Hardware) -> bool:
    """Whether Triton's pipeline loads straight to LDS."""
    return hardware.arch == "gfx950" and triton_release() >= (3, 8)


def _listed_large_tiles(hardware: Hardware) -> list[Config]:
    tiles = _LARGE_TILES.get(hardware.arch) or _LARGE_TILES.get(hardware.family, ())
    return [tile for tile in tiles if _fits(tile, hardware)]


def large_tiles(hardware: Hardware) -> list[Config]:
    """On AMD without async copy, a third stage keeps no more loads in flight, and only costs registers."""
    tiles = _listed_large_tiles(hardware)
    if hardware.vendor != "amd" or has_async_copy(hardware):
        return tiles
    return [replace(tile, num_stages=2) for tile in tiles]


def loads_wide(matrix: Matrix) -> bool:
    """Whether it is all whole, aligned runs of 16 bytes. Narrower loads need a register for each element's address."""
    run = matrix.columns if matrix.column_stride == 1 else matrix.rows
    return matrix.vectorized and run % 8 == 0


def _spills(hardware: Hardware, tile: Config, a: Matrix, b: Matrix) -> bool:
    """gfx942 transposes in registers an operand whose K is not dense. The widest tile has room for B with no tail."""
    if hardware.arch != "gfx942" or not is_widest(tile):
        return False
    return a.column_stride != 1 or (b.row_stride != 1 and b.rows % tile.block_k != 0)


def large_tiles_for(hardware: Hardware, a: Matrix, b: Matrix) -> list[Config]:
    """Those that have the registers for these operands of `a @ b`."""
    if not (loads_wide(a) and loads_wide(b)):
        return []
    return [tile for tile in large_tiles(hardware) if not _spills(hardware, tile, a, b)]


def is_widest(tile: Config) -> bool:
    return tile.block_m * tile.block_n >= WIDEST_TILE


def fills_registers(tile: Config, hardware: Hardware) -> bool:
    """Whether its accumulator takes half of a thread's 256 registers."""
    return tile.block_m * tile.block_n >= 128 * tile.num_warps * hardware.wave_size


def fastest_tile(hardware: Hardware, tiles: Sequence[Config], rows: int, columns: int, outputs: int = 1) -> Config:
    """For so many `outputs` of one shape. A larger tile wins unless padding and idle compute units cost it its gain."""

    def time(tile: Config) -> float:
        count = outputs * ceil_div(rows, tile.block_m) * ceil_div(columns, tile.block_n)
        area = tile.block_m * tile.block_n
        return ceil_div(count, hardware.compute_units) * area / math.pow(_GAIN_PER_DOUBLING, math.log2(area))

    return min(tiles, key=time)


def tiles_to_try(hardware: Hardware) -> list[Config]:
    """The portable kernel's tiles for tuning."""
    extras = [tile for tile in _EXTRAS.get(hardware.family, ()) if _fits(tile, hardware)]
    table = [tile for _, tile in tiles_for(hardware)]
    return list(dict.fromkeys(table + large_tiles(hardware) + _listed_large_tiles(hardware) + extras))


def tile_for_rows(hardware: Hardware, rows: int, k_chunk: int = 0) -> Config:
    """The table's tile for an output of this many rows, among those that have room for promotion."""
    table = [(most_rows, tile) for most_rows, tile in tiles_for(hardware) if has_registers(tile, k_chunk)]
    _, largest = table[-1]
    tile = next((tile for most_rows, tile in table if rows <= most_rows), largest)
    if k_chunk and tile == largest:
        tile = _PROMOTED_TILES.get(hardware.family, tile)
    return replace(tile, k_chunk=k_chunk)
