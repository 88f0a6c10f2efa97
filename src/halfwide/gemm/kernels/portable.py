"""out[M, N] = cap(scale * (alpha * A[M, K] @ B[K, N] + beta * out + bias[N])), for every GPU and every layout.

One program of `matmul` makes one [BLOCK_M, BLOCK_N] tile. K is always walked in order, so a row's bits depend on
neither the tile nor the batch.

With K_CHUNK, the result is the sum, in order, of the GEMMs over K_CHUNK steps of K each. One program forms them all by
accumulator promotion. With SPLIT_K, each has its own program along the grid's second axis, `out` is an FP32
[splits, M, N] workspace, and `reduce_splits` adds it up and applies the epilogue. The bits are the same, and there are
no atomics.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from halfwide.kernels.common import assume_multiple, main_loop, remap_xcd, store_result, tile_position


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
    K_CHUNK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    LOOP: tl.constexpr,
    EVEN_K: tl.constexpr,
    MULTIPLE_OF: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    # M is not specialised, so that a new batch size never compiles.
    M = assume_multiple(M, MULTIPLE_OF.m)
    N = assume_multiple(N, MULTIPLE_OF.n)
    K = assume_multiple(K, MULTIPLE_OF.k)
    a_row_stride = assume_multiple(a_row_stride, MULTIPLE_OF.a_row)
    a_column_stride = assume_multiple(a_column_stride, MULTIPLE_OF.a_column)
    b_row_stride = assume_multiple(b_row_stride, MULTIPLE_OF.b_row)
    b_column_stride = assume_multiple(b_column_stride, MULTIPLE_OF.b_column)

    tiles_m = tl.cdiv(M, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    tile_m, tile_n = tile_position(remap_xcd(tl.program_id(0), tiles_m * tiles_n, NUM_XCDS), tiles_m, tiles_n)
    rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < M
    column_mask = columns < N
    a_k_stride = tl.cast(a_column_stride, INDEX)
    b_k_stride = tl.cast(b_row_stride, INDEX)
    a += rows * a_row_stride + tl.arange(0, BLOCK_K)[None, :] * a_k_stride
    b += tl.arange(0, BLOCK_K)[:, None] * b_k_stride + columns * b_column_stride

    if SPLIT_K:
        k_start = tl.program_id(1) * K_CHUNK
        k_length = tl.minimum(K - k_start, K_CHUNK)
        acc = main_loop(a, b, row_mask, column_mask, a_k_stride, b_k_stride, k_start, k_length, 0, EVEN_K, LOOP)
        rows += tl.program_id(1) * M
    else:
        acc = main_loop(a, b, row_mask, column_mask, a_k_stride, b_k_stride, 0, K, K_CHUNK, EVEN_K, LOOP)

    out += rows * out_row_stride + columns * out_column_stride
    store_result(acc, out, bias, row_mask, column_mask, columns * bias_stride, alpha, beta, scale, softcap)


@triton.jit(do_not_specialize=["M", "splits"])
def reduce_splits(
    partials: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    bias_stride: tl.tensor,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add up `partials`, which is [splits, M, N], in order. With USE_PDL it is launched before `matmul` ends."""
    if USE_PDL:
        gdc_wait()
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < M * N
    acc = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, 16):
        # Sixteen loads in flight at once: this kernel's time is all latency.
        for step in tl.static_range(16):
            acc += tl.load(partials + (first + step) * M * N + offsets, mask & (first + step < splits), other=0.0)
    rows = (offsets // N).to(tl.int64)
    columns = (offsets % N).to(tl.int64)
    out += rows * out_row_stride + columns * out_column_stride
    store_result(acc, out, bias, mask, mask, columns * bias_stride, alpha, beta, scale, softcap)
