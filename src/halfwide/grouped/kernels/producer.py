"""The producer warp of the two kernels in `sm90`, which is their tile scheduler too.

It walks `sizes` to find its program's next work tile, pushes that on the work-tile queue, and fills a stage of the
pipeline for each `block_k` steps of its sum. It runs ahead of the consumers, so they never wait for the search.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from halfwide.grouped.kernels.common import pick
from halfwide.grouped.kernels.ragged_tma import Coordinates, matrix_at, rows_at
from halfwide.grouped.kernels.work_queue import ONE_WARP, Queue, WorkTile, close, push
from halfwide.kernels.common import tile_position
from halfwide.kernels.sm90.pipeline import Operands, Pipeline, advance, as_blocks_of, producer_start, tma_load


class Matrices(NamedTuple):
    base: gl.tensor  # the lowest one
    addresses: gl.tensor  # of each one, or None if they are stacked
    expert_stride: gl.tensor


class Problem(NamedTuple):
    sizes: gl.tensor
    tile_counter: gl.tensor  # points at a zero; None gives a static schedule
    tokens: gl.tensor
    n: gl.tensor
    k: gl.tensor


class TileLoads(NamedTuple):
    """What a tile of `grouped_matmul` reads."""

    offset: gl.tensor  # of its expert's matrix, for `matrix_at`
    start: gl.tensor  # its group's first row
    count: gl.tensor  # its group's rows
    row: gl.tensor  # its own first, within the group
    column: gl.tensor
    k_length: gl.tensor
    is_whole: gl.tensor  # it is no narrowed last tile


class Cursor(NamedTuple):
    """A place in a walk over the experts, which stops only at those of one kind: heavy or light."""

    expert: gl.tensor
    start: gl.tensor  # the expert's first row
    size: gl.tensor
    ordinal: gl.tensor  # how many experts of its kind come before it


@gluon.jit
def expect_stage(
    full: gl.shared_memory_descriptor, is_whole: gl.tensor, A_ROWS: gl.constexpr, TILE: gl.constexpr
) -> None:
    """Tell a stage's barrier how many bytes TMA will bring: so many rows of A, and all of B or its first run."""
    if TILE.gathered == "b":
        mbarrier.expect(full, A_ROWS * TILE.block_k * 2)
    elif TILE.b_run == TILE.block_n:
        mbarrier.expect(full, (A_ROWS + TILE.block_n) * TILE.block_k * 2)
    else:
        mbarrier.expect(full, (A_ROWS + TILE.block_n) * TILE.block_k * 2, pred=is_whole)
        mbarrier.expect(full, (A_ROWS + TILE.b_run) * TILE.block_k * 2, pred=not is_whole)


@gluon.jit
def load_b(
    b: gl.tensor, at: Coordinates, is_whole: gl.tensor, pipeline: Pipeline, stage: gl.tensor, TILE: gl.constexpr
) -> None:
    """In runs of `b_run` columns. A narrowed last tile takes only the first: zeros cost TMA as much time as data."""
    RUNS: gl.constexpr = TILE.block_n // TILE.b_run
    runs = as_blocks_of(b, pipeline.b, RUNS)
    for run in gl.static_range(RUNS):
        if TILE.b_k_major:
            run_at = Coordinates(at.high, at.low, at.row + run * TILE.b_run, at.column)
        else:
            run_at = Coordinates(at.high, at.low, at.row, at.column + run * TILE.b_run)
        tma_load(b, run_at, pipeline.full.index(stage), runs.index(stage * RUNS + run), pred=run == 0 or is_whole)


