"""Launching the portable kernels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.head.problem import LINE, Problem
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import index_type, launch_options
from halfwide.tiling.operands import Matrix


def _divisor(*values: int) -> int:
    return 1 if any(value % 8 for value in values) else 8


def bind_logits(problem: Problem, config: Config, form: Any, rank: int) -> Callable[..., None]:
    from halfwide.head.kernels import portable

    weight = problem.weight
    pitch = weight.rows + LINE if problem.backward or problem.keeps else 0
    by_token = Matrix(problem.tokens, 1, max(weight.columns, rank, pitch), 1, weight.dtype, True)
    adapter = Matrix(weight.rows, 1, rank, 1, weight.dtype, True)
    fixed = {
        "K": weight.columns,
        "RANK": rank,
        "row_stride": weight.row_stride,
        "column_stride": weight.column_stride,
        "BLOCK_M": config.block_m,
        "BLOCK_K": config.block_k,
        "EVEN_K": weight.columns % config.block_k == 0,
        "DIVISOR": _divisor(weight.columns, weight.row_stride),
        "FORM": form,
        "INDEX": index_type((weight, by_token, adapter), config),
        "NUM_XCDS": problem.hardware.xcds,
    }
    launch = make_launcher(portable.logit_tiles, problem.device, fixed, launch_options(problem.hardware, config))

    def make_logits(hidden: Tensor, weight: Tensor, low: Any, up: Any, out: Tensor | None, *rest: Any) -> None:
        programs = ceil_div(len(hidden), config.block_m) * ceil_div(len(weight), LINE)
        launch(programs, hidden, weight, low, up, out, *rest, 0 if out is None else out.stride(0))

    return make_logits


def bind_product(
    problem: Problem, config: Config, b: Matrix, out: Matrix, to_classes: bool, accumulate: bool
) -> Callable[..., None]:
    from halfwide.head.kernels import portable

    gradient = Matrix(problem.tokens, 1, problem.weight.rows + LINE, 1, b.dtype, True)
    fixed = {
        "N": out.columns,
        "b_row_stride": b.row_stride,
        "b_column_stride": b.column_stride,
        "out_row_stride": out.row_stride,
        "out_column_stride": out.column_stride,
        "TO_CLASSES": to_classes,
        "ACCUMULATE": accumulate,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "DIVISOR": _divisor(out.columns, b.row_stride, out.row_stride),
        "INDEX": index_type((gradient, b, out), config),
        "NUM_XCDS": problem.hardware.xcds,
    }
    launch = make_launcher(portable.gradient_product, problem.device, fixed, launch_options(problem.hardware, config))

    def multiply(gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, gain: Tensor | None, spare: Any) -> None:
        programs = ceil_div(len(out), config.block_m) * ceil_div(out.shape[1], config.block_n)
        launch(programs, gradient, b, out, live, gain, len(out if to_classes else b), gradient.stride(0))

    return multiply
