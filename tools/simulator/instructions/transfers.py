"""What every load and store shares: how many bytes move, and where in the registers they go."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tools.simulator.assembly import Operand
from tools.simulator.errors import Unsupported
from tools.simulator.memory import GlobalMemory, LocalMemory
from tools.simulator.operands import byte_range
from tools.simulator.wave import Wave

# RDNA 3 renamed the widths, to the LDS's spelling.
_OLD_NAMES = {
    **{"byte": "b8", "ubyte": "u8", "sbyte": "i8", "short": "b16", "ushort": "u16", "sshort": "i16"},
    **{"dword": "b32", "dwordx2": "b64", "dwordx3": "b96", "dwordx4": "b128"},
}
_SIZES = {"b8": 1, "u8": 1, "i8": 1, "b16": 2, "u16": 2, "i16": 2, "b32": 4, "b64": 8, "b96": 12, "b128": 16}


class Width(NamedTuple):
    size: int  # bytes in memory
    signed: bool = False
    half: int | None = None  # a d16 form uses this half of the register and keeps the other


def parse_width(suffix: str) -> Width:
    """From the end of an opcode, such as "dwordx4", "u16_d16_hi" or "d16_b16"."""
    words = suffix.split("_")
    (name,) = (_OLD_NAMES.get(word, word) for word in words if word not in ("d16", "hi"))
    return Width(_SIZES[name], name[0] == "i", int("hi" in words) if "d16" in words else None)


def _register_bytes(operand: Operand, width: Width) -> slice:
    whole, half = byte_range(operand), operand.half if width.half is None else width.half
    if operand.count != -(-width.size // 4):
        raise Unsupported(f"{width.size} bytes in {operand.count} registers")
    return whole if half is None else slice(whole.start + 2 * half, whole.start + 2 * half + 2)


def data_reader(operand: Operand, width: Width) -> Callable[[Wave], np.ndarray]:
    """Reads the bytes that each lane stores."""
    start = _register_bytes(operand, width).start
    return lambda wave: wave.vector_bytes[:, start : start + width.size]


def data_writer(operand: Operand, width: Width) -> Callable[[Wave, np.ndarray], None]:
    """Writes the bytes that each lane loaded, extended to fill the register, in the lanes that are on."""
    columns = _register_bytes(operand, width)
    loaded, extended = f"{'i' if width.signed else 'u'}{min(width.size, 4)}", f"u{min(columns.stop - columns.start, 4)}"

    def write(wave: Wave, data: np.ndarray) -> None:
        np.copyto(wave.vector_bytes[:, columns].view(extended), data.view(loaded), "unsafe", wave.active[:, None])

    return write


def load(
    wave: Wave, memory: GlobalMemory | LocalMemory, addresses: np.ndarray, lanes: np.ndarray, size: int
) -> np.ndarray:
    """Load in `lanes`. The others get zeros."""
    data, addresses = np.zeros((wave.lanes, size), np.uint8), addresses[lanes]
    data[lanes] = memory.read(addresses, size)
    memory.log.record(wave.number, addresses, size)
    return data


def store(
    wave: Wave, memory: GlobalMemory | LocalMemory, addresses: np.ndarray, lanes: np.ndarray, data: np.ndarray
) -> None:
    addresses, data = addresses[lanes], data[lanes]
    memory.write(addresses, data)
    memory.log.record(wave.number, addresses, data.shape[1], data)
