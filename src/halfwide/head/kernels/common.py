"""What becomes of a tile of logits, in every kernel. The formulas are those of `head.statistics`.

`rows` and `columns` are vectors. Columns that count from the tile's first are constants in the machine code.
Tables have a row for each token.
"""

import triton
import triton.language as tl

from halfwide.head import problem, statistics
from halfwide.kernels.common import tanh

LINE = tl.constexpr(problem.LINE)
NO_TOP, LEAST_EXPONENT = tl.constexpr(statistics.NO_TOP), tl.constexpr(statistics.LEAST_EXPONENT)
SUMS, SLOPES = tl.constexpr(len(statistics.Sums._fields)), tl.constexpr(len(statistics.Slopes._fields))
MASKED = tl.constexpr(float("-inf"))


@triton.jit
def whole_lines(count: tl.tensor) -> tl.tensor:
    return (count + (LINE - 1)) // LINE * LINE


@triton.jit
def logits_of(
    product: tl.tensor, bias: tl.tensor, scale: tl.tensor, softcap: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    if FORM.biased:
        product += bias[None, :]
        # Either is -inf for a masked class. Each form takes the one that costs Hopper the fewest registers.
        mask = bias[None, :] if FORM.low_cap else product
    if FORM.low_cap:
        # A softmax minds only a logit's absolute error, which here is 2e-7 of the cap, for a quarter of the work.
        product = softcap - 2 * softcap / (tl.exp2(product * (2.8853900817779268 * scale / softcap)) + 1)
    elif FORM.capped:
        product = softcap * tanh(product * (scale / softcap))
    elif FORM.scaled:
        product *= scale
    if FORM.biased and (FORM.capped or FORM.scaled):
        product = tl.where(mask == MASKED, MASKED, product)  # a cap, or a scale that is not positive, would unmask it
    return product


@triton.jit
def write_sums(
    logits: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    classes: tl.tensor,
    rate: tl.tensor,
    target: tl.tensor,
    partial: tl.tensor,
    chosen: tl.tensor,
    tops: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Write the tile's sums to `partial`, and a target's logit to `chosen`. Return the exponentials, for keeping.

    `columns` count from `column`. `partial` is [tokens, tiles, FORM.fields], and holds only what is asked for.
    """
    WIDTH: tl.constexpr = logits.shape[1]
    alive, token = rows < live, rows.to(tl.int64)
    is_target = columns[None, :] == tl.where(alive & (target < classes), target - column, -1)[:, None]
    tl.store(chosen + rows[:, None] + 0 * columns[None, :], logits, is_target)
    if column + WIDTH > classes:
        logits = tl.where(columns[None, :] < classes - column, logits, MASKED)
    top = tl.maximum(tl.max(logits, 1), NO_TOP)
    exponents = (logits - top[:, None]) * rate[:, None]
    powers = tl.exp2(exponents)
    fields = partial + (token * tl.cdiv(classes, WIDTH) + column // WIDTH) * FORM.fields
    tl.store(fields, top, alive)
    tl.store(fields + 1, tl.sum(powers, 1), alive)
    if FORM.entropy:
        tl.store(fields + 2, tl.sum(powers * tl.maximum(exponents, LEAST_EXPONENT), 1), alive)
    if FORM.mean_logprob:
        tl.store(
            fields + 2 + FORM.entropy, tl.sum(tl.where(columns[None, :] < classes - column, exponents, 0.0), 1), alive
        )
    if FORM.log_collision:
        tl.store(fields + FORM.fields - 1, tl.sum(powers * powers, 1), alive)
    if FORM.keeps:
        runs = tl.cdiv(classes, LINE)
        for run in tl.static_range(WIDTH // LINE):
            tl.store(tops + token * runs + (column // LINE + run), top, alive & (column // LINE + run < runs))
        if FORM.lift != 1:
            powers *= FORM.lift
    return powers


@triton.jit
def load_slopes(table: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The fields of `statistics.Slopes`, as columns. The compiler drops those that go unused."""
    found = ()
    for field in tl.static_range(SLOPES):
        found += (tl.load(table + rows.to(tl.int64) * SLOPES + field, rows < live, other=0.0)[:, None],)
    return found


@triton.jit
def logit_gradient(
    logits: tl.tensor,
    log2_p: tl.tensor,
    p: tl.tensor,
    slopes: tl.tuple,
    is_target: tl.tensor,
    softcap: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    factor = slopes[3]
    if FORM.entropy:
        factor = slopes[3] + slopes[4] * tl.maximum(log2_p, LEAST_EXPONENT)
    if FORM.log_collision:
        factor = factor + slopes[5] * p
    gradient = p * factor
    gradient = tl.where(is_target, gradient + slopes[7], gradient)
    if FORM.mean_logprob:
        gradient += slopes[6]
    if FORM.capped:
        share = logits * (1 / softcap)
        gradient *= tl.maximum(1 - share * share, 0.0)
    return gradient


@triton.jit
def gradient_tile(
    logits: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    is_edge: tl.tensor,
    live: tl.tensor,
    classes: tl.tensor,
    slopes: tl.tuple,
    target: tl.tensor,
    softcap: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Zero in dead rows and in padding, which the products that follow may read."""
    log2_p = (logits - slopes[1]) * slopes[0] - slopes[2]
    gradient = logit_gradient(
        logits, log2_p, tl.exp2(log2_p), slopes, columns[None, :] == target[:, None], softcap, FORM
    )
    if is_edge:
        gradient = tl.where((rows[:, None] < live) & (columns[None, :] < classes), gradient, 0.0)
    return gradient
