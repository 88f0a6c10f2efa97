"""Ways around faults of Triton's compilers, for the kernels of every op. Importing this imports Triton."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip


@triton.constexpr_function
def _compiles_for_amd() -> bool:
    return not triton.knobs.runtime.interpret and bool(is_hip())


@triton.jit
def widened(rows: tl.tensor) -> tl.tensor:
    """Loaded rows as FP32, ready to be summed.

    For AMD, the vectoriser of Triton 3.8 and 3.9 can crash on a sum of values that come straight from loads. Empty
    assembly hides where they come from, and adds no instruction.
    """
    if _compiles_for_amd() and rows.dtype == tl.float32:
        rows = tl.inline_asm_elementwise("", "=v,0", [rows], tl.float32, True, 1)
    return rows.to(tl.float32)


@triton.jit
def exchange(words: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """An atomic exchange of 32-bit words.

    For AMD, Triton would make it a buffer atomic that LLVM doesn't have. Going through an integer hides the buffer.
    """
    places = (words.to(tl.int64) + 4 * at.to(tl.int64)).to(words.dtype) if _compiles_for_amd() else words + at
    return tl.atomic_xchg(places, values, mask, "relaxed")
