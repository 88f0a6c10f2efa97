"""Pieces that every GEMM kernel shares. Sharing them is what keeps a row's bits equal from kernel to kernel."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # 132 tiles of 128 x 256 in flight then cover 1024 rows and 4224 columns


@triton.jit
def rounded(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Changes no multiple of DIVISOR, but shows the compiler that loads can be wide. It notices only those of 16."""
    return value // DIVISOR * DIVISOR


@triton.jit
def die_order(program: tl.tensor, tiles: tl.tensor, DIES: tl.constexpr) -> tl.tensor:
    """Programs are dealt to the dies in turn, and each die has its own L2. Give each a contiguous run of tiles."""
    die = program % DIES
    return die * (tiles // DIES) + tl.minimum(die, tiles % DIES) + program // DIES


@triton.jit
def tile_position(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, BAND: tl.constexpr = BAND) -> tl.tuple:
    """Walk the output in bands of BAND tile rows, so that tiles in flight share their operands in L2."""
    first = tile // (BAND * tiles_n) * BAND
    within = tile % (BAND * tiles_n)
    height = tl.minimum(tiles_m - first, BAND)
    return first + within % height, within // height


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


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few units in the last place. The hardware's own tanh has 11 bits."""
    # Near zero 1 - exp(-2x) cancels, so Lambert's continued fraction takes over there.
    square = x * x
    decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
    near = square < 0.5
    top = tl.where(near, x * tl.fma(square + 105.0, square, 945.0), tl.where(x < 0, decay - 1.0, 1.0 - decay))
    bottom = tl.where(near, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1.0 + decay)
    return top / bottom


@triton.jit
def store_result(
    product: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows_inside: tl.tensor,
    columns_inside: tl.tensor,
    bias_offsets: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> None:
    """Apply the epilogue in FP32 and round once. `out` is a tile of pointers; bias, beta and softcap may be None."""
    inside = rows_inside & columns_inside
    result = product * alpha
    if beta is not None:
        result += beta * tl.load(out, inside).to(tl.float32)
    if bias is not None:
        added = tl.load(bias + bias_offsets, columns_inside).to(tl.float32)
        result += added
    if softcap is not None:
        result = softcap * tanh(result * (scale / softcap))
        if bias is not None:  # a class that the bias masks stays masked
            result = tl.where(added == float("-inf"), added, result)
    else:
        result *= scale
    tl.store(out, result.to(out.dtype.element_ty), inside)
