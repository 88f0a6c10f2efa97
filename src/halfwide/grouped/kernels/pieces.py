"""A weight gradient with too few tiles to fill the card: its experts' rows are cut into pieces of about equal length.

Each piece is multiplied as an expert of its own, into scratch. An expert's pieces are then added in order.
"""

import triton
import triton.language as tl

from halfwide.grouped.kernels.common import find_matrix, pick, row_bounds
from halfwide.kernels.common import assume_multiple, store_result
from halfwide.kernels.workarounds import widened


@triton.jit
def _pieces(
    sizes: tl.tensor, lanes: tl.tensor, tokens: tl.tensor, PIECES: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Each expert's rows, its count of pieces, and where they end. Rounding up costs an expert one piece at most."""
    _, rows = row_bounds(sizes, lanes, tokens, FORM.experts, FORM.sizes_stride)
    longest = tl.maximum(tl.cdiv(tokens, PIECES - FORM.experts), 1)
    counts = tl.where((lanes < FORM.experts) & (rows > 0), (rows - 1) // longest + 1, 0)
    return rows, counts, tl.cumsum(counts, 0)


@triton.jit(do_not_specialize=["tokens"])
def cut_sizes(sizes: tl.tensor, out: tl.tensor, tokens: tl.tensor, PIECES: tl.constexpr, FORM: tl.constexpr) -> None:
    """A program finds one piece's rows. Pieces that are left over have none."""
    lanes, piece = tl.arange(0, FORM.lanes), tl.program_id(0)
    rows, counts, ends = _pieces(sizes, lanes, tokens, PIECES, FORM)
    number, parts = piece - (ends - counts), tl.maximum(counts, 1)
    own = rows // parts + (number < rows % parts).to(tl.int32)
    tl.store(out + piece, tl.sum(tl.where((number >= 0) & (number < counts), own, 0), 0))


@triton.jit(do_not_specialize=["tokens"])
def add_pieces(
    partial: tl.tensor,
    first: tl.tensor,
    table: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    pitch: tl.tensor,
    stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """matrix (+)= the sum of its expert's part of `partial`, which is [PIECES, N, pitch]."""
    K, across, lanes = assume_multiple(K, FORM.k), tl.cdiv(K, COLUMNS), tl.arange(0, FORM.lanes)
    expert, tile = tl.program_id(0) % FORM.experts, tl.program_id(0) // FORM.experts
    _, counts, ends = _pieces(sizes, lanes, tokens, PIECES, FORM)
    count, end = pick(counts, lanes, expert), pick(ends, lanes, expert)
    if count >= ACCUMULATE:
        rows = tile // across * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside, total = (rows < N) & (columns < K), tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, count, 4):
            for step in tl.static_range(4):  # loads in flight: this kernel's time is mostly latency
                places = partial + ((end - count + done + step) * N + rows) * pitch + columns
                total += widened(tl.load(places, inside & (done + step < count), 0.0))
        out, out_row, out_column = find_matrix(first, table, expert, stride, row_stride, column_stride, FORM)
        cells = out + (rows.to(tl.int64) * out_row + columns.to(tl.int64) * out_column)
        store_result(total, cells, None, rows < N, columns < K, 0, 1.0, 1.0 if ACCUMULATE else None, 1.0, None)
