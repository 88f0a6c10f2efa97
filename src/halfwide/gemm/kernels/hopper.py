"""The Hopper GEMM kernel, in Gluon: persistent and warp-specialised.

One warp feeds a ring of shared-memory slots through the copy engine, and runs ahead into the next tile while the
other warps multiply and store. It sums in the same order as `portable.matmul`, so the two give the same bits.

A tile may have an edge: a second, narrower block of columns with an accumulator of its own. Triton's blocks are
powers of two, and widths such as 128 + 32 are what fills 132 multiprocessors evenly on a 2560-wide weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfwide.kernels.ring import buffers_for, fetch, new_barriers, product, zeros
from halfwide.kernels.tiles import store_result, tile_position

STRIP = gl.constexpr(32)  # columns stored at a time: 128 rows of them fit in the shared memory that the ring leaves


@gluon.jit
def _work_item(item: gl.tensor, sizes: gl.tuple, TILE: gl.constexpr) -> gl.tuple:
    """The first row and column of an item's tile, and its range of K."""
    M, N, K, _ = sizes
    first, last = 0, K
    if TILE.split:
        chunks = gl.cdiv(K, TILE.chunk)
        first = item % chunks * TILE.chunk
        last = gl.minimum(first + TILE.chunk, K)
        item = item // chunks
    tile_m, tile_n = tile_position(item, gl.cdiv(M, TILE.rows), gl.cdiv(N, TILE.columns + TILE.edge))
    return tile_m * TILE.rows, tile_n * (TILE.columns + TILE.edge), first, last


@gluon.jit
def _fetch(operands: gl.tuple, rings: gl.tuple, barriers: gl.tuple, sizes: gl.tuple, TILE: gl.constexpr) -> None:
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for item in range(gl.program_id(0), sizes[3], gl.num_programs(0)):
        row, column, first, last = _work_item(item, sizes, TILE)
        slot, phase = fetch(operands, rings, barriers, slot, phase, (row, column), (first, last), TILE)


@gluon.jit
def _store(
    block: gl.tensor, row: gl.tensor, column: gl.tensor, ends: gl.tuple, result: gl.tuple, TILE: gl.constexpr
) -> None:
    """Store a block strip by strip, each regrouped through shared memory so that a warp writes whole lines."""
    ROWS: gl.constexpr = block.shape[0]
    COLUMNS: gl.constexpr = block.shape[1]
    if COLUMNS > STRIP:
        left, right = block.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()  # moves no data
        _store(left, row, column, ends, result, TILE)
        _store(right, row, column + COLUMNS // 2, ends, result, TILE)
    else:
        ACROSS: gl.constexpr = COLUMNS // TILE.vector
        layout: gl.constexpr = gl.BlockedLayout([1, TILE.vector], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
        rows = (row + gl.arange(0, ROWS, gl.SliceLayout(1, layout)))[:, None]
        columns = (column + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout)))[None, :]
        out, out_row_stride, bias, bias_stride, alpha, beta, scale, softcap = result
        cells, bias_offsets = out + rows.to(gl.int64) * out_row_stride + columns, columns.to(gl.int64) * bias_stride
        strip = gl.convert_layout(block, layout)
        store_result(strip, cells, bias, rows < ends[0], columns < ends[1], bias_offsets, alpha, beta, scale, softcap)


@gluon.jit
def _compute(rings: gl.tuple, barriers: gl.tuple, sizes: gl.tuple, result: gl.tuple, TILE: gl.constexpr) -> None:
    M, N, K, items = sizes
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        row, column, first, last = _work_item(item, sizes, TILE)
        if TILE.chunk and not TILE.split:
            main, edge = zeros(TILE.rows, TILE.columns), zeros(TILE.rows, TILE.edge or 16)
            for start in range(0, K, TILE.chunk):
                depth = gl.minimum(K - start, TILE.chunk)
                main_part, edge_part, slot, phase = product(rings, barriers, slot, phase, depth, TILE)
                main += main_part
                edge += edge_part
        else:
            main, edge, slot, phase = product(rings, barriers, slot, phase, last - first, TILE)
        above = first // TILE.chunk * M if TILE.split else 0  # each chunk has M rows of the output to itself
        _store(main, above + row, column, (above + M, N), result, TILE)
        if TILE.edge:
            _store(edge, above + row, column + TILE.columns, (above + M, N), result, TILE)


@gluon.jit(do_not_specialize=["M", "items"])
def matmul(
    a: gl.tensor,
    b: gl.tensor,
    b_edge: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    items: gl.tensor,
    out_row_stride: gl.tensor,
    bias_stride: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """`a`, `b` and `b_edge` are copy-engine descriptors, which read zeros past the ends. K must not be 0."""
    operands = (a, b, b_edge) if TILE.edge else (a, b)
    rings = [buffers_for(operand, gl.constexpr(TILE.stages)) for operand in operands]
    barriers = new_barriers(gl.constexpr(TILE.stages))
    sizes = (M, gl.to_tensor(N), gl.to_tensor(K), items)
    result = (out, out_row_stride, bias, bias_stride, alpha, beta, scale, softcap)
    # One warp fetches, with the fewest registers allowed. That leaves 240 for each thread that multiplies.
    gl.warp_specialize(
        [(_compute, (rings, barriers, sizes, result, TILE)), (_fetch, (operands, rings, barriers, sizes, TILE))],
        [1],
        [24],
    )
