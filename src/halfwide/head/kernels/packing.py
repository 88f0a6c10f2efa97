"""Putting the live tokens, those that are not ignored, first. Vectors are dense, but may start anywhere.

pack_tokens  targets[tokens] -> order[tokens], and the count of live tokens
move_rows    gathers or scatters the rows of a [tokens, width] matrix by that order
"""

import triton
import triton.language as tl

from halfwide.head.kernels.per_token import INFINITY, exp2_scale_of
from halfwide.kernels.common import assume_multiple


@triton.jit(
    do_not_specialize=["tokens", "ignore_index", "vocab_size", "asserts"],
    do_not_specialize_on_alignment=["targets", "temperatures"],
)
def pack_tokens(
    targets: tl.tensor,
    temperatures: tl.tensor,
    order: tl.tensor,
    packed_targets: tl.tensor,
    exp2_scales: tl.tensor,
    live_count: tl.tensor,
    targets_valid: tl.tensor,
    temperatures_valid: tl.tensor,
    tokens: tl.tensor,
    ignore_index: tl.int64,
    vocab_size: tl.tensor,
    fill: tl.tensor,
    asserts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program scans all tokens. Live ones fill the rows from the front, in order, and the rest from the back.

    A positive `fill` is written to `temperatures`. The assertions exist only under Triton's option `debug`.
    """
    num_live = 0
    faults = tl.zeros((BLOCK,), tl.int32)  # bit 0 for a bad target, and bit 1 for a bad temperature
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        mask = token < tokens
        target = tl.load(targets + token, mask).to(tl.int64)
        temperature = tl.where(fill > 0, fill, tl.load(temperatures + token, mask & (fill == 0), 1.0))
        tl.store(temperatures + token, temperature, mask & (fill > 0))
        is_live = mask & (target != ignore_index)
        live_so_far = num_live + tl.cumsum(is_live.to(tl.int32))
        row = tl.where(is_live, live_so_far - 1, tokens - 1 - (token - live_so_far))
        tl.store(order + row, token, mask)
        tl.store(packed_targets + row, target, mask)
        tl.store(exp2_scales + row, exp2_scale_of(tl.where(is_live & (temperature > 0), temperature, 1.0)), mask)
        faults |= (is_live & ((target < 0) | (target >= vocab_size))).to(tl.int32)
        faults |= (is_live & ~((temperature > 0) & (temperature < INFINITY))).to(tl.int32) << 1
        num_live += tl.sum(is_live.to(tl.int32))
    tl.store(live_count, num_live)
    bad_target, bad_temperature = tl.max(faults & 1), tl.max(faults >> 1)
    tl.store(targets_valid, 1 - bad_target)
    tl.store(temperatures_valid, 1 - bad_temperature)
    is_silent = (tl.arange(0, BLOCK) > 0) | (asserts == 0)  # one thread prints the message
    tl.device_assert(is_silent | (bad_target == 0), "targets must be in [0, vocabulary) or be ignore_index")
    tl.device_assert(is_silent | (bad_temperature == 0), "temperature must be positive and finite")


@triton.jit(do_not_specialize=["rows", "row_stride", "column_stride"])
def move_rows(
    source: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    live_count: tl.tensor,
    scales: tl.tensor,
    cleared: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A gather if `live_count` is given, and a scatter if it is None.

    The gather is out[row] = source[order[row]], or zero past the live rows. The scatter is
    out[order[row]] = source[row].

    A program moves one [BLOCK_M, BLOCK_N] tile. With `scales`, each row is multiplied by scales[row] on its way.
    `cleared`, in the shape of `out`, gets zeros.
    """
    width, tiles_n = assume_multiple(width, VECTOR), tl.cdiv(width, BLOCK_N)
    row = tl.program_id(0) // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    token = tl.load(order + row, row < rows, 0)
    mask = (row < rows) & (column < width)
    source_row, out_row = (row.to(tl.int64), token) if live_count is None else (token, row.to(tl.int64))
    source_mask = mask if live_count is None else mask & (row < tl.load(live_count))
    column_offset = column if VECTOR > 1 else column.to(tl.int64) * column_stride
    values = tl.load(source + source_row * assume_multiple(row_stride, VECTOR) + column_offset, source_mask, 0.0)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + row, row < rows, 0.0)
    tl.store(out + out_row * width + column, values.to(out.dtype.element_ty), mask)
    if cleared is not None:
        tl.store(cleared + out_row * width + column, 0.0, mask)
