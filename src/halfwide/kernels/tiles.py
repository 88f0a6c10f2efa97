"""Pieces that every GEMM kernel shares. Sharing them is what keeps a row's bits equal from kernel to kernel."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # 132 tiles of 128 x 256 in flight then cover 1024 rows and 4224 columns


@triton.jit
def rounded(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """A 16-byte load needs multiples of 8, and Triton notices only those of 16. This changes nothing, and tells it."""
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
        result += tl.load(bias + bias_offsets, columns_inside).to(tl.float32)
    if softcap is not None:
        result = softcap * tanh(result * (scale / softcap))
    else:
        result *= scale
    tl.store(out, result.to(out.dtype.element_ty), inside)
