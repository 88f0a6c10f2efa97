"""Stochastic rounding. `formulas.py` has the same noise for the `torch` route."""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import mix


@triton.jit
def salt_of(seed: tl.tensor, step: tl.tensor) -> tl.tensor:
    whole = tl.load(seed)
    return mix(mix(whole ^ whole >> 32) + step.to(tl.uint32))


@triton.jit
def at_random(rows: tl.tensor, key: tl.tensor, column: tl.tensor, salt: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round up with a chance equal to the fraction that is dropped. The result converts to DTYPE exactly.

    Each step keeps the noise uniform. A row costs one hash, eight columns a square, and an element a multiplication.
    """
    word = mix(key.to(tl.uint32) ^ salt) + (column >> 3).to(tl.uint32) * 0x9E3779B1
    noise = word * (2 * word + 1) * (mix(column & 7 | 8) | 1)
    if tl.float16 == DTYPE:  # scaled so that FP16's subnormals are FP32's, and lose 13 bits like all other values
        words = (rows * 2.0**-112).to(tl.uint32, bitcast=True) + (noise >> 19)
        result = (words & 0xFFFFE000).to(tl.float32, bitcast=True) * 2.0**112
    else:
        result = ((rows.to(tl.uint32, bitcast=True) + (noise >> 16)) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return tl.where(rows == rows, result, rows)  # noise could carry a NaN's bits into its sign


@triton.jit
def for_host(
    lines: tl.tensor, key: tl.tensor, mark: tl.tensor, column: tl.tensor, seed: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Lines in the tables' type.

    The noise follows a line's last update, so the line gives the same row whenever it is written. The sign keeps it
    apart from the noise of that update.
    """
    rows = lines
    if lines.dtype != DTYPE:
        wide = lines.to(tl.float32)
        if seed is not None and tl.float32 != DTYPE:
            wide = at_random(wide, key, column, salt_of(seed, -tl.abs(mark)), DTYPE)
        rows = wide.to(DTYPE)
    return rows
