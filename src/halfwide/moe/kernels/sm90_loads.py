"""What the producer warp of the sm90 `moe_matmul` loads for a tile.

Each consumer warpgroup has CONSUMER_ROWS of the tile's rows, and so a block of A of its own in every stage.

    pairing      In "up", B's stage takes 64 gates, their 64 ups, and so on, through `halves_tma.py`.
    staged pre   In "dact", the tile's pre-activation follows its operands through the pipeline. So it is on its way
                 during the main loop's last steps, and costs neither registers nor shared memory of its own.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from halfwide.grouped.kernels.producer import TileLoads, expect_stage, load_b
from halfwide.grouped.kernels.ragged_tma import matrix_at, rows_at
from halfwide.kernels.sm90.pipeline import Pipeline, advance, as_blocks_of, tma_load
from halfwide.moe import configs
from halfwide.moe.kernels.halves_tma import half_at

CONSUMER_ROWS = gl.constexpr(configs.CONSUMER_ROWS)
PRE_COLUMNS = gl.constexpr(configs.PRE_COLUMNS)


class Inputs(NamedTuple):
    """TMA descriptors."""

    a: gl.tensor
    b: gl.tensor
    pre: gl.tensor  # only "dact" reads it


@gluon.jit
def pre_stages(column: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """How many stages after a tile's main loop carry the pre-activation."""
    if TILE.pre_features:
        stages = gl.where(column + TILE.full_n > TILE.n, TILE.last_n, TILE.full_n) // TILE.pre_features
    else:
        stages = gl.to_tensor(0)
    return stages


@gluon.jit
def _load_paired_b(
    b: gl.tensor, loads: TileLoads, k: gl.tensor, pipeline: Pipeline, stage: gl.tensor, TILE: gl.constexpr
) -> None:
    RUNS: gl.constexpr = TILE.block_n // PRE_COLUMNS
    runs = as_blocks_of(b, pipeline.b, RUNS)
    for run in gl.static_range(RUNS):
        feature = (loads.column + run * PRE_COLUMNS) // 2
        at = matrix_at(loads.offset, feature, k) if TILE.b_k_major else matrix_at(loads.offset, k, feature)
        is_used = run * PRE_COLUMNS < TILE.b_run or loads.is_whole
        tma_load(b, half_at(at, 0, at.column), pipeline.full.index(stage), runs.index(stage * RUNS + run), pred=is_used)


@gluon.jit
def _load_pre(
    inputs: Inputs, loads: TileLoads, pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    blocks = as_blocks_of(inputs.pre, pipeline.b, 2)
    for run in range(pre_stages(loads.column, TILE)):
        feature = loads.column + run * TILE.pre_features
        column = 2 * feature if TILE.gated and not TILE.in_halves else feature
        mbarrier.wait(pipeline.empty.index(stage), phase)
        full = pipeline.full.index(stage)
        mbarrier.expect(full, TILE.block_m * PRE_COLUMNS * 2)
        for consumer in gl.static_range(len(pipeline.a)):
            at = rows_at(loads.start, loads.count, loads.row + consumer * CONSUMER_ROWS, 0)
            tma_load(inputs.pre, half_at(at, 0, column), full, blocks.index(2 * stage + consumer))
        stage, phase = advance(stage, phase, TILE.num_stages)
    return stage, phase


@gluon.jit
def load_tile(
    inputs: Inputs, loads: TileLoads, pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    """`pipeline.a` is a tuple, with the stages of each consumer. Returns the next stage and phase."""
    A_BLOCKS: gl.constexpr = 0 if TILE.gather_warps else len(pipeline.a)
    for k in range(0, loads.k_length, TILE.block_k):
        mbarrier.wait(pipeline.empty.index(stage), phase)
        full = pipeline.full.index(stage)
        expect_stage(full, loads.is_whole, A_BLOCKS * CONSUMER_ROWS, TILE)
        for consumer in gl.static_range(A_BLOCKS):
            at = rows_at(loads.start, loads.count, loads.row + consumer * CONSUMER_ROWS, k)
            tma_load(inputs.a, at, full, pipeline.a[consumer].index(stage).reshape(inputs.a.block_type.shape))
        if TILE.step == "up" and TILE.in_halves:
            _load_paired_b(inputs.b, loads, k, pipeline, stage, TILE)
        else:
            at = (
                matrix_at(loads.offset, loads.column, k) if TILE.b_k_major else matrix_at(loads.offset, k, loads.column)
            )
            load_b(inputs.b, at, loads.is_whole, pipeline, stage, TILE)
        stage, phase = advance(stage, phase, TILE.num_stages)
    if TILE.pre_features:
        stage, phase = _load_pre(inputs, loads, pipeline, stage, phase, TILE)
    return stage, phase
