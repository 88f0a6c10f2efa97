"""Launching the portable kernels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.head.blocking import stored_width
from halfwide.head.problem import ALIGN, Problem
from halfwide.head.steps import Panel
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import index_type, launch_options, stride_arguments, tile_arguments
from halfwide.tiling.operands import DECODE_ROWS, Matrix

THREADS = 128


def bind_small(
    kernel: Any, problem: Problem, threads: int = THREADS, asserts: bool = False, **fixed: Any
) -> Callable[..., None]:
    """The launcher of a kernel that is no GEMM. Its `tl.device_assert`s are compiled only with `asserts`."""
    options = {"num_warps": threads // problem.hardware.wave_size, "enable_fp_fusion": False}
    if asserts:
        options |= {"debug": True, "sanitize_overflow": False}
    return make_launcher(kernel, problem.device, fixed, options)


def _divisor(*values: int) -> int:
    return 1 if any(value % 8 for value in values) else 8


def _rows(count: int, stride: int, problem: Problem) -> Matrix:
    """Stands for a buffer whose rows lie this far apart, in the choice between 32-bit and 64-bit offsets."""
    return Matrix(count, columns=1, row_stride=stride, column_stride=1, dtype=problem.weight.dtype, aligned=True)


def bind_logits(problem: Problem, config: Config, rank: int) -> Callable[..., None]:
    """Gives a function of a panel, `out`, `some_logits`, and the arguments from `targets` to `floor_stride`."""
    from halfwide.head.kernels.portable import logit_tiles

    weight = problem.weight
    out_stride = weight.rows + ALIGN if problem.backward or problem.flags.saves_exp else 0
    out_stride = stored_width(weight.rows) if problem.flags.stores_logits else out_stride
    by_token = _rows(problem.tokens, max(weight.columns, rank, out_stride), problem)
    is_decode = problem.tokens <= config.block_m <= DECODE_ROWS and not problem.backward
    fixed = {
        "K": weight.columns,
        "RANK": rank,
        "row_stride": weight.row_stride,
        "column_stride": weight.column_stride,
        **tile_arguments(problem.hardware, config, reads_b_once=is_decode and weight.vectorized),
        "EVEN_K": weight.columns % config.block_k == 0,
        "DIVISOR": _divisor(weight.columns, weight.row_stride),
        "FLAGS": problem.flags,
        "INDEX": index_type((weight, by_token, _rows(weight.rows, rank, problem)), config),
    }
    kernel = make_launcher(logit_tiles, problem.device, fixed, launch_options(problem.hardware, config))

    def launch(panel: Panel, out: Tensor | None, some: Tensor | None, *rest: Any) -> None:
        programs = ceil_div(panel.hidden.shape[0], config.block_m) * ceil_div(panel.weight.shape[0], config.block_n)
        stored = out if some is None else some
        stride = 0 if stored is None else stored.stride(0)
        kernel(programs, panel.hidden, panel.weight, panel.lora_xa, panel.lora_b, out, panel.bias, *rest, some, stride)

    return launch


def bind_gemm(problem: Problem, config: Config, b: Matrix, out: Matrix, is_wgrad: bool) -> Callable[..., None]:
    from halfwide.head.kernels.portable import gradient_gemm

    fixed = {
        "N": out.columns,
        **stride_arguments(b=b, out=out),
        "WGRAD": is_wgrad,
        "ACCUMULATE": out.dtype.itemsize == 4,
        **tile_arguments(problem.hardware, config),
        "DIVISOR": _divisor(out.columns, b.row_stride, out.row_stride),
        "INDEX": index_type((_rows(problem.tokens, problem.weight.rows + ALIGN, problem), b, out), config),
    }
    kernel = make_launcher(gradient_gemm, problem.device, fixed, launch_options(problem.hardware, config))

    def launch(
        dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, inv_scale: Tensor | None, workspace: Any
    ) -> None:
        rows, columns = out.shape
        programs = ceil_div(rows, config.block_m) * ceil_div(columns, config.block_n)
        kernel(programs, dlogits, b, out, live_count, inv_scale, rows if is_wgrad else b.shape[0], dlogits.stride(0))

    return launch
