"""The log-prob kernels for Hopper, in Gluon: persistent and warp-specialised, as the GEMM's are.

The count of tiles follows the count of live tokens, which every warp reads on the device.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide.head.kernels.common import gradient_tile, load_slopes, logits_of, whole_lines, write_sums
from halfwide.head.kernels.parts import cut
from halfwide.kernels.common import tile_position
from halfwide.kernels.sm90.epilogue import Output, prefetch_old_values, store_tile
from halfwide.kernels.sm90.pipeline import (
    Operands,
    allocate_blocks,
    load_tile,
    mma_tile,
    new_accumulator,
    new_pipeline,
)


@gluon.jit
def _corner(tile: gl.tensor, grid: gl.tuple, TILE: gl.constexpr) -> gl.tuple:
    tile_m, tile_n = tile_position(tile, grid[0], grid[1], TILE.group_m)
    return tile_m * TILE.block_m, tile_n * (TILE.block_n + TILE.edge_n)


@gluon.jit
def _fetch_factors(
    operands: gl.tuple,
    adapter: gl.tuple,
    pipe: gl.tuple,
    grid: gl.tuple,
    K: gl.tensor,
    RANK: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        corner = _corner(tile, grid, TILE)
        slot, phase = load_tile(operands, pipe, slot, phase, corner[0], corner[1], 0, K, TILE)
        if RANK:
            slot, phase = load_tile(adapter, pipe, slot, phase, corner[0], corner[1], 0, RANK, TILE)


@gluon.jit
def _reduce_logits(
    pipe: gl.tuple,
    outlet: gl.tuple,
    grid: gl.tuple,
    depth: gl.tensor,
    inputs: gl.tuple,
    results: gl.tuple,
    numbers: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """`inputs` are the bias, targets and table; `results` as `write_sums` takes them."""
    live, classes, first, scale = numbers[0], numbers[1], numbers[2], numbers[3]
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = _corner(tile, grid, TILE)
        LAYOUT: gl.constexpr = new_accumulator(TILE.block_m, TILE.block_n).type.layout
        rows = row + gl.arange(0, TILE.block_m, gl.SliceLayout(1, LAYOUT))
        lanes = gl.arange(0, TILE.block_n, gl.SliceLayout(0, LAYOUT))
        # What the epilogue needs is asked for now, and arrives during the products.
        bias = gl.load(inputs[0] + column + lanes, lanes < classes - column, other=0.0) if FORM.biased else 0.0
        target = gl.load(inputs[1] + rows, rows < live, other=-1) - first
        if FORM.backward:
            slopes = load_slopes(inputs[2], rows, live)
        else:
            rate = gl.load(inputs[2] + rows, rows < live, other=1.0)
        total, _, slot, phase = mma_tile(pipe, slot, phase, depth, TILE)
        logits = logits_of(total, bias, scale, numbers[4], FORM)
        if FORM.backward:
            is_edge = (row + TILE.block_m > live) | (column + TILE.block_n > classes)
            result = gradient_tile(
                logits, rows, lanes, is_edge, live, classes - column, slopes, target - column, numbers[4], FORM
            )
        else:
            result = write_sums(
                logits, rows, lanes, column, live, classes, rate, target, results[0], results[1], results[2], FORM
            )
        if FORM.backward or FORM.keeps:
            turn = store_tile(result, (), outlet, turn, (row, column), TILE)
    tma.store_wait(0)  # shared memory must outlive the copies that read it


@gluon.jit(do_not_specialize=["tokens", "classes", "first"])
def logit_tiles(
    hidden: gl.tensor,
    weight: gl.tensor,
    low: gl.tensor,
    up: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    targets: gl.tensor,
    table: gl.tensor,
    live: gl.tensor,
    partial: gl.tensor,
    chosen: gl.tensor,
    tops: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    tokens: gl.tensor,
    classes: gl.tensor,
    first: gl.tensor,
    K: gl.tensor,
    RANK: gl.constexpr,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """As `portable.logit_tiles`. The first five arguments are copy-engine descriptors."""
    count = gl.load(live)
    covered = gl.minimum(whole_lines(count), tokens) if FORM.backward else count
    grid = gl.cdiv(covered, TILE.block_m), gl.cdiv(classes, TILE.block_n)
    pipe = new_pipeline(Operands(hidden, weight, None), TILE)
    outlet = Output(out, allocate_blocks(out, gl.constexpr(TILE.epilogue_stages)))
    depth = gl.cdiv(K, TILE.block_k) * TILE.block_k + RANK
    gl.warp_specialize(
        [
            (
                _reduce_logits,
                (
                    pipe,
                    outlet,
                    grid,
                    depth,
                    (bias, targets, table),
                    (partial, chosen, tops),
                    (count, classes, first, scale, softcap),
                    FORM,
                    TILE,
                ),
            ),
            (_fetch_factors, (Operands(hidden, weight, None), Operands(low, up, None), pipe, grid, K, RANK, TILE)),
        ],
        [1],
        [24],
    )


@gluon.jit
def _work_item(item: gl.tensor, work: gl.tuple, TILE: gl.constexpr) -> gl.tuple:
    """An item's corner, its range of K, and its slot. Whole tiles come first, and their slots are negative."""
    tiles_m, tiles_n, K, cut_tiles, parts, _ = work
    whole = tiles_m * tiles_n - cut_tiles
    tile, first, last, slot = item, gl.to_tensor(0), K, item - whole
    if slot >= 0:
        part, steps = slot // cut_tiles, gl.cdiv(K, TILE.block_k)
        tile, each, longer = whole + slot % cut_tiles, steps // parts, steps % parts
        first = (part * each + gl.minimum(part, longer)) * TILE.block_k
        last = gl.minimum(first + (each + (part < longer).to(gl.int32)) * TILE.block_k, K)
    row, column = _corner(tile, work, TILE)
    return row, column, first, last, slot


