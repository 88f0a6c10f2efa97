"""The head's GEMMs for Hopper, in Gluon. Each computes what its namesake in `portable` does.

    logit_tiles    hidden[tokens, K] @ weight[classes, K].T, into each tile's sums or into dlogits[tokens, classes]
    gradient_gemm  dgrad: out[tokens, N] += dlogits @ b[classes, N], with `stream_k.reduce_tail` after it
                   wgrad: out[classes, N] (+)= inv_scale * dlogits.T @ b[tokens, N]

Both are persistent: one program on each multiprocessor takes every `num_programs`-th work tile. So the grid need not
know the count of live tokens, which is read on the device. The producer warp and the consumer warps walk the same work
tiles, on the two sides of `kernels.sm90.pipeline`, and the next tile's operands load during an epilogue.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfwide.head.kernels import epilogues
from halfwide.head.kernels.epilogues import Epilogue, Tile
from halfwide.head.kernels.stream_k import plan_tail
from halfwide.kernels.common import tile_position
from halfwide.kernels.sm90 import pipeline as sm90
from halfwide.kernels.sm90.epilogue import Output, prefetch_old_values, store_tile
from halfwide.kernels.sm90.pipeline import Operands, Pipeline, consumer_start, load_tile, mma_tile, producer_start


class Shape(NamedTuple):
    tiles_m: gl.tensor
    tiles_n: gl.tensor
    k: gl.tensor


@gluon.jit
def _tile_start(index: gl.tensor, shape: Shape, TILE: gl.constexpr) -> gl.tuple:
    tile_m, tile_n = tile_position(index, shape.tiles_m, shape.tiles_n, TILE.group_m)
    return tile_m * TILE.block_m, tile_n * (TILE.block_n + TILE.edge_n)


@gluon.jit
def _logit_producer(
    head: Operands, lora: Operands, pipeline: Pipeline, shape: Shape, RANK: gl.constexpr, TILE: gl.constexpr
) -> None:
    """A LoRA's factors follow the head's operands through the same stages, as RANK more steps of K."""
    stage, phase = producer_start()
    for index in range(gl.program_id(0), shape.tiles_m * shape.tiles_n, gl.num_programs(0)):
        m_start, n_start = _tile_start(index, shape, TILE)
        stage, phase = load_tile(head, pipeline, stage, phase, m_start, n_start, 0, shape.k, TILE)
        if RANK:
            stage, phase = load_tile(lora, pipeline, stage, phase, m_start, n_start, 0, RANK, TILE)


@gluon.jit
def _logit_consumer(
    pipeline: Pipeline, output: Output, shape: Shape, epilogue: Epilogue, FLAGS: gl.constexpr, TILE: gl.constexpr
) -> None:
    num_live, classes = epilogue.num_live, epilogue.classes
    stage, phase = consumer_start()
    turn = gl.to_tensor(0)
    for index in range(gl.program_id(0), shape.tiles_m * shape.tiles_n, gl.num_programs(0)):
        m_start, n_start = _tile_start(index, shape, TILE)
        LAYOUT: gl.constexpr = sm90.new_accumulator(TILE.block_m, TILE.block_n).type.layout
        rows = m_start + gl.arange(0, TILE.block_m, gl.SliceLayout(1, LAYOUT))
        columns = gl.arange(0, TILE.block_n, gl.SliceLayout(0, LAYOUT))
        # The epilogue's inputs are loaded first, so that they arrive during the main loop.
        bias = gl.load(epilogue.bias + n_start + columns, columns < classes - n_start, 0.0) if FLAGS.biased else 0.0
        target = gl.load(epilogue.targets + rows, rows < num_live, other=-1) - epilogue.vocab_start
        if FLAGS.backward:
            coeffs = epilogues.load_coefficients(epilogue.row_params, rows, num_live)
        else:
            exp2_scale = gl.load(epilogue.row_params + rows, rows < num_live, other=1.0)
        acc, _, stage, phase = mma_tile(pipeline, stage, phase, shape.k, TILE)
        logits = epilogues.transform_logits(acc, bias, epilogue, FLAGS)
        tile = Tile(rows, n_start, columns, target)
        if FLAGS.backward:
            is_edge = (m_start + TILE.block_m > num_live) | (n_start + TILE.block_n > classes)
            result = epilogues.gradient_tile(logits, tile, is_edge, coeffs, epilogue, FLAGS)
        else:
            result = epilogues.write_tile_sums(logits, tile, exp2_scale, epilogue, FLAGS, IN_GLUON=True)
        if FLAGS.backward or FLAGS.saves_exp or FLAGS.stores_logits:
            turn = store_tile(result, (), output, turn, (m_start, n_start), TILE)
    tma.store_wait(0)  # shared memory must outlive the TMA stores that read it


@gluon.jit(
    do_not_specialize=["sums_stride", "tokens", "classes", "vocab_start", "floor_stride", "out_stride"],
    do_not_specialize_on_alignment=["tile_sums", "floors"],
)
def logit_tiles(
    hidden: gl.tensor,
    weight: gl.tensor,
    lora_xa: gl.tensor,
    lora_b: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    targets: gl.tensor,
    row_params: gl.tensor,
    live_count: gl.tensor,
    tile_sums: gl.tensor,
    sums_stride: gl.tensor,
    target_logits: gl.tensor,
    saved_max: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    tokens: gl.tensor,
    classes: gl.tensor,
    vocab_start: gl.tensor,
    floors: gl.tensor,
    floor_stride: gl.tensor,
    some_logits: gl.tensor,
    out_stride: gl.tensor,
    K: gl.tensor,
    RANK: gl.constexpr,
    FLAGS: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """The arguments from `hidden` to `out` are TMA descriptors, which read zeros past the ends."""
    num_live = gl.load(live_count)
    M = gl.minimum(epilogues.align_up(num_live), tokens) if FLAGS.backward else num_live
    tiles_m, tiles_n = gl.cdiv(M, TILE.block_m), gl.cdiv(classes, TILE.block_n)
    head, lora = Operands(hidden, weight, None), Operands(lora_xa, lora_b, None)
    pipeline = sm90.new_pipeline(head, TILE)
    output = Output(out, sm90.allocate_blocks(out, gl.constexpr(TILE.epilogue_stages)))
    k_with_lora = gl.cdiv(K, TILE.block_k) * TILE.block_k + RANK
    epilogue = Epilogue(
        bias, targets, row_params, num_live, tile_sums, sums_stride, target_logits, saved_max, scale, softcap,
        classes, vocab_start, epilogues.SomeLogits(floors, floor_stride, some_logits, out_stride),
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_logit_consumer, (pipeline, output, Shape(tiles_m, tiles_n, k_with_lora), epilogue, FLAGS, TILE)),
            (_logit_producer, (head, lora, pipeline, Shape(tiles_m, tiles_n, K), RANK, TILE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )


class Schedule(NamedTuple):
    """A gradient GEMM's work tiles: first whole tiles, and then `splits` for each tile of the stream-K tail."""

    shape: Shape
    tail_tiles: gl.tensor
    splits: gl.tensor
    work_tiles: gl.tensor


