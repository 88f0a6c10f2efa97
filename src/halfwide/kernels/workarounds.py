"""Device functions that avoid bugs of Triton's AMD compiler. On NVIDIA each is the plain operation."""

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
    """An atomic exchange of 32-bit words: stores `values` in `words[at]`, and returns what was there.

    For AMD, Triton would emit a buffer atomic that LLVM doesn't have. Computing the address as an integer hides the
    base pointer, so that it emits a global atomic.
    """
    places = (words.to(tl.int64) + 4 * at.to(tl.int64)).to(words.dtype) if _compiles_for_amd() else words + at
    return tl.atomic_xchg(places, values, mask, "relaxed")
