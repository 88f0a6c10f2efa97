"""The head's GEMM-shaped kernels, for every GPU and every layout of the weight.

    logit_tiles          logits[tokens, classes] = hidden[tokens, K] @ weight[classes, K].T, a tile at a time.
                         The forward pass writes each tile's sums, and the backward pass dlogits[tokens, classes].
    gradient_from_saved  dlogits[tokens, classes], from saved exponentials and with no GEMM.
    gradient_gemm        dgrad: out[tokens, N] += dlogits @ b[classes, N]
                         wgrad: out[classes, N] (+)= inv_scale * dlogits.T @ b[tokens, N]

One program makes one tile of the result. A grid covers all of a block's tokens, since only the device knows how many
are live, and the programs past those end at once. Sizes that follow the batch or the chunk are never specialised, so
that neither compiles anything new.
"""

import triton
import triton.language as tl

from halfwide.head.kernels import epilogues
from halfwide.head.kernels.epilogues import ALIGN, MIN_EXPONENT, Epilogue, Tile, align_up, load_coefficients
from halfwide.kernels.common import add_in_halves, assume_multiple, main_loop, remap_xcd, tile_position
from halfwide.tiling import configs

WIDEST_TILE = tl.constexpr(configs.WIDEST_TILE)


@triton.jit
def _matmul_tile(
    a: tl.tensor,
    b: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    epilogue: Epilogue,
    K: tl.tensor,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """a[rows, :K] @ b[columns, :K].T in FP32, for a dense `a`."""
    steps = tl.arange(0, BLOCK_K)
    a += rows[:, None] * K + steps[None, :]
    b += steps[:, None] * b_k_stride + columns[None, :] * b_row_stride
    a_mask, b_mask = rows[:, None] < epilogue.num_live, columns[None, :] < epilogue.classes
    return main_loop(a, b, a_mask, b_mask, 1, b_k_stride, 0, K, PROMOTE_EVERY=0, EVEN_K=EVEN_K, LOOP=LOOP)


@triton.jit(
    do_not_specialize=["sums_stride", "tokens", "classes", "vocab_start", "floor_stride", "out_stride"],
    do_not_specialize_on_alignment=["tile_sums", "floors"],
)
def logit_tiles(
    hidden: tl.tensor,
    weight: tl.tensor,
    lora_xa: tl.tensor,
    lora_b: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    row_params: tl.tensor,
    live_count: tl.tensor,
    tile_sums: tl.tensor,
    sums_stride: tl.tensor,
    target_logits: tl.tensor,
    saved_max: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    tokens: tl.tensor,
    classes: tl.tensor,
    vocab_start: tl.tensor,
    floors: tl.tensor,
    floor_stride: tl.tensor,
    some_logits: tl.tensor,
    out_stride: tl.tensor,
    K: tl.tensor,
    RANK: tl.constexpr,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    LOOP: tl.constexpr,
    DIVISOR: tl.constexpr,
    FLAGS: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """`out` takes dlogits, or in the forward pass kept exponentials or stored logits. `Epilogue` has the rest."""
    num_live = tl.load(live_count)
    K, row_stride = assume_multiple(K, DIVISOR), assume_multiple(row_stride, DIVISOR)
    M = tl.minimum(align_up(num_live), tokens) if FLAGS.backward else num_live  # wgrad reads whole blocks of rows
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(classes, BLOCK_N)
    epilogue = Epilogue(
        bias, targets, row_params, num_live, tile_sums, sums_stride, target_logits, saved_max, scale, softcap,
        classes, vocab_start, epilogues.SomeLogits(floors, floor_stride, some_logits, out_stride),
    )  # fmt: skip
    if tl.program_id(0) < tiles_m * tiles_n:
        number = remap_xcd(tl.program_id(0), tiles_m * tiles_n, NUM_XCDS)
        tile_m, tile_n = tile_position(number, tiles_m, tiles_n, LOOP.group_m)
        rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
        columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
        m, n = rows.to(INDEX), columns.to(INDEX)  # wide enough to multiply by a stride
        k_stride = tl.cast(column_stride, INDEX)
        acc = _matmul_tile(hidden, weight, m, n, epilogue, K, row_stride, k_stride, BLOCK_K, EVEN_K, LOOP)
        if RANK:
            acc += _matmul_tile(lora_xa, lora_b, m, n, epilogue, RANK, RANK, 1, BLOCK_K, RANK % BLOCK_K == 0, LOOP)
        bias_values = tl.load(bias + columns, columns < classes, other=0.0) if FLAGS.biased else 0.0
        logits = epilogues.transform_logits(acc, bias_values, epilogue, FLAGS)
        target = tl.load(targets + rows, rows < num_live, other=-1) - vocab_start
        if FLAGS.backward:
            coeffs = load_coefficients(row_params, rows, num_live)
            tile = Tile(rows, n_start=0, columns=columns, target=target)  # backward needs no tile's own start
            result = epilogues.gradient_tile(logits, tile, is_edge=True, coeffs=coeffs, epilogue=epilogue, FLAGS=FLAGS)
        else:
            exp2_scale = tl.load(row_params + rows, rows < num_live, other=1.0)
            tile = Tile(rows, tile_n * BLOCK_N, tl.arange(0, BLOCK_N), target)
            result = epilogues.write_tile_sums(logits, tile, exp2_scale, epilogue, FLAGS)
        if FLAGS.backward or FLAGS.saves_exp or FLAGS.stores_logits:
            pointers = out + m[:, None] * assume_multiple(out_stride, ALIGN) + columns[None, :]
            result = result.to(out.dtype.element_ty)
            mask = rows[:, None] < M
            if BLOCK_N > ALIGN:  # the rows of `out` are padded only to ALIGN
                mask &= columns[None, :] < align_up(classes)
            tl.store(pointers, result, mask)


@triton.jit(
    do_not_specialize=["tokens", "classes", "vocab_start", "out_stride", "saved_stride"],
    do_not_specialize_on_alignment=["saved_max"],
)
def gradient_from_saved(
    saved_exp: tl.tensor,
    saved_max: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    coefficients: tl.tensor,
    live_count: tl.tensor,
    softcap: tl.tensor,
    tokens: tl.tensor,
    classes: tl.tensor,
    vocab_start: tl.tensor,
    out_stride: tl.tensor,
    saved_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    FLAGS: tl.constexpr,
) -> None:
    """A tile is the ALIGN columns that share a saved maximum. `out` may be `saved_exp` itself."""
    num_live = tl.load(live_count)
    tiles_n = tl.cdiv(classes, ALIGN)
    m_start = tl.program_id(0) // tiles_n * BLOCK_M
    tile_n = tl.program_id(0) % tiles_n
    if m_start < align_up(num_live):
        rows = m_start + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n * ALIGN + tl.arange(0, ALIGN)[None, :]
        m = rows.to(tl.int64)
        is_live = rows < num_live
        exp = tl.load(saved_exp + m * assume_multiple(saved_stride, ALIGN) + columns, is_live, other=0.0).to(tl.float32)
        tile_max = tl.load(saved_max + m * (saved_stride // ALIGN) + tile_n, is_live, other=0.0)
        is_target = columns == tl.load(targets + rows, is_live, other=-1) - vocab_start
        coeffs = load_coefficients(coefficients, m_start + tl.arange(0, BLOCK_M), num_live)
        shift = (tile_max - coeffs.row_max) * coeffs.exp2_scale - coeffs.log2_sum_exp  # log2(p) = t + shift
        t = tl.log2(exp * (1 / FLAGS.saved_exp_scale))
        # Only the soft cap's derivative reads the logits. The target's exponential may have underflowed.
        logits = tl.where(is_target, coeffs.target_logit, tile_max + tl.maximum(t, MIN_EXPONENT) / coeffs.exp2_scale)
        p = exp * (tl.exp2(shift) * (1 / FLAGS.saved_exp_scale))
        dlogits = epilogues.logit_gradient(logits, t + shift, p, coeffs, is_target, softcap, FLAGS)
        dlogits = tl.where(is_live & (columns < classes), dlogits, 0.0)
        pointers = out + m * assume_multiple(out_stride, ALIGN) + columns
        tl.store(pointers, dlogits.to(out.dtype.element_ty), rows < tokens)


@triton.jit(do_not_specialize=["classes", "a_stride"])
def gradient_gemm(
    dlogits: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    live_count: tl.tensor,
    inv_scale: tl.tensor,
    classes: tl.tensor,
    a_stride: tl.tensor,
    N: tl.tensor,
    b_row_stride: tl.tensor,
    b_column_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    WGRAD: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOOP: tl.constexpr,
    DIVISOR: tl.constexpr,
    INDEX: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """A is dlogits, or for wgrad its transpose. Its rows are read with their zero padding, so the loads are wide."""
    num_live = tl.load(live_count)
    a_stride, N = assume_multiple(a_stride, ALIGN).to(INDEX), assume_multiple(N, DIVISOR)
    M, K = (classes, num_live) if WGRAD else (num_live, classes)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if tl.program_id(0) < tiles_m * tiles_n:
        tile_m, tile_n = tile_position(remap_xcd(tl.program_id(0), tiles_m * tiles_n, NUM_XCDS), tiles_m, tiles_n)
        rows = tile_m.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        steps = tl.arange(0, BLOCK_K)
        b_k_stride = tl.cast(assume_multiple(b_row_stride, DIVISOR), INDEX)
        a_pointers = dlogits + (rows + steps[None, :] * a_stride if WGRAD else rows * a_stride + steps[None, :])
        b_pointers = b + (steps[:, None] * b_k_stride + columns * b_column_stride)
        if LOOP.peel_tail or LOOP.fence_stores:
            a_mask = rows < (align_up(M) if WGRAD else M)
            a_k_stride = a_stride if WGRAD else 1
            acc = main_loop(
                a_pointers, b_pointers, a_mask, columns < N, a_k_stride, b_k_stride, 0, K, 0, False, LOOP, not WGRAD
            )
        else:  # the same sum, in the form that was timed on NVIDIA: `main_loop` compiles to other machine code
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(0, K, BLOCK_K):
                a_mask = (rows < align_up(M)) & (steps[None, :] < K - k) if WGRAD else rows < M
                a_block = tl.load(a_pointers, a_mask, other=0.0)
                acc = tl.dot(a_block, tl.load(b_pointers, (steps[:, None] < K - k) & (columns < N), other=0.0), acc)
                a_pointers += BLOCK_K * a_stride if WGRAD else BLOCK_K
                b_pointers += BLOCK_K * b_k_stride
        if inv_scale is not None:
            acc *= tl.load(inv_scale)
        # After a peeled tail, the halves can move a spill into the loop.
        if ACCUMULATE and BLOCK_M * BLOCK_N >= WIDEST_TILE and not LOOP.peel_tail:
            row_offsets = rows * assume_multiple(out_row_stride, DIVISOR)
            add_in_halves(acc, out, row_offsets, rows < M, tile_n.to(INDEX) * BLOCK_N, N, out_column_stride)
        else:
            pointers = out + rows * assume_multiple(out_row_stride, DIVISOR) + columns * out_column_stride
            mask = (rows < M) & (columns < N)
            if ACCUMULATE:
                acc += tl.load(pointers, mask)
            tl.store(pointers, acc.to(out.dtype.element_ty), mask)