class GemmEpilogue(NamedTuple):
    output: Output
    workspace: Output
    inv_scale: gl.tensor
    out_pointer: gl.tensor  # this and the rest place the output, for prefetching its old values
    m: gl.tensor
    n: gl.tensor
    row_stride: gl.tensor


@gluon.jit
def _work_tile(index: gl.tensor, schedule: Schedule, TILE: gl.constexpr) -> gl.tuple:
    """Its first row and column, its range of K, and its slot in the workspace, which is negative for a whole tile."""
    shape, tail_tiles, splits, _ = schedule
    whole_tiles = shape.tiles_m * shape.tiles_n - tail_tiles
    tile = index
    k_start, k_end = gl.to_tensor(0), shape.k
    slot = index - whole_tiles
    if slot >= 0:
        split = slot // tail_tiles
        steps = gl.cdiv(shape.k, TILE.block_k)
        tile = whole_tiles + slot % tail_tiles
        steps_each, longer_splits = steps // splits, steps % splits
        k_start = (split * steps_each + gl.minimum(split, longer_splits)) * TILE.block_k
        k_end = gl.minimum(k_start + (steps_each + (split < longer_splits).to(gl.int32)) * TILE.block_k, shape.k)
    m_start, n_start = _tile_start(tile, shape, TILE)
    return m_start, n_start, k_start, k_end, slot


