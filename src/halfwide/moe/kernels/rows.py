"""The kernels of an expert layer that are no GEMM, and are bound by memory. All matrices are dense, and WIDTH wide.

    spread_tokens    out[row] = tokens[the row's token], for a GEMM that does not gather as it loads
    sum_slots        out[token] = the sum of its rows, in FP32 and in the order of its choices
    router_gradient  out[slot] = <grad[token], act[row] @ down.T + bias>, from the dots that `moe_matmul` left
    bias_gradient    out[expert] = the sum over its rows, each times its router weight if there are `weights`

`LAYER` is a `launch.common.Layer`, and `FLAGS` a grouped GEMM's.
"""

import triton
import triton.language as tl

from halfwide.grouped.kernels.common import count_tiles, find_tile, pick, row_bounds
from halfwide.moe.kernels.routing import load_slots, load_weights, parts_of

_IN_FLIGHT = tl.constexpr(8)  # rows of a token that are loaded at once


@triton.jit
def _token_and_columns(WIDTH: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """A program takes BLOCK_N columns of one token."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    return tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _load_row_of(row_of: tl.tensor, token: tl.tensor, choice: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return tl.load(row_of + token * LAYER.top_k + choice, choice < LAYER.top_k, other=-1).to(tl.int64)


@triton.jit(do_not_specialize=["slots"])
def spread_tokens(
    tokens: tl.tensor,
    out: tl.tensor,
    routing: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """It goes by token, so that each is read once."""
    token, columns = _token_and_columns(WIDTH, BLOCK_N)
    row_of = parts_of(routing, slots, LAYER).row_of
    values = tl.load(tokens + token.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    STEP: tl.constexpr = min(max(LAYER.top_k, 1), _IN_FLIGHT)
    for first in range(0, LAYER.top_k, STEP):
        rows = ()
        for choice in tl.static_range(STEP):
            rows += (_load_row_of(row_of, token, first + choice, LAYER),)
        for choice in tl.static_range(STEP):
            tl.store(out + rows[choice] * WIDTH + columns, values, (rows[choice] >= 0) & (columns < WIDTH))


@triton.jit(do_not_specialize=["slots"])
def sum_slots(
    rows: tl.tensor,
    out: tl.tensor,
    routing: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    token, columns = _token_and_columns(WIDTH, BLOCK_N)
    row_of = parts_of(routing, slots, LAYER).row_of
    total = tl.zeros((BLOCK_N,), tl.float32)
    STEP: tl.constexpr = min(max(LAYER.top_k, 1), _IN_FLIGHT)
    for first in range(0, LAYER.top_k, STEP):
        for choice in tl.static_range(STEP):
            row = _load_row_of(row_of, token, first + choice, LAYER)
            total += tl.load(rows + row * WIDTH + columns, (row >= 0) & (columns < WIDTH), other=0.0).to(tl.float32)
    tl.store(out + token.to(tl.int64) * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)


@triton.jit(do_not_specialize=["slots"])
def router_gradient(
    dots: tl.tensor,
    grad: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    DOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FLAGS: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """`dots` is [DOTS, slots]. A program takes BLOCK_M rows of one group, and past the last group writes zeros."""
    groups = count_tiles(sizes, slots, 1, BLOCK_M, FLAGS)
    if tl.program_id(0) < groups.all_tiles:
        place = find_tile(groups, 1, BLOCK_M, 1)
        in_group = place.tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
        rows = place.start + in_group
        exists = in_group < place.count
        is_expert = place.group < LAYER.experts
        slot = load_slots(sizes, rows, exists, LAYER)
        total = tl.zeros((BLOCK_M,), tl.float32)
        for _ in range(DOTS):
            total += tl.load(dots + rows, exists & is_expert, other=0.0)
            dots += slots
        if bias is not None:
            grad_rows = grad + (slot // LAYER.top_k).to(tl.int64)[:, None] * WIDTH
            bias_row = bias + place.group.to(tl.int64) * WIDTH
            products = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for first in range(0, WIDTH, BLOCK_N):
                columns = first + tl.arange(0, BLOCK_N)[None, :]
                mask = (columns < WIDTH) & is_expert
                values = tl.load(grad_rows + columns, exists[:, None] & mask, other=0.0).to(tl.float32)
                products += values * tl.load(bias_row + columns, mask, other=0.0).to(tl.float32)
            total += tl.sum(products, 1)
        tl.store(out + slot, total.to(out.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["slots"])
def bias_gradient(
    grad: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FLAGS: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """A program sums BLOCK_N columns of one expert. `grad` has a row for each token if BY_TOKEN, or else each row."""
    expert, columns = _token_and_columns(WIDTH, BLOCK_N)
    lanes = tl.arange(0, FLAGS.lanes)
    starts, counts = row_bounds(sizes, lanes, slots, FLAGS)
    start = pick(starts, lanes, expert).to(tl.int64)
    count = pick(counts, lanes, expert)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, count, BLOCK_M):
        in_group = first + tl.arange(0, BLOCK_M)[:, None]
        rows = start + in_group
        exists = in_group < count
        sources = (load_slots(sizes, rows, exists, LAYER) // LAYER.top_k).to(tl.int64) if BY_TOKEN else rows
        mask = exists & (columns[None, :] < WIDTH)
        values = tl.load(grad + sources * WIDTH + columns[None, :], mask, other=0.0).to(tl.float32)
        if weights is not None:
            values *= load_weights(sizes, weights, slots, rows, exists, LAYER)
        total += values
    tl.store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
