"""Finding an expert's rows and its matrix. Every program does so for itself, which saves a launch."""

import triton
import triton.language as tl

from halfwide.kernels.common import assume_multiple


@triton.jit
def row_bounds(
    sizes: tl.tensor, lanes: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Each lane's first row and count of rows. Whatever `sizes` holds, all of them lie within `tokens`.

    Lane EXPERTS gets the rows past the last group, and later lanes get none.
    """
    counts = tl.load(sizes + lanes.to(tl.int64) * STRIDE, lanes < EXPERTS, other=0).to(tl.int64)
    counts = tl.where(lanes < EXPERTS, tl.minimum(tl.maximum(counts, 0), tokens), tokens)
    ends = tl.cumsum(counts, 0)
    starts = tl.minimum(ends - counts, tokens).to(tl.int32)
    return starts, tl.minimum(ends, tokens).to(tl.int32) - starts


@triton.jit
def pick(values: tl.tensor, lanes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lanes == lane, values, 0), 0)


@triton.jit
def find_matrix(
    first: tl.tensor,
    table: tl.tensor,
    expert: tl.tensor,
    stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """An expert's matrix and its strides. `table` holds each one's address, then its strides if they differ."""
    if table is None:
        start = first + expert.to(tl.int64) * assume_multiple(stride, FORM.stride)
    else:
        start = tl.load(table + expert).to(first.dtype)
        if FORM.aligned:
            start = tl.multiple_of(start, 16)
    if FORM.mixed:
        row_stride = tl.load(table + FORM.experts + 2 * expert)
        column_stride = tl.load(table + FORM.experts + 2 * expert + 1)
    return start, assume_multiple(row_stride, FORM.row), assume_multiple(column_stride, FORM.column)
