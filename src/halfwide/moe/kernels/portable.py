"""The GEMMs of an expert layer, for every GPU and every layout. For each expert e, its rows r and their weights w:

    up      pre[r] = a[r] @ gate_up[e].T + bias[e]        out[r] = activation(pre[r])
    down    out[r] = w * (a[r] @ down[e].T + bias[e])
    dact    g = a[r] @ down[e], which is never stored     out[r] = w * g * activation'(pre[r])
            weighted[r] = w * activation(pre[r])          dots[r] = <g, activation(pre[r])>
    dx      out[r] = a[r] @ gate_up[e]

They are one kernel, `moe_matmul`, with three epilogues. As in a grouped GEMM, a program finds its tile from `sizes`.
With GATHERS, `a` has a row for each token, and the main loop's pointers go straight to the rows' tokens. The backward
pass needs only `pre`, since `dots` gives the router's gradient without the output of `down`. That is SonicMoE's scheme
(Guo et al., arXiv 2512.14080). All matrices but the experts' are dense. `LAYER` is a `launch.common.Layer`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfwide.grouped.kernels.common import count_tiles, find_matrix, find_tile
from halfwide.kernels.common import main_loop
from halfwide.kernels.workarounds import opaque
from halfwide.moe.kernels.activations import gated, ungated
from halfwide.moe.kernels.pairs import pair, subtiles, unpair
from halfwide.moe.kernels.routing import load_slots, load_weights


class Rows(NamedTuple):
    """A tile's rows."""

    start: tl.tensor  # its group's first, in 64 bits
    in_group: tl.tensor  # [BLOCK_M, 1]
    mask: tl.tensor


