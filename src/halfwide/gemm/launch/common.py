"""What the launches of all products share: those of `mm`, of the head and of the experts."""

from collections.abc import Iterable
from typing import Any

from halfwide.gemm.problem import Matrix
from halfwide.gemm.tiles import Config
from halfwide.hardware import Hardware


def launch_options(hardware: Hardware, config: Config) -> dict[str, Any]:
    # Left to fuse multiplies and adds, the compiler could round the epilogue differently in each tile's binary.
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}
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