@gluon.jit
def _load_stage(
    operands: Operands,
    starts: gl.tuple,
    is_whole: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    phase: gl.tensor,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Fill a stage with the blocks of A and of B whose coordinates are `starts`. Returns the next stage and phase.

    An operand that is `TILE.gathered` is left to other warps.
    """
    A_ROWS: gl.constexpr = 0 if TILE.gathered == "a" else TILE.block_m
    a_at, b_at = starts
    mbarrier.wait(pipeline.empty.index(stage), phase)
    full = pipeline.full.index(stage)
    expect_stage(full, is_whole, A_ROWS, TILE)
    if A_ROWS:
        tma_load(operands.a, a_at, full, pipeline.a.index(stage).reshape(operands.a.block_type.shape))
    if TILE.gathered != "b":
        load_b(operands.b, b_at, is_whole, pipeline, stage, TILE)
    return advance(stage, phase, TILE.num_stages)


@gluon.jit
def _load_sizes(problem: Problem, expert: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """As the caller gave them. The group after the last expert's asks for all rows that are left."""
    return gl.load(problem.sizes + expert.to(gl.int64) * TILE.sizes_stride, expert < TILE.experts, other=2**31 - 1)


@gluon.jit
def _add(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first + second


@gluon.jit
def _row_bounds(sizes: gl.tensor, rows_before: gl.tensor, tokens: gl.tensor) -> gl.tuple:
    """The first rows and the counts of consecutive groups. Whatever `sizes` holds, all of them lie within `tokens`."""
    sizes = gl.minimum(gl.maximum(sizes, 0), tokens).to(gl.int64)
    ends = rows_before + gl.associative_scan(sizes, 0, _add)
    starts = gl.minimum(ends - sizes, tokens).to(gl.int32)
    return starts, gl.minimum(ends, tokens).to(gl.int32) - starts


@gluon.jit
def _offset(matrices: Matrices, expert: gl.tensor) -> gl.tensor:
    """Bytes from the lowest matrix to an expert's."""
    if matrices.addresses is None:
        address = (matrices.base + expert.to(gl.int64) * matrices.expert_stride).to(gl.int64)
    else:
        address = gl.load(matrices.addresses + expert)
    return address - matrices.base.to(gl.int64)


@gluon.jit
def _draw(tile_counter: gl.tensor) -> gl.tensor:
    """The next free tile. Each program's first one is its own number."""
    return gl.num_programs(0) + gl.atomic_add(tile_counter, 1, sem="relaxed").to(gl.int32)


@gluon.jit
def _load_matmul_tile(
    operands: Operands, loads: TileLoads, pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    """Returns the next stage and phase."""
    offset, start, count, row, column, k_length, is_whole = loads
    for k in range(0, k_length, TILE.block_k):
        weight_at = matrix_at(offset, column, k) if TILE.b_k_major else matrix_at(offset, k, column)
        stage, phase = _load_stage(
            operands, (rows_at(start, count, row, k), weight_at), is_whole, pipeline, stage, phase, TILE
        )
    return stage, phase


@gluon.jit
def matmul_producer(
    operands: Operands,
    pipeline: Pipeline,
    queue: Queue,
    matrices: Matrices,
    problem: Problem,
    TILE: gl.constexpr,
    load_tile: gl.constexpr = _load_matmul_tile,
) -> None:
    """A program takes every `num_programs`-th tile, or with a tile counter the next one that no other has taken.

    The warp holds 32 groups at a time, one in each lane. `tile` counts from the first tile of those.
    """
    stage, phase = producer_start()
    pushed = gl.to_tensor(0)
    tile = gl.program_id(0)
    tiles_before = gl.to_tensor(0)
    rows_before = gl.to_tensor(0)
    tiles_n = gl.cdiv(problem.n, TILE.block_n)
    lanes = gl.arange(0, 32, ONE_WARP)
    sizes = _load_sizes(problem, lanes, TILE)
    for first_group in range(0, TILE.experts + 1, 32):
        starts, counts = _row_bounds(sizes, rows_before, problem.tokens)
        if not TILE.zeroes_rest:
            counts = gl.where(first_group + lanes < TILE.experts, counts, 0)
        sizes = _load_sizes(problem, first_group + 32 + lanes, TILE)  # a round early, to hide the load
        tile_ends = gl.associative_scan(gl.cdiv(counts, TILE.block_m) * tiles_n, 0, _add)
        tiles = gl.max(tile_ends, 0)
        while tile < tiles:
            lane = gl.sum((tile_ends <= tile).to(gl.int32), 0)
            group = first_group + lane
            start, count = pick(starts, lanes, lane), pick(counts, lanes, lane)
            tile_in_group = tile - pick(tile_ends, lanes, lane - 1)
            tile_m, tile_n = tile_position(tile_in_group, gl.cdiv(count, TILE.block_m), tiles_n, TILE.group_m)
            row, column = tile_m * TILE.block_m, tile_n * TILE.block_n
            # The rows past the last group take one step of K, in which both loads are out of bounds and give zeros.
            is_expert = group < TILE.experts
            offset = gl.where(is_expert, _offset(matrices, gl.minimum(group, TILE.experts - 1)), -1)
            k_length = gl.where(is_expert, problem.k, 1)
            rows_to_read = gl.where(is_expert, count, 0)
            work = WorkTile(k_length, rows_at(start, count, row, column), gl.where(is_expert, group, -1))
            pushed = push(queue, pushed, work, TILE)
            loads = TileLoads(offset, start, rows_to_read, row, column, k_length, column + TILE.block_n <= problem.n)
            stage, phase = load_tile(operands, loads, pipeline, stage, phase, TILE)
            if problem.tile_counter is None:
                tile += gl.num_programs(0)
            else:
                tile = _draw(problem.tile_counter) - tiles_before
        tile -= tiles
        tiles_before += tiles
        rows_before += gl.sum(counts, 0)
    close(queue, pushed, TILE)


@gluon.jit
def _count_experts(problem: Problem, mean_rows: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """How many experts have tiles to make, and how many are heavy, with more than `mean_rows` rows."""
    scheduled, heavy = gl.to_tensor(0), gl.to_tensor(0)
    rows_before = gl.to_tensor(0)
    for first in range(0, TILE.experts, 128):
        experts = first + gl.arange(0, 128, gl.BlockedLayout([4], [32], [1], [0]))
        _, counts = _row_bounds(_load_sizes(problem, experts, TILE), rows_before, problem.tokens)
        scheduled += gl.sum(((counts >= TILE.min_rows) & (experts < TILE.experts)).to(gl.int32), 0)
        heavy += gl.sum(((counts > mean_rows) & (experts < TILE.experts)).to(gl.int32), 0)
        rows_before += gl.sum(counts, 0)
    return scheduled, heavy


@gluon.jit
def _seek(
    cursor: Cursor, ordinal: gl.tensor, min_rows: gl.tensor, max_rows: gl.tensor, problem: Problem, TILE: gl.constexpr
) -> Cursor:
    """Move on to the expert with this `ordinal` among those of `min_rows` to `max_rows` rows."""
    while (cursor.ordinal < ordinal) & (cursor.expert < TILE.experts - 1):
        expert = cursor.expert + 1
        start = cursor.start + cursor.size
        size = gl.minimum(gl.maximum(_load_sizes(problem, expert, TILE), 0), problem.tokens - start).to(gl.int32)
        cursor = Cursor(expert, start, size, cursor.ordinal + ((min_rows <= size) & (size <= max_rows)).to(gl.int32))
    return cursor


@gluon.jit
def wgrad_producer(
    operands: Operands, pipeline: Pipeline, queue: Queue, matrices: Matrices, problem: Problem, TILE: gl.constexpr
) -> None:
    """Tiles cost as unevenly as the sizes are, so the schedule is dynamic: programs draw from an atomic tile counter.

    A light expert's tile waits for memory, and a heavy one's for the tensor cores. The counter's order interleaves the
    two kinds, so that both units are at work at once. A program's indices only grow, so its cursors only go forward.

    The output is [problem.n, problem.k], which are the columns of y and of x. The sum runs over an expert's tokens, so
    `k_length` and `block_k` count tokens, and have nothing to do with `problem.k`.
    """
    stage, phase = producer_start()
    pushed = gl.to_tensor(0)
    tiles_m, tiles_n = gl.cdiv(problem.n, TILE.block_m), gl.cdiv(problem.k, TILE.block_n)
    tiles = tiles_m * tiles_n  # of one expert
    mean_rows = problem.tokens // TILE.experts
    scheduled, heavy = _count_experts(problem, mean_rows, TILE)
    heavy_cursor = Cursor(
        expert=gl.to_tensor(-1), start=gl.to_tensor(0), size=gl.to_tensor(0), ordinal=gl.to_tensor(-1)
    )
    light_cursor = heavy_cursor
    index = gl.program_id(0)
    while index < scheduled * tiles:
        # Of every `scheduled` indices, `heavy` go to heavy experts, evenly spread.
        # With five experts, two of them heavy, each round is light, light, heavy, light, heavy.
        place = index % scheduled
        heavy_index = index // scheduled * heavy + place * heavy // scheduled
        if (place + 1) * heavy // scheduled > place * heavy // scheduled:
            heavy_cursor = _seek(heavy_cursor, heavy_index // tiles, mean_rows + 1, problem.tokens, problem, TILE)
            expert, start, count = heavy_cursor.expert, heavy_cursor.start, heavy_cursor.size
            tile = heavy_index % tiles
        else:
            light_index = index - heavy_index
            light_cursor = _seek(light_cursor, light_index // tiles, TILE.min_rows, mean_rows, problem, TILE)
            expert, start, count = light_cursor.expert, light_cursor.start, light_cursor.size
            tile = light_index % tiles
        tile_m, tile_n = tile_position(tile, tiles_m, tiles_n, TILE.group_m)
        y_column, x_column = tile_m * TILE.block_m, tile_n * TILE.block_n
        k_length = gl.maximum(count, 1)  # an idle expert that is overwritten takes one step, which reads zeros
        work = WorkTile(k_length, matrix_at(_offset(matrices, expert), y_column, x_column), expert)
        pushed = push(queue, pushed, work, TILE)
        is_whole = x_column + TILE.block_n <= problem.k
        for token in range(0, k_length, TILE.block_k):
            y_at, x_at = rows_at(start, count, token, y_column), rows_at(start, count, token, x_column)
            stage, phase = _load_stage(operands, (y_at, x_at), is_whole, pipeline, stage, phase, TILE)
        index = _draw(problem.tile_counter)
    close(queue, pushed, TILE)