@triton.jit
def _pointers(matrix: tl.tensor, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return matrix + rows.start * WIDTH + (rows.in_group * WIDTH + columns)


@triton.jit
def _load(matrix: tl.tensor, rows: Rows, columns: tl.tensor, END: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(_pointers(matrix, rows, columns, WIDTH), rows.mask & (columns < END), other=0.0).to(tl.float32)


@triton.jit
def _store(
    matrix: tl.tensor, tile: tl.tensor, rows: Rows, n_start: tl.tensor, END: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Round a tile, and store its columns that come before END."""
    columns = n_start + tl.arange(0, tile.shape[1])[None, :]
    tl.store(_pointers(matrix, rows, columns, WIDTH), tile.to(matrix.dtype.element_ty), rows.mask & (columns < END))


@triton.jit
def _tile_columns(n_start: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, IN_HALVES: tl.constexpr) -> tl.tuple:
    """The weight's rows that a tile multiplies by, and their mask. IN_HALVES, it has some gates and then their ups."""
    places = tl.arange(0, BLOCK_N)[None, :]
    if IN_HALVES:
        features = n_start // BLOCK_N * (BLOCK_N // 2) + places % (BLOCK_N // 2)
        columns = features + places // (BLOCK_N // 2) * (N // 2)
        mask = features < N // 2
    else:
        columns = n_start + places
        mask = columns < N
    return columns, mask


@triton.jit
def _store_activation(
    acc: tl.tensor, out: tl.tensor, pre: tl.tensor, rows: Rows, tile_n: tl.tensor, N: tl.constexpr, LAYER: tl.constexpr
) -> None:
    BLOCK_N: tl.constexpr = acc.shape[1]
    if pre is not None and not LAYER.in_halves:
        _store(pre, acc, rows, tile_n * BLOCK_N, N, N)
    if LAYER.gated:
        INNER: tl.constexpr = N // 2
        first = tile_n * (BLOCK_N // 2)
        gate, up = unpair(acc, not LAYER.in_halves)
        if pre is not None and LAYER.in_halves:
            _store(pre, gate, rows, first, INNER, N)
            _store(pre + INNER, up, rows, first, INNER, N)
        value, _, _ = gated(gate, up, LAYER)
        _store(out, value, rows, first, INNER, INNER)
    else:
        value, _ = ungated(acc, LAYER)
        _store(out, value, rows, tile_n * BLOCK_N, N, N)


@triton.jit
def _store_gradient(
    scaled: tl.tensor,
    out: tl.tensor,
    pre: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    INNER: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """`scaled` is the activation's gradient, from feature `first` on. Stores that of `pre`. Gives the activation."""
    WIDTH: tl.constexpr = scaled.shape[1]
    features = first + tl.arange(0, WIDTH)[None, :]
    if LAYER.in_halves:
        gate = _load(pre, rows, features, INNER, 2 * INNER)
        up = _load(pre + INNER, rows, features, INNER, 2 * INNER)
        value, by_gate, by_up = gated(gate, up, LAYER)
        _store(out, scaled * by_gate, rows, first, INNER, 2 * INNER)
        _store(out + INNER, scaled * by_up, rows, first, INNER, 2 * INNER)
    elif LAYER.gated:
        columns = 2 * first + tl.arange(0, 2 * WIDTH)[None, :]
        gate, up = unpair(_load(pre, rows, columns, 2 * INNER, 2 * INNER), True)
        value, by_gate, by_up = gated(gate, up, LAYER)
        _store(out, pair(scaled * by_gate, scaled * by_up, True), rows, 2 * first, 2 * INNER, 2 * INNER)
    else:
        value, slope = ungated(_load(pre, rows, features, INNER, INNER), LAYER)
        _store(out, scaled * slope, rows, first, INNER, INNER)
    return value


@triton.jit(do_not_specialize=["slots"])
def moe_matmul(
    a: tl.tensor,
    out: tl.tensor,
    pre: tl.tensor,
    weighted: tl.tensor,
    dots: tl.tensor,
    base: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STEP: tl.constexpr,
    GATHERS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SUBTILE_N: tl.constexpr,
    LOOP: tl.constexpr,
    FLAGS: tl.constexpr,
    LAYER: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """Any of `pre` in "up", `weighted`, `dots`, `bias` and `weights` may be None. `dots` is [tiles across N, slots]."""
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    # Only the results that the caller of `grouped_mlp` sees need zeros past the last group.
    ZEROES_REST: tl.constexpr = not LAYER.routed and (STEP == "down" or STEP == "dx")
    IN_HALVES: tl.constexpr = STEP == "up" and LAYER.in_halves
    groups = count_tiles(sizes, slots, TILES_N, BLOCK_M, FLAGS, ZEROES_REST)
    if tl.program_id(0) < groups.all_tiles:
        group, start, count, tile_m, tile_n = find_tile(groups, TILES_N, BLOCK_M, NUM_XCDS)
        tile_n = tile_n.to(INDEX)
        in_group = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        rows = Rows(start, in_group, in_group < count)
        columns, column_mask = _tile_columns(tile_n * BLOCK_N, N, BLOCK_N, IN_HALVES)
        is_expert = group < FLAGS.experts
        expert = tl.minimum(group, FLAGS.experts - 1)

        steps = tl.arange(0, BLOCK_K)
        if GATHERS:
            tokens = load_slots(sizes, start + in_group, rows.mask, LAYER) // LAYER.top_k
            a_block = a + tokens.to(INDEX) * K + steps[None, :]
        else:
            a_block = _pointers(a, rows, steps[None, :], K)
        matrix, b_row, b_step = find_matrix(base, addresses, expert, expert_stride, row_stride, column_stride, FLAGS)
        b_step = tl.cast(b_step, INDEX)
        b_block = matrix + (steps[:, None] * b_step + columns * b_row)
        k_length = is_expert.to(tl.int32) * K if ZEROES_REST else tl.full((), K, tl.int32)
        k_length = opaque(k_length, FLAGS.k_divisor)  # unrolled, the loop would lose its prefetch
        acc = main_loop(a_block, b_block, rows.mask, column_mask, 1, b_step, 0, k_length, 0, K % BLOCK_K == 0, LOOP)

        if bias is not None:
            # Made anew, so that they take no registers during the main loop.
            columns, column_mask = _tile_columns(opaque(tile_n * BLOCK_N, BLOCK_N), N, BLOCK_N, IN_HALVES)
            acc += tl.load(bias + expert.to(tl.int64) * N + columns, column_mask & is_expert, other=0.0).to(tl.float32)
        if weights is None:
            weight = 1.0
        else:
            weight = load_weights(sizes, weights, slots, start + in_group, rows.mask & is_expert, LAYER)
        if STEP == "up":
            _store_activation(acc, out, pre, rows, tile_n, N, LAYER)
        elif STEP == "dact":
            # A subtile at a time: whole, the gates, the ups and three results would not fit in registers.
            grads = subtiles(acc, SUBTILE_N)
            dot = tl.zeros((BLOCK_M, 1), tl.float32)
            for subtile in tl.static_range(len(grads)):
                first = tile_n * BLOCK_N + subtile * SUBTILE_N
                value = _store_gradient(grads[subtile] * weight, out, pre, rows, first, N, LAYER)
                if weighted is not None:
                    _store(weighted, value * weight, rows, first, N, N)
                dot += tl.sum(grads[subtile] * value, 1, keep_dims=True)
            if dots is not None:
                tl.store(dots + tile_n.to(tl.int64) * slots + start + in_group, dot, rows.mask)
        else:
            _store(out, acc * weight, rows, tile_n * BLOCK_N, N, N)
