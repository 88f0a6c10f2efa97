"""Finding the edge of a filter in one row of stored logits, with no sort: the k-th largest, or where a mass is reached.

A program has one row, which it reads in groups of GROUP classes. The kernel that stored the logits left each tile's
maximum, so a pass reads only the groups that can hold a logit in its bracket: on a peaked row, a handful. Each pass
weighs the bracket's logits against PIVOTS values at once, and so narrows it PIVOTS times. On a flat row every group
stays in play. There each lane also sets aside the bracket's logits that it meets, behind the row, which takes no scan
and no atomics. Once they all fit, later passes read those alone.

Nothing here follows the batch or the tile of the logits, so neither does an edge.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.head import blocking, problem
from halfwide.head.kernels.epilogues import MASKED, MIN_ROW_MAX, SUM_EXP
from halfwide.head.kernels.per_token import INFINITY

GROUP = tl.constexpr(problem.GROUP)
LANES = tl.constexpr(blocking.SEARCH_LANES)
SLOTS = tl.constexpr(4 * blocking.SEARCH_LANES // problem.GROUP)  # the groups in one load, of 16 bytes for each lane
SPILLED_GROUPS = tl.constexpr(blocking.MAX_SPILL_DEPTH * blocking.SEARCH_LANES // problem.GROUP)
PIVOTS = tl.constexpr(8)
LOADS = tl.constexpr(4)  # in flight in one trip: with fewer, a lone program waits for memory
SPAN = tl.constexpr(1024)  # the groups whose maxima are looked at together
MAX_PASSES = tl.constexpr(128)  # enough to narrow all of FP32's range to one value; 3 to 8 are usual
BISECTIONS = tl.constexpr(12)


class Row(NamedTuple):
    logits: tl.tensor  # [groups * GROUP + depth * LANES]
    tile_sums: tl.tensor  # [tiles, 2]
    listed: tl.tensor  # [groups], int32: scratch for the groups that a pass reads
    groups: tl.tensor
    tiles: tl.tensor
    tiles_per_group: tl.tensor  # 1 or 2
    depth: tl.tensor  # how many logits a lane may set aside


class Bracket(NamedTuple):
    """The logits from `low` up to before `high`, among which an edge lies."""

    low: tl.tensor
    high: tl.tensor
    above: tl.tensor  # the weight of the logits from `high` on
    spilled: tl.tensor  # if its logits are set aside, how many groups `list_spilled` has listed; or else 0


@triton.jit
def bracket_from(floor: tl.tensor, goal: tl.tensor) -> Bracket:
    return Bracket(floor, tl.full((), INFINITY, tl.float32), tl.zeros_like(goal), tl.zeros((), tl.int32))


@triton.jit
def open_row(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    lists: tl.tensor,
    classes: tl.tensor,
    tile_width: tl.tensor,
    depth: tl.tensor,
) -> Row:
    """This program's row. Its last group is filled up with masked classes, so that no load needs a bound."""
    number, groups, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(classes, GROUP), tl.cdiv(classes, tile_width)
    logits += number * (groups * GROUP + depth * LANES)
    last_group = (groups - 1) * GROUP + tl.arange(0, GROUP)
    tl.store(logits + last_group, MASKED, last_group >= classes)
    tl.debug_barrier()
    return Row(
        logits, tile_sums + number * tiles * 2, lists + number * groups, groups, tiles, GROUP // tile_width, depth
    )


