"""Launching the Hopper kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.head.launch.tokens import small_launcher
from halfwide.head.problem import Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import launch_options
from halfwide.tiling.operands import Matrix
from halfwide.tiling.sm90 import Sm90Tile

_ADDED_ROWS = 4  # of a tile, in one program of `add_parts`


def bind_logits(problem: Problem, config: Config, form: Any, rank: int) -> Callable[..., None]:
    from halfwide.head.kernels import sm90

    tile = Sm90Tile(
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        num_stages=config.num_stages,
        a_k_major=True,
        b_k_major=True,
        subtile_n=64,
    )
    factors = [Describer((tile.block_m, tile.block_k)), Describer((tile.block_n, tile.block_k))]
    fixed = {"K": problem.weight.columns, "RANK": rank, "FORM": form, "TILE": tile}
    options, describers = (
        launch_options(problem.hardware, config),
        [*factors, *factors, Describer((tile.block_m, tile.subtile_n))],
    )
    launch = make_launcher(sm90.logit_tiles, problem.device, fixed, options, describers)

    def make_logits(hidden: Tensor, weight: Tensor, low: Any, up: Any, out: Tensor | None, *rest: Any) -> None:
        # A descriptor can't be None, so one that goes unused describes the hidden states or the weight.
        unused = (low, up) if rank else (hidden, weight)
        launch(problem.hardware.compute_units, hidden, weight, *unused, hidden if out is None else out, *rest)

    return make_logits


def bind_product(
    problem: Problem, config: Config, b: Matrix, out: Matrix, to_classes: bool, accumulate: bool
) -> Callable[..., None]:
    from halfwide.head.kernels import parts, sm90

    columns, programs = 1 << config.block_n.bit_length() - 1, problem.hardware.compute_units
    tile = Sm90Tile(
        block_m=config.block_m,
        block_n=columns,
        block_k=config.block_k,
        num_stages=config.num_stages,
        a_k_major=not to_classes,
        b_k_major=False,
        subtile_n=128 // out.dtype.itemsize,
        add_in_l2=accumulate,
        edge_n=config.block_n - columns,
    )
    left = Describer((tile.block_k, tile.block_m)) if to_classes else Describer((tile.block_m, tile.block_k))
    right, written = Describer((tile.block_k, tile.block_n)), Describer((tile.block_m, tile.subtile_n))
    describers = [left, right, Describer((tile.block_k, tile.edge_n)) if tile.edge_n else right, written, written]
    fixed = {"N": out.columns, "row_stride": out.row_stride, "TILE": tile, "PART": replace(tile, add_in_l2=False)}
    launch = make_launcher(
        sm90.gradient_product, problem.device, fixed, launch_options(problem.hardware, config), describers
    )
    pitch = 2 * columns if tile.edge_n else columns
    sizes: dict[str, Any] = {"N": out.columns, "programs": programs, "TILE": tile, "PITCH": pitch, "ROWS": _ADDED_ROWS}
    add_parts = small_launcher(parts.add_parts, problem, **sizes)

    def multiply(gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, gain: Tensor | None, spare: Any) -> None:
        if to_classes:
            launch(programs, gradient, b, b, out, out, out, live, gain, out.shape[0])
        else:
            launch(programs, gradient, b, b, out, spare.view(-1, pitch), out, live, gain, b.shape[0])
            add_parts(programs * tile.block_m // _ADDED_ROWS, spare, out, live, b.shape[0])

    return multiply
