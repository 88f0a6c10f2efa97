"""Launching the sm90 kernels. The launchers take what those of `portable` do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.head.launch.portable import bind_small
from halfwide.head.problem import Problem
from halfwide.head.steps import Panel
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import launch_options
from halfwide.tiling.operands import Matrix
from halfwide.tiling.sm90 import Sm90Tile

_ROWS = 4  # of a tile, in one program of `reduce_tail`


def bind_logits(problem: Problem, config: Config, rank: int) -> Callable[..., None]:
    from halfwide.head.kernels.sm90 import logit_tiles

    subtile_n = 32 if problem.flags.stores_logits else 64  # 128 bytes
    tile = Sm90Tile.of(config, a_k_major=True, b_k_major=True, subtile_n=subtile_n)
    a, b = Describer((tile.block_m, tile.block_k)), Describer((tile.block_n, tile.block_k))
    describers = a, b, a, b, Describer((tile.block_m, tile.subtile_n))
    fixed = {"K": problem.weight.columns, "RANK": rank, "FLAGS": problem.flags, "TILE": tile}
    kernel = make_launcher(logit_tiles, problem.device, fixed, launch_options(problem.hardware, config), describers)

    def launch(panel: Panel, out: Tensor | None, some: Tensor | None, *rest: Any) -> None:
        # A descriptor can't be None, so one that goes unused describes the hidden states or the weight.
        lora = (panel.lora_xa, panel.lora_b) if rank else (panel.hidden, panel.weight)
        out = panel.hidden if out is None else out
        stride = None if some is None else some.stride(0)
        kernel(problem.hardware.compute_units, panel.hidden, panel.weight, *lora, out, panel.bias, *rest, some, stride)

    return launch


def bind_gemm(problem: Problem, config: Config, b: Matrix, out: Matrix, is_wgrad: bool) -> Callable[..., None]:
    from halfwide.head.kernels.sm90 import gradient_gemm
    from halfwide.head.kernels.stream_k import reduce_tail

    subtile_n = 128 // out.dtype.itemsize
    is_fp32 = out.dtype.itemsize == 4
    tile = Sm90Tile.of(config, a_k_major=not is_wgrad, b_k_major=False, subtile_n=subtile_n, add_in_l2=is_fp32)
    a_blocks = Describer((tile.block_k, tile.block_m) if is_wgrad else (tile.block_m, tile.block_k))
    b_blocks = Describer((tile.block_k, tile.block_n))
    edge_blocks = Describer((tile.block_k, tile.edge_n)) if tile.edge_n else b_blocks
    subtiles = Describer((tile.block_m, tile.subtile_n))
    describers = a_blocks, b_blocks, edge_blocks, subtiles, subtiles
    fixed = {"N": out.columns, "row_stride": out.row_stride, "TILE": tile, "SLOT_TILE": replace(tile, add_in_l2=False)}
    kernel = make_launcher(gradient_gemm, problem.device, fixed, launch_options(problem.hardware, config), describers)
    programs = problem.hardware.compute_units
    slot_n = 2 * tile.block_n if tile.edge_n else tile.block_n  # a power of two
    reduce = bind_small(reduce_tail, problem, N=out.columns, programs=programs, TILE=tile, SLOT_N=slot_n, ROWS=_ROWS)

    def launch(
        dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, inv_scale: Tensor | None, workspace: Any
    ) -> None:
        # Five descriptors come first: of dlogits, b, b's edge, out and the workspace. Then `out` is a plain pointer.
        if is_wgrad:  # it has no tail, and `out` stands in for the workspace
            kernel(programs, dlogits, b, b, out, out, out, live_count, inv_scale, out.shape[0])
        else:
            kernel(programs, dlogits, b, b, out, workspace.view(-1, slot_n), out, live_count, inv_scale, b.shape[0])
            reduce(programs * tile.block_m // _ROWS, workspace, out, live_count, b.shape[0])

    return launch
