"""Stochastic rounding of FP32 rows to a table's type. `reference/formulas.py` draws the same noise in PyTorch.

The noise is a hash of the seed, the step, the row's key and the column, so it doesn't depend on the tile or the route.
"""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import mix


@triton.jit
def salt_of(seed: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The part of the hash that all rows of one step share."""
    whole = tl.load(seed)
    return mix(mix(whole ^ whole >> 32) + step.to(tl.uint32))


@triton.jit
def round_stochastically(
    rows: tl.tensor, key: tl.tensor, octet: tl.tensor, place: tl.tensor, salt: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Round up with a chance equal to the fraction that is dropped. The result converts to DTYPE exactly.

    The noise is cheap: one hash for a row, a square for each eight columns, and one multiplication for an element.
    The last two permute the 32-bit words, so the noise stays uniform. An element's column is 8 * `octet` + `place`.
    """
    word = mix(key.to(tl.uint32) ^ salt) + octet.to(tl.uint32) * 0x9E3779B1
    noise = word * (2 * word + 1) * (mix(place | 8) | 1)
    if tl.float16 == DTYPE:  # scaled so that FP16's subnormals are FP32's, and lose 13 bits like all other values
        words = (rows * 2.0**-112).to(tl.uint32, bitcast=True) + (noise >> 19)
        result = (words & 0xFFFFE000).to(tl.float32, bitcast=True) * 2.0**112
    else:
        result = ((rows.to(tl.uint32, bitcast=True) + (noise >> 16)) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return tl.where(rows == rows, result, rows)  # noise could carry a NaN's bits into its sign


@triton.jit
def to_table_type(
    lines: tl.tensor, key: tl.tensor, mark: tl.tensor, column: tl.tensor, seed: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Cache lines as they are written back to host memory.

    The noise depends on the dirty `mark` of a line's last update, so the line gives the same row whenever it is
    written. The mark is negated to keep this noise apart from the noise of that update.
    """
    rows = lines
    if lines.dtype != DTYPE:
        wide = lines.to(tl.float32)
        if seed is not None and tl.float32 != DTYPE:
            wide = round_stochastically(wide, key, column >> 3, column & 7, salt_of(seed, -tl.abs(mark)), DTYPE)
        rows = wide.to(DTYPE)
    return rows
