"""The log-prob kernels for every GPU and every layout of the weight.

The grids cover all of a block's tokens. How many of them count is read on the device, and the other programs end at
once. Sizes are never specialised, so that no batch or chunk compiles anything new.
"""

import triton
import triton.language as tl

from halfwide.head.kernels.common import (
    LEAST_EXPONENT,
    LINE,
    MASKED,
    NO_TOP,
    SUMS,
    gradient_tile,
    load_slopes,
    logit_gradient,
    logits_of,
    whole_lines,
    write_sums,
)
from halfwide.kernels.common import assume_multiple, main_loop, remap_xcd, tile_position
from halfwide.kernels.workarounds import widened


@triton.jit
def _product(
    a: tl.tensor,
    b: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    classes: tl.tensor,
    K: tl.tensor,
    b_row_stride: tl.tensor,
    b_step: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """Rows of a dense `a` times rows of `b`."""
    steps = tl.arange(0, BLOCK_K)
    a += rows[:, None] * K + steps[None, :]
    b += steps[:, None] * b_step + columns[None, :] * b_row_stride
    return main_loop(a, b, rows[:, None] < live, columns[None, :] < classes, 1, b_step, 0, K, 0, EVEN_K, False)


@triton.jit(do_not_specialize=["tokens", "classes", "first", "pitch"])
def logit_tiles(
    hidden: tl.tensor,
    weight: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    live: tl.tensor,
    partial: tl.tensor,
    chosen: tl.tensor,
    tops: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    tokens: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    pitch: tl.tensor,
    K: tl.tensor,
    RANK: tl.constexpr,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    DIVISOR: tl.constexpr,
    FORM: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """A tile of logits becomes its sums, with its exponentials in `out` if they are kept; or its gradient in `out`."""
    live, K, row_stride = tl.load(live), assume_multiple(K, DIVISOR), assume_multiple(row_stride, DIVISOR)
    covered = tl.minimum(whole_lines(live), tokens) if FORM.backward else live
    tiles_m, tiles_n = tl.cdiv(covered, BLOCK_M), tl.cdiv(classes, LINE)
    if tl.program_id(0) < tiles_m * tiles_n:
        tile_m, tile_n = tile_position(remap_xcd(tl.program_id(0), tiles_m * tiles_n, NUM_XCDS), tiles_m, tiles_n)
        rows, columns = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * LINE + tl.arange(0, LINE)
        far_rows, far_columns = rows.to(INDEX), columns.to(INDEX)
        step = tl.cast(column_stride, INDEX)
        total = _product(hidden, weight, far_rows, far_columns, live, classes, K, row_stride, step, BLOCK_K, EVEN_K)
        if RANK:
            total += _product(
                low, up, far_rows, far_columns, live, classes, RANK, RANK, 1, BLOCK_K, RANK % BLOCK_K == 0
            )
        own_bias = tl.load(bias + columns, columns < classes, other=0.0) if FORM.biased else 0.0
        logits = logits_of(total, own_bias, scale, softcap, FORM)
        target = tl.load(targets + rows, rows < live, other=-1) - first
        if FORM.backward:
            slopes = load_slopes(table, rows, live)
            result = gradient_tile(logits, rows, columns, True, live, classes, slopes, target, softcap, FORM)
        else:
            rate = tl.load(table + rows, rows < live, other=1.0)
            column = tile_n * LINE
            result = write_sums(
                logits, rows, tl.arange(0, LINE), column, live, classes, rate, target, partial, chosen, tops, FORM
            )
        if FORM.backward or FORM.keeps:
            cells = out + far_rows[:, None] * assume_multiple(pitch, LINE) + columns[None, :]
            tl.store(cells, result.to(out.dtype.element_ty), rows[:, None] < covered)


@triton.jit(do_not_specialize=["classes", "first"])
def join_tiles(
    partial: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    targets: tl.tensor,
    rates: tl.tensor,
    live: tl.tensor,
    sums: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Join one row's sums over its tiles of WIDTH classes, for its token. No batch can change the order."""
    row = tl.program_id(0).to(tl.int64)
    alive, rate, target = row < tl.load(live), tl.load(rates + row), tl.load(targets + row) - first
    tiles, lanes = tl.where(alive, tl.cdiv(classes, WIDTH), 0), tl.arange(0, BLOCK)
    partial += row * tiles * FORM.fields
    tops = tl.full((BLOCK,), NO_TOP, tl.float32)
    for done in range(0, tiles, BLOCK):
        tops = tl.maximum(tops, tl.load(partial + (done + lanes) * FORM.fields, done + lanes < tiles, other=NO_TOP))
    top = tl.max(tops, 0)
    total, weighted = tl.zeros_like(tops), tl.zeros_like(tops)
    exponents, squares = tl.zeros_like(tops), tl.zeros_like(tops)
    for done in range(0, tiles, BLOCK):
        fields, inside = partial + (done + lanes) * FORM.fields, done + lanes < tiles
        shift = tl.where(inside, (tl.load(fields, inside, other=0.0) - top) * rate, 0.0)
        factor, own = tl.exp2(shift), widened(tl.load(fields + 1, inside, other=0.0))
        total += factor * own
        if FORM.entropy:
            weighted += factor * (
                widened(tl.load(fields + 2, inside, other=0.0)) + own * tl.maximum(shift, LEAST_EXPONENT)
            )
        if FORM.mean_logprob:
            count = tl.minimum(classes - (done + lanes) * WIDTH, WIDTH).to(tl.float32)
            exponents += widened(tl.load(fields + 2 + FORM.entropy, inside, other=0.0)) + count * shift
        if FORM.log_collision:
            squares += factor * factor * tl.load(fields + FORM.fields - 1, inside, other=0.0)
    logit = tl.load(chosen + row, alive & (target >= 0) & (target < classes), other=MASKED)
    found = top, tl.sum(total, 0), tl.sum(weighted, 0), tl.sum(exponents, 0), tl.sum(squares, 0), logit
    sums += tl.load(order + row) * SUMS
    for field in tl.static_range(SUMS):
        tl.store(sums + field, found[field])


@triton.jit(
    do_not_specialize=["tokens", "classes", "first", "pitch", "kept_pitch"], do_not_specialize_on_alignment=["tops"]
)
def recall_gradient(
    exponentials: tl.tensor,
    tops: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    live: tl.tensor,
    softcap: tl.tensor,
    tokens: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    pitch: tl.tensor,
    kept_pitch: tl.tensor,
    BLOCK_M: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The logits' gradient from kept exponentials."""
    live, runs = tl.load(live), tl.cdiv(classes, LINE)
    row, run = tl.program_id(0) // runs * BLOCK_M, tl.program_id(0) % runs
    if row < whole_lines(live):
        rows, columns = row + tl.arange(0, BLOCK_M)[:, None], run * LINE + tl.arange(0, LINE)[None, :]
        token, alive = rows.to(tl.int64), rows < live
        kept = tl.load(exponentials + token * assume_multiple(kept_pitch, LINE) + columns, alive, other=0.0).to(
            tl.float32
        )
        top = tl.load(tops + token * (kept_pitch // LINE) + run, alive, other=0.0)
        is_target = columns == tl.load(targets + rows, alive, other=-1) - first
        slopes = load_slopes(table, row + tl.arange(0, BLOCK_M), live)
        shift, own = (top - slopes[1]) * slopes[0] - slopes[2], tl.log2(kept * (1 / FORM.lift))
        logits = tl.where(is_target, slopes[8], top + tl.maximum(own, LEAST_EXPONENT) / slopes[0])
        p = kept * (tl.exp2(shift) * (1 / FORM.lift))
        gradient = logit_gradient(logits, own + shift, p, slopes, is_target, softcap, FORM)
        gradient = tl.where(alive & (columns < classes), gradient, 0.0)
        tl.store(out + token * assume_multiple(pitch, LINE) + columns, gradient.to(out.dtype.element_ty), rows < tokens)


@triton.jit(do_not_specialize=["classes", "pitch"])
def gradient_product(
    gradient: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    gain: tl.tensor,
    classes: tl.tensor,
    pitch: tl.tensor,
    N: tl.tensor,
    b_row_stride: tl.tensor,
    b_column_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    TO_CLASSES: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DIVISOR: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """out (+)= gain * gradient @ b, or gradient.T @ b. The gradient is read to whole lines, so its loads are wide."""
    live, pitch, N = tl.load(live), assume_multiple(pitch, LINE).to(INDEX), assume_multiple(N, DIVISOR)
    M, K = (classes, live) if TO_CLASSES else (live, classes)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if tl.program_id(0) < tiles_m * tiles_n:
        tile_m, tile_n = tile_position(remap_xcd(tl.program_id(0), tiles_m * tiles_n, NUM_XCDS), tiles_m, tiles_n)
        rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns, steps = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
        b_step = tl.cast(assume_multiple(b_row_stride, DIVISOR), INDEX)
        lefts = gradient + (rows + steps[None, :] * pitch if TO_CLASSES else rows * pitch + steps[None, :])
        rights = b + (steps[:, None] * b_step + columns * b_column_stride)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in range(0, K, BLOCK_K):
            if TO_CLASSES:
                left = tl.load(lefts, (rows < whole_lines(M)) & (steps[None, :] < K - done), other=0.0)
            else:
                left = tl.load(lefts, rows < M, other=0.0)
            total = tl.dot(left, tl.load(rights, (steps[:, None] < K - done) & (columns < N), other=0.0), total)
            lefts += BLOCK_K * pitch if TO_CLASSES else BLOCK_K
            rights += BLOCK_K * b_step
        if gain is not None:
            total *= tl.load(gain)
        cells, inside = (
            out + rows * assume_multiple(out_row_stride, DIVISOR) + columns * out_column_stride,
            (rows < M) & (columns < N),
        )
        if ACCUMULATE:
            total += tl.load(cells, inside)
        tl.store(cells, total.to(out.dtype.element_ty), inside)
