"""The kernels of `sample`.

    write_settings  each setting, a number or a vector -> the tables of `settings.Draws`
    draw_tokens     logits[rows, classes] -> token, logprob and truncated_logprob, each [rows]

A program of `draw_tokens` has one row. Each filter raises a floor on the logits, which `search` finds. The draw is an
exponential race, the Gumbel-max trick in another form: each entrant scores its weight over an exponential variate of
its own, and the best wins. It is run twice, among the groups of classes and then within the winner, so a row takes a
few hundred random numbers and not one for each class. Each comes from Philox, keyed by the seed and counted by the
entrant, the position and the row's stream.

The tiles' sums bound each group's score, to a few last bits, and only the groups that may still win are read.
Their masses are then summed from the logits themselves, so the draw does not follow the tile.
"""

import triton
import triton.language as tl

from halfwide.head import settings
from halfwide.head.kernels import nucleus, search
from halfwide.head.kernels.epilogues import MIN_ROW_MAX, SUM_EXP
from halfwide.head.kernels.per_token import INFINITY, NUM_SUMS, exp2_scale_of
from halfwide.head.kernels.search import GROUP, LOADS, SLOTS, SPAN, Row
from halfwide.head.settings import Reals
from halfwide.kernels.workarounds import widened

GREEDY_BELOW, GROUP_COUNTER = tl.constexpr(settings.GREEDY_BELOW), tl.constexpr(settings.GROUP_COUNTER)
NUM_REALS = tl.constexpr(len(Reals._fields))
FLOOR, LOG_KEPT = tl.constexpr(Reals._fields.index("floor")), tl.constexpr(Reals._fields.index("log_kept"))
NEAR_BEST = tl.constexpr(1 - 2.0**-7)  # a score from the tiles' sums is off by less than 2^-14


