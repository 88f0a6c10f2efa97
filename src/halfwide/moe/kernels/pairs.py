"""Taking a tile apart by its columns, and putting it together. In a matrix instruction's layout that moves no data."""

import triton
import triton.language as tl


@triton.jit
def unpair(tile: tl.tensor, INTERLEAVED: tl.constexpr = False) -> tl.tuple:
    """The left and the right half of a tile, or with INTERLEAVED its even and its odd columns."""
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    return (tile.reshape(ROWS, HALF, 2) if INTERLEAVED else tile.reshape(ROWS, 2, HALF).permute(0, 2, 1)).split()


@triton.jit
def pair(first: tl.tensor, second: tl.tensor, INTERLEAVED: tl.constexpr = False) -> tl.tensor:
    """The inverse of `unpair`."""
    joined = tl.join(first, second)
    return (joined if INTERLEAVED else joined.permute(0, 2, 1)).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def subtiles(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The tile as runs of at most WIDTH columns, from left to right."""
    if tile.shape[1] > WIDTH:
        left, right = unpair(tile)
        runs = subtiles(left, WIDTH) + subtiles(right, WIDTH)
    else:
        runs = (tile,)
    return runs
