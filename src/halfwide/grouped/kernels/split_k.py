"""Split-K for a weight gradient that has too few tiles to fill the card. Its sum runs over an expert's rows.

    grouped_split_sizes      sizes[experts] -> split_sizes[SPLITS], cutting the groups into splits of about equal rows
    either grouped_wgrad     partials[SPLITS, N, pitch] in FP32, taking each split for an expert of its own
    grouped_reduce_splits    out[e][N, K] (+)= the sum of expert e's partials

The host does not know the sizes, so both kernels here work out the same cut from them. The partials are added in order,
and not by atomics, so the bits repeat.
"""

import triton
import triton.language as tl

from halfwide.grouped.kernels.common import find_matrix, pick, row_bounds
from halfwide.kernels.common import assume_multiple, store_result
from halfwide.kernels.workarounds import widened


@triton.jit
def _cut(sizes: tl.tensor, lanes: tl.tensor, tokens: tl.tensor, SPLITS: tl.constexpr, FLAGS: tl.constexpr) -> tl.tuple:
    """Each expert's rows, its count of splits, and the running total of those. Rounding up adds one split at most."""
    _, rows = row_bounds(sizes, lanes, tokens, FLAGS)
    longest = tl.maximum(tl.cdiv(tokens, SPLITS - FLAGS.experts), 1)
    counts = tl.where((lanes < FLAGS.experts) & (rows > 0), (rows - 1) // longest + 1, 0)
    return rows, counts, tl.cumsum(counts, 0)


@triton.jit(do_not_specialize=["tokens"])
def grouped_split_sizes(
    sizes: tl.tensor, split_sizes: tl.tensor, tokens: tl.tensor, SPLITS: tl.constexpr, FLAGS: tl.constexpr
) -> None:
    """A program writes one split's count of rows. Splits that are left over get 0."""
    lanes = tl.arange(0, FLAGS.lanes)
    split = tl.program_id(0)
    rows, counts, ends = _cut(sizes, lanes, tokens, SPLITS, FLAGS)
    in_expert = split - (ends - counts)  # in range only in the lane of the expert that owns this split
    divisors = tl.maximum(counts, 1)
    split_rows = rows // divisors + (in_expert < rows % divisors).to(tl.int32)
    tl.store(split_sizes + split, tl.sum(tl.where((in_expert >= 0) & (in_expert < counts), split_rows, 0), 0))


@triton.jit(do_not_specialize=["tokens"])
def grouped_reduce_splits(
    partials: tl.tensor,
    base: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    pitch: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FLAGS: tl.constexpr,
) -> None:
    """A program makes a [BLOCK_M, BLOCK_N] tile of one expert's gradient."""
    tiles_n = tl.cdiv(K, BLOCK_N)
    K = assume_multiple(K, FLAGS.k_divisor)
    lanes = tl.arange(0, FLAGS.lanes)
    expert, tile = tl.program_id(0) % FLAGS.experts, tl.program_id(0) // FLAGS.experts
    _, counts, ends = _cut(sizes, lanes, tokens, SPLITS, FLAGS)
    count, end = pick(counts, lanes, expert), pick(ends, lanes, expert)
    if count >= ACCUMULATE:  # an idle expert is left alone, unless it is to be overwritten with zeros
        rows = tile // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        mask = (rows < N) & (columns < K)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in range(0, count, 4):
            for step in tl.static_range(4):  # four loads in flight, since this kernel's time is mostly latency
                pointers = partials + ((end - count + done + step) * N + rows) * pitch + columns
                acc += widened(tl.load(pointers, mask & (done + step < count), 0.0))
        out, out_row, out_column = find_matrix(base, addresses, expert, expert_stride, row_stride, column_stride, FLAGS)
        out += rows.to(tl.int64) * out_row + columns.to(tl.int64) * out_column
        store_result(acc, out, None, rows < N, columns < K, 0, 1.0, 1.0 if ACCUMULATE else None, 1.0, None)
