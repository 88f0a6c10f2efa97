"""Launching the sm90 GEMMs."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from halfwide.dispatch.descriptors import Describer
from halfwide.dispatch.launcher import make_launcher
from halfwide.grouped import problem as grouped
from halfwide.grouped.launch import sm90 as grouped_sm90
from halfwide.grouped.launch.portable import layout_arguments
from halfwide.moe.configs import CONSUMER_ROWS, PRE_COLUMNS, Step
from halfwide.moe.launch.common import Layer, Matmul, Wgrad
from halfwide.moe.problem import Problem
from halfwide.tiling.launch import launch_options
from halfwide.tiling.operands import Matrix

_GATHER_WARPS = 2  # with the producer they make up one warpgroup, which has one count of registers
# For each thread of a warpgroup. Those of all three add up to 504.
_PRODUCER_REGISTERS = 40
_GATHER_REGISTERS = {"matmul": 72, "wgrad": 88}
_ALL_REGISTERS = 504
_GROUP_M = {"matmul": 16, "wgrad": 8}  # with fewer, the last rows of a long expert read its weight once more


@dataclass(frozen=True, kw_only=True)
class Tile(grouped_sm90.Tile, Layer):
    """The compile-time constants of the kernels in `kernels.sm90`."""

    step: str
    n: int  # the columns of all tiles together
    full_n: int  # `block_n` before a last tile is narrowed
    pre_features: int  # in "dact", the features in one stage of the pre-activation; elsewhere 0
    writes_out: bool
    writes_pre: bool
    # Of each partition of the kernel after its first consumer: any second one, any that gathers, and the producer.
    worker_warps: tuple[int, ...]
    worker_registers: tuple[int, ...]


def _workers(gemm: grouped.Problem, step: Step) -> dict[str, Any]:
    """A partition with nothing to do gets one warp, which would otherwise be padding."""
    registers = _GATHER_REGISTERS["wgrad" if gemm.wgrad else "matmul"] if step.gathers else _PRODUCER_REGISTERS
    workers = [(_GATHER_WARPS if step.gathers else 1, registers), (1, registers)]
    if not gemm.wgrad:
        has_two = step.tile.block_m > CONSUMER_ROWS
        workers.insert(0, (4, (_ALL_REGISTERS - registers) // 2) if has_two else (1, registers))
    warps, counts = zip(*workers, strict=True)
    return {"worker_warps": warps, "worker_registers": counts}


def _tile(problem: Problem, gemm: grouped.Problem, step: Step, layer: Layer, gathered: str) -> Tile:
    pre_features = PRE_COLUMNS // (2 if layer.gated else 1)
    plain = grouped_sm90.tile_for(gemm, step.tile, {"up": PRE_COLUMNS, "dact": pre_features}.get(step.name, 64))
    plain = replace(
        plain,
        group_m=plain.group_m if gemm.accumulate else _GROUP_M["wgrad" if gemm.wgrad else "matmul"],
        zeroes_rest=not layer.routed and step.name in ("down", "dx"),
        gathered=gathered if step.gathers else "",
        gather_warps=_GATHER_WARPS if step.gathers else 0,
    )
    return Tile(
        **vars(plain) | vars(layer) | _workers(gemm, step),
        step=step.name,
        n=gemm.written.columns,
        full_n=plain.block_n,
        pre_features=pre_features if step.name == "dact" else 0,
        writes_out=step.name != "dact" or bool(problem.wanted and problem.wanted.down),
        writes_pre=step.name == "dact" or (step.name == "up" and problem.keeps),
    )


def _describers(gemm: grouped.Problem, tile: Tile) -> tuple[Describer, ...]:
    """For the first five arguments of `moe_matmul`. One that a step does not use describes its result."""
    from halfwide.grouped.kernels.ragged_tma import rows_describer
    from halfwide.moe.kernels.halves_tma import in_halves

    def rows(columns: int, halves: int, block_halves: int, block_columns: int) -> Describer:
        matrix = Matrix(gemm.y.rows, columns, columns, 1, gemm.y.dtype, aligned=True)
        block = block_halves, tile.block_m, block_columns
        return in_halves(rows_describer(matrix, block[1:]), block, halves, axis=-1)

    a, b, _ = grouped_sm90.describers(gemm, tile)
    if tile.step not in ("up", "dact"):
        out = rows(tile.n, 1, 1, tile.subtile_n)
        return a, b, out, out, out
    halves = 2 if tile.in_halves else 1
    ratio = 2 if tile.gated else 1
    inner = tile.n // ratio if tile.step == "up" else tile.n
    if tile.step == "up" and halves == 2 and tile.b_k_major:
        b = in_halves(b, (2, PRE_COLUMNS // 2, tile.block_k), 2, axis=-2)
    elif tile.step == "up" and halves == 2:
        b = in_halves(b, (2, tile.block_k, PRE_COLUMNS // 2), 2, axis=-1)
    pre_in = rows(ratio * inner, halves, halves, PRE_COLUMNS // halves)
    return a, b, pre_in, rows(inner, 1, 1, tile.subtile_n), rows(ratio * inner, halves, 1, tile.subtile_n)


def bind_matmul(problem: Problem, gemm: grouped.Problem, step: Step, layer: Layer) -> Matmul:
    from halfwide.moe.kernels.sm90 import moe_matmul

    tile = _tile(problem, gemm, step, layer, gathered="a")
    own = replace(tile, block_m=CONSUMER_ROWS)
    fixed = layout_arguments(gemm) | {"TILE": tile, "OWN_TILE": own, "LAST_TILE": replace(own, block_n=own.last_n)}
    options = launch_options(gemm.hardware, step.tile) | {"num_warps": 4}  # those of the first consumer
    options["enable_fp_fusion"] = step.name == "dact"  # its epilogue is the longest, and it promises no invariance
    kernel = make_launcher(moe_matmul, gemm.device, fixed, options, _describers(gemm, own))
    programs = gemm.hardware.compute_units
    is_dact = step.name == "dact"

    def launch(
        a: Tensor,
        out: Tensor,
        pre: Tensor | None,
        weighted: Tensor | None,
        dots: Tensor | None,
        base: Tensor,
        *rest: Any,
    ) -> None:
        pre = out if pre is None else pre
        results = (out if weighted is None else weighted, out) if is_dact else (out, pre)
        kernel(programs, a, base, pre, *results, a, dots, base, *rest)

    return launch


def bind_wgrad(problem: Problem, gemm: grouped.Problem, step: Step, layer: Layer) -> Wgrad:
    """`gemm` is as `oriented` gives it."""
    from halfwide.moe.kernels.sm90 import moe_wgrad

    if not step.gathers:
        return grouped_sm90.bind(gemm, step.tile)
    gathers_y = (step.name == "down_wgrad") != gemm.transposed
    tile = _tile(problem, gemm, step, layer, gathered="a" if gathers_y else "b")
    tiles = {"TILE": tile, "LAST_TILE": replace(tile, block_n=tile.last_n)}
    fixed = layout_arguments(gemm) | tiles | {"WIDTH": (gemm.y if gathers_y else gemm.x).columns}
    options = launch_options(gemm.hardware, step.tile)
    kernel = make_launcher(moe_wgrad, gemm.device, fixed, options, grouped_sm90.describers(gemm, tile))
    programs = gemm.hardware.compute_units

    def launch(
        x: Tensor, y: Tensor, base: Tensor, addresses: Tensor | None, routing: Tensor, bias: None, counter: Tensor
    ) -> None:
        by_token, by_row = (y, x) if gathers_y else (x, y)
        kernel(programs, y, x, base, by_token, base, addresses, routing, counter, by_row.shape[0])

    return launch
