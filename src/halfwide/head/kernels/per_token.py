"""The kernels that do a little work for each token, on every backend.

    pack_tokens         targets[tokens] -> order[tokens], with the live tokens first, and their count
    move_rows           gathers or scatters the rows of a [tokens, width] matrix by that order
    merge_tile_sums     tile_sums[tokens, tiles, sums] -> sums[tokens, Sums]
    write_outputs       sums -> the log-prob and the other statistics, each [tokens]
    write_coefficients  sums and the outputs' gradients -> coefficients[tokens, Coefficients]

A program takes BLOCK tokens, unless its kernel says otherwise. In torch these steps are a hundred launches, which at
few tokens outlast the GEMMs. The formulas are in `head.statistics`. Vectors are dense, but may start anywhere.
"""

import triton
import triton.language as tl

from halfwide.head import statistics
from halfwide.head.kernels.epilogues import MASKED, MIN_EXPONENT, MIN_ROW_MAX, NUM_COEFFICIENTS, OPTIONAL_SUMS, SUM_EXP
from halfwide.head.statistics import Coefficients, Sums
from halfwide.kernels.common import assume_multiple
from halfwide.kernels.workarounds import widened

LN2 = tl.constexpr(statistics.LN2)
INFINITY = tl.constexpr(float("inf"))
NUM_SUMS = tl.constexpr(len(Sums._fields))


@triton.jit
def exp2_scale_of(temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(temperature.shape, 1 / LN2, tl.float32), temperature)


@triton.jit(
    do_not_specialize=["tokens", "ignore_index", "vocab_size"],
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
    BLOCK: tl.constexpr,
) -> None:
    """One program scans all tokens. Live ones fill the rows from the front, in order, and the rest from the back."""
    num_live = 0
    faults = tl.zeros((BLOCK,), tl.int32)  # bit 0 for a bad target, and bit 1 for a bad temperature
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        mask = token < tokens
        target = tl.load(targets + token, mask).to(tl.int64)
        temperature = tl.load(temperatures + token, mask, 1.0)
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
    tl.store(targets_valid, 1 - tl.max(faults & 1))
    tl.store(temperatures_valid, 1 - tl.max(faults >> 1))


