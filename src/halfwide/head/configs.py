"""Which kernels and tiles the `triton` route uses for a head.

A token's bits follow the kernel and the tile's width, and neither follows the batch.
"""

from halfwide.dispatch.launcher import ceil_div
from halfwide.hardware import Hardware
from halfwide.head.problem import Problem
from halfwide.tiling.configs import Config, portable, tiles_for
from halfwide.tiling.operands import DECODE_ROWS, Matrix
from halfwide.tiling.sm90 import refuse_sm90

# The tile for up to DECODE_ROWS tokens, and that for more. Each is a LINE wide, and spills no registers on aligned
# operands: the epilogue holds a tile of logits and one of exponentials.
_TILES = {
    "cdna": (portable(32, 128, 64, 4, 2), portable(128, 128, 64, 8, 2)),
    "rdna2": (portable(16, 128, 16, 4, 1), portable(32, 128, 16, 8, 1)),
    "rdna3": (portable(16, 128, 32, 4, 1), portable(64, 128, 32, 8, 1)),
    "rdna4": (portable(16, 128, 64, 4, 1), portable(64, 128, 64, 8, 1)),
    "ampere": (portable(32, 128, 64, 4, 4), portable(128, 128, 32, 8, 4)),
    "hopper": (portable(64, 128, 64, 4, 4), portable(128, 128, 64, 8, 3)),
    "blackwell": (portable(64, 128, 64, 4, 4), portable(128, 128, 64, 8, 3)),
}
_SAFE_TILE = portable(32, 128, 32, 4, 2)  # fits in 48 KiB

# Hopper's tiles for the products with the logits' gradient, each with its nanoseconds per step of K on an H100.
_PRODUCT_TILES = {
    Config("sm90", 128, 256, 64, 8, 4): 10.0,
    Config("sm90", 128, 192, 64, 8, 4): 7.9,
    Config("sm90", 128, 128, 64, 8, 6): 5.6,
}
WAVES_OF_PARTS = 2  # at most: see `kernels.parts`


def _runs_gluon(hardware: Hardware, *matrices: Matrix) -> bool:
    return not refuse_sm90(hardware) and all(matrix.suits_tma for matrix in matrices)


def configure(problem: Problem) -> Config:
    """The tile in which logits are made."""
    few = problem.tokens <= DECODE_ROWS
    if _runs_gluon(problem.hardware, problem.weight):
        # A row lies in the same four lanes in both, and so is summed in the same order.
        return Config("sm90", 64, 256, 64, 4, 5) if few else Config("sm90", 128, 256, 64, 8, 4)
    narrow, wide = _TILES.get(problem.hardware.family, (_SAFE_TILE, _SAFE_TILE))
    return narrow if few and not problem.batch_invariant else wide  # here a tile's height changes how a row is summed


def _hopper_product(hardware: Hardware, out: Matrix, to_classes: bool) -> Config:
    if out.columns <= 64:
        return Config("sm90", 64, 64, 128, 4, 6)
    if out.rows <= DECODE_ROWS:
        return Config("sm90", 64, 256, 64, 4, 5)

    def time(tile: Config) -> float:
        """On the way to the tokens the kernel fills its last wave, by cutting tiles into parts."""
        tiles = ceil_div(out.rows, tile.block_m) * ceil_div(out.columns, tile.block_n)
        return _PRODUCT_TILES[tile] * max(tiles, hardware.compute_units * to_classes)

    return min(_PRODUCT_TILES, key=time)


def for_product(hardware: Hardware, b: Matrix, out: Matrix, to_classes: bool) -> Config:
    """The tile for a product with the logits' gradient."""
    if _runs_gluon(hardware, b, out):
        return _hopper_product(hardware, out, to_classes)
    return next(tile for most, tile in tiles_for(hardware) if (out.rows if out.columns > 64 else 64) <= most)


def spare_elements(hardware: Hardware) -> int:
    """The slots for the parts of the largest tile."""
    return WAVES_OF_PARTS * hardware.compute_units * 128 * 256 if _runs_gluon(hardware) else 0