@triton.jit
def _setting(vector: tl.tensor, number: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.zeros(token.shape, number.dtype) + number if vector is None else tl.load(vector + token, mask, other=1)


@triton.jit(
    do_not_specialize=["top_k", "seed", "position", "shares_seed", "is_raw", "tokens"],
    do_not_specialize_on_alignment=["temperatures", "top_ps", "min_ps", "top_ks", "seeds", "positions"],
)
def write_settings(
    order: tl.tensor,
    targets: tl.tensor,
    exp2_scales: tl.tensor,
    live_count: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    is_valid: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.int64,
    seed: tl.int64,
    position: tl.int64,
    shares_seed: tl.tensor,
    is_raw: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes all tokens. The first four arguments are a `steps.Tokens`."""
    faults = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = token < tokens
        heat = _setting(temperatures, tl.cast(temperature, tl.float32), token, mask)
        share = _setting(top_ps, tl.cast(top_p, tl.float32), token, mask)
        ratio = _setting(min_ps, tl.cast(min_p, tl.float32), token, mask)
        k = _setting(top_ks, tl.cast(top_k, tl.int64), token, mask)
        step = _setting(positions, tl.cast(position, tl.int64), token, mask)
        is_sound = (heat >= 0) & (heat < INFINITY) & (share > 0) & (share <= 1) & (ratio >= 0) & (ratio <= 1)
        faults |= (~(is_sound & (k >= 1) & (step >= 0))).to(tl.int32)
        is_greedy = heat < GREEDY_BELOW
        heat = tl.where(is_greedy, 1.0, heat)
        tl.store(order + token, token, mask)
        tl.store(targets + token, 0, mask)
        tl.store(exp2_scales + token, exp2_scale_of(tl.where(is_raw != 0, 1.0, heat)), mask)
        own_reals = heat, share, ratio, is_greedy.to(tl.float32)
        own_integers = k, _setting(seeds, tl.cast(seed, tl.int64), token, mask), step, (token + 1) * shares_seed
        for column in tl.static_range(4):
            tl.store(reals + NUM_REALS * token + column, own_reals[column], mask)
            tl.store(integers + 4 * token + column, own_integers[column], mask)
    tl.store(live_count, tokens)
    tl.store(is_valid, 1 - tl.max(faults))


@triton.jit
def _exponentials(integers: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """A standard exponential variate for each of the entrants' `numbers`, from the row's own `integers`."""
    seed, position, stream = tl.load(integers + 1), tl.load(integers + 2), tl.load(integers + 3)
    zeros = tl.zeros(numbers.shape, tl.uint32)
    low, high = zeros + position.to(tl.uint32), zeros + (position >> 32).to(tl.uint32)
    bits, _, _, _ = tl.philox(seed, numbers, zeros + stream.to(tl.uint32), low, high)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u). An unlikely class wins by a tiny variate, so there the series keeps u's own precision.
    return tl.where(u < 2.0**-5, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5))))), -tl.log(1 - u))


@triton.jit
def _race(weights: tl.tensor, numbers: tl.tensor, integers: tl.tensor, is_greedy: tl.tensor) -> tl.tuple:
    """The best score, and the first place that has it. In a greedy row, every entrant with any weight scores 1."""
    scores = tl.where(weights > 0, tl.where(is_greedy, 1.0, weights / _exponentials(integers, numbers)), 0.0)
    best, places = tl.max(scores), tl.arange(0, weights.shape[0])
    return best, tl.min(tl.where(scores == best, places, weights.shape[0] - 1))


@triton.jit
def _weights(logits: tl.tensor, floor: tl.tensor, row_max: tl.tensor, exp2_scale: tl.tensor) -> tl.tensor:
    return tl.where(logits >= floor, tl.exp2((logits - row_max) * exp2_scale), 0.0)


@triton.jit
def _list_contenders(
    row: Row, floor: tl.tensor, integers: tl.tensor, row_max: tl.tensor, exp2_scale: tl.tensor
) -> tl.tensor:
    """List the groups that may win the race, and return their count.

    A group's whole mass bounds its score from above. The score that the favourite really has bounds the winner's.
    """
    count, best, places = 0, 0.0, tl.arange(0, SPAN)
    for start in range(0, row.groups, SPAN):
        group = start + places
        masses = tl.zeros((SPAN,), tl.float32)
        for part in tl.static_range(2):
            tile_max, sum_exp = search.load_tile(row, group, part)
            masses += tl.where(tile_max >= floor, widened(sum_exp) * tl.exp2((tile_max - row_max) * exp2_scale), 0.0)
        variates = _exponentials(integers, group.to(tl.uint32) + GROUP_COUNTER)
        bounds = masses / variates
        favourite = tl.min(tl.where(bounds == tl.max(bounds), group, row.groups - 1))
        kept = tl.sum(
            _weights(tl.load(row.logits + favourite * GROUP + tl.arange(0, GROUP)), floor, row_max, exp2_scale)
        )
        best = tl.maximum(best, tl.max(tl.where(group == favourite, kept / variates, 0.0)))
        count = search.append(row, count, group, (bounds > 0) & (bounds >= best * NEAR_BEST))
    tl.debug_barrier()
    return count


@triton.jit(do_not_specialize=["classes", "tile_width", "depth"])
def draw_tokens(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    lists: tl.tensor,
    classes: tl.tensor,
    tile_width: tl.tensor,
    depth: tl.tensor,
    sums_table: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    truncated_logprobs: tl.tensor,
) -> None:
    """One binary serves every mix of settings, so none compiles while a server runs. `masses` is scratch."""
    number = tl.program_id(0).to(tl.int64)
    row = search.open_row(logits, tile_sums, lists, classes, tile_width, depth)
    reals, integers, masses = reals + NUM_REALS * number, integers + 4 * number, masses + number * row.groups
    row_max, sum_exp = tl.load(sums_table + number * NUM_SUMS), tl.load(sums_table + number * NUM_SUMS + SUM_EXP)
    temperature, top_p, min_p, is_greedy = (
        tl.load(reals),
        tl.load(reals + 1),
        tl.load(reals + 2),
        tl.load(reals + 3) > 0,
    )
    top_k, exp2_scale = tl.minimum(tl.load(integers), classes).to(tl.int32), exp2_scale_of(temperature)

    # 1. The filters.
    floor = tl.where(is_greedy, row_max, tl.maximum(row_max + tl.log2(min_p) / exp2_scale, MIN_ROW_MAX))
    if (top_k < classes) & ~is_greedy:
        bound, _ = search.bound_by_maxima(row, top_k, None, None)
        floor = tl.maximum(floor, bound)
        floor, _ = search.find_edge(row, search.bracket_from(floor, top_k), floor, top_k, False, row_max, None)
    has_top_p, nucleus_mass = (top_p < 1) & ~is_greedy, 0.0
    if has_top_p:
        bracket, goal = search.bracket_from(floor, top_p), top_p
        is_share = (floor > MIN_ROW_MAX) | (classes < nucleus.LONG_ROW)
        if not is_share:
            bracket, goal = nucleus.narrow(row, top_p, row_max, sum_exp, exp2_scale)
        # All classes that are this far under the largest hold less than the mass that may be dropped.
        guess = row_max + tl.log2((1 - top_p) / classes) / exp2_scale
        floor, nucleus_mass = search.find_edge(row, bracket, guess, goal, is_share, row_max, exp2_scale)

    # 2. The mass that is left in each group that may win; or in all groups, if no search has added that up.
    is_filtered = is_greedy | (top_k < classes) | (top_p < 1) | (min_p > 0)
    tl.debug_barrier()
    if is_filtered & ~has_top_p:
        count = search.list_groups(row, floor)
    else:
        count = _list_contenders(row, floor, integers, row_max, exp2_scale)
    for start in range(0, count, LOADS * SLOTS):
        block = search.load_groups(row, start, count, LOADS * SLOTS)[1]
        slots = start + tl.arange(0, LOADS * SLOTS)
        tl.store(masses + slots, tl.sum(_weights(block, floor, row_max, exp2_scale), 1), slots < count)
    tl.debug_barrier()

    # 3. The race among those groups, and then the one within the winner.
    best, winner, kept_mass = 0.0, 0, 0.0
    for start in range(0, count, SPAN):
        slot = start + tl.arange(0, SPAN)
        mass, group = widened(tl.load(masses + slot, slot < count, 0.0)), tl.load(row.listed + slot, slot < count, 0)
        score, place = _race(mass, group.to(tl.uint32) + GROUP_COUNTER, integers, is_greedy)
        if score > best:
            best, winner = score, tl.load(row.listed + start + place)
        kept_mass += tl.sum(mass)
    ids = winner * GROUP + tl.arange(0, GROUP)
    weights = _weights(tl.load(row.logits + ids), floor, row_max, exp2_scale)
    token = tl.minimum(winner * GROUP + _race(weights, ids.to(tl.uint32), integers, is_greedy)[1], classes - 1)

    # The log-prob is that of `per_token.write_outputs`, to the bit.
    shifted = tl.div_rn(tl.load(row.logits + token) - row_max, temperature)
    logprob = shifted - tl.log(sum_exp)
    is_cut = is_filtered & ~is_greedy & (tl.abs(logprob) < INFINITY)
    log_kept = tl.log(tl.where(is_cut, tl.where(has_top_p, nucleus_mass, kept_mass), sum_exp))
    tl.store(tokens + number, token)
    tl.store(logprobs + number, logprob)
    tl.store(truncated_logprobs + number, tl.where(is_greedy & (tl.abs(logprob) < INFINITY), 0.0, shifted - log_kept))
    tl.store(reals + FLOOR, tl.where(is_cut, floor, MIN_ROW_MAX))
    tl.store(reals + LOG_KEPT, log_kept)