@triton.jit(do_not_specialize=["rows", "row_stride", "column_stride"])
def move_rows(
    source: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    live_count: tl.tensor,
    scales: tl.tensor,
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


@triton.jit(do_not_specialize=["classes", "vocab_start"])
def merge_tile_sums(
    tile_sums: tl.tensor,
    target_logits: tl.tensor,
    order: tl.tensor,
    targets: tl.tensor,
    exp2_scales: tl.tensor,
    live_count: tl.tensor,
    out: tl.tensor,
    classes: tl.tensor,
    vocab_start: tl.tensor,
    TILE_N: tl.constexpr,
    BLOCK: tl.constexpr,
    FLAGS: tl.constexpr,
) -> None:
    """One program for each packed row, BLOCK tiles at a time, so that no batch can change the order of the additions.

    It finds the row's maximum, rescales each tile's sums to that, and adds them into out[order[row]].
    """
    row = tl.program_id(0).to(tl.int64)
    is_live = row < tl.load(live_count)
    exp2_scale = tl.load(exp2_scales + row)
    target = tl.load(targets + row) - vocab_start
    tiles = tl.where(is_live, tl.cdiv(classes, TILE_N), 0)
    lanes = tl.arange(0, BLOCK)
    tile_sums += row * tiles * FLAGS.num_sums
    maxima = tl.full((BLOCK,), MIN_ROW_MAX, tl.float32)
    for start in range(0, tiles, BLOCK):
        tile_max = tl.load(tile_sums + (start + lanes) * FLAGS.num_sums, start + lanes < tiles, other=MIN_ROW_MAX)
        maxima = tl.maximum(maxima, tile_max)
    row_max = tl.max(maxima, 0)
    sum_exp, sum_t_exp = tl.zeros_like(maxima), tl.zeros_like(maxima)
    sum_t, sum_exp_squared = tl.zeros_like(maxima), tl.zeros_like(maxima)
    for start in range(0, tiles, BLOCK):
        entry = tile_sums + (start + lanes) * FLAGS.num_sums
        mask = start + lanes < tiles
        shift = tl.where(mask, (tl.load(entry, mask, other=0.0) - row_max) * exp2_scale, 0.0)  # of the tile's t
        factor = tl.exp2(shift)
        tile_sum_exp = widened(tl.load(entry + SUM_EXP, mask, other=0.0))
        sum_exp += factor * tile_sum_exp
        if FLAGS.entropy:
            tile_sum_t_exp = widened(tl.load(entry + OPTIONAL_SUMS, mask, other=0.0))
            sum_t_exp += factor * (tile_sum_t_exp + tile_sum_exp * tl.maximum(shift, MIN_EXPONENT))
        if FLAGS.mean_logprob:
            count = tl.minimum(classes - (start + lanes) * TILE_N, TILE_N).to(tl.float32)
            sum_t += widened(tl.load(entry + OPTIONAL_SUMS + FLAGS.entropy, mask, other=0.0)) + count * shift
        if FLAGS.log_collision:
            sum_exp_squared += factor * factor * tl.load(entry + FLAGS.num_sums - 1, mask, other=0.0)
    target_logit = tl.load(target_logits + row, is_live & (target >= 0) & (target < classes), other=MASKED)
    sums = Sums(row_max, tl.sum(sum_exp), tl.sum(sum_t_exp), tl.sum(sum_t), tl.sum(sum_exp_squared), target_logit)
    out += tl.load(order + row) * NUM_SUMS
    for field in tl.static_range(NUM_SUMS):
        tl.store(out + field, sums[field])


@triton.jit
def _load_sums(table: tl.tensor, token: tl.tensor, is_live: tl.tensor) -> Sums:
    """The compiler drops the loads of those that go unused."""
    fields = ()
    for field in tl.static_range(NUM_SUMS):
        fields += (tl.load(table + token.to(tl.int64) * NUM_SUMS + field, is_live, 1.0),)
    return Sums(*fields)  # type: ignore[call-arg]


@triton.jit
def _entropy(sums: Sums) -> tl.tensor:
    return tl.log(sums.sum_exp) - tl.div_rn(LN2 * sums.sum_t_exp, sums.sum_exp)


@triton.jit(do_not_specialize=["tokens", "ignore_index"], do_not_specialize_on_alignment=["targets", "temperatures"])
def write_outputs(
    sums_table: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    logprob: tl.tensor,
    logsumexp: tl.tensor,
    is_top: tl.tensor,
    entropy: tl.tensor,
    mean_logprob: tl.tensor,
    log_collision: tl.tensor,
    inv_vocab_size: tl.tensor,
    tokens: tl.tensor,
    ignore_index: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """As `statistics.outputs`. An output that is not asked for is None."""
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = token < tokens
    is_live = mask & (tl.load(targets + token, mask).to(tl.int64) != ignore_index)
    sums = _load_sums(sums_table, token, is_live)
    row_max, target_logit = sums.row_max, sums.target_logit
    temperature = tl.load(temperatures + token, is_live, 1.0)
    log_sum = tl.log(sums.sum_exp)
    tl.store(logprob + token, tl.where(is_live, tl.div_rn(target_logit - row_max, temperature) - log_sum, 0.0), mask)
    tl.store(logsumexp + token, tl.where(is_live, tl.div_rn(row_max, temperature) + log_sum, 0.0), mask)
    tl.store(is_top + token, is_live & (target_logit >= row_max), mask)
    if entropy is not None:
        tl.store(entropy + token, tl.where(is_live, _entropy(sums), 0.0), mask)
    if mean_logprob is not None:
        tl.store(mean_logprob + token, tl.where(is_live, sums.sum_t * (LN2 * inv_vocab_size) - log_sum, 0.0), mask)
    if log_collision is not None:
        tl.store(log_collision + token, tl.where(is_live, tl.log(sums.sum_exp_squared) - 2 * log_sum, 0.0), mask)


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=["sums_table", "temperatures", *[f"d_{name}" for name in statistics.DIFFERENTIABLE]],
)
def write_coefficients(
    sums_table: tl.tensor,
    temperatures: tl.tensor,
    order: tl.tensor,
    live_count: tl.tensor,
    out: tl.tensor,
    d_logprob: tl.tensor,
    d_logsumexp: tl.tensor,
    d_entropy: tl.tensor,
    d_mean_logprob: tl.tensor,
    d_log_collision: tl.tensor,
    scale: tl.tensor,
    inv_vocab_size: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """As `statistics.coefficients`, for each packed row, and zero if not live. Each `d_` is an upstream gradient."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_live = row < tl.load(live_count)
    token = tl.load(order + row, is_live, 0)
    sums = _load_sums(sums_table, token, is_live)
    temperature = tl.load(temperatures + token, is_live, 1.0)
    at_target = tl.load(d_logprob + token, is_live, 0.0)
    per_p = (0.0 if d_logsumexp is None else tl.load(d_logsumexp + token, is_live, 0.0)) - at_target
    per_p_log_p, per_p_squared, constant = tl.zeros_like(per_p), tl.zeros_like(per_p), tl.zeros_like(per_p)
    if d_entropy is not None:
        upstream = tl.load(d_entropy + token, is_live, 0.0)
        per_p -= upstream * _entropy(sums)
        per_p_log_p = upstream * -LN2
    if d_mean_logprob is not None:
        upstream = tl.load(d_mean_logprob + token, is_live, 0.0)
        per_p -= upstream
        constant = upstream * inv_vocab_size
    if d_log_collision is not None:
        twice = 2 * tl.load(d_log_collision + token, is_live, 0.0)
        per_p -= twice
        per_p_squared = tl.div_rn(twice * (sums.sum_exp * sums.sum_exp), sums.sum_exp_squared)
    chain = tl.div_rn(scale + tl.zeros_like(per_p), temperature)  # the chain rule, through scale and temperature
    terms = per_p * chain, per_p_log_p * chain, per_p_squared * chain, constant * chain, at_target * chain
    coeffs = Coefficients(exp2_scale_of(temperature), sums.row_max, tl.log2(sums.sum_exp), *terms, sums.target_logit)
    for field in tl.static_range(NUM_COEFFICIENTS):
        tl.store(out + row.to(tl.int64) * NUM_COEFFICIENTS + field, tl.where(is_live, coeffs[field], 0.0), row < tokens)
