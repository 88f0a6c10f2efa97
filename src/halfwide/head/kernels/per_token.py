"""From the sums over a token's logits to its results, and back from their gradients, on every backend.

    merge_tile_sums     tile_sums[tokens, tiles, sums] -> sums[tokens, Sums]
    write_outputs       sums -> the log-prob and the other statistics, each [tokens]
    write_loss          sums -> the loss of each token, or of all
    write_coefficients  sums and the results' gradients -> coefficients[tokens, Coefficients]

A program takes BLOCK tokens, unless its kernel says otherwise. In torch these steps are a hundred launches, which at
few tokens outlast the GEMMs. The formulas are in `head.statistics` and `head.losses`. Vectors are dense, but may start
anywhere.
"""

import triton
import triton.language as tl

from halfwide.head import statistics
from halfwide.head.kernels.epilogues import MASKED, MIN_EXPONENT, MIN_ROW_MAX, NUM_COEFFICIENTS, OPTIONAL_SUMS, SUM_EXP
from halfwide.head.statistics import Coefficients, Sums
from halfwide.kernels.workarounds import widened

LN2 = tl.constexpr(statistics.LN2)
INFINITY = tl.constexpr(float("inf"))
NUM_SUMS = tl.constexpr(len(Sums._fields))


@triton.jit
def exp2_scale_of(temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(temperature.shape, 1 / LN2, tl.float32), temperature)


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
def _logprob(sums: Sums, temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(sums.target_logit - sums.row_max, temperature) - tl.log(sums.sum_exp)


@triton.jit
def _logsumexp(sums: Sums, temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(sums.row_max, temperature) + tl.log(sums.sum_exp)


@triton.jit
def _mean_logprob(sums: Sums, inv_vocab_size: tl.tensor) -> tl.tensor:
    return sums.sum_t * (LN2 * inv_vocab_size) - tl.log(sums.sum_exp)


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
    temperature = tl.load(temperatures + token, is_live, 1.0)
    tl.store(logprob + token, tl.where(is_live, _logprob(sums, temperature), 0.0), mask)
    tl.store(logsumexp + token, tl.where(is_live, _logsumexp(sums, temperature), 0.0), mask)
    tl.store(is_top + token, is_live & (sums.target_logit >= sums.row_max), mask)
    if entropy is not None:
        tl.store(entropy + token, tl.where(is_live, _entropy(sums), 0.0), mask)
    if mean_logprob is not None:
        tl.store(mean_logprob + token, tl.where(is_live, _mean_logprob(sums, inv_vocab_size), 0.0), mask)
    if log_collision is not None:
        collision = tl.log(sums.sum_exp_squared) - 2 * tl.log(sums.sum_exp)
        tl.store(log_collision + token, tl.where(is_live, collision, 0.0), mask)


@triton.jit(
    do_not_specialize=["tokens", "ignore_index", "is_reduced", "is_mean"],
    do_not_specialize_on_alignment=["targets", "temperatures"],
)
def write_loss(
    sums_table: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    loss: tl.tensor,
    entropy: tl.tensor,
    per_logprob: tl.tensor,
    per_mean_logprob: tl.tensor,
    z_loss: tl.tensor,
    inv_vocab_size: tl.tensor,
    tokens: tl.tensor,
    ignore_index: tl.int64,
    is_reduced: tl.tensor,
    is_mean: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """As `losses.results`, given its `Terms`. One program takes all tokens, so that a sum has one order."""
    total, live = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        mask = token < tokens
        is_live = mask & (tl.load(targets + token, mask).to(tl.int64) != ignore_index)
        sums, temperature = _load_sums(sums_table, token, mask), tl.load(temperatures + token, mask, 1.0)
        logsumexp = _logsumexp(sums, temperature)
        value = per_logprob * _logprob(sums, temperature)
        value += tl.where(per_mean_logprob != 0, per_mean_logprob * _mean_logprob(sums, inv_vocab_size), 0.0)
        value += tl.where(z_loss != 0, z_loss * (logsumexp * logsumexp), 0.0)
        value = tl.where(is_live, value, 0.0)
        tl.store(loss + token, value, mask & (is_reduced == 0))
        if entropy is not None:
            tl.store(entropy + token, tl.where(is_live, _entropy(sums), 0.0), mask)
        total += value
        live += is_live.to(tl.int32)
    divisor = tl.where(is_mean != 0, tl.maximum(tl.sum(live), 1), 1)
    tl.store(loss, tl.div_rn(tl.sum(total), divisor.to(tl.float32)), is_reduced != 0)


@triton.jit(
    do_not_specialize=["tokens", "d_logprob_stride", "is_mean"],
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
    per_logprob: tl.tensor,
    per_mean_logprob: tl.tensor,
    z_loss: tl.tensor,
    scale: tl.tensor,
    inv_vocab_size: tl.tensor,
    tokens: tl.tensor,
    d_logprob_stride: tl.int64,
    is_mean: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """As `statistics.coefficients`, for each packed row, and zero if not live. Each `d_` is an upstream gradient.

    `d_logprob` is that of the value whose `losses.Terms` follow the gradients.
    """
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    num_live = tl.load(live_count)
    is_live = row < num_live
    token = tl.load(order + row, is_live, 0)
    sums = _load_sums(sums_table, token, is_live)
    temperature = tl.load(temperatures + token, is_live, 1.0)
    divisor = tl.where(is_mean != 0, tl.maximum(num_live, 1), 1) + tl.zeros((BLOCK,), tl.float32)
    d_value = tl.div_rn(tl.load(d_logprob + token * d_logprob_stride, is_live, 0.0), divisor)
    at_target = d_value * per_logprob
    per_p = tl.where(z_loss != 0, d_value * z_loss * (2 * _logsumexp(sums, temperature)), 0.0)
    if d_logsumexp is not None:
        per_p = tl.load(d_logsumexp + token, is_live, 0.0)
    per_p -= at_target
    per_p_log_p, per_p_squared = tl.zeros_like(per_p), tl.zeros_like(per_p)
    if d_entropy is not None:
        upstream = tl.load(d_entropy + token, is_live, 0.0)
        per_p -= upstream * _entropy(sums)
        per_p_log_p = upstream * -LN2
    d_mean = d_value * per_mean_logprob if d_mean_logprob is None else tl.load(d_mean_logprob + token, is_live, 0.0)
    per_p -= d_mean
    constant = d_mean * inv_vocab_size
    if d_log_collision is not None:
        twice = 2 * tl.load(d_log_collision + token, is_live, 0.0)
        per_p -= twice
        per_p_squared = tl.div_rn(twice * (sums.sum_exp * sums.sum_exp), sums.sum_exp_squared)
    chain = tl.div_rn(scale + tl.zeros_like(per_p), temperature)  # the chain rule, through scale and temperature
    terms = per_p * chain, per_p_log_p * chain, per_p_squared * chain, constant * chain, at_target * chain
    coeffs = Coefficients(exp2_scale_of(temperature), sums.row_max, tl.log2(sums.sum_exp), *terms, sums.target_logit)
    for field in tl.static_range(NUM_COEFFICIENTS):
        tl.store(out + row.to(tl.int64) * NUM_COEFFICIENTS + field, tl.where(is_live, coeffs[field], 0.0), row < tokens)
