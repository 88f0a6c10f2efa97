"""The main loop of every sm90 kernel: acc[block_m, block_n + edge_n] = A[block_m, K] @ B[K, block_n + edge_n].

It is a warp-specialised pipeline, as in CUTLASS. One producer warp fills stages of shared memory by TMA, and the
consumer warps multiply from them with WGMMA. Each stage has two mbarriers: `full`, which TMA signals, and `empty`,
which the consumers do. Both sides carry their stage and its phase bit from tile to tile, so the producer runs ahead
into the next tile during an epilogue. `TILE` is a `tiling.sm90.Sm90Tile`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from halfwide import _compat

reinterpret = _compat.gluon_reinterpret()
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in Triton 3.8


class Operands(NamedTuple):
    """TMA descriptors. `b_edge` describes B in blocks of `edge_n` columns, and is None for a tile with no edge."""

    a: gl.tensor
    b: gl.tensor
    b_edge: gl.tensor


class Pipeline(NamedTuple):
    """Shared memory. Each field has an entry for each stage."""

    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    b_edge: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate_blocks(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def as_blocks_of(
    descriptor: gl.tensor, stages: gl.shared_memory_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same memory, with each stage cut into COUNT blocks that this descriptor can fill."""
    BLOCKS: gl.constexpr = stages.shape[0] * COUNT
    return reinterpret(stages, descriptor.dtype, [BLOCKS] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def new_barriers(STAGES: gl.constexpr, FILLERS: gl.constexpr = 1, CONSUMERS: gl.constexpr = 1) -> gl.tuple:
    """FILLERS and CONSUMERS are the counts of signals that make a stage full, and empty."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=FILLERS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return full, empty


@gluon.jit
def new_pipeline(operands: Operands, TILE: gl.constexpr) -> Pipeline:
    STAGES: gl.constexpr = TILE.num_stages
    a = allocate_blocks(operands.a, STAGES)
    b = allocate_blocks(operands.b, STAGES)
    # A jit function can't return None within a tuple. Nothing reads the edge of a tile that has none.
    b_edge = allocate_blocks(operands.b_edge, STAGES) if TILE.edge_n else ()
    full, empty = new_barriers(STAGES)
    return Pipeline(a, b, b_edge, full, empty)


@gluon.jit
def producer_start() -> gl.tuple:
    """Stage 0 and phase 1. A wait on the phase before a fresh barrier's returns at once: all stages start empty."""
    return gl.to_tensor(0), gl.to_tensor(1)


@gluon.jit
def consumer_start() -> gl.tuple:
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def load_tile(
    operands: Operands,
    pipeline: Pipeline,
    stage: gl.tensor,
    phase: gl.tensor,
    m_start: gl.tensor,
    n_start: gl.tensor,
    k_start: gl.tensor,
    k_end: gl.tensor,
    TILE: gl.constexpr,
) -> gl.tuple:
    """The producer's side: fill a stage for each `block_k` steps of K. Returns the next stage and phase."""
    for k in range(k_start, k_end, TILE.block_k):
        mbarrier.wait(pipeline.empty.index(stage), phase)
        full = pipeline.full.index(stage)
        mbarrier.expect(full, (TILE.block_m + TILE.block_n + TILE.edge_n) * TILE.block_k * 2)
        tma_load(operands.a, [m_start, k] if TILE.a_k_major else [k, m_start], full, pipeline.a.index(stage))
        tma_load(operands.b, [n_start, k] if TILE.b_k_major else [k, n_start], full, pipeline.b.index(stage))
        if TILE.edge_n:
            edge_start = n_start + TILE.block_n
            coordinates = [edge_start, k] if TILE.b_k_major else [k, edge_start]
            tma_load(operands.b_edge, coordinates, full, pipeline.b_edge.index(stage))
        stage, phase = advance(stage, phase, TILE.num_stages)
    return stage, phase


@gluon.jit
def new_accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """Zeros in WGMMA's layout: each warp owns whole rows, 16 at a time."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    return gl.zeros((ROWS, COLUMNS), gl.float32, layout)


@gluon.jit
def mma_tile(
    pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, k_length: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    """The consumers' side: multiply the next `k_length` steps of K, which must be more than none.

    Returns the accumulator, that of the edge, and the next stage and phase. An edge that is not used costs nothing.
    """
    acc = new_accumulator(TILE.block_m, TILE.block_n)
    edge_acc = new_accumulator(TILE.block_m, TILE.edge_n or 16)
    for k in range(0, k_length, TILE.block_k):
        mbarrier.wait(pipeline.full.index(stage), phase)
        a = pipeline.a.index(stage) if TILE.a_k_major else pipeline.a.index(stage).permute((1, 0))
        b = pipeline.b.index(stage).slice(0, TILE.block_n, dim=0 if TILE.b_k_major else 1)  # a tile may be narrower
        b = b.permute((1, 0)) if TILE.b_k_major else b
        # This step's WGMMAs stay in flight while those of the step before finish, and release their stage.
        in_flight = hopper.warpgroup_mma(a, b, acc, is_async=True)
        if TILE.edge_n:
            b_edge = pipeline.b_edge.index(stage).permute((1, 0)) if TILE.b_k_major else pipeline.b_edge.index(stage)
            edge_in_flight = hopper.warpgroup_mma(a, b_edge, edge_acc, is_async=True)
            acc, edge_acc = hopper.warpgroup_mma_wait(2, deps=(in_flight, edge_in_flight))
        else:
            acc = hopper.warpgroup_mma_wait(1, deps=(in_flight,))
        mbarrier.arrive(pipeline.empty.index(gl.where(stage == 0, TILE.num_stages, stage) - 1), pred=k > 0)
        stage, phase = advance(stage, phase, TILE.num_stages)
    if TILE.edge_n:
        acc, edge_acc = hopper.warpgroup_mma_wait(0, deps=(acc, edge_acc))
    else:
        acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    mbarrier.arrive(pipeline.empty.index(gl.where(stage == 0, TILE.num_stages, stage) - 1))
    return acc, edge_acc, stage, phase
