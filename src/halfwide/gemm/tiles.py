"""The tiles that each GPU is given."""

import sys
from dataclasses import dataclass

from halfwide.hardware import Hardware

ANY_ROWS = sys.maxsize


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

    def tunable(self) -> dict[str, str | int | bool]:
        """What a tuning table may hold. The chunk decides the result's bits, so it is left out."""
        return {name: value for name, value in vars(self).items() if name != "chunk"}


@dataclass(frozen=True)
class StagedTile:
    """The compile-time constants that `kernels.ring` and `kernels.staging` read."""

    rows: int
    columns: int
    depth: int
    stages: int
    a_along_k: bool
    b_along_k: bool
    strip: int  # columns that are sent out at a time
    add_in_l2: bool = False
    add_in_registers: bool = False
    band: int = 16
    buffers: int = 2
    line: int = 0  # columns in 128 bytes, where the output's descriptor splits rows into such lines
    edge: int = 0


def portable(block_m: int, block_n: int, block_k: int, warps: int, stages: int, swap: bool = False) -> Config:
    return Config("portable", block_m, block_n, block_k, warps, stages, swap)


Ladder = tuple[tuple[int, Config], ...]  # (the most rows, the tile for them), in rising order

# Narrow tiles stream a weight with enough programs to fill the card. Wide ones reuse what they load.
_CDNA = ((16, portable(16, 64, 128, 4, 2)), (64, portable(64, 64, 128, 4, 2)), (512, portable(128, 128, 64, 8, 2)))
_WMMA = ((16, portable(16, 64, 64, 4, 1)), (64, portable(64, 64, 64, 4, 1)))

# By architecture, else by family. One ladder's tiles all compile to the same matrix instruction, which is what batch
# invariance rests on. Each is the largest that spills no registers on any supported Triton.
_LADDERS: dict[str, Ladder] = {
    "cdna": (*_CDNA, (ANY_ROWS, portable(256, 128, 64, 8, 2))),
    "gfx950": (*_CDNA, (ANY_ROWS, portable(256, 128, 64, 8, 3))),  # its 160 KiB hold a third stage
    # No matrix cores: operands sit in registers as FP32, so K is walked in short steps.
    "rdna2": (
        (16, portable(16, 64, 32, 4, 1)),
        (64, portable(32, 64, 16, 4, 1)),
        (ANY_ROWS, portable(128, 64, 16, 8, 1)),
    ),
    "rdna3": (*_WMMA, (ANY_ROWS, portable(128, 128, 32, 8, 1))),  # its WMMA holds each operand twice
    "rdna4": (*_WMMA, (ANY_ROWS, portable(128, 128, 64, 8, 1))),
    "ampere": (
        (16, portable(16, 64, 128, 4, 4)),
        (64, portable(64, 64, 64, 4, 4)),
        (ANY_ROWS, portable(128, 128, 32, 8, 4)),
    ),
    "hopper": (
        (16, portable(16, 64, 128, 4, 4, swap=True)),
        (64, portable(64, 64, 128, 4, 4)),
        (ANY_ROWS, portable(128, 128, 64, 8, 4)),
    ),
    # Under 64 rows Triton would drop to Ampere's instruction.
    "blackwell": ((64, portable(64, 64, 128, 4, 4)), (ANY_ROWS, portable(128, 128, 64, 8, 4))),
}
SAFE_TILE = portable(64, 64, 32, 4, 2)  # fits in 48 KiB

# What `halfwide tune` tries besides the ladder. Tables name these, so a tile that was released stays.
_WMMA_EXTRAS = (
    portable(16, 32, 128, 2, 2),
    portable(16, 64, 128, 4, 2),
    portable(32, 64, 64, 4, 2),
    portable(64, 128, 64, 8, 1),
    portable(128, 64, 32, 4, 2),
    portable(128, 128, 32, 8, 2),
)
_EXTRAS = {
    "cdna": (
        portable(16, 32, 256, 2, 2),
        portable(16, 128, 128, 4, 2),
        portable(32, 64, 128, 4, 2),
        portable(64, 128, 128, 4, 2),
        portable(128, 128, 128, 8, 2),
        portable(128, 256, 64, 8, 2),
        portable(256, 256, 64, 8, 2),
    ),
    "rdna2": (portable(16, 32, 64, 2, 1), portable(16, 128, 16, 4, 1), portable(64, 64, 16, 4, 1)),
    "rdna3": _WMMA_EXTRAS,
    "rdna4": _WMMA_EXTRAS,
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
        portable(16, 64, 256, 4, 3, swap=True),
        portable(32, 64, 128, 4, 4, swap=True),
        portable(64, 32, 128, 4, 8),
        portable(64, 128, 128, 4, 3),
        portable(128, 256, 64, 8, 4),
    ),
    "blackwell": (portable(64, 128, 128, 4, 4), portable(128, 256, 64, 8, 4)),
}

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


def _fits(tile: Config, hardware: Hardware) -> bool:
    buffers = max(1, tile.stages - 1) if hardware.vendor == "amd" else tile.stages  # AMD keeps one stage in registers
    return buffers * (tile.block_m + tile.block_n) * tile.block_k * 2 <= hardware.shared_memory


def tiles_for(hardware: Hardware) -> Ladder:
    """An unknown GPU, or one with less shared memory than its kin, gets the safe tile alone."""
    ladder = _LADDERS.get(hardware.arch) or _LADDERS.get(hardware.family)
    return ladder if ladder and all(_fits(tile, hardware) for _, tile in ladder) else ((ANY_ROWS, SAFE_TILE),)


def tiles_to_try(hardware: Hardware) -> list[Config]:
    """The portable kernel's tiles for tuning."""
    extras = [tile for tile in _EXTRAS.get(hardware.family, ()) if _fits(tile, hardware)]
    return [tile for _, tile in tiles_for(hardware)] + extras
