"""Loads, stores and atomics with an address in each lane: global, through a buffer descriptor, and scratch."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tools.simulator.assembly import M0, Instruction, Operand
from tools.simulator.errors import Fault, Unsupported
from tools.simulator.instructions.lds import in_range
from tools.simulator.instructions.registry import decodes
from tools.simulator.instructions.transfers import Width, data_reader, data_writer, load, parse_width, store
from tools.simulator.operands import reader, scalar_reader
from tools.simulator.wave import TYPES, Step, Wave

PER_LANE = 1 << 23  # ADD_TID_ENABLE, in a descriptor's last word. Before CDNA 3 and RDNA 3, scratch is such a buffer.

_CACHE_HINTS = "glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"
_ATOMICS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "xor")},
    **{"and": operator.and_, "or": operator.or_, "swap": lambda old, new: new},
    **dict.fromkeys(("min", "smin", "umin"), np.fmin),
    **dict.fromkeys(("max", "smax", "umax"), np.fmax),
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
}


class Place(NamedTuple):
    addresses: np.ndarray
    lanes: np.ndarray  # those that are on and in range
    scratch: bool = False  # the addresses are in each lane's own scratch memory


Locator = Callable[[Wave], Place]


def _global_locator(vector: Operand, base: Operand, offset: int, lanes: int) -> Locator:
    """A 64-bit address in each lane, or one for the wave and an unsigned 32-bit offset in each lane."""
    read_vector, read_base = reader(vector, "i64" if base.kind == "null" else "u32", lanes), scalar_reader(base, "i64")
    return lambda wave: Place(read_vector(wave).astype(np.int64) + (read_base(wave) + offset), wave.active)


def _scratch_locator(vector: Operand, base: Operand, offset: int, lanes: int) -> Locator:
    read_vector, read_base = reader(vector, "u32", lanes), scalar_reader(base)
    return lambda wave: Place(read_vector(wave).astype(np.int64) + (read_base(wave) + offset), wave.active, True)


def _buffer_locator(instruction: Instruction, operands: list[Operand], offset: int, size: int) -> Locator:
    """Past the descriptor's length a load gives zero and a store is dropped. Triton masks accesses that way."""
    vector, descriptor, scalar = operands
    if instruction.flag("offen") != (vector.kind == "vector"):
        raise Unsupported("a buffer address that is not an offset")
    read_vector = reader(vector, "u32", instruction.target.lanes)
    read_descriptor, read_scalar = scalar_reader(descriptor), scalar_reader(scalar)

    def locate(wave: Wave) -> Place:
        offsets, words = read_vector(wave).astype(np.int64) + offset, read_descriptor(wave)
        if words >> 96 & PER_LANE:  # the scalar offset counts the bytes of all lanes
            return Place(offsets + read_scalar(wave) // wave.lanes, wave.active, True)
        base, stride, length = words % 2**48, (words >> 48) % 2**14, (words >> 64) % 2**32
        lanes = wave.active & (offsets < length)
        if stride or (lanes & (offsets > length - size)).any():
            raise Unsupported("a buffer with a stride, or an access that straddles a buffer's end")
        return Place(offsets + (base + read_scalar(wave)), lanes)

    return locate


def _locator(instruction: Instruction, space: str, operands: list[Operand], size: int) -> Locator:
    for hint in _CACHE_HINTS:
        instruction.flag(hint)
    offset = instruction.integer("offset")
    if space == "buffer":
        return _buffer_locator(instruction, operands, offset, size)
    vector, base = operands
    return (_global_locator if space == "global" else _scratch_locator)(vector, base, offset, instruction.target.lanes)


def _data_and_address(space: str, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    """A buffer instruction names its data first, and the others second."""
    position = 0 if space == "buffer" else 1
    return operands[position], operands[:position] + operands[position + 1 :]


def _scratch_cells(wave: Wave, place: Place, size: int) -> tuple[np.ndarray, np.ndarray]:
    addresses = place.addresses[place.lanes]
    if ((addresses < 0) | (addresses + size > wave.scratch.shape[1])).any():
        raise Fault("access outside the lane's scratch memory")
    return np.flatnonzero(place.lanes)[:, None], addresses[:, None] + np.arange(size)


def _load(wave: Wave, place: Place, size: int) -> np.ndarray:
    if not place.scratch:
        return load(wave, wave.memory, place.addresses, place.lanes, size)
    data = np.zeros((wave.lanes, size), np.uint8)
    data[place.lanes] = wave.scratch[_scratch_cells(wave, place, size)]
    return data


def _load_to_lds(instruction: Instruction, space: str, size: int) -> Step:
    """CDNA 3 and 4 can bypass the registers. The lanes' data lands side by side, from the address in M0 on."""
    if size not in (4, 16):
        raise Unsupported(f"a {size}-byte load to LDS")
    offset = int(instruction.modifiers.get("offset", "0"), 0)  # it moves both addresses
    locate = _locator(instruction, space, instruction.operands, size)

    def step(wave: Wave) -> None:
        addresses = wave.read_scalar(M0) + offset + size * np.arange(wave.lanes)
        store(wave, wave.lds, addresses, in_range(wave, addresses, size), _load(wave, locate(wave), size))

    return step


@decodes(r"(global|buffer|scratch)_load_(lds_)?(\w+)")
def vector_load(instruction: Instruction, space: str, to_lds: str | None, suffix: str) -> Step:
    width = parse_width(suffix)
    if to_lds or instruction.flag("lds"):
        return _load_to_lds(instruction, space, width.size)
    destination, *address = instruction.operands
    locate, write = _locator(instruction, space, address, width.size), data_writer(destination, width)
    return lambda wave: write(wave, _load(wave, locate(wave), width.size))


@decodes(r"(global|buffer|scratch)_store_(\w+)")
def vector_store(instruction: Instruction, space: str, suffix: str) -> Step:
    width, (source, address) = parse_width(suffix), _data_and_address(space, instruction.operands)
    locate, read = _locator(instruction, space, address, width.size), data_reader(source, width)

    def step(wave: Wave) -> None:
        place = locate(wave)
        if place.scratch:
            wave.scratch[_scratch_cells(wave, place, width.size)] = read(wave)[place.lanes]
        else:
            store(wave, wave.memory, place.addresses, place.lanes, read(wave))

    return step


@decodes(r"(global|buffer)_atomic_([a-z]+)(?:_(x2|[biuf](?:32|64)))?")
def atomic(instruction: Instruction, space: str, name: str, suffix: str | None) -> Step:
    """The lanes take turns. On an atomic, the first cache bit asks for the old value back."""
    sign = "i" if name in ("smin", "smax") else "u"
    dtype = TYPES[{None: f"{sign}32", "x2": f"{sign}64"}.get(suffix, suffix)]
    combine, size, operands = _ATOMICS[name], dtype.itemsize, instruction.operands
    returns = instruction.flag("glc") or instruction.flag("sc0") or "RETURN" in instruction.text("th", "")
    source, address = _data_and_address(space, operands[1:] if returns and space == "global" else operands)
    locate = _locator(instruction, space, address, size)
    read = data_reader(source, Width(2 * size if name == "cmpswap" else size))
    write = data_writer(operands[0]._replace(count=size // 4), Width(size)) if returns else None

    def step(wave: Wave) -> None:
        place, arguments = locate(wave), read(wave).view(dtype)
        old = np.zeros((wave.lanes, size), np.uint8)
        for lane in np.flatnonzero(place.lanes):
            cell = place.addresses[lane : lane + 1]
            old[lane] = wave.memory.read(cell, size)
            wave.memory.write(cell, combine(old[lane].view(dtype), *arguments[lane, :, None]).view(np.uint8)[None])
        if write:
            write(wave, old)

    return step
