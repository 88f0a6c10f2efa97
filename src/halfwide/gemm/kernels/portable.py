"""The GEMM kernels for every GPU and every layout.

K is always walked in order, so a row's bits depend on neither the tile nor the batch. With CHUNK, the result is the
sum, in order, of products over CHUNK steps of K each. One program may form them all, or with SPLIT each has its own
program and `sum_chunks` adds them: the bits are the same.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from halfwide.kernels.tiles import die_order, rounded, store_result, tile_position, tile_product


@triton.jit(do_not_specialize=["M"])
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_row_stride: tl.tensor,
    a_column_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_column_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    bias_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLIT: tl.constexpr,
    SWAP: tl.constexpr,
    EVEN_K: tl.constexpr,
    MULTIPLE_OF: tl.constexpr,
    INDEX: tl.constexpr,
    DIES: tl.constexpr,
) -> None:
    # M is not specialised, so that a new batch size never compiles.
    M = rounded(M, MULTIPLE_OF.m)
    N = rounded(N, MULTIPLE_OF.n)
    K = rounded(K, MULTIPLE_OF.k)
    a_row_stride = rounded(a_row_stride, MULTIPLE_OF.a_row)
    a_column_stride = rounded(a_column_stride, MULTIPLE_OF.a_column)
    b_row_stride = rounded(b_row_stride, MULTIPLE_OF.b_row)
    b_column_stride = rounded(b_column_stride, MULTIPLE_OF.b_column)

    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tile_m, tile_n = tile_position(die_order(tl.program_id(0), tiles_m * tiles_n, DIES), tiles_m, tiles_n)
    rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    rows_inside, columns_inside = rows < M, columns < N
    a_stride, b_stride = tl.cast(a_column_stride, INDEX), tl.cast(b_row_stride, INDEX)
    a += rows * a_row_stride + tl.arange(0, BLOCK_K)[None, :] * a_stride
    b += tl.arange(0, BLOCK_K)[:, None] * b_stride + columns * b_column_stride

    if SPLIT:
        first = tl.program_id(1) * CHUNK
        depth = tl.minimum(K - first, CHUNK)
        total = tile_product(a, b, rows_inside, columns_inside, a_stride, b_stride, first, depth, 0, EVEN_K, SWAP)
        rows += tl.program_id(1) * M
    else:
        total = tile_product(a, b, rows_inside, columns_inside, a_stride, b_stride, 0, K, CHUNK, EVEN_K, SWAP)

    out += rows * out_row_stride + columns * out_column_stride
    store_result(total, out, bias, rows_inside, columns_inside, columns * bias_stride, alpha, beta, scale, softcap)


@triton.jit(do_not_specialize=["M", "chunks"])
def sum_chunks(
    partial: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    chunks: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    bias_stride: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add up `partial`, which is [chunks, M, N], in order. With EARLY it starts before `partial` is complete."""
    if EARLY:
        gdc_wait()
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < M * N
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, chunks, 16):
        # Sixteen loads in flight at once: this kernel's time is all latency.
        for step in tl.static_range(16):
            total += tl.load(partial + (first + step) * M * N + cells, inside & (first + step < chunks), other=0.0)
    rows, columns = (cells // N).to(tl.int64), (cells % N).to(tl.int64)
    out += rows * out_row_stride + columns * out_column_stride
    store_result(total, out, bias, inside, inside, columns * bias_stride, alpha, beta, scale, softcap)
