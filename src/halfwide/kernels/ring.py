"""What the Hopper kernels share: a ring of shared-memory slots that one warp fills and the others multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in Triton 3.8


@gluon.jit
def buffers_for(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def new_barriers(STAGES: gl.constexpr) -> gl.tuple:
    """For each slot, one barrier that says it is filled and one that says it is drained."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(drained.index(slot), count=1)
    return filled, drained


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def fetch(
    operands: gl.tuple,
    rings: gl.tuple,
    barriers: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    corner: gl.tuple,
    depths: gl.tuple,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Fill slots with a tile's operands, from the first of `depths` to the second.

    Start at phase 1: waiting on the phase before a fresh barrier's returns at once, so every slot starts out free.
    """
    filled, drained = barriers
    row, column = corner
    for k in range(depths[0], depths[1], TILE.depth):
        mbarrier.wait(drained.index(slot), phase)
        arrived = filled.index(slot)
        mbarrier.expect(arrived, (TILE.rows + TILE.columns + TILE.edge) * TILE.depth * 2)
        copy_in(operands[0], [row, k] if TILE.a_along_k else [k, row], arrived, rings[0].index(slot))
        copy_in(operands[1], [column, k] if TILE.b_along_k else [k, column], arrived, rings[1].index(slot))
        if TILE.edge:
            beside = column + TILE.columns
            copy_in(operands[2], [beside, k] if TILE.b_along_k else [k, beside], arrived, rings[2].index(slot))
        slot, phase = advance(slot, phase, TILE.stages)
    return slot, phase


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """An accumulator in the matrix instruction's layout: each warp owns whole rows, 16 at a time."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    return gl.zeros((ROWS, COLUMNS), gl.float32, layout)


@gluon.jit
def product(
    rings: gl.tuple, barriers: gl.tuple, slot: gl.tensor, phase: gl.tensor, depth: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    """Multiply the next `depth` steps of K. Without an edge, its accumulator is never used and costs nothing."""
    filled, drained = barriers
    main, edge = zeros(TILE.rows, TILE.columns), zeros(TILE.rows, TILE.edge or 16)
    for done in range(0, depth, TILE.depth):
        mbarrier.wait(filled.index(slot), phase)
        left = rings[0].index(slot) if TILE.a_along_k else rings[0].index(slot).permute((1, 0))
        right = rings[1].index(slot).slice(0, TILE.columns, dim=0 if TILE.b_along_k else 1)  # a tile may be narrower
        right = right.permute((1, 0)) if TILE.b_along_k else right
        # This step's instructions stay in flight while the step before finishes and hands its slot back.
        running = hopper.warpgroup_mma(left, right, main, is_async=True)
        if TILE.edge:
            rim = rings[2].index(slot).permute((1, 0)) if TILE.b_along_k else rings[2].index(slot)
            beside = hopper.warpgroup_mma(left, rim, edge, is_async=True)
            main, edge = hopper.warpgroup_mma_wait(2, deps=(running, beside))
        else:
            main = hopper.warpgroup_mma_wait(1, deps=(running,))
        mbarrier.arrive(drained.index(gl.where(slot == 0, TILE.stages, slot) - 1), pred=done > 0)
        slot, phase = advance(slot, phase, TILE.stages)
    if TILE.edge:
        main, edge = hopper.warpgroup_mma_wait(0, deps=(main, edge))
    else:
        main = hopper.warpgroup_mma_wait(0, deps=(main,))
    mbarrier.arrive(drained.index(gl.where(slot == 0, TILE.stages, slot) - 1))
    return main, edge, slot, phase
