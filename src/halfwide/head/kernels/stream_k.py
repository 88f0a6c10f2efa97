"""The stream-K tail of sm90's dgrad, out[tokens, N] += dlogits[tokens, classes] @ b[classes, N].

Its tiles are few, and each is as deep as the vocabulary, so a last wave that is part empty would leave much of the card
idle for long. As in Stream-K (Osama et al., 2023), the tiles that are left after the whole waves are split along K over
all programs. Each split stores its tile in a slot of the workspace. `reduce_tail` then adds the slots in order, so the
bits repeat.
"""

import triton
import triton.language as tl

from halfwide.head import configs
from halfwide.kernels.common import tile_position

MAX_WAVES = tl.constexpr(configs.MAX_TAIL_WAVES)
SLOT_COST = tl.constexpr(12)  # the time to write a slot and read it back, in steps of block_k


@triton.jit
def plan_tail(tiles: tl.tensor, steps: tl.tensor, programs: tl.tensor) -> tl.tuple:
    """How many of the last tiles are split, and how many ways. It runs on the device, which alone knows `tiles`."""
    tail_tiles = tiles % programs
    best_splits, best_time = 1 + 0 * tail_tiles, steps
    for waves in tl.static_range(1, MAX_WAVES + 1):
        splits = tl.maximum(tl.minimum(waves * programs // tl.maximum(tail_tiles, 1), steps // SLOT_COST), 1)
        time = waves * (tl.cdiv(steps, splits) + SLOT_COST)
        best_splits, best_time = tl.where(time < best_time, splits, best_splits), tl.minimum(time, best_time)
    return tl.where(best_splits > 1, tail_tiles, 0), best_splits


@triton.jit(do_not_specialize=["classes"])
def reduce_tail(
    workspace: tl.tensor,
    out: tl.tensor,
    live_count: tl.tensor,
    classes: tl.tensor,
    N: tl.tensor,
    programs: tl.tensor,
    TILE: tl.constexpr,
    SLOT_N: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program adds ROWS rows of one tile to a dense `out`. The workspace is [splits, tail_tiles, block_m, SLOT_N]."""
    WIDTH: tl.constexpr = TILE.block_n + TILE.edge_n
    PER_TILE: tl.constexpr = TILE.block_m // ROWS
    M = tl.load(live_count)
    tiles_m, tiles_n = tl.cdiv(M, TILE.block_m), tl.cdiv(N, WIDTH)
    tail_tiles, splits = plan_tail(tiles_m * tiles_n, tl.cdiv(classes, TILE.block_k), programs)
    tile = tl.program_id(0) // PER_TILE
    if tile < tail_tiles:
        tile_m, tile_n = tile_position(tiles_m * tiles_n - tail_tiles + tile, tiles_m, tiles_n, TILE.group_m)
        m = tl.program_id(0) % PER_TILE * ROWS + tl.arange(0, ROWS)[:, None]  # within the tile
        n = tl.arange(0, SLOT_N)[None, :]
        rows, columns = tile_m * TILE.block_m + m, tile_n * WIDTH + n
        mask = (rows < M) & (n < WIDTH) & (columns < N)
        acc = tl.zeros((ROWS, SLOT_N), tl.float32)
        for first in range(0, splits, 8):
            for step in tl.static_range(8):  # unrolled to keep loads in flight: this kernel's time is all latency
                slot = (first + step) * tail_tiles + tile
                acc += tl.load(workspace + (slot * TILE.block_m + m) * SLOT_N + n, mask & (first + step < splits), 0.0)
        pointers = out + rows.to(tl.int64) * N + columns
        tl.store(pointers, acc + tl.load(pointers, mask), mask)
