"""What the launches of all GEMMs share: those of `mm`, of the head and of the experts."""

from collections.abc import Iterable
from typing import Any

from halfwide.hardware import Hardware
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import Matrix
from halfwide.tiling.schedule import loop_flags

MAX_AMD_THREADS = 2**32 - 1  # HIP counts a grid in threads, and in 32 bits


def refuse_size(limit: int, *dimensions: int) -> str | None:
    return f"a dimension is over {limit}; split the call" if max(dimensions) > limit else None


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


def tile_arguments(hardware: Hardware, config: Config, reads_b_once: bool = False) -> dict[str, Any]:
    """A portable kernel's constants that follow from its config. Each kernel gets those of them that it names."""
    return {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "K_CHUNK": config.k_chunk,
        "SPLIT_K": config.split_k,
        "LOOP": loop_flags(hardware, config, reads_b_once),
        "NUM_XCDS": hardware.xcds,
    }


def stride_arguments(**matrices: Matrix) -> dict[str, int]:
    """For a matrix given as `a`, a kernel's `a_row_stride` and `a_column_stride`."""
    rows = {f"{name}_row_stride": matrix.row_stride for name, matrix in matrices.items()}
    return rows | {f"{name}_column_stride": matrix.column_stride for name, matrix in matrices.items()}


def index_type(matrices: Iterable[Matrix], config: Config) -> Any:
    """32-bit offsets save registers, and on AMD they are what allows buffer loads. Masked lanes reach past the end."""
    import triton.language as tl

    padding = max(config.block_m, config.block_n, config.block_k)
    reach = max(matrix.span + padding * (matrix.row_stride + matrix.column_stride) for matrix in matrices)
    return tl.int32 if reach < 2**31 else tl.int64
