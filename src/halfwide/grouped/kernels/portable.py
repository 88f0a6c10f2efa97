"""The grouped GEMMs for every GPU and every layout. For each expert e, and the rows r that `sizes` gives it:

    grouped_matmul    y[r, N] = x[r, K] @ weight[e][N, K].T + bias[e][N]
    grouped_wgrad     out[e][N, K] (+)= y[r, N].T @ x[r, K]

A program makes one [BLOCK_M, BLOCK_N] tile of one expert's result, and finds which from `sizes`. So one launch takes
all experts, and the host never reads the sizes. Loads are masked at both ends of an expert's rows, so that another
expert's NaN is never multiplied by zero. `common.find_matrix` says how `base` and `addresses` locate the matrices.
"""

import triton
import triton.language as tl

from halfwide.grouped.kernels.common import count_tiles, find_matrix, find_tile, pick, row_bounds
from halfwide.kernels.common import add_in_halves, assume_multiple, main_loop, remap_xcd, store_result, tile_position
from halfwide.tiling import configs

WIDEST_TILE = tl.constexpr(configs.WIDEST_TILE)


@triton.jit(do_not_specialize=["tokens"])
def grouped_matmul(
    x: tl.tensor,
    y: tl.tensor,
    base: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    bias_row_stride: tl.tensor,
    bias_column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOOP: tl.constexpr,
    EVEN_K: tl.constexpr,
    FLAGS: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """The grid allows for the worst sizes, and the programs that are left over end at once."""
    N, K = assume_multiple(N, FLAGS.n_divisor), assume_multiple(K, FLAGS.k_divisor)
    tiles_n = tl.cdiv(N, BLOCK_N)
    groups = count_tiles(sizes, tokens, tiles_n, BLOCK_M, FLAGS)
    if tl.program_id(0) < groups.all_tiles:
        group, start, count, tile_m, tile_n = find_tile(groups, tiles_n, BLOCK_M, NUM_XCDS)
        rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        row_mask, column_mask = rows < count, columns < N

        # The rows past the last group take no step of K, and no bias, and so get zeros.
        is_expert = group < FLAGS.experts
        expert = tl.minimum(group, FLAGS.experts - 1)
        weight, w_row, w_step = find_matrix(base, addresses, expert, expert_stride, row_stride, column_stride, FLAGS)
        x_row = assume_multiple(x_row_stride, FLAGS.x_row_divisor)
        x_step = tl.cast(assume_multiple(x_column_stride, FLAGS.x_column_divisor), INDEX)  # a step is along the sum
        w_step = tl.cast(w_step, INDEX)
        a = x + start * x_row + (rows * x_row + tl.arange(0, BLOCK_K)[None, :] * x_step)
        b = weight + (tl.arange(0, BLOCK_K)[:, None] * w_step + columns * w_row)
        k_length = assume_multiple(tl.where(is_expert, K, 0), FLAGS.k_divisor)
        acc = main_loop(a, b, row_mask, column_mask, x_step, w_step, 0, k_length, 0, EVEN_K, LOOP)
        if bias is not None:
            bias_row = bias + expert.to(tl.int64) * bias_row_stride
            acc += tl.load(bias_row + columns * bias_column_stride, column_mask & is_expert, other=0.0).to(tl.float32)
        y_row = assume_multiple(y_row_stride, FLAGS.y_row_divisor)
        pointers = y + start * y_row + (rows * y_row + columns * y_column_stride)
        tl.store(pointers, acc.to(y.dtype.element_ty), row_mask & column_mask)


@triton.jit(do_not_specialize=["tokens"])
def grouped_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    base: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K_CHUNK: tl.constexpr,
    LOOP: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FLAGS: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """The grid has a program for each tile of each expert. Its sum runs over that expert's rows."""
    N, K = assume_multiple(N, FLAGS.n_divisor), assume_multiple(K, FLAGS.k_divisor)
    tiles_m, tiles_n = tl.cdiv(N, BLOCK_M), tl.cdiv(K, BLOCK_N)
    expert = tl.program_id(0) // (tiles_m * tiles_n)
    lanes = tl.arange(0, FLAGS.lanes)
    starts, counts = row_bounds(sizes, lanes, tokens, FLAGS)
    start, count = pick(starts, lanes, expert).to(tl.int64), pick(counts, lanes, expert)
    if count >= ACCUMULATE:  # an idle expert is left alone, unless it is to be overwritten with zeros
        # Each XCD takes a share of every expert. Whole experts would load them as unevenly as the sizes are.
        tile = remap_xcd(tl.program_id(0) % (tiles_m * tiles_n), tiles_m * tiles_n, NUM_XCDS)
        tile_m, tile_n = tile_position(tile, tiles_m, tiles_n)
        rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        row_mask, column_mask = rows < N, columns < K

        y_step = tl.cast(assume_multiple(y_row_stride, FLAGS.y_row_divisor), INDEX)
        x_step = tl.cast(assume_multiple(x_row_stride, FLAGS.x_row_divisor), INDEX)
        a = y + start * y_step + (rows * y_column_stride + tl.arange(0, BLOCK_K)[None, :] * y_step)
        b = x + start * x_step + (tl.arange(0, BLOCK_K)[:, None] * x_step + columns * x_column_stride)
        acc = main_loop(a, b, row_mask, column_mask, y_step, x_step, 0, count, K_CHUNK, EVEN_K=False, LOOP=LOOP)
        out, out_row, out_column = find_matrix(base, addresses, expert, expert_stride, row_stride, column_stride, FLAGS)
        if ACCUMULATE and BLOCK_M * BLOCK_N >= WIDEST_TILE:
            add_in_halves(acc, out, rows * out_row, row_mask, tile_n.to(INDEX) * BLOCK_N, K, out_column)
        else:
            out += rows * out_row + columns * out_column
            store_result(acc, out, None, row_mask, column_mask, 0, 1.0, 1.0 if ACCUMULATE else None, 1.0, None)
