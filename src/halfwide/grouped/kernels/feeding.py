"""The warp that feeds a Hopper kernel. It walks the sizes, picks tiles, and runs ahead of the warps that multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from halfwide.grouped.kernels.common import pick
from halfwide.grouped.kernels.notes import ONE_WARP, write_last_note, write_note
from halfwide.grouped.kernels.windows import matrix_at, rows_at
from halfwide.kernels.common import tile_position
from halfwide.kernels.sm90.pipeline import advance, tma_load


@gluon.jit
def _fetch(
    operands: gl.tuple, cells: gl.tuple, pipe: gl.tuple, slot: gl.tensor, phase: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    filled, drained = pipe[0].full, pipe[0].empty
    mbarrier.wait(drained.index(slot), phase)
    mbarrier.expect(filled.index(slot), (TILE.block_m + TILE.block_n) * TILE.block_k * 2)
    for side in gl.static_range(2):
        target = pipe[0][side].index(slot).reshape(operands[side].block_type.shape)
        tma_load(operands[side], cells[side], filled.index(slot), target)
    return advance(slot, phase, TILE.num_stages)


@gluon.jit
def _asked(sizes: gl.tensor, expert: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The group after the last expert asks for all rows that are left."""
    return gl.load(sizes + expert.to(gl.int64) * TILE.sizes_stride, expert < TILE.experts, other=2**31 - 1)


@gluon.jit
def _bounds(asked: gl.tensor, used: gl.tensor, tokens: gl.tensor) -> gl.tuple:
    """The first rows and the counts of groups that follow `used` rows. Whatever they ask, all lie within `tokens`."""
    asked = gl.minimum(gl.maximum(asked, 0), tokens).to(gl.int64)
    ends = used + gl.associative_scan(asked, 0, _add)
    starts = gl.minimum(ends - asked, tokens).to(gl.int32)
    return starts, gl.minimum(ends, tokens).to(gl.int32) - starts


@gluon.jit
def _offset(matrices: gl.tuple, expert: gl.tensor) -> gl.tensor:
    """Bytes from the lowest matrix to an expert's."""
    if matrices[1] is None:
        offset = (matrices[0] + expert.to(gl.int64) * matrices[2]).to(gl.int64)
    else:
        offset = gl.load(matrices[1] + expert)
    return offset - matrices[0].to(gl.int64)


