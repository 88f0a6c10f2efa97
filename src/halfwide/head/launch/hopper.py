"""Launching the Hopper kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from halfwide.dispatch.descriptors import Fitted
from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.launch.common import launch_options
from halfwide.gemm.problem import Matrix
from halfwide.gemm.tiles import Config, StagedTile
from halfwide.head.launch.tokens import small_launcher
from halfwide.head.problem import Problem

_ADDED_ROWS = 4  # of a tile, in one program of `add_parts`


def bind_logits(problem: Problem, config: Config, form: Any, rank: int) -> Callable[..., None]:
    from halfwide.head.kernels import hopper

    tile = StagedTile(config.block_m, config.block_n, config.block_k, config.stages, True, True, strip=64)
    factors = [Fitted(tile.rows, tile.depth), Fitted(tile.columns, tile.depth)]
    fixed = {"K": problem.weight.columns, "RANK": rank, "FORM": form, "TILE": tile}
    options, describers = launch_options(problem.hardware, config), [*factors, *factors, Fitted(tile.rows, tile.strip)]
    launch = make_launcher(hopper.logit_tiles, problem.device, fixed, options, describers)

    def make_logits(hidden: Tensor, weight: Tensor, low: Any, up: Any, out: Tensor | None, *rest: Any) -> None:
        # A descriptor can't be None, so one that goes unused describes the hidden states or the weight.
        unused = (low, up) if rank else (hidden, weight)
        launch(problem.hardware.compute_units, hidden, weight, *unused, hidden if out is None else out, *rest)

    return make_logits


def bind_product(
    problem: Problem, config: Config, b: Matrix, out: Matrix, to_classes: bool, accumulate: bool
) -> Callable[..., None]:
    from halfwide.head.kernels import hopper, parts

    columns, programs = 1 << config.block_n.bit_length() - 1, problem.hardware.compute_units
    shape, strip = (config.block_m, columns, config.block_k, config.stages), 128 // out.dtype.itemsize
    tile = StagedTile(*shape, not to_classes, False, strip, accumulate, edge=config.block_n - columns)
    left = Fitted(tile.depth, tile.rows) if to_classes else Fitted(tile.rows, tile.depth)
    right, written = Fitted(tile.depth, tile.columns), Fitted(tile.rows, tile.strip)
    describers = [left, right, Fitted(tile.depth, tile.edge) if tile.edge else right, written, written]
    fixed = {"N": out.columns, "row_stride": out.row_stride, "TILE": tile, "PART": replace(tile, add_in_l2=False)}
    launch = make_launcher(
        hopper.gradient_product, problem.device, fixed, launch_options(problem.hardware, config), describers
    )
    pitch = 2 * columns if tile.edge else columns
    sizes: dict[str, Any] = {"N": out.columns, "programs": programs, "TILE": tile, "PITCH": pitch, "ROWS": _ADDED_ROWS}
    add_parts = small_launcher(parts.add_parts, problem, **sizes)

    def multiply(gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, gain: Tensor | None, spare: Any) -> None:
        if to_classes:
            launch(programs, gradient, b, b, out, out, out, live, gain, out.shape[0])
        else:
            launch(programs, gradient, b, b, out, spare.view(-1, pitch), out, live, gain, b.shape[0])
            add_parts(programs * tile.rows // _ADDED_ROWS, spare, out, live, b.shape[0])

    return multiply
