"""The warps that gather tokens into the pipeline of an sm90 kernel. Hopper's TMA can only move rows that are adjacent.

They follow the work-tile queue as the consumers do, and copy 16 bytes a thread by `cp.async`, while the producer warp
loads the other operand by TMA. Each thread's copies signal the stage's `full` barrier when they land, so these warps
never wait for data.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from halfwide.grouped.kernels.ragged_tma import row_range
from halfwide.grouped.kernels.work_queue import Queue, WorkTile, pop
from halfwide.kernels.common import assume_multiple
from halfwide.kernels.sm90.pipeline import Pipeline, advance, producer_start, reinterpret
from halfwide.moe.kernels.routing import parts_of
from halfwide.moe.kernels.sm90_loads import CONSUMER_ROWS, pre_stages

copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed in Triton 3.8

_PANEL = gl.constexpr(64)  # columns in the 128 bytes that shared memory is swizzled by
_AHEAD = gl.constexpr(4)  # stages in a trip of either loop. A weight gradient loads their slots one trip ahead.


class Source(NamedTuple):
    tokens: gl.tensor  # a pointer to the dense matrix that has a row for each token
    sizes: gl.tensor  # these three are parts of the routing
    starts: gl.tensor
    slot_of: gl.tensor


@gluon.jit
def source_of(tokens: gl.tensor, routing: gl.tensor, TILE: gl.constexpr) -> Source:
    parts = parts_of(routing, 0, TILE)
    return Source(tokens, routing, parts.starts, parts.slot_of)


@gluon.constexpr_function
def _layout(warps: int) -> gl.BlockedLayout:
    """Eight lanes copy 128 bytes of a row, which is a line of the cache and a row of the swizzle."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _signal(pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)
    return advance(stage, phase, TILE.num_stages)


