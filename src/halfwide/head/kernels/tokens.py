"""The kernels that go token by token. In torch they are a hundred launches, which at few tokens outlast the products.

The formulas are those of `head.statistics`. Vectors are dense, but may start anywhere.
"""

import triton
import triton.language as tl

from halfwide.head import statistics
from halfwide.head.kernels.common import SLOPES, SUMS
from halfwide.kernels.common import assume_multiple

LN2 = tl.constexpr(statistics.LN2)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _rate(temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(temperature.shape, 1 / LN2, tl.float32), temperature)


@triton.jit(
    do_not_specialize=["tokens", "ignore_index", "vocabulary"],
    do_not_specialize_on_alignment=["targets", "temperatures"],
)
def pack_tokens(
    targets: tl.tensor,
    temperatures: tl.tensor,
    order: tl.tensor,
    packed_targets: tl.tensor,
    rates: tl.tensor,
    live: tl.tensor,
    sound_targets: tl.tensor,
    sound_temperatures: tl.tensor,
    tokens: tl.tensor,
    ignore_index: tl.int64,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program. Tokens that count fill the rows from the front, in order, and the others from the back."""
    before, faults = 0, tl.zeros((BLOCK,), tl.int32)
    for done in range(0, tokens, BLOCK):
        token = done + tl.arange(0, BLOCK)
        inside = token < tokens
        target, temperature = tl.load(targets + token, inside).to(tl.int64), tl.load(temperatures + token, inside, 1.0)
        counts = inside & (target != ignore_index)
        counted = before + tl.cumsum(counts.to(tl.int32))
        row = tl.where(counts, counted - 1, tokens - 1 - (token - counted))
        tl.store(order + row, token, inside)
        tl.store(packed_targets + row, target, inside)
        tl.store(rates + row, _rate(tl.where(counts & (temperature > 0), temperature, 1.0)), inside)
        faults |= (counts & ((target < 0) | (target >= vocabulary))).to(tl.int32)
        faults |= (counts & ~((temperature > 0) & (temperature < INFINITY))).to(tl.int32) << 1
        before += tl.sum(counts.to(tl.int32))
    tl.store(live, before)
    tl.store(sound_targets, 1 - tl.max(faults & 1))
    tl.store(sound_temperatures, 1 - tl.max(faults >> 1))


@triton.jit(do_not_specialize=["rows", "row_stride", "column_stride"])
def move_rows(
    source: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    live: tl.tensor,
    gains: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """With `live`, out[row] = source[order[row]], or zero in a dead row. Without, out[order[row]] = source[row].

    With `gains`, each row is multiplied by gains[row] on its way.
    """
    width, across = assume_multiple(width, VECTOR), tl.cdiv(width, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, inside = tl.load(order + row, row < rows, 0), (row < rows) & (column < width)
    if live is None:
        read, written, wanted = row.to(tl.int64), token, inside
    else:
        read, written, wanted = token, row.to(tl.int64), inside & (row < tl.load(live))
    along = column if VECTOR > 1 else column.to(tl.int64) * column_stride
    values = tl.load(source + read * assume_multiple(row_stride, VECTOR) + along, wanted, 0.0)
    if gains is not None:
        values = values.to(tl.float32) * tl.load(gains + row, row < rows, 0.0)
    tl.store(out + written * width + column, values.to(out.dtype.element_ty), inside)


@triton.jit
def _load_sums(sums: tl.tensor, token: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The fields of `statistics.Sums`. The compiler drops those that go unused."""
    found = ()
    for field in tl.static_range(SUMS):
        found += (tl.load(sums + token.to(tl.int64) * SUMS + field, counts, 1.0),)
    return found


@triton.jit
def _entropy(total: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    return tl.log(total) - tl.div_rn(LN2 * weighted, total)


@triton.jit(do_not_specialize=["tokens", "ignore_index"], do_not_specialize_on_alignment=["targets", "temperatures"])
def write_outputs(
    sums: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    logprob: tl.tensor,
    logsumexp: tl.tensor,
    is_top: tl.tensor,
    entropy: tl.tensor,
    mean_logprob: tl.tensor,
    log_collision: tl.tensor,
    per_class: tl.tensor,
    tokens: tl.tensor,
    ignore_index: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    counts = inside & (tl.load(targets + token, inside).to(tl.int64) != ignore_index)
    top, total, weighted, exponents, squares, chosen = _load_sums(sums, token, counts)
    temperature, log_total = tl.load(temperatures + token, counts, 1.0), tl.log(total)
    tl.store(logprob + token, tl.where(counts, tl.div_rn(chosen - top, temperature) - log_total, 0.0), inside)
    tl.store(logsumexp + token, tl.where(counts, tl.div_rn(top, temperature) + log_total, 0.0), inside)
    tl.store(is_top + token, counts & (chosen >= top), inside)
    if entropy is not None:
        tl.store(entropy + token, tl.where(counts, _entropy(total, weighted), 0.0), inside)
    if mean_logprob is not None:
        tl.store(mean_logprob + token, tl.where(counts, exponents * (LN2 * per_class) - log_total, 0.0), inside)
    if log_collision is not None:
        tl.store(log_collision + token, tl.where(counts, tl.log(squares) - 2 * log_total, 0.0), inside)


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=["sums", "temperatures", "logprob", "logsumexp", *statistics.OPTIONAL],
)
def write_slopes(
    sums: tl.tensor,
    temperatures: tl.tensor,
    order: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    logprob: tl.tensor,
    logsumexp: tl.tensor,
    entropy: tl.tensor,
    mean_logprob: tl.tensor,
    log_collision: tl.tensor,
    scale: tl.tensor,
    per_class: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each packed row's `statistics.Slopes`, from the upstream gradient of each output. Zero in dead rows."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    alive = row < tl.load(live)
    token = tl.load(order + row, alive, 0)
    top, total, weighted, _, squares, chosen = _load_sums(sums, token, alive)
    temperature, at_target = tl.load(temperatures + token, alive, 1.0), tl.load(logprob + token, alive, 0.0)
    per_p = tl.load(logsumexp + token, alive, 0.0) - at_target
    per_p_log_p, per_p_squared, constant = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    if entropy is not None:
        upstream = tl.load(entropy + token, alive, 0.0)
        per_p, per_p_log_p = per_p - upstream * _entropy(total, weighted), upstream * -LN2
    if mean_logprob is not None:
        upstream = tl.load(mean_logprob + token, alive, 0.0)
        per_p, constant = per_p - upstream, upstream * per_class
    if log_collision is not None:
        twice = 2 * tl.load(log_collision + token, alive, 0.0)
        per_p, per_p_squared = per_p - twice, tl.div_rn(twice * (total * total), squares)
    chain = tl.div_rn(scale + tl.zeros_like(top), temperature)
    factors = per_p * chain, per_p_log_p * chain, per_p_squared * chain, constant * chain, at_target * chain
    fields = (_rate(temperature), top, tl.log2(total)) + factors + (chosen,)
    for field in tl.static_range(SLOPES):
        tl.store(table + row.to(tl.int64) * SLOPES + field, tl.where(alive, fields[field], 0.0), row < tokens)
