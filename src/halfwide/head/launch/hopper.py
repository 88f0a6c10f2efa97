"""Launching the Hopper kernels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfwide.dispatch.descriptors import Fitted
from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.launch.common import launch_options
from halfwide.gemm.problem import Matrix
from halfwide.gemm.tiles import Config, StagedTile
from halfwide.head.problem import Problem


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
    from halfwide.head.kernels import hopper

    shape = config.block_m, config.block_n, config.block_k, config.stages
    tile = StagedTile(*shape, not to_classes, False, 128 // out.dtype.itemsize, accumulate)
    left = Fitted(tile.depth, tile.rows) if to_classes else Fitted(tile.rows, tile.depth)
    describers = [left, Fitted(tile.depth, tile.columns), Fitted(tile.rows, tile.strip)]
    fixed = {"N": out.columns, "row_stride": out.row_stride, "TILE": tile}
    launch = make_launcher(
        hopper.gradient_product, problem.device, fixed, launch_options(problem.hardware, config), describers
    )

    def multiply(gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, gain: Tensor | None) -> None:
        launch(problem.hardware.compute_units, gradient, b, out, out, live, gain, len(out if to_classes else b))

    return multiply
