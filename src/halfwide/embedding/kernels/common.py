"""Small device functions that the embedding kernels share: PDL, hashing, and loading rows that may be in a cache."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from halfwide.kernels.workarounds import compiles_for_amd, widened


@triton.constexpr_function
def tile_at(tiles: tl.tuple, index: int) -> object:
    """`tiles[index]` as a constexpr, which a jit function can be passed. Plain indexing gives the bare record."""
    return tiles[index]


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Every kernel starts with this. Programmatic dependent launch starts a kernel while the one before it still runs.

    It waits here until that one has ended, and then lets the next be launched: the gaps between kernels close.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def program_id(first_program: tl.tensor) -> tl.tensor:
    """This program's number in a grid that may be launched in several parts."""
    return tl.program_id(0) if first_program is None else first_program + tl.program_id(0)


@triton.jit
def unsigned(value: tl.tensor) -> tl.tensor:
    """Widen a value that is not negative to 64 bits. Multiplying two such values then takes one instruction."""
    if value.dtype == tl.int32:
        value = value.to(tl.uint32)
    return value.to(tl.int64)


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    word = word.to(tl.uint32)
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.constexpr_function
def modifier_for(policy: str, access: str) -> str:
    """The cache modifier to give a "load" or a "store" beside this eviction policy.

    For AMD, Triton ignores eviction policies, and these two modifiers make an access non-temporal.
    """
    return {"load": ".cg", "store": ".cs"}[access] if policy == "evict_first" and compiles_for_amd() else ""


@triton.jit
def load_rows(
    weights: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    lines: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    line_width: tl.tensor,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Each row from its cache line, if there is a cache and `line` is not -1, and else from its table."""
    if lines is None:
        rows = tl.load(
            weights + offsets, mask, 0.0, cache_modifier=modifier_for(POLICY, "load"), eviction_policy=POLICY
        )
    else:
        cached = tl.load(lines + line.to(tl.int64) * line_width + column, mask & (line >= 0), 0.0)
        stored = tl.load(weights + offsets, mask & (line < 0), 0.0)
        if cached.dtype == stored.dtype:
            rows = tl.where(line >= 0, cached, stored)
        else:
            rows = tl.where(line >= 0, cached.to(tl.float32), stored.to(tl.float32))
    return rows


@triton.jit
def load_line_ids(line_ids: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The cache line of each lookup, or -1. `line_ids` is None if there is no cache."""
    line = tl.full(at.shape, -1, tl.int32)
    if line_ids is not None:
        line = tl.load(line_ids + at, mask, -1)
    return line


@triton.jit
def clipped(rows: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Rows of the output's gradient in FP32, clamped to +-`limit` unless that is None. A NaN stays a NaN."""
    rows = widened(rows)
    if limit is not None:
        rows = tl.where(rows > limit, limit, tl.where(rows < -limit, -limit, rows))
    return rows


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)
