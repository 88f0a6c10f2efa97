"""Which tile each backend uses for the logits, and which backend and tile a gradient GEMM takes.

A token's bits follow the backend and the tile's width, and neither follows the batch.
"""

from halfwide.dispatch.launcher import ceil_div
from halfwide.head.problem import Problem
from halfwide.tiling.configs import Config, portable, tile_for_rows
from halfwide.tiling.operands import DECODE_ROWS, Matrix
from halfwide.tiling.sm90 import refuse_sm90, sm90, step_nanoseconds

# By family: the tile for up to DECODE_ROWS tokens, and that for more. Each is ALIGN wide, and spills no registers on
# aligned operands, though the epilogue holds a tile of logits and one of exponentials.
_PORTABLE_TILES = {
    "cdna": (portable(32, 128, 64, 4, 2), portable(128, 128, 64, 8, 2)),
    "rdna2": (portable(16, 128, 16, 4, 1), portable(32, 128, 16, 8, 1)),
    "rdna3": (portable(16, 128, 32, 4, 1), portable(64, 128, 32, 8, 1)),
    "rdna4": (portable(16, 128, 64, 4, 1), portable(64, 128, 64, 8, 1)),
    "ampere": (portable(32, 128, 64, 4, 4), portable(128, 128, 32, 8, 4)),
    "hopper": (portable(64, 128, 64, 4, 4), portable(128, 128, 64, 8, 3)),
    "blackwell": (portable(64, 128, 64, 4, 4), portable(128, 128, 64, 8, 3)),
}
_SAFE_TILE = portable(32, 128, 32, 4, 2)  # fits in 48 KiB

_SM90_GEMM_TILES = sm90(128, 256, 64, 8, 4), sm90(128, 192, 64, 8, 4), sm90(128, 128, 64, 8, 6)
MAX_TAIL_WAVES = 2  # that the splits of dgrad's stream-K tail may fill


def configure_portable(problem: Problem) -> Config:
    """Here a tile's height changes how a row is summed, so batch invariance takes the tall one for any batch."""
    short, tall = _PORTABLE_TILES.get(problem.hardware.family, (_SAFE_TILE, _SAFE_TILE))
    return short if problem.tokens <= DECODE_ROWS and not problem.batch_invariant else tall


def refuse_sm90_logits(problem: Problem) -> str | None:
    """The hidden states are copied as they are packed, so only the weight's layout matters."""
    needs = "TMA needs a weight whose rows are dense, start on 16-byte boundaries, and have a multiple of 8 features"
    return refuse_sm90(problem.hardware) or (None if problem.weight.suits_tma else needs)


def configure_sm90(problem: Problem) -> Config:
    """A row lies in the same four lanes in both tiles, and so is summed in the same order."""
    return sm90(64, 256, 64, 4, 5) if problem.tokens <= DECODE_ROWS else sm90(128, 256, 64, 8, 4)


def _allows_sm90_gemms(problem: Problem) -> bool:
    return problem.forced_backend in (None, "sm90") and not refuse_sm90(problem.hardware)


def configure_gemm(problem: Problem, b: Matrix, out: Matrix, is_wgrad: bool) -> Config:
    """A gradient GEMM takes sm90 where its own operands suit TMA, whichever backend makes the logits."""
    if not (_allows_sm90_gemms(problem) and b.suits_tma and out.suits_tma):
        return tile_for_rows(problem.hardware, out.rows if out.columns > 64 else 64)
    if out.columns <= 64:
        return sm90(64, 64, 128, 4, 6)
    if out.rows <= DECODE_ROWS:
        return sm90(64, 256, 64, 4, 5)

    def time(tile: Config) -> float:
        """A wgrad takes at least one whole wave. A dgrad spreads even a few tiles over the card, by stream-K."""
        tiles = ceil_div(out.rows, tile.block_m) * ceil_div(out.columns, tile.block_n)
        return step_nanoseconds(tile) * max(tiles, problem.hardware.compute_units * is_wgrad)

    return min(_SM90_GEMM_TILES, key=time)


def workspace_size(problem: Problem) -> int:
    """FP32 elements: a slot of the largest tile for each split of the stream-K tail."""
    return MAX_TAIL_WAVES * problem.hardware.compute_units * 128 * 256 if _allows_sm90_gemms(problem) else 0