@gluon.jit
def _copy_rows(
    rows: gl.tuple,
    live: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    phase: gl.tensor,
    K: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Fill A's stages with the next K steps of the first `live` rows.

    Unrolled, the copies take their offsets as immediates. In a loop each would wait for a register to hold its address.
    """
    LAYOUT: gl.constexpr = _layout(TILE.gather_warps)
    places = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    for k in gl.static_range(0, K, gl.constexpr(TILE.block_k)):
        mbarrier.wait(pipeline.empty.index(stage), phase)
        for consumer in gl.static_range(len(rows)):
            mask = places < live - consumer * CONSUMER_ROWS
            if k + TILE.block_k > K:
                mask = mask & (gl.arange(0, TILE.block_k, gl.SliceLayout(0, LAYOUT))[None, :] < K - k)
            copy_async(pipeline.a[consumer].index(stage), rows[consumer] + k, mask)
        stage, phase = _signal(pipeline, stage, phase, TILE)
    return stage, phase


@gluon.jit
def gather_rows(source: Source, pipeline: Pipeline, queue: Queue, K: gl.constexpr, TILE: gl.constexpr) -> None:
    """A's rows, for `moe_matmul`. Past its group a tile gets zeros, which cost the tensor cores the least power."""
    LAYOUT: gl.constexpr = _layout(TILE.gather_warps)
    UNROLLED: gl.constexpr = _AHEAD * TILE.block_k
    steps = gl.arange(0, TILE.block_k, gl.SliceLayout(0, LAYOUT))[None, :]
    places = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    stage, phase = producer_start()
    popped = gl.to_tensor(0)
    work = pop(queue, popped, TILE)
    while work.k_length > 0:
        first, end = row_range(work.out)
        rows = ()  # for each consumer, pointers to its block of A
        for consumer in gl.static_range(len(pipeline.a)):
            slots = gl.load(source.slot_of + gl.minimum(first + consumer * CONSUMER_ROWS + places, end - 1))
            rows += (source.tokens + (slots.to(gl.uint32) // TILE.top_k).to(gl.int64) * K + steps,)
        if K >= UNROLLED:
            for _ in range(K // UNROLLED):
                stage, phase = _copy_rows(rows, end - first, pipeline, stage, phase, UNROLLED, TILE)
                rows = [pointers + UNROLLED for pointers in rows]
        stage, phase = _copy_rows(rows, end - first, pipeline, stage, phase, K % UNROLLED, TILE)
        for _ in range(pre_stages(work.out.column, TILE)):
            mbarrier.wait(pipeline.empty.index(stage), phase)
            stage, phase = _signal(pipeline, stage, phase, TILE)
        popped += 1
        work = pop(queue, popped, TILE)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_slots_ahead(source: Source, first: gl.tensor, end: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """For each of the next stages, its rows' slots, and -1 from `end` on."""
    slots = ()
    for ahead in gl.static_range(_AHEAD):
        rows = first + ahead * TILE.block_k + gl.arange(0, TILE.block_k, gl.SliceLayout(1, _layout(TILE.gather_warps)))
        slots += (gl.load(source.slot_of + rows, rows < end, other=-1),)
    return slots


@gluon.jit
def _gather_sum(
    source: Source,
    work: WorkTile,
    pipeline: Pipeline,
    stage: gl.tensor,
    phase: gl.tensor,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    # A block is copied a panel of the swizzle at a time, so that all of a row's copies can share one address register.
    blocks = pipeline.a if TILE.gathered == "a" else pipeline.b
    PANELS: gl.constexpr = blocks.shape[2] // _PANEL
    NARROWEST: gl.constexpr = TILE.block_m if TILE.gathered == "a" else TILE.last_n  # columns that every tile uses
    panels = reinterpret(blocks, blocks.dtype, [blocks.shape[0] * PANELS, blocks.shape[1], _PANEL], blocks.layout)
    first_column = assume_multiple(work.out.row if TILE.gathered == "a" else work.out.column, 64)
    columns = (first_column + gl.arange(0, _PANEL, gl.SliceLayout(0, _layout(TILE.gather_warps))))[None, :]
    start = gl.load(source.starts + work.expert)
    end = start + gl.load(source.sizes + work.expert)
    coming = _load_slots_ahead(source, start, end, TILE)
    for done in range(0, work.k_length, _AHEAD * TILE.block_k):
        present = coming
        coming = _load_slots_ahead(source, start + done + _AHEAD * TILE.block_k, end, TILE)
        for ahead in gl.static_range(_AHEAD):
            if done + ahead * TILE.block_k < work.k_length:
                slots = present[ahead][:, None]
                tokens = gl.maximum(slots, 0).to(gl.uint32) // TILE.top_k
                pointers = source.tokens + columns + tokens.to(gl.int64) * WIDTH
                mbarrier.wait(pipeline.empty.index(stage), phase)
                for panel in gl.static_range(PANELS):
                    mask = slots >= 0
                    if WIDTH % blocks.shape[2]:
                        mask = mask & (columns < WIDTH - panel * _PANEL)
                    if panel * _PANEL < NARROWEST or first_column + panel * _PANEL < WIDTH:
                        copy_async(panels.index(stage * PANELS + panel), pointers + panel * _PANEL, mask)
                stage, phase = _signal(pipeline, stage, phase, TILE)
    return stage, phase


@gluon.jit
def gather_steps(source: Source, pipeline: Pipeline, queue: Queue, WIDTH: gl.constexpr, TILE: gl.constexpr) -> None:
    """An operand of `moe_wgrad`, whose sum runs over the tokens. Past its group it gets zeros."""
    stage, phase = producer_start()
    popped = gl.to_tensor(0)
    work = pop(queue, popped, TILE)
    while work.k_length > 0:
        stage, phase = _gather_sum(source, work, pipeline, stage, phase, WIDTH, TILE)
        popped += 1
        work = pop(queue, popped, TILE)
    async_copy.commit_group()
    async_copy.wait_group(0)
