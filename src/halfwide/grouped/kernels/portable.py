"""The grouped kernels for every GPU and every layout: one program for each tile of one expert.

Loads are masked at both ends of an expert's rows, so another expert's NaN is never multiplied by zero.
"""

import triton
import triton.language as tl

from halfwide.grouped.kernels.common import find_matrix, pick, row_bounds
from halfwide.kernels.common import assume_multiple, main_loop, remap_xcd, store_result, tile_position


@triton.jit(do_not_specialize=["tokens"])
def grouped_matmul(
    x: tl.tensor,
    y: tl.tensor,
    first: tl.tensor,
    table: tl.tensor,
    sizes: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    bias_row_stride: tl.tensor,
    bias_column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    EVEN_K: tl.constexpr,
    FORM: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """y = x @ matrix.T + bias. The grid allows for the worst sizes; the programs that are left over do nothing."""
    N, K = assume_multiple(N, FORM.n), assume_multiple(K, FORM.k)
    lanes = tl.arange(0, FORM.lanes)
    starts, counts = row_bounds(sizes, lanes, tokens, FORM.experts, FORM.sizes_stride)
    tiles_n = tl.cdiv(N, BLOCK_N)
    tiles = tl.cdiv(counts, BLOCK_M) * tiles_n
    ends, total = tl.cumsum(tiles, 0), tl.sum(tiles, 0)
    if tl.program_id(0) < total:
        tile = remap_xcd(tl.program_id(0), total, NUM_XCDS)
        group = tl.sum((ends <= tile).to(tl.int32), 0)
        start, count = pick(starts, lanes, group).to(tl.int64), pick(counts, lanes, group)
        tile_m, tile_n = tile_position(tile - pick(ends - tiles, lanes, group), tl.cdiv(count, BLOCK_M), tiles_n)
        rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        rows_inside, columns_inside = rows < count, columns < N

        # The rows past the last group take no step of K, and no bias.
        is_expert, expert = group < FORM.experts, tl.minimum(group, FORM.experts - 1)
        weight, weight_row, weight_step = find_matrix(first, table, expert, stride, row_stride, column_stride, FORM)
        x_row, x_step = (
            assume_multiple(x_row_stride, FORM.x_row),
            tl.cast(assume_multiple(x_column_stride, FORM.x_column), INDEX),
        )
        weight_step = tl.cast(weight_step, INDEX)
        a = x + start * x_row + (rows * x_row + tl.arange(0, BLOCK_K)[None, :] * x_step)
        b = weight + (tl.arange(0, BLOCK_K)[:, None] * weight_step + columns * weight_row)
        depth = assume_multiple(tl.where(is_expert, K, 0), FORM.k)
        result = main_loop(a, b, rows_inside, columns_inside, x_step, weight_step, 0, depth, 0, EVEN_K, SWAP)
        if bias is not None:
            own = bias + expert.to(tl.int64) * bias_row_stride
            result += tl.load(own + columns * bias_column_stride, columns_inside & is_expert, other=0.0).to(tl.float32)
        y_row = assume_multiple(y_row_stride, FORM.y_row)
        cells = y + start * y_row + (rows * y_row + columns * y_column_stride)
        tl.store(cells, result.to(y.dtype.element_ty), rows_inside & columns_inside)


@triton.jit(do_not_specialize=["tokens"])
def grouped_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    first: tl.tensor,
    table: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FORM: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """matrix (+)= y.T @ x, where a matrix is [N, K]."""
    N, K = assume_multiple(N, FORM.n), assume_multiple(K, FORM.k)
    tiles_m, tiles_n = tl.cdiv(N, BLOCK_M), tl.cdiv(K, BLOCK_N)
    expert = tl.program_id(0) // (tiles_m * tiles_n)
    lanes = tl.arange(0, FORM.lanes)
    starts, counts = row_bounds(sizes, lanes, tokens, FORM.experts, FORM.sizes_stride)
    start, count = pick(starts, lanes, expert).to(tl.int64), pick(counts, lanes, expert)
    if count >= ACCUMULATE:
        # Each die takes a share of every expert. Whole experts would load them as unevenly as the sizes are.
        tile = remap_xcd(tl.program_id(0) % (tiles_m * tiles_n), tiles_m * tiles_n, NUM_XCDS)
        tile_m, tile_n = tile_position(tile, tiles_m, tiles_n)
        rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        rows_inside, columns_inside = rows < N, columns < K

        y_step = tl.cast(assume_multiple(y_row_stride, FORM.y_row), INDEX)
        x_step = tl.cast(assume_multiple(x_row_stride, FORM.x_row), INDEX)
        a = y + start * y_step + (rows * y_column_stride + tl.arange(0, BLOCK_K)[None, :] * y_step)
        b = x + start * x_step + (tl.arange(0, BLOCK_K)[:, None] * x_step + columns * x_column_stride)
        result = main_loop(a, b, rows_inside, columns_inside, y_step, x_step, 0, count, CHUNK, False, False)
        out, out_row, out_column = find_matrix(first, table, expert, stride, row_stride, column_stride, FORM)
        cells = out + (rows * out_row + columns * out_column)
        store_result(result, cells, None, rows_inside, columns_inside, 0, 1.0, 1.0 if ACCUMULATE else None, 1.0, None)
