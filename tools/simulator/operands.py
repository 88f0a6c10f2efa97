"""Functions that read and write an operand. They are made once, when an instruction is decoded."""

import struct
from collections.abc import Callable

import numpy as np

from tools.simulator.assembly import Operand
from tools.simulator.errors import Unsupported
from tools.simulator.wave import TYPES, Wave, pack_mask, unpack_mask

Reader = Callable[[Wave], np.ndarray]  # a value for each lane; it may be a view of the register
Writer = Callable[[Wave, np.ndarray, np.ndarray], None]  # takes the values, and which lanes to write

_FLOAT_FORMATS = {"f16": "<e", "f32": "<f", "b32": "<f", "u32": "<f", "i32": "<f", "f64": "<d", "b64": "<d"}


def signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _require(operand: Operand, *kinds: str) -> None:
    if operand.kind not in kinds or operand.negate or operand.absolute or operand.sign_extend:
        raise Unsupported(f"expected a plain {' or '.join(kinds)} operand, not {operand}")


def _constant_bits(value: int | float, kind: str) -> int:
    """An integer is a bit pattern whatever the instruction's type, and a float takes the instruction's width."""
    if isinstance(value, float):
        if kind not in _FLOAT_FORMATS:
            raise Unsupported(f"{value} as {kind}")
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[kind], value), "little")
    if kind == "f64" and 64 < value < 2**32:  # a literal has 32 bits, which are a double's upper half
        return value << 32
    return value % 2 ** max(32, int(kind[1:]))


def _offset(operand: Operand, kind: str, byte: int) -> int:
    if operand.half is not None:
        byte = 2 * operand.half
    if byte + TYPES[kind].itemsize > 4 * operand.count:
        raise Unsupported(f"{operand} has no {kind} at byte {byte}")
    return 4 * operand.index + byte


def plain(operand: Operand) -> Operand:
    return operand._replace(negate=False, absolute=False, sign_extend=False)


def scalar_reader(operand: Operand, kind: str = "b32") -> Callable[[Wave], int]:
    """Reads as many registers as the operand names. Only an "i" type gives negative values."""
    _require(operand, "scalar", "constant", "null")
    index, count, bits = operand.index, operand.count, int(kind[1:])
    if operand.kind != "scalar":
        constant = _constant_bits(operand.value, kind)
        constant = signed(constant, bits) if kind[0] == "i" else constant
        return lambda wave: constant
    if kind[0] == "i":
        return lambda wave: signed(wave.read_scalar(index, count), bits)
    return lambda wave: wave.read_scalar(index, count)


def scalar_writer(operand: Operand) -> Callable[[Wave, int], None]:
    _require(operand, "scalar", "null")
    if operand.kind == "null":
        return lambda wave, value: None
    return lambda wave, value: wave.write_scalar(operand.index, operand.count, value)


def with_sign_modifiers(read: Reader, operand: Operand, kind: str) -> Reader:
    """`|x|` and `-x` change only the sign bit, even of a NaN or of raw bits."""
    if not (operand.absolute or operand.negate):
        return read
    bits = TYPES["u" + kind[1:]]
    sign = bits.type(1 << 8 * bits.itemsize - 1)
    keep, flip = ~(sign * operand.absolute), sign * operand.negate
    return lambda wave: (read(wave).view(bits) & keep ^ flip).view(TYPES[kind])


def reader(operand: Operand, kind: str, lanes: int, byte: int = 0) -> Reader:
    """Reads the value of type `kind` that starts at `byte` of an operand. A "mask" has one bit for each lane."""
    if kind == "mask":
        read_bits = scalar_reader(operand, "b64")
        return lambda wave: unpack_mask(read_bits(wave), lanes)
    if operand.negate or operand.absolute:
        return with_sign_modifiers(
            reader(operand._replace(negate=False, absolute=False), kind, lanes, byte), operand, kind
        )
    _require(operand, "vector", "scalar", "constant", "null")
    if operand.kind in ("constant", "null"):
        bits = _constant_bits(operand.value, kind).to_bytes(8, "little")
        constant = np.frombuffer(bits, TYPES[kind], 1, byte).repeat(lanes)
        return lambda wave: constant
    key = _offset(operand, kind, byte), kind
    return (lambda wave: wave.vectors[key]) if operand.kind == "vector" else (lambda wave: wave.scalars[key])


def writer(operand: Operand, kind: str, byte: int = 0) -> Writer:
    """Converts values to `kind` and writes them at `byte` of a vector operand, leaving its other bytes alone."""
    if kind == "mask":  # lanes that are off get a zero, not their old bit
        write_bits = scalar_writer(operand)
        return lambda wave, values, lanes: write_bits(wave, pack_mask(values & lanes))
    _require(operand, "vector")
    key = _offset(operand, kind, byte), kind
    return lambda wave, values, lanes: np.copyto(wave.vectors[key], values, "unsafe", lanes)


def byte_range(operand: Operand) -> slice:
    """The columns of `Wave.vector_bytes` that a run of vector registers takes."""
    _require(operand, "vector")
    return slice(4 * operand.index, 4 * (operand.index + operand.count))
