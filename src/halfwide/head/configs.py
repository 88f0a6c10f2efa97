"""Which tile each backend uses for the logits, and which backend and tile a gradient GEMM takes.

A token's bits follow the backend and the tile. With `batch_invariant`, nothing that they follow depends on the batch.
"""

from halfwide.dispatch.launcher import ceil_div
from halfwide.head.problem import ALIGN, SAMPLE, Problem
from halfwide.tiling.configs import (
    Config,
    fastest_tile,
    fills_registers,
    large_tiles_for,
    loads_wide,
    portable,
    tile_for_rows,
)
from halfwide.tiling.operands import DECODE_ROWS, Matrix
from halfwide.tiling.sm90 import refuse_sm90, sm90, step_nanoseconds

# By family: the tile for up to DECODE_ROWS tokens, and that for more. A tile's width is a multiple of ALIGN. Its
# epilogue holds a tile of logits and one of exponentials.
_PORTABLE_TILES = {
    "cdna": (portable(32, 128, 64, 4, 2), portable(128, 128, 64, 8, 2)),
    "rdna2": (portable(16, 128, 16, 4, 1), portable(32, 128, 16, 8, 1)),
    "rdna3": (portable(16, 128, 32, 4, 2), portable(64, 128, 32, 8, 2)),
    "rdna4": (portable(16, 128, 64, 4, 2), portable(64, 128, 64, 8, 2)),
    "ampere": (portable(32, 128, 64, 4, 4), portable(128, 128, 32, 8, 4)),
    "hopper": (portable(64, 128, 64, 4, 4), portable(128, 128, 64, 8, 3)),
    "blackwell": (portable(64, 128, 64, 4, 4), portable(128, 128, 64, 8, 3)),
}
_SAFE_TILE = portable(32, 128, 32, 4, 2)  # fits in 48 KiB
LARGE_WMMA_TILE = portable(128, 128, 32, 8, 2)

_SM90_GEMM_TILES = sm90(128, 256, 64, 8, 4), sm90(128, 192, 64, 8, 4), sm90(128, 128, 64, 8, 6)
MAX_TAIL_WAVES = 2  # that the splits of dgrad's stream-K tail may fill


def _dense(rows: int, columns: int, problem: Problem) -> Matrix:
    """The layout of a scratch buffer."""
    return Matrix(rows, columns, row_stride=columns, column_stride=1, dtype=problem.weight.dtype, aligned=True)


def _large_logit_tiles(problem: Problem) -> list[Config]:
    hidden = _dense(problem.tokens, problem.weight.columns, problem)
    if problem.hardware.family in ("rdna3", "rdna4"):
        return [LARGE_WMMA_TILE] if loads_wide(hidden) and loads_wide(problem.weight) else []
    tiles = large_tiles_for(problem.hardware, hidden, problem.weight.transposed)
    if not problem.rank:
        return tiles
    return [tile for tile in tiles if not fills_registers(tile, problem.hardware)]  # a LoRA has its own accumulator


def configure_portable(problem: Problem) -> Config:
    """Here a tile's shape changes how a row is summed, so batch invariance takes one tile for any batch.

    That is the tall one, and no larger, since a sampler's few tokens pay for all of its rows.
    """
    short, tall = _PORTABLE_TILES.get(problem.hardware.family, (_SAFE_TILE, _SAFE_TILE))
    if problem.batch_invariant:
        return tall
    if problem.tokens <= DECODE_ROWS:
        return short
    return fastest_tile(problem.hardware, [tall, *_large_logit_tiles(problem)], problem.tokens, problem.weight.rows)


def refuse_sm90_logits(problem: Problem) -> str | None:
    """The hidden states are copied as they are packed, so only the weight's layout matters."""
    needs = "TMA needs a weight whose rows are dense, start on 16-byte boundaries, and have a multiple of 8 features"
    return refuse_sm90(problem.hardware) or (None if problem.weight.suits_tma else needs)


def configure_sm90(problem: Problem) -> Config:
    """In tiles of one width a row lies in the same four lanes, and so is summed in the same order.

    One row of tiles waits for the weight, which memory gives faster in longer runs of K.
    """
    if problem.tokens <= DECODE_ROWS:
        return sm90(64, 256, 128, 4, 2)
    if problem.task == SAMPLE and problem.tokens <= 128 and not problem.batch_invariant:
        return sm90(128, 128, 128, 8, 3)
    return sm90(128, 256, 64, 8, 4)


def _allows_sm90_gemms(problem: Problem) -> bool:
    return problem.forced_backend in (None, "sm90") and not refuse_sm90(problem.hardware)


def _portable_gemm_tile(problem: Problem, b: Matrix, out: Matrix, is_wgrad: bool) -> Config:
    if min(out.rows, out.columns) <= DECODE_ROWS:
        return tile_for_rows(problem.hardware, out.rows if out.columns > DECODE_ROWS else DECODE_ROWS)
    dlogits = _dense(problem.tokens, ALIGN, problem)
    large = large_tiles_for(problem.hardware, dlogits.transposed if is_wgrad else dlogits, b)
    return fastest_tile(problem.hardware, [tile_for_rows(problem.hardware, out.rows), *large], out.rows, out.columns)


def configure_gemm(problem: Problem, b: Matrix, out: Matrix, is_wgrad: bool) -> Config:
    """A gradient GEMM takes sm90 where its own operands suit TMA, whichever backend makes the logits."""
    if not (_allows_sm90_gemms(problem) and b.suits_tma and out.suits_tma):
        return _portable_gemm_tile(problem, b, out, is_wgrad)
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