@gluon.jit
def _gemm_producer(operands: Operands, pipeline: Pipeline, schedule: Schedule, TILE: gl.constexpr) -> None:
    stage, phase = producer_start()
    for index in range(gl.program_id(0), schedule.work_tiles, gl.num_programs(0)):
        m_start, n_start, k_start, k_end, _ = _work_tile(index, schedule, TILE)
        stage, phase = load_tile(operands, pipeline, stage, phase, m_start, n_start, k_start, k_end, TILE)


@gluon.jit
def _store_with_edge(
    acc: gl.tensor, edge_acc: gl.tensor, output: Output, turn: gl.tensor, start: gl.tuple, TILE: gl.constexpr
) -> gl.tensor:
    m_start, n_start = start
    turn = store_tile(acc, (), output, turn, start, TILE)
    if TILE.edge_n:
        turn = store_tile(edge_acc, (), output, turn, (m_start, n_start + TILE.block_n), TILE)
    return turn


@gluon.jit
def _gemm_consumer(
    pipeline: Pipeline, schedule: Schedule, epilogue: GemmEpilogue, TILE: gl.constexpr, SLOT_TILE: gl.constexpr
) -> None:
    stage, phase = consumer_start()
    turn = gl.to_tensor(0)
    for index in range(gl.program_id(0), schedule.work_tiles, gl.num_programs(0)):
        m_start, n_start, k_start, k_end, slot = _work_tile(index, schedule, TILE)
        acc = sm90.new_accumulator(TILE.block_m, TILE.block_n)
        edge_acc = sm90.new_accumulator(TILE.block_m, TILE.edge_n or 16)
        if k_end > k_start:  # a wgrad with no live tokens still stores its zeros
            acc, edge_acc, stage, phase = mma_tile(pipeline, stage, phase, k_end - k_start, TILE)
        if epilogue.inv_scale is not None:
            acc, edge_acc = acc * gl.load(epilogue.inv_scale), edge_acc * gl.load(epilogue.inv_scale)
        if TILE.a_k_major and slot >= 0:
            slot_start = slot * TILE.block_m, gl.to_tensor(0)
            turn = _store_with_edge(acc, edge_acc, epilogue.workspace, turn, slot_start, SLOT_TILE)
        else:
            if TILE.add_in_l2:
                prefetch_old_values(
                    epilogue.out_pointer, m_start, n_start, epilogue.m, epilogue.n, epilogue.row_stride, TILE
                )
            turn = _store_with_edge(acc, edge_acc, epilogue.output, turn, (m_start, n_start), TILE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["classes"])
def gradient_gemm(
    dlogits: gl.tensor,
    b: gl.tensor,
    b_edge: gl.tensor,
    out: gl.tensor,
    workspace: gl.tensor,
    out_pointer: gl.tensor,
    live_count: gl.tensor,
    inv_scale: gl.tensor,
    classes: gl.tensor,
    N: gl.tensor,
    row_stride: gl.tensor,
    TILE: gl.constexpr,
    SLOT_TILE: gl.constexpr,
) -> None:
    """The arguments from `dlogits` to `workspace` are TMA descriptors. `TILE.a_k_major` means dgrad.

    SLOT_TILE is TILE without `add_in_l2`: a split overwrites its slot, where a whole tile adds to `out`.
    """
    num_live = gl.load(live_count)
    M, K = (num_live, classes) if TILE.a_k_major else (classes, num_live)
    shape = Shape(gl.cdiv(M, TILE.block_m), gl.cdiv(N, TILE.block_n + TILE.edge_n), K)
    tail_tiles, splits = gl.to_tensor(0), gl.to_tensor(1)
    if TILE.a_k_major:
        tail_tiles, splits = plan_tail(shape.tiles_m * shape.tiles_n, gl.cdiv(K, TILE.block_k), gl.num_programs(0))
    schedule = Schedule(shape, tail_tiles, splits, shape.tiles_m * shape.tiles_n + tail_tiles * (splits - 1))
    operands = Operands(dlogits, b, b_edge if TILE.edge_n else None)
    pipeline = sm90.new_pipeline(operands, TILE)
    buffers = sm90.allocate_blocks(out, gl.constexpr(TILE.epilogue_stages))
    epilogue = GemmEpilogue(Output(out, buffers), Output(workspace, buffers), inv_scale, out_pointer, M, N, row_stride)
    gl.warp_specialize(
        [
            (_gemm_consumer, (pipeline, schedule, epilogue, TILE, SLOT_TILE)),
            (_gemm_producer, (operands, pipeline, schedule, TILE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
