"""The state of one wave."""

import enum
from collections.abc import Callable

import numpy as np

from tools.simulator.assembly import EXEC
from tools.simulator.memory import GlobalMemory, LocalMemory

JUNK = 0x7FC17FC1  # what a register starts with: a NaN as FP32, FP16 and BF16, and no address of anything
VECTOR_REGISTERS, SCALAR_REGISTERS = 512, 128

# The types in the names of instructions. numpy has no BF16, so those are raw bits.
TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "i": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}


class Stop(enum.Enum):
    BARRIER = enum.auto()
    END = enum.auto()


class Views(dict[tuple[int, str], np.ndarray]):
    """Maps a byte offset and a type to a live view of a register file, with one element for each lane.

    A byte of a register, a half, a whole one and a pair are then all the same kind of thing.
    """

    def __init__(self, file: np.ndarray, lanes: int, lane_stride: int) -> None:
        self._file, self._lanes, self._lane_stride = file, lanes, lane_stride

    def __missing__(self, key: tuple[int, str]) -> np.ndarray:
        offset, kind = key
        view = self[key] = np.ndarray(self._lanes, TYPES[kind], self._file, offset, (self._lane_stride,))
        return view


def unpack_mask(bits: int, lanes: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bits.to_bytes(8, "little"), np.uint8), count=lanes, bitorder="little").view(bool)


def pack_mask(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class Wave:
    def __init__(self, number: int, lanes: int, memory: GlobalMemory, lds: LocalMemory, scratch_size: int) -> None:
        self.number, self.lanes, self.memory, self.lds = number, lanes, memory, lds
        self.pc = 0
        self.scc = False
        self.scratch = np.full((lanes, scratch_size), 0xFF, np.uint8)  # where registers spill
        # Rows are padded: at a power of two apart, the lanes of a register would all share one set of the host's cache.
        self.vector_bytes = np.full((lanes, VECTOR_REGISTERS + 16), JUNK, np.uint32).view(np.uint8)
        self.vectors = Views(self.vector_bytes, lanes, self.vector_bytes.shape[1])
        scalar_file = np.full(SCALAR_REGISTERS, JUNK, np.uint32)
        self.scalars = Views(scalar_file, lanes, 0)  # as the vector unit sees them: the same in every lane
        self._scalar_bytes = memoryview(scalar_file).cast("B")
        self.write_scalar(EXEC, 2, (1 << lanes) - 1)

    def read_scalar(self, index: int, count: int = 1) -> int:
        return int.from_bytes(self._scalar_bytes[4 * index : 4 * (index + count)], "little")

    def write_scalar(self, index: int, count: int, value: int) -> None:
        self._scalar_bytes[4 * index : 4 * (index + count)] = (value % (1 << 32 * count)).to_bytes(4 * count, "little")
        if index >= EXEC:
            self.active = unpack_mask(self.read_scalar(EXEC, 2), self.lanes)


Step = Callable[[Wave], Stop | None]  # a decoded instruction
