"""The log-prob kernels for Hopper, in Gluon: persistent and warp-specialised, as the GEMM's are.

The count of tiles follows the count of live tokens, which every warp reads on the device.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide.head.kernels.common import gradient_tile, load_slopes, logits_of, whole_lines, write_sums
from halfwide.kernels.ring import buffers_for, fetch, new_barriers, product, zeros
from halfwide.kernels.staging import prefetch, write
from halfwide.kernels.tiles import tile_position


@gluon.jit
def _corner(tile: gl.tensor, grid: gl.tuple, TILE: gl.constexpr) -> gl.tuple:
    tile_m, tile_n = tile_position(tile, grid[0], grid[1], TILE.band)
    return tile_m * TILE.rows, tile_n * TILE.columns


@gluon.jit
def _fetch(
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
        slot, phase = fetch(operands, pipe[0], pipe[1], slot, phase, corner, (0, K), TILE)
        if RANK:
            slot, phase = fetch(adapter, pipe[0], pipe[1], slot, phase, corner, (0, RANK), TILE)


@gluon.jit
def _new_pipe(a: gl.tensor, b: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    return (buffers_for(a, STAGES), buffers_for(b, STAGES)), new_barriers(STAGES)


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
        LAYOUT: gl.constexpr = zeros(TILE.rows, TILE.columns).type.layout
        rows = row + gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT))
        lanes = gl.arange(0, TILE.columns, gl.SliceLayout(0, LAYOUT))
        # What the epilogue needs is asked for now, and arrives during the products.
        bias = gl.load(inputs[0] + column + lanes, lanes < classes - column, other=0.0) if FORM.biased else 0.0
        target = gl.load(inputs[1] + rows, rows < live, other=-1) - first
        if FORM.backward:
            slopes = load_slopes(inputs[2], rows, live)
        else:
            rate = gl.load(inputs[2] + rows, rows < live, other=1.0)
        total, _, slot, phase = product(pipe[0], pipe[1], slot, phase, depth, TILE)
        logits = logits_of(total, bias, scale, numbers[4], FORM)
        if FORM.backward:
            is_edge = (row + TILE.rows > live) | (column + TILE.columns > classes)
            result = gradient_tile(
                logits, rows, lanes, is_edge, live, classes - column, slopes, target - column, numbers[4], FORM
            )
        else:
            result = write_sums(
                logits, rows, lanes, column, live, classes, rate, target, results[0], results[1], results[2], FORM
            )
        if FORM.backward or FORM.keeps:
            turn = write(result, (), outlet, turn, (row, column), TILE)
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
    sums: gl.tensor,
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
    grid = gl.cdiv(covered, TILE.rows), gl.cdiv(classes, TILE.columns)
    pipe, outlet = (
        _new_pipe(hidden, weight, gl.constexpr(TILE.stages)),
        (out, buffers_for(out, gl.constexpr(TILE.buffers))),
    )
    depth = gl.cdiv(K, TILE.depth) * TILE.depth + RANK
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
                    (partial, sums, tops),
                    (count, classes, first, scale, softcap),
                    FORM,
                    TILE,
                ),
            ),
            (_fetch, ((hidden, weight), (low, up), pipe, grid, K, RANK, TILE)),
        ],
        [1],
        [24],
    )


@gluon.jit
def _multiply(
    pipe: gl.tuple, outlet: gl.tuple, grid: gl.tuple, K: gl.tensor, gain: gl.tensor, old: gl.tuple, TILE: gl.constexpr
) -> None:
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        corner, total = _corner(tile, grid, TILE), zeros(TILE.rows, TILE.columns)
        if K > 0:
            total, _, slot, phase = product(pipe[0], pipe[1], slot, phase, K, TILE)
        if gain is not None:
            total *= gl.load(gain)
        if TILE.add_in_l2:
            prefetch(old[0], corner[0], corner[1], old[1], old[2], old[3], TILE)
        turn = write(total, (), outlet, turn, corner, TILE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["classes"])
def gradient_product(
    gradient: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    start: gl.tensor,
    live: gl.tensor,
    gain: gl.tensor,
    classes: gl.tensor,
    N: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """As `portable.gradient_product`. The first three arguments are descriptors, and `start` points into `out`."""
    count = gl.load(live)
    M, K = (count, classes) if TILE.a_along_k else (classes, count)
    grid = gl.cdiv(M, TILE.rows), gl.cdiv(N, TILE.columns)
    pipe, outlet = (
        _new_pipe(gradient, b, gl.constexpr(TILE.stages)),
        (out, buffers_for(out, gl.constexpr(TILE.buffers))),
    )
    gl.warp_specialize(
        [
            (_multiply, (pipe, outlet, grid, K, gain, (start, M, N, row_stride), TILE)),
            (_fetch, ((gradient, b), (), pipe, grid, K, 0, TILE)),
        ],
        [1],
        [24],
    )
