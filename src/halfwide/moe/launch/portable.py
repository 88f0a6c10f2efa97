"""Launching the portable GEMMs."""

from dataclasses import replace
from typing import Any

from halfwide.dispatch.launcher import make_launcher
from halfwide.grouped import problem as grouped
from halfwide.grouped.configs import most_tiles
from halfwide.grouped.launch.portable import layout_arguments, streams_weights
from halfwide.moe.configs import Step
from halfwide.moe.launch.common import Layer, Matmul
from halfwide.tiling.configs import fills_registers
from halfwide.tiling.launch import index_type, launch_options, tile_arguments

_SUBTILE_ELEMENTS = 32  # that a thread has of one subtile, in the epilogue of "dact"
_TIGHT_SUBTILE_ELEMENTS = 16  # on AMD, beside the widest accumulator. With 32, spills can reach the main loop.


def bind_matmul(gemm: grouped.Problem, step: Step, layer: Layer) -> Matmul:
    from halfwide.moe.kernels.portable import moe_matmul

    tile = step.tile
    widest = replace(gemm.y, row_stride=2 * gemm.y.columns) if step.name == "dact" else gemm.y  # `pre`
    threads = tile.num_warps * gemm.hardware.wave_size
    is_tight = gemm.hardware.vendor == "amd" and fills_registers(tile, gemm.hardware)
    elements = _TIGHT_SUBTILE_ELEMENTS if is_tight else _SUBTILE_ELEMENTS
    fixed = layout_arguments(gemm) | {
        **tile_arguments(gemm.hardware, tile, streams_weights(gemm, tile)),
        "STEP": step.name,
        "GATHERS": step.gathers,
        "SUBTILE_N": min(elements * threads // tile.block_m, tile.block_n),
        "LAYER": layer,
        "INDEX": index_type((gemm.x, widest, gemm.experts.matrix), tile),
    }
    kernel = make_launcher(moe_matmul, gemm.device, fixed, launch_options(gemm.hardware, tile))

    def launch(*arguments: Any) -> None:
        *tensors, _, slots = arguments  # the card deals out these tiles, so they need no counter
        kernel(most_tiles(gemm, tile, slots), *tensors, slots)

    return launch
