"""Instructions on pairs: two halves of a register, or two registers."""

import numpy as np

from tools.simulator.assembly import Instruction, Operand
from tools.simulator.instructions.arithmetic import OPERATIONS, from_bf16, fused_multiply_add
from tools.simulator.instructions.registry import decodes
from tools.simulator.operands import Reader, reader, writer
from tools.simulator.wave import TYPES, Step, Wave


def _element_readers(instruction: Instruction, kind: str, picks: list[int], negations: list[int]) -> list[Reader]:
    return [
        reader(source._replace(negate=bool(negate)), kind, instruction.target.lanes, pick * TYPES[kind].itemsize)
        for source, pick, negate in zip(instruction.operands[1:], picks, negations, strict=True)
    ]


@decodes(r"v_pk_((?:add|sub|mul|mul_lo|fma|mad|min|max|lshlrev|lshrrev|ashrrev|mov)(?:_num)?_([biuf]16|[bf]32))")
def pairwise(instruction: Instruction, name: str, kind: str) -> Step:
    """op_sel says which element of each source makes the low result, and op_sel_hi the high one."""
    destination, *sources = instruction.operands
    zeros, ones = [0] * len(sources), [1] * len(sources)
    picks = instruction.integers("op_sel", zeros)
    low = _element_readers(instruction, kind, picks, instruction.integers("neg_lo", zeros))
    if name == "mov_b32":  # the exception: each source gives one result
        low, high = low[:1], low[1:]
    else:
        picks = instruction.integers("op_sel_hi", ones)
        high = _element_readers(instruction, kind, picks, instruction.integers("neg_hi", zeros))
    function, writes = (
        OPERATIONS[name].function,
        [writer(destination, kind, half * TYPES[kind].itemsize) for half in (0, 1)],
    )

    def step(wave: Wave) -> None:
        results = [function(*[read(wave) for read in reads]) for reads in (low, high)]
        for write, result in zip(writes, results, strict=True):
            write(wave, result, wave.active)

    return step


@decodes(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def mixed_multiply_add(instruction: Instruction, form: str) -> Step:
    """An FP32 multiply-add. Here op_sel_hi marks the sources that are FP16, and op_sel picks their halves."""
    destination, *sources = instruction.operands
    narrow, upper = instruction.integers("op_sel_hi", [0, 0, 0]), instruction.integers("op_sel", [0, 0, 0])
    a, b, c = (
        reader(source, "f16" if is_narrow else "f32", instruction.target.lanes, 2 * half)
        for source, is_narrow, half in zip(sources, narrow, upper, strict=True)
    )
    write = writer(destination, form[-3:], 2 * (form == "hi_f16"))
    return lambda wave: write(wave, fused_multiply_add(a(wave), b(wave), c(wave)).astype(np.float32), wave.active)


def _half_reader(operand: Operand, kind: str, lanes: int, half: int) -> Reader:
    if kind == "f16":
        return reader(operand, "f16", lanes, 2 * half)
    read_bits = reader(operand, "b16", lanes, 2 * half)
    return lambda wave: from_bf16(read_bits(wave))


@decodes(r"v_dot2(c|acc)?_f32_(f16|bf16)(?:_e32)?")
def dot_product(instruction: Instruction, accumulates: str | None, kind: str) -> Step:
    operands, lanes = instruction.operands, instruction.target.lanes
    destination, a, b, addend = [*operands, operands[0]] if accumulates else operands
    a_low, a_high, b_low, b_high = (_half_reader(source, kind, lanes, half) for source in (a, b) for half in (0, 1))
    read_addend, write = reader(addend, "f32", lanes), writer(destination, "f32")

    def step(wave: Wave) -> None:
        partial = fused_multiply_add(a_low(wave), b_low(wave), read_addend(wave))
        write(wave, fused_multiply_add(a_high(wave), b_high(wave), partial), wave.active)

    return step
