"""The GEMMs of an expert layer for Hopper, in Gluon. `portable.py` says what the steps of `moe_matmul` compute.

    moe_wgrad    out[e] (+)= y[r].T @ x[r], as `grouped_wgrad`, where y or x has a row for each token

They are persistent and warp-specialised, as those of `grouped.kernels.sm90` are, and have the same producer warp. Two
more warps, in `gather.py`, can load the operand that has a row for each token.

In `moe_matmul` the two consumer warpgroups share each stage's B, and otherwise run apart. So the second can sit out an
expert's last tile if that has no rows for it, and the first then has the tensor cores to itself.

`TILE` is a `launch.sm90.Tile`. OWN_TILE is one consumer's rows of it, and LAST_TILE is that, narrowed to the columns
that are left at the end of a row.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from halfwide.grouped.kernels import sm90 as grouped
from halfwide.grouped.kernels.producer import Matrices, Problem, matmul_producer, wgrad_producer
from halfwide.grouped.kernels.ragged_tma import Coordinates, row_range
from halfwide.grouped.kernels.work_queue import Queue, WorkTile, new_queue, pop
from halfwide.kernels.sm90.epilogue import Output, store_tile
from halfwide.kernels.sm90.pipeline import (
    Operands,
    Pipeline,
    advance,
    allocate_blocks,
    consumer_start,
    mma_tile,
    new_accumulator,
    new_barriers,
)
from halfwide.moe.kernels.gather import Source, gather_rows, gather_steps, source_of
from halfwide.moe.kernels.halves_tma import half_at
from halfwide.moe.kernels.routing import load_weights
from halfwide.moe.kernels.sm90_epilogues import Outputs, store_activation, store_gradient
from halfwide.moe.kernels.sm90_loads import CONSUMER_ROWS, PRE_COLUMNS, Inputs, load_tile, pre_stages


class ByRow(NamedTuple):
    """What the epilogue reads and writes without TMA. `bias`, `weights` and `dots` may be None."""

    sizes: gl.tensor
    bias: gl.tensor
    weights: gl.tensor
    dots: gl.tensor
    slots: gl.tensor


class Results(NamedTuple):
    out: gl.tensor  # TMA descriptors, as `Outputs` names them
    pre: gl.tensor
    buffers: gl.tuple  # of shared memory, for each consumer
    by_row: ByRow


@gluon.jit
def _producer(
    inputs: Inputs, pipeline: Pipeline, queue: Queue, matrices: Matrices, problem: Problem, TILE: gl.constexpr
) -> None:
    matmul_producer(inputs, pipeline, queue, matrices, problem, TILE, load_tile)


@gluon.jit
def _load_bias(work: WorkTile, bias: gl.tensor, LAYOUT: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    places = gl.arange(0, TILE.block_n, gl.SliceLayout(0, LAYOUT))
    if TILE.step == "up" and TILE.in_halves:
        HALF: gl.constexpr = PRE_COLUMNS // 2
        features = work.out.column // 2 + places // PRE_COLUMNS * HALF + places % HALF
        columns = features + places // HALF % 2 * (TILE.n // 2)
        mask = features < TILE.n // 2
    else:
        columns = work.out.column + places
        mask = columns < TILE.n
    return gl.load(bias + work.expert.to(gl.int64) * TILE.n + columns, mask & (work.expert >= 0), other=0.0)


@gluon.jit
def _compute_tile(
    work: WorkTile,
    state: gl.tuple,
    pipeline: Pipeline,
    outputs: Outputs,
    by_row: ByRow,
    CONSUMER: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """`state` is the pipeline's stage and phase, and the epilogue's next buffer. Returns it as this tile leaves it."""
    stage, phase, turn = state
    LAYOUT: gl.constexpr = new_accumulator(TILE.block_m, TILE.block_n).type.layout
    first, end = row_range(work.out)
    rows = first + gl.arange(0, TILE.block_m, gl.SliceLayout(1, LAYOUT))
    # These loads are issued now, and arrive during the main loop.
    if by_row.bias is not None:
        bias = _load_bias(work, by_row.bias, LAYOUT, TILE)
    if by_row.weights is None:
        weight = gl.full([TILE.block_m], 1.0, gl.float32, gl.SliceLayout(1, LAYOUT))
    else:
        is_live = (rows < end) & (work.expert >= 0)
        weight = load_weights(by_row.sizes, by_row.weights, by_row.slots, rows, is_live, TILE)

    acc, _, stage, phase = mma_tile(pipeline, stage, phase, work.k_length, TILE)
    if by_row.bias is not None:
        acc += bias.to(gl.float32)[None, :]
    if TILE.step == "up":
        state = stage, phase, store_activation(acc, outputs, turn, work.out, TILE)
    elif TILE.step == "dact":
        state, dot = store_gradient(acc, weight, outputs, pipeline, (stage, phase, turn), work.out, CONSUMER, TILE)
        if by_row.dots is not None:
            dots = by_row.dots + (work.out.column // TILE.full_n).to(gl.int64) * by_row.slots
            gl.store(dots + rows, gl.convert_layout(dot, rows.type.layout, assert_trivial=True), rows < end)
    else:
        at = half_at(work.out, 0, work.out.column)
        state = stage, phase, store_tile(acc * weight[:, None], (), outputs.out, turn, at, TILE)
    return state


@gluon.jit
def _sit_out(work: WorkTile, state: gl.tuple, pipeline: Pipeline, TILE: gl.constexpr) -> gl.tuple:
    """Release each of a tile's stages as soon as it is full."""
    stage, phase, turn = state
    for _ in range(gl.cdiv(work.k_length, TILE.block_k) + pre_stages(work.out.column, TILE)):
        mbarrier.wait(pipeline.full.index(stage), phase)
        mbarrier.arrive(pipeline.empty.index(stage))
        stage, phase = advance(stage, phase, TILE.num_stages)
    return stage, phase, turn


