"""Filling the last wave of a product whose tiles are few and deep.

The tiles that are left after the whole waves are cut along K into parts. Each part has a slot for its product, and
`add_parts` adds the slots in order, so the bits repeat.
"""

import triton
import triton.language as tl

from halfwide.head import configs
from halfwide.kernels.common import tile_position

WAVES = tl.constexpr(configs.WAVES_OF_PARTS)
COST = tl.constexpr(12)  # of a slot's trip through memory, in steps of K


@triton.jit
def cut(tiles: tl.tensor, steps: tl.tensor, programs: tl.tensor) -> tl.tuple:
    """How many of the last tiles are cut, and into how many parts."""
    left = tiles % programs
    parts, least = 1 + 0 * left, steps
    for waves in tl.static_range(1, WAVES + 1):
        more = tl.maximum(tl.minimum(waves * programs // tl.maximum(left, 1), steps // COST), 1)
        time = waves * (tl.cdiv(steps, more) + COST)
        parts, least = tl.where(time < least, more, parts), tl.minimum(time, least)
    return tl.where(parts > 1, left, 0), parts


@triton.jit(do_not_specialize=["classes"])
def add_parts(
    slots: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    classes: tl.tensor,
    N: tl.tensor,
    programs: tl.tensor,
    TILE: tl.constexpr,
    PITCH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program adds ROWS rows of one tile to a dense `out`. Slots go by part and then by tile."""
    WIDTH: tl.constexpr = TILE.block_n + TILE.edge_n
    STRIPS: tl.constexpr = TILE.block_m // ROWS
    M = tl.load(live)
    tiles_m, tiles_n = tl.cdiv(M, TILE.block_m), tl.cdiv(N, WIDTH)
    tiles, parts = cut(tiles_m * tiles_n, tl.cdiv(classes, TILE.block_k), programs)
    tile = tl.program_id(0) // STRIPS
    if tile < tiles:
        tile_m, tile_n = tile_position(tiles_m * tiles_n - tiles + tile, tiles_m, tiles_n, TILE.group_m)
        down, across = tl.program_id(0) % STRIPS * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PITCH)[None, :]
        rows, columns = tile_m * TILE.block_m + down, tile_n * WIDTH + across
        inside = (rows < M) & (across < WIDTH) & (columns < N)
        total = tl.zeros((ROWS, PITCH), tl.float32)
        for first in range(0, parts, 8):
            for step in tl.static_range(8):  # loads in flight: this kernel's time is all latency
                slot = (first + step) * tiles + tile
                total += tl.load(
                    slots + (slot * TILE.block_m + down) * PITCH + across, inside & (first + step < parts), 0.0
                )
        cells = out + rows.to(tl.int64) * N + columns
        tl.store(cells, total + tl.load(cells, inside), inside)