@gluon.jit
def _fetch_items(operands: gl.tuple, pipe: gl.tuple, work: gl.tuple, TILE: gl.constexpr) -> None:
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for item in range(gl.program_id(0), work[5], gl.num_programs(0)):
        row, column, first, last, _ = _work_item(item, work, TILE)
        slot, phase = load_tile(operands, pipe, slot, phase, row, column, first, last, TILE)


@gluon.jit
def _write_tile(
    total: gl.tensor, edge: gl.tensor, outlet: gl.tuple, turn: gl.tensor, corner: gl.tuple, TILE: gl.constexpr
) -> gl.tensor:
    turn = store_tile(total, (), outlet, turn, corner, TILE)
    if TILE.edge_n:
        turn = store_tile(edge, (), outlet, turn, (corner[0], corner[1] + TILE.block_n), TILE)
    return turn


@gluon.jit
def _multiply(
    pipe: gl.tuple,
    outlets: gl.tuple,
    work: gl.tuple,
    gain: gl.tensor,
    old: gl.tuple,
    TILE: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    out, slots, staging = outlets
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for item in range(gl.program_id(0), work[5], gl.num_programs(0)):
        row, column, first, last, place = _work_item(item, work, TILE)
        total, edge = new_accumulator(TILE.block_m, TILE.block_n), new_accumulator(TILE.block_m, TILE.edge_n or 16)
        if last > first:
            total, edge, slot, phase = mma_tile(pipe, slot, phase, last - first, TILE)
        if gain is not None:
            total, edge = total * gl.load(gain), edge * gl.load(gain)
        if TILE.a_k_major and place >= 0:
            turn = _write_tile(total, edge, Output(slots, staging), turn, (place * TILE.block_m, gl.to_tensor(0)), PART)
        else:
            if TILE.add_in_l2:
                prefetch_old_values(old[0], row, column, old[1], old[2], old[3], TILE)
            turn = _write_tile(total, edge, Output(out, staging), turn, (row, column), TILE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["classes"])
def gradient_product(
    gradient: gl.tensor,
    b: gl.tensor,
    b_edge: gl.tensor,
    out: gl.tensor,
    slots: gl.tensor,
    start: gl.tensor,
    live: gl.tensor,
    gain: gl.tensor,
    classes: gl.tensor,
    N: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    """As `portable.gradient_product`, but that on the way to the tokens `parts.add_parts` must follow.

    The first five arguments are descriptors, and `start` points into `out`. PART is TILE for writing to a slot.
    """
    count = gl.load(live)
    M, K = (count, classes) if TILE.a_k_major else (classes, count)
    tiles_m, tiles_n = gl.cdiv(M, TILE.block_m), gl.cdiv(N, TILE.block_n + TILE.edge_n)
    cut_tiles, parts = gl.to_tensor(0), gl.to_tensor(1)
    if TILE.a_k_major:
        cut_tiles, parts = cut(tiles_m * tiles_n, gl.cdiv(K, TILE.block_k), gl.num_programs(0))
    work = tiles_m, tiles_n, K, cut_tiles, parts, tiles_m * tiles_n + cut_tiles * (parts - 1)
    operands = Operands(gradient, b, b_edge if TILE.edge_n else None)
    pipe = new_pipeline(operands, TILE)
    outlets = out, slots, allocate_blocks(out, gl.constexpr(TILE.epilogue_stages))
    gl.warp_specialize(
        [
            (_multiply, (pipe, outlets, work, gain, (start, M, N, row_stride), TILE, PART)),
            (_fetch_items, (operands, pipe, work, TILE)),
        ],
        [1],
        [24],
    )
