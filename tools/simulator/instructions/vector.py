"""Applying `arithmetic` to a wave: the encodings, which choose the bytes and lanes that an operation sees."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tools.simulator.assembly import EXEC, VCC, Instruction, Operand
from tools.simulator.errors import Unsupported
from tools.simulator.instructions.arithmetic import OPERATIONS, Operation, saturate
from tools.simulator.instructions.cross_lane import decode_dpp
from tools.simulator.instructions.registry import decodes
from tools.simulator.operands import Reader, Writer, plain, reader, scalar_writer, with_sign_modifiers, writer
from tools.simulator.wave import TYPES, Step, Wave

# SDWA's parts of a register: the first byte, and the bits.
_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (2, 16)} | {f"BYTE_{byte}": (byte, 8) for byte in range(4)}
_NAMES = "|".join(name.replace("cmp_", "cmpx?_") for name in OPERATIONS)


def _part_reader(operand: Operand, kind: str, lanes: int, part: str) -> Reader:
    byte, bits = _PARTS[part]
    if bits == 32:
        return reader(operand._replace(sign_extend=False), kind, lanes)
    read, whole = reader(plain(operand), f"{'i' if operand.sign_extend else 'u'}{bits}", lanes, byte), "u" + kind[1:]
    return with_sign_modifiers(lambda wave: read(wave).astype(TYPES[whole]).view(TYPES[kind]), operand, kind)


def _part_writer(operand: Operand, kind: str, part: str, pads: bool) -> Writer:
    """Write the low bits of a result to a part of a register, and keep the rest or pad it with zeros."""
    byte, bits = _PARTS[part]
    write_whole, write_part = writer(operand, "u32"), writer(operand, f"u{bits}", byte)

    def write(wave: Wave, values: np.ndarray, lanes: np.ndarray) -> None:
        result = values.astype(TYPES[kind]).view(TYPES["u" + kind[1:]])
        if pads:
            write_whole(wave, np.uint32(0), lanes)
        write_part(wave, result, lanes)

    return write


def _sdwa_operands(instruction: Instruction, operation: Operation, operands: list[Operand]) -> tuple[list, list]:
    """Sub-dword addressing: the first two sources and the destination may each be a byte or half of a register."""
    lanes, results = instruction.target.lanes, len(operation.results)
    reads = [
        _part_reader(operand, kind, lanes, instruction.text(f"src{position}_sel", "DWORD"))
        for position, (operand, kind) in enumerate(zip(operands[results:], operation.sources, strict=True))
    ]
    part = instruction.text("dst_sel", "DWORD")
    pads = {"UNUSED_PAD": True, "UNUSED_PRESERVE": False}[instruction.text("dst_unused", "UNUSED_PAD")]
    writes = [
        writer(operand, kind) if kind == "mask" else _part_writer(operand, kind, part, pads)
        for operand, kind in zip(operands[:results], operation.results, strict=True)
    ]
    return reads, writes


def _usual_operands(instruction: Instruction, operation: Operation, operands: list[Operand]) -> tuple[list, list]:
    """op_sel picks the upper half for 16-bit operands: a bit for each source, then one for the destination."""
    target, results, sources = instruction.target, len(operation.results), len(operation.sources)
    upper = instruction.integers("op_sel", []) + [0] * (sources + 1)
    if any(bit and not kind.endswith("16") for bit, kind in zip(upper, operation.sources, strict=False)):
        raise Unsupported("op_sel on a source that is not 16 bits wide")
    reads = [
        reader(operand, kind, target.lanes, 2 * upper[position])
        for position, (operand, kind) in enumerate(zip(operands[results:], operation.sources, strict=True))
    ]
    writes = [
        _part_writer(operand, kind, "WORD_0", pads=True)  # CDNA clears the upper half, where RDNA keeps it
        if kind.endswith("16") and target.generation == 9 and not upper[sources]
        else writer(operand, kind, 2 * upper[sources])
        for operand, kind in zip(operands[:results], operation.results, strict=True)
    ]
    return reads, writes


def _function(instruction: Instruction, name: str, operation: Operation) -> Callable[..., Any]:
    function, kind = operation.function, operation.results[0]
    if name.startswith("bitop3"):
        return functools.partial(function, instruction.integer("bitop3"))
    if kind[0] == "f" and len(operation.results) == 1 and instruction.flag("clamp"):
        return lambda *sources: np.fmin(np.fmax(function(*sources), 0), 1)
    if name.startswith(("add_", "sub_", "subrev_")) and len(operation.results) == 1 and instruction.flag("clamp"):
        return lambda *sources: saturate(kind, function(*[source.astype(np.int64) for source in sources]))
    return function


def _with_implied_operands(instruction: Instruction, name: str, operation: Operation) -> list[Operand]:
    operands, mask_size = instruction.operands, instruction.target.lanes // 32
    if name.startswith("cmpx"):
        if len(operands) != 2:
            raise Unsupported("a cmpx that writes a second mask")
        return [Operand("scalar", EXEC, mask_size), *operands]
    if name == "cndmask_b32" and len(operands) == 3:  # as half of a dual instruction
        return [*operands, Operand("scalar", VCC, mask_size)]
    return [*operands, operands[0]] if operation.accumulates else operands


@decodes(f"v_({_NAMES})(?:_e32|_e64)?(?:_(dpp|sdwa))?")
def vector_operation(instruction: Instruction, name: str, encoding: str | None) -> Step:
    operation = OPERATIONS[name.replace("cmpx", "cmp")]
    operands = _with_implied_operands(instruction, name, operation)
    reads, writes = (_sdwa_operands if encoding == "sdwa" else _usual_operands)(instruction, operation, operands)
    function = _function(instruction, name, operation)
    shuffle = decode_dpp(instruction) if encoding == "dpp" else None

    def step(wave: Wave) -> None:
        sources, lanes = [read(wave) for read in reads], wave.active
        if shuffle:
            sources[0], lanes = shuffle(sources[0], lanes)
        if len(writes) == 1:
            writes[0](wave, function(*sources), lanes)
        else:
            for write, result in zip(writes, function(*sources), strict=True):
                write(wave, result, lanes)

    return step


@decodes(r"(?:v_s|s)_(\w+_f(?:16|32)|cvt_f32_[iu]32)")
def scalar_float_operation(instruction: Instruction, name: str) -> Step:
    """RDNA 4 has floats in scalar registers too. They compute the same, whatever lanes are on."""
    operation = OPERATIONS[name]
    (kind,), function = operation.results, operation.function
    operands = _with_implied_operands(instruction, name, operation)
    destination, *sources = [Operand("null"), *operands] if kind == "mask" else operands
    reads = [reader(*source, instruction.target.lanes) for source in zip(sources, operation.sources, strict=True)]
    write = scalar_writer(destination)

    def step(wave: Wave) -> None:
        result = function(*[read(wave) for read in reads])[:1]
        if kind == "mask":
            wave.scc = bool(result[0])
        else:
            write(wave, int.from_bytes(result.astype(TYPES[kind]).tobytes(), "little"))

    return step


@decodes("v_swap_b32")
def swap(instruction: Instruction) -> Step:
    read_a, read_b = (reader(operand, "b32", instruction.target.lanes) for operand in instruction.operands)
    write_a, write_b = (writer(operand, "b32") for operand in instruction.operands)

    def step(wave: Wave) -> None:
        a = read_a(wave).copy()
        write_a(wave, read_b(wave), wave.active)
        write_b(wave, a, wave.active)

    return step
