"""What `logit_tiles` does with a [BLOCK_M, BLOCK_N] tile of `hidden @ weight.T` in registers, on every backend.

`transform_logits` applies the bias, the scale and the soft cap. In the forward pass `write_tile_sums` then reduces each
row of the tile to a few sums, as the online softmax of Milakov and Gimelshein does. In the backward pass
`gradient_tile` turns the tile into its gradient. The formulas are in `head.statistics`; FLAGS is a `problem.Flags`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.head import problem, statistics
from halfwide.head.statistics import Coefficients
from halfwide.kernels.common import assume_multiple, tanh

ALIGN, GROUP = tl.constexpr(problem.ALIGN), tl.constexpr(problem.GROUP)
MIN_ROW_MAX = tl.constexpr(statistics.MIN_ROW_MAX)
MIN_EXPONENT = tl.constexpr(statistics.MIN_EXPONENT)
NUM_COEFFICIENTS = tl.constexpr(len(Coefficients._fields))
MASKED = tl.constexpr(float("-inf"))
# An entry of `tile_sums` holds row_max, sum_exp, and then those of sum_t_exp, sum_t and sum_exp_squared that are used.
SUM_EXP, OPTIONAL_SUMS = tl.constexpr(1), tl.constexpr(2)


class SomeLogits(NamedTuple):
    """For FLAGS.stores_some. A row of a tile is stored if its maximum reaches floors[the tile's group, the row]."""

    floors: tl.tensor
    floor_stride: tl.tensor  # between groups
    out: tl.tensor  # [tokens, classes rounded up to GROUP]
    out_stride: tl.tensor


class Epilogue(NamedTuple):
    """The arguments of `logit_tiles` that its main loop does not read. Those that FLAGS rules out are None."""

    bias: tl.tensor  # [classes]
    targets: tl.tensor  # [tokens], as ids in the whole vocabulary
    row_params: tl.tensor  # forward: each token's exp2_scale. Backward: [tokens, Coefficients]
    num_live: tl.tensor  # the rows from here on are ignored tokens
    tile_sums: tl.tensor  # written in the forward pass: [tokens, tiles along the classes, FLAGS.num_sums]
    sums_stride: tl.tensor  # between its tokens, since a launch may fill only some of the tiles
    target_logits: tl.tensor  # written in the forward pass: [tokens]
    saved_max: tl.tensor  # written with saved exponentials: [tokens, classes / ALIGN]
    scale: tl.tensor
    softcap: tl.tensor
    classes: tl.tensor
    vocab_start: tl.tensor  # the id of the weight's first row
    some: SomeLogits


class Tile(NamedTuple):
    rows: tl.tensor  # [BLOCK_M]
    n_start: tl.tensor
    columns: tl.tensor  # [BLOCK_N], counted from n_start: a plain range is a constant in the machine code
    target: tl.tensor  # [BLOCK_M]: each row's target, counted from the weight's first row


@triton.jit
def align_up(count: tl.tensor) -> tl.tensor:
    return (count + (ALIGN - 1)) // ALIGN * ALIGN


@triton.jit
def transform_logits(acc: tl.tensor, bias: tl.tensor, epilogue: Epilogue, FLAGS: tl.constexpr) -> tl.tensor:
    """softcap * tanh(scale * (acc + bias) / softcap). A class whose bias is -inf stays at -inf."""
    scale, softcap = epilogue.scale, epilogue.softcap
    if FLAGS.biased:
        acc += bias[None, :]
        # Both are -inf for a masked class. Each branch below gets the one that costs Hopper the fewest registers.
        mask = bias[None, :] if FLAGS.fast_tanh else acc
    if FLAGS.fast_tanh:
        # tanh(x) = 1 - 2 / (2^(2 log2(e) x) + 1), for a quarter of the work. It loses relative accuracy near zero,
        # but a softmax minds only a logit's absolute error, which here is 2e-7 of the cap.
        acc = softcap - 2 * softcap / (tl.exp2(acc * (2.8853900817779268 * scale / softcap)) + 1)
    elif FLAGS.capped:
        acc = softcap * tanh(acc * (scale / softcap))
    elif FLAGS.scaled:
        acc *= scale
    if FLAGS.biased and (FLAGS.capped or FLAGS.scaled):
        acc = tl.where(mask == MASKED, MASKED, acc)  # a cap, or a scale that is not positive, would unmask it
    return acc


@triton.jit
def write_tile_sums(
    logits: tl.tensor,
    tile: Tile,
    exp2_scale: tl.tensor,
    epilogue: Epilogue,
    FLAGS: tl.constexpr,
    IN_GLUON: tl.constexpr = False,
) -> tl.tensor:
    """Write each row's sums over this tile, and its target's logit if that is here. Return what is to be stored."""
    BLOCK_N: tl.constexpr = logits.shape[1]
    rows, n_start, columns, target = tile
    classes = epilogue.classes
    is_live = rows < epilogue.num_live
    token = rows.to(tl.int64)
    place = tl.where(is_live & (target < classes), target - n_start, -1)
    is_target = columns[None, :] == place[:, None]
    if FLAGS.stores_some:
        floors, floor_stride, out, out_stride = epilogue.some
        floor = tl.load(floors + (n_start // GROUP).to(tl.int64) * floor_stride + rows, is_live)
    if IN_GLUON:
        tl.store(epilogue.target_logits + rows[:, None] + 0 * columns[None, :], logits, is_target)
    else:  # for that store, Triton would send the whole tile through shared memory
        target_logit = tl.sum(tl.where(is_target, logits, 0.0), 1)
        tl.store(epilogue.target_logits + rows, target_logit, (place >= 0) & (place < BLOCK_N))
    if n_start + BLOCK_N > classes:
        logits = tl.where(columns[None, :] < classes - n_start, logits, MASKED)
    row_max = tl.maximum(tl.max(logits, 1), MIN_ROW_MAX)
    if FLAGS.stores_some:
        starts = out + (token * assume_multiple(out_stride, GROUP) + assume_multiple(n_start, BLOCK_N))
        tl.store(starts[:, None] + columns[None, :], logits, (is_live & ~(row_max < floor))[:, None])
    t = (logits - row_max[:, None]) * exp2_scale[:, None]
    exp = tl.exp2(t)
    entry = epilogue.tile_sums + (token * epilogue.sums_stride + n_start // BLOCK_N * FLAGS.num_sums)
    tl.store(entry, row_max, is_live)
    tl.store(entry + SUM_EXP, tl.sum(exp, 1), is_live)
    if FLAGS.entropy:
        tl.store(entry + OPTIONAL_SUMS, tl.sum(exp * tl.maximum(t, MIN_EXPONENT), 1), is_live)
    if FLAGS.mean_logprob:
        sum_t = entry + OPTIONAL_SUMS + FLAGS.entropy
        tl.store(sum_t, tl.sum(tl.where(columns[None, :] < classes - n_start, t, 0.0), 1), is_live)
    if FLAGS.log_collision:
        tl.store(entry + FLAGS.num_sums - 1, tl.sum(exp * exp, 1), is_live)
    if FLAGS.saves_exp:
        groups = tl.cdiv(classes, ALIGN)  # of columns, each with a saved maximum
        for group in tl.static_range(BLOCK_N // ALIGN):
            saved_max = epilogue.saved_max + token * groups + (n_start // ALIGN + group)
            tl.store(saved_max, row_max, is_live & (n_start // ALIGN + group < groups))
        if FLAGS.saved_exp_scale != 1:
            exp *= FLAGS.saved_exp_scale
    return logits if FLAGS.stores_logits else exp


@triton.jit
def load_coefficients(table: tl.tensor, rows: tl.tensor, num_live: tl.tensor) -> Coefficients:
    """Each is [BLOCK_M, 1]. The compiler drops the loads of those that go unused."""
    fields = ()
    for field in tl.static_range(NUM_COEFFICIENTS):
        fields += (tl.load(table + rows.to(tl.int64) * NUM_COEFFICIENTS + field, rows < num_live, other=0.0)[:, None],)
    return Coefficients(*fields)  # type: ignore[call-arg]


@triton.jit
def logit_gradient(
    logits: tl.tensor,
    log2_p: tl.tensor,
    p: tl.tensor,
    coeffs: Coefficients,
    is_target: tl.tensor,
    softcap: tl.tensor,
    FLAGS: tl.constexpr,
) -> tl.tensor:
    """The formula of `Coefficients`. A plain log-prob's is (is_target - p) * d_logprob * scale / temperature."""
    factor = coeffs.per_p
    if FLAGS.entropy:
        factor += coeffs.per_p_log_p * tl.maximum(log2_p, MIN_EXPONENT)
    if FLAGS.log_collision:
        factor += coeffs.per_p_squared * p
    dlogits = p * factor
    dlogits = tl.where(is_target, dlogits + coeffs.at_target, dlogits)
    if FLAGS.mean_logprob:
        dlogits += coeffs.constant
    if FLAGS.capped:
        tanh_value = logits * (1 / softcap)
        dlogits *= tl.maximum(1 - tanh_value * tanh_value, 0.0)
    return dlogits


@triton.jit
def gradient_tile(
    logits: tl.tensor, tile: Tile, is_edge: tl.tensor, coeffs: Coefficients, epilogue: Epilogue, FLAGS: tl.constexpr
) -> tl.tensor:
    """dlogits. The gradient GEMMs may read ignored rows and padding, so a tile that `is_edge` gets zeros there."""
    columns_left = epilogue.classes - tile.n_start
    target = tile.target - tile.n_start
    log2_p = (logits - coeffs.row_max) * coeffs.exp2_scale - coeffs.log2_sum_exp
    p = tl.exp2(log2_p)
    is_target = tile.columns[None, :] == target[:, None]
    dlogits = logit_gradient(logits, log2_p, p, coeffs, is_target, epilogue.softcap, FLAGS)
    if is_edge:
        mask = (tile.rows[:, None] < epilogue.num_live) & (tile.columns[None, :] < columns_left)
        dlogits = tl.where(mask, dlogits, 0.0)
    return dlogits
