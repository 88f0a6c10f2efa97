"""The kernels of `sample(top_logprobs=k)`, which read the logits that the draw has stored.

    temper_sums    sums at a temperature of 1 -> sums at the row's own, which the draw needs
    write_ranking  a drawn token -> its rank[rows]; and ids and logprobs[rows, 1 + k], of it and then of the k likeliest

A program has one row, and reads only the groups of classes that `search` lists. One binary serves every k.

Raw log-probs have the bits of `logprobs` only if the kernel of the logits has summed at a temperature of 1. So it does,
and `temper_sums` then pays one pass over each row that has another.
"""

import triton
import triton.language as tl

from halfwide.head.kernels import search, top
from halfwide.head.kernels.epilogues import MASKED, MIN_ROW_MAX, SUM_EXP
from halfwide.head.kernels.per_token import INFINITY, NUM_SUMS, exp2_scale_of
from halfwide.head.kernels.sampling import FLOOR, LOG_KEPT, NUM_REALS
from halfwide.head.kernels.search import GROUP, LANES, LOADS, SLOTS, Row
from halfwide.head.kernels.top import LOW_BITS, NOTHING
from halfwide.head.problem import PADDING

NO_ID = tl.constexpr(PADDING)
TRIP = tl.constexpr(LOADS * SLOTS)  # groups
KEYS = tl.constexpr(32)  # that are put in their places together


@triton.jit(do_not_specialize=["classes", "tile_width", "depth"])
def temper_sums(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    lists: tl.tensor,
    classes: tl.tensor,
    tile_width: tl.tensor,
    depth: tl.tensor,
    raw_sums: tl.tensor,
    reals: tl.tensor,
    out: tl.tensor,
) -> None:
    """It writes row_max and sum_exp to `out`. Of a group's tiles, that with its maximum gets all of its mass."""
    number = tl.program_id(0).to(tl.int64)
    row = search.open_row(logits, tile_sums, lists, classes, tile_width, depth)
    row_max, sum_exp = tl.load(raw_sums + number * NUM_SUMS), tl.load(raw_sums + number * NUM_SUMS + SUM_EXP)
    temperature = tl.load(reals + number * NUM_REALS)
    if temperature != 1:
        exp2_scale, masses = exp2_scale_of(temperature), tl.zeros((TRIP,), tl.float32)
        for start in range(0, row.groups, TRIP):
            group = start + tl.arange(0, TRIP)
            is_group = group < row.groups
            block = tl.load(row.logits + group[:, None] * GROUP + tl.arange(0, GROUP), is_group[:, None], MASKED)
            first, _ = search.load_tile(row, group, 0)
            second, _ = search.load_tile(row, group, 1)
            largest = tl.maximum(tl.maximum(first, second), MIN_ROW_MAX)
            mass = tl.sum(tl.exp2((block - largest[:, None]) * exp2_scale), 1)
            masses += mass * tl.exp2((largest - row_max) * exp2_scale)
            for part in tl.static_range(2):
                tile = group * row.tiles_per_group + part
                is_there = (tile < row.tiles) & (row.tiles_per_group > part)
                own = tl.where((second > first).to(tl.int32) == part, mass, 0.0)
                tl.store(row.tile_sums + 2 * tile + SUM_EXP, own, is_there)
        sum_exp = tl.sum(masses) + 0 * sum_exp  # a failed check has left a NaN there, which must stay
    tl.store(out + number * NUM_SUMS, row_max)
    tl.store(out + number * NUM_SUMS + SUM_EXP, sum_exp)


@triton.jit
def _rank_of(row: Row, logit: tl.tensor) -> tl.tensor:
    """How many logits are as large. It is 0 for a NaN or a masked one."""
    floor = tl.where(logit >= MIN_ROW_MAX, logit, INFINITY)
    count, counts = search.list_groups(row, floor), tl.zeros((TRIP, GROUP), tl.int32)
    for start in range(0, count, TRIP):
        counts += (search.load_groups(row, start, count, TRIP)[1] >= floor).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _places(keys: tl.tensor, count: tl.tensor, own: tl.tensor) -> tl.tensor:
    """For each of `own`, how many of all the keys are larger. No two classes share a key, so that is its place."""
    larger = tl.zeros((KEYS, KEYS), tl.int32)
    for start in range(0, count, KEYS):
        slot = start + tl.arange(0, KEYS)[None, :]
        larger += (tl.load(keys + slot, slot < count, NOTHING) > own[:, None]).to(tl.int32)
    return tl.sum(larger, 1)


@triton.jit(do_not_specialize=["classes", "tile_width", "depth", "k", "is_raw", "is_truncated"])
def write_ranking(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    lists: tl.tensor,
    classes: tl.tensor,
    tile_width: tl.tensor,
    depth: tl.tensor,
    sums_table: tl.tensor,
    reals: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    ranks: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    k: tl.tensor,
    is_raw: tl.tensor,
    is_truncated: tl.tensor,
) -> None:
    """`keys`, [rows, 3 * k], is scratch."""
    number = tl.program_id(0).to(tl.int64)
    row = search.open_row(logits, tile_sums, lists, classes, tile_width, depth)
    reals, keys = reals + number * NUM_REALS, keys + number * 3 * k
    ids, logprobs = ids + number * (1 + k), logprobs + number * (1 + k)
    row_max, sum_exp = tl.load(sums_table + number * NUM_SUMS), tl.load(sums_table + number * NUM_SUMS + SUM_EXP)
    temperature = tl.where(is_raw != 0, 1.0, tl.load(reals))
    floor = tl.where(is_truncated != 0, tl.load(reals + FLOOR), MASKED)
    log_mass = tl.where(is_truncated != 0, tl.load(reals + LOG_KEPT), tl.log(sum_exp))

    token = tl.load(tokens + number)
    logit = tl.load(row.logits + token)
    tl.store(ranks + number, _rank_of(row, logit))
    tl.store(ids, token)
    tl.store(logprobs, tl.div_rn(logit - row_max, temperature) - log_mass)

    if k > 0:
        top.collect(row, keys, k, 0)
        for start in range(0, k, LANES):  # for the places that no class takes
            empty = start + tl.arange(0, LANES)
            tl.store(ids + 1 + empty, NO_ID, empty < k)
            tl.store(logprobs + 1 + empty, MASKED - log_mass, empty < k)
        tl.debug_barrier()
        for start in range(0, 3 * k, KEYS):
            slot = start + tl.arange(0, KEYS)
            own = tl.load(keys + slot, slot < 3 * k, NOTHING)
            place, own_ids = _places(keys, 3 * k, own), (own ^ LOW_BITS) & LOW_BITS
            is_listed = (own != NOTHING) & (place < k)
            own_logits = tl.load(row.logits + own_ids, is_listed, MASKED)
            shifted = tl.div_rn(tl.where(own_logits < floor, MASKED, own_logits) - row_max, temperature)
            tl.store(ids + 1 + place, own_ids, is_listed)
            tl.store(logprobs + 1 + place, shifted - log_mass, is_listed)
