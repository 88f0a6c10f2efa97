"""The matrix cores: D = A B + C, with each matrix spread over all the lanes of a wave.

A lane holds part of one row of A, and part of one column of B, C and D: the one whose number is the lane's, modulo
the matrix's size. The groups of lanes that share a row or a column divide it among themselves, as each family has it.
"""

from collections.abc import Callable

import numpy as np

from tools.simulator.assembly import Instruction, Operand
from tools.simulator.errors import Fault
from tools.simulator.instructions.arithmetic import from_bf16
from tools.simulator.instructions.registry import decodes
from tools.simulator.operands import Reader, byte_range, reader
from tools.simulator.wave import TYPES, Step, Wave

RowOf = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from a group of lanes and a register to a row of C and D


def _factor_reader(operand: Operand, kind: str, size: int, depth: int, repeated: bool) -> Reader:
    """Reads A, or B transposed. The order of K among the groups is the same for both, so it can't show in D."""
    columns = byte_range(operand)

    def read(wave: Wave) -> np.ndarray:
        held = wave.vector_bytes[:, columns]
        if repeated:
            if not np.array_equal(held[:size], held[size:]):
                raise Fault("the two halves of the wave hold different WMMA operands")
            held = held[:size]
        values = from_bf16(held.view(np.uint16)) if kind == "bf16" else held.view(TYPES[kind])
        return values.reshape(-1, size, values.shape[1]).swapaxes(0, 1).astype(np.float64).reshape(size, depth)

    return read


def _addend_reader(operand: Operand, lanes: int) -> Reader:
    if operand.kind == "constant":
        read = reader(operand, "f32", lanes)
        return lambda wave: read(wave)[:, None]
    columns = byte_range(operand)
    return lambda wave: wave.vector_bytes[:, columns].view(np.float32)


def _multiply(instruction: Instruction, kind: str, size: int, depth: int, row_of: RowOf, repeated: bool) -> Step:
    d, a, b, c = instruction.operands
    lane = np.arange(instruction.target.lanes)[:, None]
    cells = row_of(lane // size, np.arange(d.count)) * size + lane % size
    read_a, read_b = (_factor_reader(operand, kind, size, depth, repeated) for operand in (a, b))
    read_c, columns = _addend_reader(c, len(lane)), byte_range(d)

    def step(wave: Wave) -> None:  # the execution mask plays no part
        product = read_a(wave) @ read_b(wave).T
        wave.vector_bytes[:, columns].view(np.float32)[:] = product.take(cells) + read_c(wave)

    return step


@decodes(r"v_mfma_f32_(16|32)x\1x(\d+)_?(f16|bf16|f32)(?:_1k)?")
def mfma(instruction: Instruction, size: str, depth: str, kind: str) -> Step:
    """CDNA deals the rows of D to the groups four at a time."""
    groups = 64 // int(size)

    def row_of(group: np.ndarray, register: np.ndarray) -> np.ndarray:
        return 4 * (register // 4 * groups + group) + register % 4

    return _multiply(instruction, kind, int(size), int(depth), row_of, repeated=False)


@decodes(r"v_wmma_f32_16x16x16_(f16|bf16)")
def wmma(instruction: Instruction, kind: str) -> Step:
    """RDNA 3 wants all of A and B in both halves of the wave, and alternates the rows of D. RDNA 4 cuts all in two."""
    if instruction.target.generation == 11:
        return _multiply(instruction, kind, 16, 16, lambda half, register: 2 * register + half, repeated=True)
    return _multiply(instruction, kind, 16, 16, lambda half, register: 8 * half + register, repeated=False)
