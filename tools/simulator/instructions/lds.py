"""Loads from, stores to and atomic adds in the local data share."""

from collections.abc import Callable

import numpy as np

from tools.simulator.assembly import Instruction, Operand
from tools.simulator.instructions.registry import decodes
from tools.simulator.instructions.transfers import Width, data_reader, data_writer, load, parse_width, store
from tools.simulator.operands import reader
from tools.simulator.wave import Step, Wave

_FORMS = r"(2|_2addr)?(st64|_stride64)?_([biu]\d+(?:_d16(?:_hi)?)?)"


def in_range(wave: Wave, addresses: np.ndarray, size: int) -> np.ndarray:
    """Past the workgroup's allocation a load gives zero and a store is dropped. Triton masks accesses that way."""
    return wave.active & (addresses <= wave.lds.size - size)


def _locator(address: Operand, offset: int, size: int, lanes: int) -> Callable[[Wave], tuple[np.ndarray, np.ndarray]]:
    read = reader(address, "u32", lanes)

    def locate(wave: Wave) -> tuple[np.ndarray, np.ndarray]:
        addresses = (read(wave) + offset).astype(np.int64)
        return addresses, in_range(wave, addresses, size)

    return locate


def _offsets(instruction: Instruction, paired: str | None, strided: str | None, size: int) -> list[int]:
    """A paired access counts its two offsets in elements, or in 64s of them. A single one counts in bytes."""
    if not paired:
        return [instruction.integer("offset")]
    return [instruction.integer(name) * size * (64 if strided else 1) for name in ("offset0", "offset1")]


@decodes(f"ds_(?:read|load){_FORMS}")
def lds_load(instruction: Instruction, paired: str | None, strided: str | None, suffix: str) -> Step:
    (destination, address), width = instruction.operands, parse_width(suffix)
    offsets = _offsets(instruction, paired, strided, width.size)
    locators = [_locator(address, offset, width.size, instruction.target.lanes) for offset in offsets]
    write = data_writer(destination, width._replace(size=width.size * len(offsets)))

    def step(wave: Wave) -> None:
        write(wave, np.concatenate([load(wave, wave.lds, *locate(wave), width.size) for locate in locators], axis=1))

    return step


@decodes(f"ds_(?:write|store){_FORMS}")
def lds_store(instruction: Instruction, paired: str | None, strided: str | None, suffix: str) -> Step:
    (address, *sources), width = instruction.operands, parse_width(suffix)
    parts = [
        (_locator(address, offset, width.size, instruction.target.lanes), data_reader(source, width))
        for source, offset in zip(sources, _offsets(instruction, paired, strided, width.size), strict=True)
    ]

    def step(wave: Wave) -> None:
        for locate, read in parts:
            store(wave, wave.lds, *locate(wave), read(wave))

    return step


@decodes("ds_read_b64_tr_b16")
def lds_load_transposed(instruction: Instruction) -> Step:
    """CDNA 4: each row of 16 lanes loads a 4 x 16 matrix, four elements a lane, and each lane gets a column."""
    destination, address = instruction.operands
    locate = _locator(address, instruction.integer("offset"), 8, instruction.target.lanes)
    write = data_writer(destination, Width(8))

    def step(wave: Wave) -> None:
        matrices = load(wave, wave.lds, *locate(wave), 8).view(np.uint16).reshape(4, 4, 16)
        write(wave, matrices.swapaxes(1, 2).reshape(64, 4).view(np.uint8))

    return step


@decodes("ds_add_u32")
def lds_atomic_add(instruction: Instruction) -> Step:
    """The lanes take turns. `tl.histogram` adds up its waves' counts with this."""
    address, source = instruction.operands
    locate = _locator(address, instruction.integer("offset"), 4, instruction.target.lanes)
    read = reader(source, "u32", instruction.target.lanes)

    def step(wave: Wave) -> None:
        addresses, lanes = locate(wave)
        addends = read(wave)
        for lane in np.flatnonzero(lanes):
            cell = addresses[lane : lane + 1]
            total = wave.lds.read(cell, 4).view(np.uint32) + addends[lane]
            wave.lds.write(cell, total.view(np.uint8))

    return step