@gluon.jit
def _consumer(
    shared: Pipeline,
    queue: Queue,
    results: Results,
    CONSUMER: gl.constexpr,
    TILE: gl.constexpr,
    OWN_TILE: gl.constexpr,
    LAST_TILE: gl.constexpr,
) -> None:
    pipeline = Pipeline(shared.a[CONSUMER], shared.b, (), shared.full, shared.empty)
    out, pre_out, buffers, by_row = results
    outputs = Outputs(Output(out, buffers[CONSUMER]), Output(pre_out, buffers[CONSUMER]))
    state = consumer_start() + (gl.to_tensor(0),)
    popped = gl.to_tensor(0)
    work = pop(queue, popped, TILE)
    while work.k_length > 0:
        high, low, row, column = work.out
        own = WorkTile(work.k_length, Coordinates(high, low, row + CONSUMER * CONSUMER_ROWS, column), work.expert)
        first, end = row_range(own.out)
        if CONSUMER > 0 and first >= end:
            state = _sit_out(own, state, pipeline, OWN_TILE)
        elif LAST_TILE.block_n < TILE.block_n and column + TILE.block_n > TILE.n:
            state = _compute_tile(own, state, pipeline, outputs, by_row, CONSUMER, LAST_TILE)
        else:
            state = _compute_tile(own, state, pipeline, outputs, by_row, CONSUMER, OWN_TILE)
        popped += 1
        work = pop(queue, popped, TILE)
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def _second_consumer(
    shared: Pipeline,
    queue: Queue,
    results: Results,
    TILE: gl.constexpr,
    OWN_TILE: gl.constexpr,
    LAST_TILE: gl.constexpr,
) -> None:
    if TILE.block_m > CONSUMER_ROWS:
        _consumer(shared, queue, results, 1, TILE, OWN_TILE, LAST_TILE)


@gluon.jit
def _gatherer(source: Source, pipeline: Pipeline, queue: Queue, K: gl.constexpr, TILE: gl.constexpr) -> None:
    if TILE.gather_warps:
        gather_rows(source, pipeline, queue, K, TILE)


