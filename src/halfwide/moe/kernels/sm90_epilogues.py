"""What the consumer warps of the sm90 `moe_matmul` do with a tile. `portable.py` has the formulas.

They go through it a subtile at a time, so that TMA stores one while they compute the next. A subtile of the
pre-activation is PRE_COLUMNS wide: 64 gates and their ups, or 128 features of an ungated activation.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from halfwide.grouped.kernels.ragged_tma import Coordinates
from halfwide.kernels.sm90.epilogue import Output, store_tile
from halfwide.kernels.sm90.pipeline import Pipeline, advance, reinterpret
from halfwide.moe.kernels.activations import gated, ungated
from halfwide.moe.kernels.halves_tma import half_at
from halfwide.moe.kernels.pairs import pair, subtiles, unpair
from halfwide.moe.kernels.sm90_loads import PRE_COLUMNS


class Outputs(NamedTuple):
    """Both go through the same buffers."""

    out: Output  # the activation in "up", and the weighted one in "dact"
    pre: Output  # the pre-activation in "up", and its gradient in "dact"


@gluon.jit
def _store_pre(
    tile: gl.tensor, outputs: Outputs, turn: gl.tensor, at: Coordinates, feature: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    """A subtile in the pre-activation's layout, which begins at this feature of the activation."""
    if TILE.in_halves:
        gate, up = unpair(tile)
        turn = store_tile(gate, (), outputs.pre, turn, half_at(at, 0, feature), TILE)
        turn = store_tile(up, (), outputs.pre, turn, half_at(at, 1, feature), TILE)
    else:
        column = 2 * feature if TILE.gated else feature
        turn = store_tile(tile, (), outputs.pre, turn, half_at(at, 0, column), TILE)
    return turn


@gluon.jit
def store_activation(
    acc: gl.tensor, outputs: Outputs, turn: gl.tensor, at: Coordinates, TILE: gl.constexpr
) -> gl.tensor:
    """Returns the next turn of the buffers."""
    runs = subtiles(acc, PRE_COLUMNS)
    for run in gl.static_range(len(runs)):
        feature = (at.column + run * PRE_COLUMNS) // (2 if TILE.gated else 1)
        if TILE.writes_pre:
            turn = _store_pre(runs[run], outputs, turn, at, feature, TILE)
        if TILE.gated:
            gate, up = unpair(runs[run], not TILE.in_halves)
            value, _, _ = gated(gate, up, TILE)
        else:
            value, _ = ungated(runs[run], TILE)
        turn = store_tile(value, (), outputs.out, turn, half_at(at, 0, feature), TILE)
    return turn


@gluon.jit
def _take_pre(
    pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, like: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tensor:
    """The subtile that the producer has put in a stage's B, in the layout of `like`. The stage is then free again."""
    mbarrier.wait(pipeline.full.index(stage), phase)
    blocks = reinterpret(pipeline.b, pipeline.b.dtype, [2 * pipeline.b.shape[0]] + like.shape, pipeline.b.layout)
    pre = blocks.index(2 * stage + CONSUMER).load(like.type.layout)
    hopper.fence_async_shared()
    mbarrier.arrive(pipeline.empty.index(stage))
    return pre.to(gl.float32)


@gluon.jit
def store_gradient(
    acc: gl.tensor,
    weight: gl.tensor,
    outputs: Outputs,
    pipeline: Pipeline,
    state: gl.tuple,
    at: Coordinates,
    CONSUMER: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """`state` is the pipeline's stage and phase, and the buffers' turn. Returns the new one, and each row's dot."""
    INTERLEAVED: gl.constexpr = not TILE.in_halves
    stage, phase, turn = state
    grads = subtiles(acc, TILE.pre_features)
    LAYOUT: gl.constexpr = grads[0].type.layout
    weight = gl.convert_layout(weight, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    dot = gl.zeros([acc.shape[0]], gl.float32, gl.SliceLayout(1, LAYOUT))
    for run in gl.static_range(len(grads)):
        feature = at.column + run * TILE.pre_features
        grad = grads[run]
        scaled = grad * weight
        if TILE.gated:
            pre = _take_pre(pipeline, stage, phase, pair(grad, grad, INTERLEAVED), CONSUMER)
            gate, up = unpair(pre, INTERLEAVED)
            gate = gl.convert_layout(gate, LAYOUT, assert_trivial=True)
            up = gl.convert_layout(up, LAYOUT, assert_trivial=True)
            value, by_gate, by_up = gated(gate, up, TILE)
            dpre = pair(scaled * by_gate, scaled * by_up, INTERLEAVED)
        else:
            value, slope = ungated(_take_pre(pipeline, stage, phase, grad, CONSUMER), TILE)
            dpre = scaled * slope
        stage, phase = advance(stage, phase, TILE.num_stages)
        dot += gl.sum(grad * value, 1)
        turn = _store_pre(dpre, outputs, turn, at, feature, TILE)
        if TILE.writes_out:
            turn = store_tile(value * weight, (), outputs.out, turn, half_at(at, 0, feature), TILE)
    return (stage, phase, turn), dot
