"""Device code that all GEMM kernels share: the order of tiles, the portable main loop, and the epilogue.

Sharing it is what keeps a row's bits equal from kernel to kernel.
"""

import triton
import triton.language as tl

from halfwide.kernels.workarounds import schedule_fence, true_after_barrier

GROUP_M = tl.constexpr(8)  # the default: the tiles in flight then cover about 8 rows of tiles by 16


@triton.jit
def assume_multiple(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Changes no multiple of DIVISOR, but shows the compiler that loads can be wide. It notices only those of 16."""
    return value // DIVISOR * DIVISOR


@triton.jit
def remap_xcd(program: tl.tensor, tiles: tl.tensor, NUM_XCDS: tl.constexpr) -> tl.tensor:
    """AMD deals programs to its XCDs in turn, and each has its own L2. Give each XCD a contiguous run of tiles."""
    xcd = program % NUM_XCDS
    return xcd * (tiles // NUM_XCDS) + tl.minimum(xcd, tiles % NUM_XCDS) + program // NUM_XCDS


@triton.jit
def tile_position(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP_M: tl.constexpr = GROUP_M) -> tl.tuple:
    """A tile's row and column. Tiles go down GROUP_M rows before across, so those in flight share operands in L2."""
    first_m = tile // (GROUP_M * tiles_n) * GROUP_M
    in_group = tile % (GROUP_M * tiles_n)
    group_size = tl.minimum(tiles_m - first_m, GROUP_M)
    return first_m + in_group % group_size, in_group // group_size


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, acc: tl.tensor, SWAP_AB: tl.constexpr) -> tl.tensor:
    """WGMMA reads shared memory directly, but needs 64 rows on the left. At decode only the weight has them."""
    return tl.dot(b.T, a.T, acc) if SWAP_AB else tl.dot(a, b, acc)


@triton.jit
def main_loop(
    a: tl.tensor,
    b: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    a_k_stride: tl.tensor,
    b_k_stride: tl.tensor,
    k_start: tl.tensor,
    k_length: tl.tensor,
    PROMOTE_EVERY: tl.constexpr,
    EVEN_K: tl.constexpr,
    LOOP: tl.constexpr,
    A_PADDED: tl.constexpr = False,
) -> tl.tensor:
    """The FP32 [BLOCK_M, BLOCK_N] sum over `k_length` steps of K from `k_start` on.

    `a` is [BLOCK_M, BLOCK_K] pointers and `b` is [BLOCK_K, BLOCK_N], both at K = 0. Tensor cores truncate as they add,
    so after each PROMOTE_EVERY steps their accumulator is added to a second one and cleared. 0 is never.

    LOOP is a `tiling.schedule.LoopFlags`, none of which changes the order of the sum. With A_PADDED, A has zeros up to
    the end of the last block, and so needs no mask along K, which could narrow its loads.
    """
    BLOCK_K: tl.constexpr = a.shape[1]
    HAS_TAIL: tl.constexpr = LOOP.peel_tail and not EVEN_K
    steps = tl.arange(0, BLOCK_K)
    a += k_start * a_k_stride
    b += k_start * b_k_stride
    if LOOP.swap_ab:
        acc = tl.zeros((b.shape[1], a.shape[0]), tl.float32)
    else:
        acc = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    acc_promoted = tl.zeros_like(acc)
    k_end = k_length // BLOCK_K * BLOCK_K if HAS_TAIL else k_length
    a_first, b_first = a, b  # if the tail took the loop's pointers, each trip could have to advance them all
    for k in range(0, k_end, BLOCK_K):
        a_mask = row_mask & true_after_barrier(k) if LOOP.barrier_first else row_mask
        if EVEN_K or HAS_TAIL:
            a_block = tl.load(a, a_mask, other=0.0)
            b_block = tl.load(b, column_mask, other=0.0, cache_modifier=LOOP.b_cache)
        else:
            a_block = tl.load(a, a_mask if A_PADDED else a_mask & (steps[None, :] < k_length - k), other=0.0)
            b_block = tl.load(b, column_mask & (steps[:, None] < k_length - k), other=0.0, cache_modifier=LOOP.b_cache)
        if LOOP.fence_loads:
            schedule_fence(k, 1)
        acc = _multiply(a_block, b_block, acc, LOOP.swap_ab)
        if LOOP.fence_stores:
            schedule_fence(k, 2)
        # In the one loop, because a loop for each chunk would drain the pipeline of loads each time.
        if PROMOTE_EVERY:
            if (k + BLOCK_K) % PROMOTE_EVERY == 0:
                acc_promoted += acc
                acc = tl.zeros_like(acc)
        a += BLOCK_K * a_k_stride
        b += BLOCK_K * b_k_stride
    if HAS_TAIL:
        if k_end < k_length:
            in_tail = steps < k_length - k_end
            a_tail_mask = row_mask if A_PADDED else row_mask & in_tail[None, :]
            a_tail = tl.load(a_first + k_end * a_k_stride, a_tail_mask, other=0.0)
            b_tail = tl.load(b_first + k_end * b_k_stride, column_mask & in_tail[:, None], other=0.0)
            acc = _multiply(a_tail, b_tail, acc, LOOP.swap_ab)
    if PROMOTE_EVERY:
        acc += acc_promoted
    if LOOP.swap_ab:
        acc = acc.T
    return acc


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few units in the last place. The hardware's own tanh has 11 bits."""
    # Near zero 1 - exp(-2x) cancels, so Lambert's continued fraction takes over there.
    square = x * x
    decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
    near = square < 0.5
    numerator = tl.where(near, x * tl.fma(square + 105.0, square, 945.0), tl.where(x < 0, decay - 1.0, 1.0 - decay))
    denominator = tl.where(near, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1.0 + decay)
    return numerator / denominator


@triton.jit
def store_result(
    acc: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    bias_offsets: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> None:
    """out = cap(scale * (alpha * acc + beta * out + bias)), in FP32 and rounded once.

    `out` is a tile of pointers. `bias`, `beta` and `softcap` may be None.
    """
    mask = row_mask & column_mask
    result = acc * alpha
    if beta is not None:
        result += beta * tl.load(out, mask).to(tl.float32)
    if bias is not None:
        bias_values = tl.load(bias + bias_offsets, column_mask).to(tl.float32)
        result += bias_values
    if softcap is not None:
        result = softcap * tanh(result * (scale / softcap))
        if bias is not None:  # a class that the bias masks stays masked
            result = tl.where(bias_values == float("-inf"), bias_values, result)
    else:
        result *= scale
    tl.store(out, result.to(out.dtype.element_ty), mask)


@triton.jit
def add_in_halves(
    acc: tl.tensor,
    out: tl.tensor,
    row_offsets: tl.tensor,
    row_mask: tl.tensor,
    n_start: tl.tensor,
    N: tl.tensor,
    column_stride: tl.tensor,
) -> None:
    """out += acc, for a tile so wide that its old and new values together would fill every register.

    `out` is the matrix's address. A matrix core's result has both halves in the same lanes, so the split moves nothing.
    """
    WIDTH: tl.constexpr = acc.shape[1] // 2
    halves = acc.reshape(acc.shape[0], 2, WIDTH).permute(0, 2, 1).split()
    for half in tl.static_range(2):
        columns = n_start + half * WIDTH + tl.arange(0, WIDTH)[None, :]
        pointers = out + (row_offsets + columns * column_stride)
        store_result(halves[half], pointers, None, row_mask, columns < N, 0, 1.0, 1.0, 1.0, None)
