"""The host's side of the Gluon kernels for Hopper: where they run, their tiles, and each tile's measured speed."""

from dataclasses import dataclass
from typing import Any, Self

from halfwide.dispatch.toolchain import refuse_gluon
from halfwide.hardware import Hardware
from halfwide.tiling.configs import Config


@dataclass(frozen=True, kw_only=True)
class Sm90Tile:
    """The compile-time constants that `kernels.sm90` reads. A tile is [block_m, block_n + edge_n].

    Triton's blocks are powers of two. The edge is a second, narrower block with an accumulator of its own, which allows
    widths such as 128 + 32.
    """

    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    a_k_major: bool  # K is the dense dimension of A
    b_k_major: bool
    subtile_n: int  # columns that the epilogue stores at a time
    edge_n: int = 0
    group_m: int = 16
    epilogue_stages: int = 2  # shared-memory buffers for TMA stores
    add_in_l2: bool = False  # the store is a TMA reduction, which adds to the old values
    add_in_registers: bool = False
    swizzle_n: int = 0  # columns in 128 bytes, if the output's descriptor splits each row into such runs

    @classmethod
    def of(cls, config: Config, **fields: Any) -> Self:
        """The config's sizes and stages, with its `block_n` cut into a power of two and the edge."""
        block_n = 1 << config.block_n.bit_length() - 1
        widths: dict[str, Any] = {"block_n": block_n, "edge_n": config.block_n - block_n}
        return cls(block_m=config.block_m, block_k=config.block_k, num_stages=config.num_stages, **widths, **fields)


def sm90(block_m: int, block_n: int, block_k: int, num_warps: int, num_stages: int) -> Config:
    return Config("sm90", block_m, block_n, block_k, num_warps, num_stages)


# Nanoseconds for each step of K on an H100, by (block_m, block_n).
_STEP_NS = {
    (64, 32): 2.6,
    (64, 64): 2.9,
    (64, 80): 3.1,
    (64, 96): 3.2,
    (64, 128): 3.6,
    (64, 160): 4.2,
    (64, 192): 5.0,
    (128, 96): 4.7,
    (128, 128): 5.6,
    (128, 160): 7.1,
    (128, 192): 7.9,
    (128, 256): 10.0,
    (128, 320): 13.4,
}


def step_nanoseconds(config: Config) -> float:
    return _STEP_NS[config.block_m, config.block_n]


def refuse_sm90(hardware: Hardware) -> str | None:
    """Why no sm90 kernel can run, whatever its operands."""
    if not hardware.has_wgmma:
        return f"it needs Hopper's WGMMA, which {hardware.arch} lacks"
    return refuse_gluon()