@gluon.jit
def _allocate(out: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """The pipeline, and the epilogue's buffers. Those and A's stages are tuples, with an entry for each consumer."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    STAGES: gl.constexpr = TILE.num_stages
    CONSUMERS: gl.constexpr = TILE.block_m // CONSUMER_ROWS
    b = grouped.allocate_b(out.dtype, TILE)
    a = ()
    buffers = ()
    for _ in gl.static_range(CONSUMERS):
        a += (gl.allocate_shared_memory(out.dtype, [STAGES, CONSUMER_ROWS, TILE.block_k], LAYOUT),)
        buffers += (allocate_blocks(out, gl.constexpr(TILE.epilogue_stages)),)
    full, empty = new_barriers(STAGES, 1 + 32 * TILE.gather_warps, CONSUMERS)
    return Pipeline(a, b, (), full, empty), buffers


@gluon.jit(do_not_specialize=["slots"])
def moe_matmul(
    a: gl.tensor,
    b: gl.tensor,
    pre_in: gl.tensor,
    out: gl.tensor,
    pre_out: gl.tensor,
    tokens: gl.tensor,
    dots: gl.tensor,
    base: gl.tensor,
    addresses: gl.tensor,
    sizes: gl.tensor,
    bias: gl.tensor,
    weights: gl.tensor,
    tile_counter: gl.tensor,
    slots: gl.tensor,
    K: gl.constexpr,
    expert_stride: gl.tensor,
    TILE: gl.constexpr,
    OWN_TILE: gl.constexpr,
    LAST_TILE: gl.constexpr,
) -> None:
    """The first five are TMA descriptors, of which TILE says which are used. `tokens` is `a` as a plain pointer."""
    pipeline, buffers = _allocate(out, TILE)
    queue = new_queue()
    by_row = ByRow(sizes, bias, weights, dots, slots)
    matrices = Matrices(base, addresses, expert_stride)
    problem = Problem(sizes, tile_counter, slots, gl.to_tensor(TILE.n), gl.to_tensor(K))
    results = Results(out, pre_out, buffers, by_row)
    gl.warp_specialize(
        [
            (_consumer, (pipeline, queue, results, gl.constexpr(0), TILE, OWN_TILE, LAST_TILE)),
            (_second_consumer, (pipeline, queue, results, TILE, OWN_TILE, LAST_TILE)),
            (_gatherer, (source_of(tokens, sizes, TILE), pipeline, queue, K, TILE)),
            (_producer, (Inputs(a, b, pre_in), pipeline, queue, matrices, problem, TILE)),
        ],
        worker_num_warps=TILE.worker_warps,
        worker_num_regs=TILE.worker_registers,
    )


@gluon.jit(do_not_specialize=["slots"])
def moe_wgrad(
    y: gl.tensor,
    x: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    base: gl.tensor,
    addresses: gl.tensor,
    routing: gl.tensor,
    tile_counter: gl.tensor,
    slots: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    expert_stride: gl.tensor,
    row_stride: gl.tensor,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    LAST_TILE: gl.constexpr,
) -> None:
    """`tokens` is the gathered one of `y` and `x` as a plain pointer. It has WIDTH columns."""
    pipeline, queue, output = grouped.allocate(y, x, out, TILE)
    matrices = Matrices(base, addresses, expert_stride)
    problem = Problem(routing, tile_counter, slots, N, K)
    gl.warp_specialize(
        [
            (grouped.consumer, (pipeline, queue, output, grouped.Addend(base, N, K, row_stride, 1), TILE, LAST_TILE)),
            (gather_steps, (source_of(tokens, routing, TILE), pipeline, queue, WIDTH, TILE)),
            (wgrad_producer, (Operands(y, x, None), pipeline, queue, matrices, problem, TILE)),
        ],
        worker_num_warps=TILE.worker_warps,
        worker_num_regs=TILE.worker_registers,
    )
