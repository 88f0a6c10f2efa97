"""Device functions that avoid bugs and slow schedules of Triton's AMD compiler. None changes a result."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip


@triton.constexpr_function
def compiles_for_amd() -> bool:
    return not triton.knobs.runtime.interpret and bool(is_hip())


@triton.jit
def widened(rows: tl.tensor) -> tl.tensor:
    """Loaded rows as FP32, ready to be summed.

    For AMD, the vectoriser of Triton 3.8 and 3.9 can crash on a sum of values that come straight from loads. Empty
    assembly hides where they come from, and adds no instruction.
    """
    if compiles_for_amd() and rows.dtype == tl.float32:
        rows = tl.inline_asm_elementwise("", "=v,0", [rows], tl.float32, True, 1)
    return rows.to(tl.float32)


@triton.jit
def exchange(words: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """An atomic exchange of 32-bit words: stores `values` in `words[at]`, and returns what was there.

    For AMD, Triton would emit a buffer atomic that LLVM doesn't have. Computing the address as an integer hides the
    base pointer, so that it emits a global atomic.
    """
    places = (words.to(tl.int64) + 4 * at.to(tl.int64)).to(words.dtype) if compiles_for_amd() else words + at
    return tl.atomic_xchg(places, values, mask, "relaxed")


@triton.jit
def schedule_fence(counter: tl.tensor, NUMBER: tl.constexpr) -> None:
    """In a loop whose `counter` is never negative: a point across which LLVM's scheduler moves no instruction.

    To save registers, that scheduler sinks a prefetch to the end of the trip, or hoists the first use of its data to
    the start. It works on one basic block at a time, so this ends the block with a branch that is never taken. The
    assembly hides that from the compiler. Each fence of a loop needs its own NUMBER, from 1 up, or they are merged.
    """
    if compiles_for_amd():
        if counter == tl.inline_asm_elementwise(f"s_mov_b32 $0, -{NUMBER}", "=s", [], tl.int32, True, 1):
            tl.inline_asm_elementwise("s_mov_b32 $0, 0", "=s", [], tl.int32, False, 1)


@triton.jit
def opaque(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """A scalar multiple of DIVISOR, of which AMD's compiler then knows only that.

    So it can't count a loop's trips by it, and unroll the loop. Nor can it reuse what it has made of the same value.
    """
    if compiles_for_amd():
        value += tl.inline_asm_elementwise("s_mov_b32 $0, 0", "=s", [], tl.int32, True, 1) * DIVISOR
    return value


@triton.jit
def true_after_barrier(counter: tl.tensor) -> tl.tensor:
    """True, by way of a barrier. A prefetch whose mask needs this is issued after that barrier.

    Triton puts a trip's first load just before the barrier that guards its reads of LDS. Where a barrier waits for all
    loads, that one hides behind nothing. `tl.debug_barrier` can't be tied to a load, but a reduction across waves can,
    and its barrier then serves the reads too. Only LLVM sees that the result is constant, and keeps one write to LDS.
    """
    largest = tl.max(tl.full((64,), counter, tl.int32), 0)  # over two of RDNA's waves
    return (largest | 1) != 0
