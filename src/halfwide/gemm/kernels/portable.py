"""The GEMM kernels for every GPU and every layout.

K is always walked in order, so a row's bits depend on neither the tile nor the batch. With CHUNK, the result is the
sum, in order, of products over CHUNK steps of K each. One program may form them all, or with SPLIT each has its own
program and `sum_chunks` adds them: the bits are the same.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from halfwide.kernels.tiles import die_order, store_result, tile_position


@triton.jit
def tile_product(
    a: tl.tensor,
    b: tl.tensor,
    rows_inside: tl.tensor,
    columns_inside: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    first: tl.tensor,
    depth: tl.tensor,
    CHUNK: tl.constexpr,
    EVEN_K: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Multiply `depth` steps of K from `first` on. `a` and `b` are tiles of pointers at K = 0."""
    BLOCK_K: tl.constexpr = a.shape[1]
    steps = tl.arange(0, BLOCK_K)
    a += first * a_stride
    b += first * b_stride
    if SWAP:
        total = tl.zeros((b.shape[1], a.shape[0]), tl.float32)
    else:
        total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    added_out = tl.zeros_like(total)
    for done in range(0, depth, BLOCK_K):
        if EVEN_K:
            left = tl.load(a, rows_inside, other=0.0)
            right = tl.load(b, columns_inside, other=0.0)
        else:
            left = tl.load(a, rows_inside & (steps[None, :] < depth - done), other=0.0)
            right = tl.load(b, columns_inside & (steps[:, None] < depth - done), other=0.0)
        # Hopper's matrix instruction reads shared memory directly, but needs 64 rows. At decode the weight has them.
        if SWAP:
            total = tl.dot(right.T, left.T, total)
        else:
            total = tl.dot(left, right, total)
        # In the one loop, because a loop for each chunk would drain the pipeline of loads each time.
        if CHUNK:
            if (done + BLOCK_K) % CHUNK == 0:
                added_out += total
                total = tl.zeros_like(total)
        a += BLOCK_K * a_stride
        b += BLOCK_K * b_stride
    if CHUNK:
        total += added_out
    if SWAP:
        total = total.T
    return total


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
    # A 16-byte load needs multiples of 8. Triton notices only multiples of 16, and none in M, which is not specialised
    # so that a new batch size never compiles. Rounding down to a known divisor changes nothing, and tells it.
    M = M // MULTIPLE_OF.m * MULTIPLE_OF.m
    N = N // MULTIPLE_OF.n * MULTIPLE_OF.n
    K = K // MULTIPLE_OF.k * MULTIPLE_OF.k
    a_row_stride = a_row_stride // MULTIPLE_OF.a_row * MULTIPLE_OF.a_row
    a_column_stride = a_column_stride // MULTIPLE_OF.a_column * MULTIPLE_OF.a_column
    b_row_stride = b_row_stride // MULTIPLE_OF.b_row * MULTIPLE_OF.b_row
    b_column_stride = b_column_stride // MULTIPLE_OF.b_column * MULTIPLE_OF.b_column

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