@triton.jit
def load_tile(row: Row, group: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    """The maximum and the sum_exp of each group's first or second tile. One that is not there holds nothing."""
    tile = group * row.tiles_per_group + PART
    is_there = (tile < row.tiles) & (row.tiles_per_group > PART)
    entry = row.tile_sums + 2 * tile
    return tl.load(entry, is_there, other=MASKED), tl.load(entry + SUM_EXP, is_there, other=0.0)


@triton.jit
def group_max(row: Row, group: tl.tensor) -> tl.tensor:
    first, _ = load_tile(row, group, 0)
    second, _ = load_tile(row, group, 1)
    return tl.maximum(first, second)


@triton.jit
def append(row: Row, count: tl.tensor, group: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Add the wanted groups to the list, in order. Return its new length."""
    places = count + tl.cumsum(is_wanted.to(tl.int32)) - 1
    tl.store(row.listed + places, group, is_wanted)
    return count + tl.sum(is_wanted.to(tl.int32))


@triton.jit
def list_groups(row: Row, floor: tl.tensor) -> tl.tensor:
    """List the groups that may hold a logit of `floor` or more, and return their count."""
    tl.debug_barrier()
    count = 0
    for start in range(0, row.groups, SPAN):
        group = start + tl.arange(0, SPAN)
        count = append(row, count, group, group_max(row, group) >= floor)
    tl.debug_barrier()
    return count


@triton.jit
def load_groups(row: Row, start: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """The ids and logits, [HEIGHT, GROUP], of the listed groups from `start` on. Past the list they are masked."""
    slot = start + tl.arange(0, HEIGHT)[:, None]
    ids = tl.load(row.listed + slot, slot < count, other=0) * GROUP + tl.arange(0, GROUP)[None, :]
    return ids, tl.load(row.logits + ids, slot < count, other=MASKED)


@triton.jit
def by_lane(logits: tl.tensor) -> tl.tuple:
    """One load's logits, as four [LANES] vectors. Each lane keeps what it loaded, and then needs one of each sum."""
    evens, odds = logits.reshape(LANES, 2, 2).split()
    first, third = evens.split()
    second, fourth = odds.split()
    return first, second, third, fourth


@triton.jit
def bisect(values: tl.tensor, weights: tl.tensor, goal: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Narrow a range around the highest value from which on the weights reach `goal`."""
    for _ in range(BISECTIONS):
        middle = 0.5 * low + 0.5 * high
        reaches = tl.sum(tl.where(values >= middle, weights, 0)) >= goal
        low, high = tl.where(reaches, middle, low), tl.where(reaches, high, middle)
    return low, high


@triton.jit
def bound_by_maxima(row: Row, goal: tl.tensor, row_max: tl.tensor, exp2_scale: tl.tensor) -> tl.tuple:
    """A value from which on the logits weigh at least `goal`, and the largest logit. Weights are as in `_weigh`.

    It reads only the groups' maxima, which are logits of distinct classes. Usually few other logits pass the value.
    """
    maxima = tl.full((SPAN,), MASKED, tl.float32)
    for start in range(0, row.groups, SPAN):
        maxima = tl.maximum(maxima, group_max(row, start + tl.arange(0, SPAN)))
    is_logit = maxima > MIN_ROW_MAX  # which is what a masked tile has
    weights = tl.where(is_logit, 1 if exp2_scale is None else tl.exp2((maxima - row_max) * exp2_scale), 0)
    largest = tl.max(maxima)
    low, _ = bisect(maxima, weights, goal, tl.min(tl.where(is_logit, maxima, largest)), largest)
    return tl.where(tl.sum(weights) >= goal, low, MIN_ROW_MAX), largest


@triton.jit
def _weigh(
    row: Row,
    count: tl.tensor,
    pivots: tl.tuple,
    high: tl.tensor,
    depth: tl.tensor,
    row_max: tl.tensor,
    exp2_scale: tl.tensor,
) -> tl.tuple:
    """One pass over the listed groups, for the logits in the bracket from the first pivot up to before `high`.

    Returns their weight from each pivot on, the least and the largest, and how many each lane met. It sets a lane's
    first `depth` aside. A logit weighs its exponential, or 1 if `exp2_scale` is None.
    """
    WEIGHT: tl.constexpr = tl.int32 if exp2_scale is None else tl.float32
    least, largest = tl.full((LANES,), INFINITY, tl.float32), tl.full((LANES,), MASKED, tl.float32)
    met, spill = tl.zeros((LANES,), tl.int32), row.groups * GROUP + tl.arange(0, LANES)
    sums = ()
    for _ in tl.static_range(len(pivots)):
        sums += (tl.zeros((LANES,), WEIGHT),)
    for start in range(0, count, LOADS * SLOTS):
        vectors = ()
        for load in tl.static_range(LOADS):
            vectors += by_lane(load_groups(row, start + load * SLOTS, count, SLOTS)[1])
        for vector in tl.static_range(len(vectors)):
            logits = vectors[vector]
            is_inside = (logits >= pivots[0]) & (logits < high)
            weights = tl.where(is_inside, 1 if exp2_scale is None else tl.exp2((logits - row_max) * exp2_scale), 0)
            new_sums = ()
            for pivot in tl.static_range(len(pivots)):
                new_sums += (tl.where(logits >= pivots[pivot], sums[pivot] + weights, sums[pivot]),)
            sums = new_sums
            least = tl.where(is_inside, tl.minimum(least, logits), least)
            largest = tl.where(is_inside, tl.maximum(largest, logits), largest)
            tl.store(row.logits + (spill + met * LANES), logits, is_inside & (met < depth))
            met += is_inside.to(tl.int32)
    totals = ()
    for pivot in tl.static_range(len(pivots)):
        totals += (tl.sum(sums[pivot]),)
    return totals, tl.min(least), tl.max(largest), met


@triton.jit
def list_spilled(row: Row, met: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Fill each lane up to `most` logits with masked ones, and list what was set aside as groups past the row's own."""
    for level in range(most):
        tl.store(row.logits + (row.groups * GROUP + level * LANES + tl.arange(0, LANES)), MASKED, met <= level)
    slot, count = tl.arange(0, SPILLED_GROUPS), most * (LANES // GROUP)
    tl.store(row.listed + slot, row.groups + slot, slot < count)
    tl.debug_barrier()
    return count


@triton.jit
def find_edge(
    row: Row,
    bracket: Bracket,
    guess: tl.tensor,
    goal: tl.tensor,
    is_share: tl.tensor,
    row_max: tl.tensor,
    exp2_scale: tl.tensor,
) -> tl.tuple:
    """A value that parts the fewest largest logits that reach `goal`, and their ties, from the rest; and their weight.

    With an `exp2_scale` the goal is a mass, or if `is_share` a share of the bracket's. Without one it is a number of
    logits. The edge probably lies over `guess`, which only places the first pivots.
    """
    low, high, above, count = bracket
    bottom, top = tl.maximum(guess, low), tl.minimum(high, row_max)  # what the pivots are spread over
    reached = above  # the weight from `low` on
    is_spilled, is_found = count > 0, False
    for number in range(MAX_PASSES):  # for gfx1201, a `while` might never end
        if not is_found:
            if not is_spilled:
                count = list_groups(row, low)
            pivots = (low,)
            for step in tl.static_range(1, PIVOTS):
                pivots += (tl.minimum(bottom * (1 - step / PIVOTS) + top * (step / PIVOTS), top),)
            pivots += (top,)
            # A short list is read as fast as any spill, and the first bracket is too wide for one.
            depth = tl.where(is_spilled | (number == 0) | (count <= LOADS * SLOTS), 0, row.depth)
            totals, least, largest, met = _weigh(row, count, pivots, high, depth, row_max, exp2_scale)
            if exp2_scale is not None:
                goal = tl.where(is_share & (number == 0), goal * totals[0], goal)
            before, reached = above, above + totals[0]
            for step in tl.static_range(PIVOTS + 1):
                weight, pivot = before + totals[step], pivots[step]
                reaches = (weight >= goal) & (pivot >= low)
                low, reached = tl.where(reaches, pivot, low), tl.where(reaches, weight, reached)
                is_past = (weight < goal) & (pivot < high)
                high, above = tl.where(is_past, pivot, high), tl.where(is_past, weight, above)
                is_found |= weight == goal
            low = tl.where(least <= largest, tl.maximum(low, least), low)  # so that ties end up on the edge itself
            is_found |= (least >= largest) | (low >= high)
            bottom, top = low, tl.minimum(high, largest)
            if depth > 0:
                most = tl.max(met)
                if most <= depth:
                    count, is_spilled = list_spilled(row, met, most), True
    return low, reached
