"""Reordering the columns of a [rows, width] matrix: out[r, c] = matrix[r, columns[c]].

One program moves TILE columns of ROWS rows, so it reads the order once for all of them. A feature's columns are
neighbours, which coalesces the loads. The rows are unrolled and are no axis of a tile, since Triton can't see which
axis of a gather is the contiguous one, and might spread its threads over the rows.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "width"], do_not_specialize_on_alignment=["matrix", "columns", "out"])
def gather_columns(
    matrix: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(width, TILE)
    first_row = tl.program_id(0) // tiles * ROWS
    at = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    source = tl.load(columns + at, at < width, -1)
    exists = (source >= 0) & (source < width)
    source = source.to(tl.int32)
    loaded = ()
    for row in tl.static_range(ROWS):  # all the loads are in flight before the first store
        start = (first_row + row).to(tl.int64) * width
        loaded += (tl.load(matrix + start + source, exists & (first_row + row < rows), 0),)
    for row in tl.static_range(ROWS):
        start = (first_row + row).to(tl.int64) * width
        tl.store(out + start + at, loaded[row], (at < width) & (first_row + row < rows))
