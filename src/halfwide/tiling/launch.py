"""What the launches of all GEMMs share: those of `mm`, of the head and of the experts."""

from collections.abc import Iterable
from typing import Any

from halfwide.hardware import Hardware
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import Matrix

MAX_AMD_THREADS = 2**32 - 1  # HIP counts a grid in threads, and in 32 bits


def refuse_grid(hardware: Hardware, programs: int, config: Config) -> str | None:
    if hardware.vendor == "amd":
        fits = programs * config.num_warps * hardware.wave_size <= MAX_AMD_THREADS
    else:
        fits = programs < 2**31
    return None if fits else "the result has more tiles than one grid can hold; split the call"


def launch_options(hardware: Hardware, config: Config) -> dict[str, Any]:
    # Left to fuse multiplies and adds, the compiler could round the epilogue differently in each tile's binary.
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, "enable_fp_fusion": False}
    if hardware.family == "cdna":
        options["matrix_instr_nonkdim"] = 16  # one instruction for every tile, or a row's bits would depend on it
        options["waves_per_eu"] = 2  # caps a wave at 256 registers, so that a second can hide its loads
    return options


def index_type(matrices: Iterable[Matrix], config: Config) -> Any:
    """32-bit offsets save registers, and on AMD they are what allows buffer loads. Masked lanes reach past the end."""
    import triton.language as tl

    padding = max(config.block_m, config.block_n, config.block_k)
    reach = max(matrix.span + padding * (matrix.row_stride + matrix.column_stride) for matrix in matrices)
    return tl.int32 if reach < 2**31 else tl.int64