@gluon.jit
def feed_products(
    operands: gl.tuple,
    pipe: gl.tuple,
    matrices: gl.tuple,
    sizes: gl.tensor,
    tokens: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """All tiles cost the same, so the programs simply take turns. A lane looks after a group, 32 at a time."""
    # Waiting on the phase before a fresh barrier's returns at once: every slot starts out free.
    slot, phase, noted = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    tile, used, tiles_n = gl.program_id(0), gl.to_tensor(0), gl.cdiv(N, TILE.block_n)
    lanes = gl.arange(0, 32, ONE_WARP)
    asked = _asked(sizes, lanes, TILE)
    for first in range(0, TILE.experts + 1, 32):
        starts, counts = _bounds(asked, used, tokens)
        asked = _asked(sizes, first + 32 + lanes, TILE)
        ends = gl.associative_scan(gl.cdiv(counts, TILE.block_m) * tiles_n, 0, _add)
        total = gl.max(ends, 0)
        while tile < total:
            lane = gl.sum((ends <= tile).to(gl.int32), 0)
            group, start, count = first + lane, pick(starts, lanes, lane), pick(counts, lanes, lane)
            own = tile - pick(ends, lanes, lane - 1)
            tile_m, tile_n = tile_position(own, gl.cdiv(count, TILE.block_m), tiles_n, TILE.group_m)
            row, column = tile_m * TILE.block_m, tile_n * TILE.block_n
            # The rows past the last group take one step, in which both windows show nothing but zeros.
            is_expert = group < TILE.experts
            offset = gl.where(is_expert, _offset(matrices, gl.minimum(group, TILE.experts - 1)), -1)
            depth, shown = gl.where(is_expert, K, 1), gl.where(is_expert, count, 0)
            note = (depth,) + rows_at(start, count, row, column) + (gl.where(is_expert, group, -1),)
            noted = write_note(pipe[1], noted, note, TILE)
            for k in range(0, depth, TILE.block_k):
                weight = matrix_at(offset, column, k) if TILE.b_k_major else matrix_at(offset, k, column)
                slot, phase = _fetch(operands, (rows_at(start, shown, row, k), weight), pipe, slot, phase, TILE)
            tile += gl.num_programs(0)
        tile -= total
        used += gl.sum(counts, 0)
    write_last_note(pipe[1], noted, TILE)


@gluon.jit
def _census(sizes: gl.tensor, tokens: gl.tensor, mean: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """How many experts have work, and how many of them have more rows than `mean`."""
    busy, heavy, used = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for first in range(0, TILE.experts, 128):
        experts = first + gl.arange(0, 128, gl.BlockedLayout([4], [32], [1], [0]))
        counts = _bounds(_asked(sizes, experts, TILE), used, tokens)[1]
        busy += gl.sum(((counts >= TILE.fewest_rows) & (experts < TILE.experts)).to(gl.int32), 0)
        heavy += gl.sum(((counts > mean) & (experts < TILE.experts)).to(gl.int32), 0)
        used += gl.sum(counts, 0)
    return busy, heavy


@gluon.jit
def _add(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first + second


@gluon.jit
def _seek(
    cursor: gl.tuple,
    rank: gl.tensor,
    least: gl.tensor,
    most: gl.tensor,
    sizes: gl.tensor,
    tokens: gl.tensor,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Move on to the expert that has `rank` among those of `least` to `most` rows."""
    expert, start, count, reached = cursor
    while (reached < rank) & (expert < TILE.experts - 1):
        expert += 1
        start += count
        count = gl.minimum(gl.maximum(_asked(sizes, expert, TILE), 0), tokens - start).to(gl.int32)
        reached += ((least <= count) & (count <= most)).to(gl.int32)
    return expert, start, count, reached


@gluon.jit
def feed_weight_gradients(
    operands: gl.tuple,
    pipe: gl.tuple,
    matrices: gl.tuple,
    sizes: gl.tensor,
    tickets: gl.tensor,
    tokens: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """Tiles cost as unevenly as the sizes are, so programs draw tickets for them.

    An expert with few rows waits for memory, and one with many for the tensor cores. Tickets deal out the tiles of
    the light and of the heavy experts side by side, so that both are busy at once.
    """
    slot, phase, noted = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    tiles_m, tiles_n = gl.cdiv(N, TILE.block_m), gl.cdiv(K, TILE.block_n)
    tiles, mean = tiles_m * tiles_n, tokens // TILE.experts
    busy, heavy = _census(sizes, tokens, mean, TILE)
    heavy_cursor = gl.to_tensor(-1), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(-1)
    light_cursor = gl.to_tensor(-1), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(-1)
    ticket = gl.program_id(0)
    while ticket < busy * tiles:
        # Of every `busy` tickets, `heavy` go to heavy experts, evenly spread.
        turn = ticket % busy
        heavy_before = ticket // busy * heavy + turn * heavy // busy
        if (turn + 1) * heavy // busy > turn * heavy // busy:
            heavy_cursor = _seek(heavy_cursor, heavy_before // tiles, mean + 1, tokens, sizes, tokens, TILE)
            expert, start, count, tile = heavy_cursor[0], heavy_cursor[1], heavy_cursor[2], heavy_before % tiles
        else:
            tile = ticket - heavy_before
            light_cursor = _seek(light_cursor, tile // tiles, gl.to_tensor(TILE.fewest_rows), mean, sizes, tokens, TILE)
            expert, start, count, tile = light_cursor[0], light_cursor[1], light_cursor[2], tile % tiles
        tile_m, tile_n = tile_position(tile, tiles_m, tiles_n, TILE.group_m)
        row, column, depth = tile_m * TILE.block_m, tile_n * TILE.block_n, gl.maximum(count, 1)
        note = (depth,) + matrix_at(_offset(matrices, expert), row, column) + (expert,)
        noted = write_note(pipe[1], noted, note, TILE)
        for done in range(0, depth, TILE.block_k):
            cells = rows_at(start, count, done, row), rows_at(start, count, done, column)
            slot, phase = _fetch(operands, cells, pipe, slot, phase, TILE)
        ticket = gl.num_programs(0) + gl.atomic_add(tickets, 1, sem="relaxed").to(gl.int32)
    write_last_note(pipe[1], noted, TILE)
