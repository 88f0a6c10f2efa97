"""A compiled kernel, and what it asks of the runtime: its arguments in memory and its first registers."""

import functools
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tools.simulator.assembly import TTMP, Target
from tools.simulator.errors import Unsupported
from tools.simulator.instructions import Program, decode_program
from tools.simulator.instructions.vector_memory import PER_LANE

_FORMATS = {
    **{"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q"},
    **{"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"},
    **{"fp32": "f", "fp64": "d"},
}
_ARGUMENT = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)")


class Slot(NamedTuple):
    """One argument's place in the argument buffer."""

    offset: int
    size: int
    kind: str  # "by_value", "global_buffer", or "hidden_..." for what the runtime adds


@dataclass(frozen=True)
class CodeObject:
    target: Target
    program: Program
    descriptor: dict[str, int]  # the .amdhsa_ directives
    slots: list[Slot]


@functools.lru_cache(maxsize=32)
def load(assembly: str) -> CodeObject:
    code, _, rest = assembly.partition(".amdhsa_kernel")
    (name,) = re.findall(r"\.amdgcn_target .*-(gfx\w+)", code)
    (lanes,) = re.findall(r"\.wavefront_size:\s+(\d+)", rest)
    target = Target(name, int(lanes))
    descriptor = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", rest)}
    slots = [Slot(int(offset), int(size), kind) for offset, size, kind in _ARGUMENT.findall(rest)]
    return CodeObject(target, decode_program(code, target), descriptor, slots)


def runtime_arguments(types: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The arguments that reach the GPU, with their types. Triton flattens tuples and compiles constants in."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from runtime_arguments(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _packed(kind: str, value: Any) -> bytes:
    if kind.startswith("*"):
        return struct.pack("<Q", value.data_ptr())
    if kind not in _FORMATS:
        raise Unsupported(f"argument type {kind}")
    return struct.pack("<" + _FORMATS[kind], value)


def pack_arguments(code: CodeObject, arguments: Sequence[tuple[str, Any]], grid: Sequence[int], threads: int) -> bytes:
    """Slots that are left over stay null: Triton's two scratch pointers, and the runtime's queues and heaps."""
    buffer = bytearray(code.descriptor["kernarg_size"])
    for (offset, size, _), (kind, value) in zip(code.slots[: len(arguments)], arguments, strict=True):
        memoryview(buffer)[offset : offset + size] = _packed(kind, value)
    geometry = {"block_count": grid, "group_size": (threads, 1, 1)}  # tl.num_programs reads these
    for offset, size, kind in code.slots:
        if hidden := re.fullmatch(r"hidden_(block_count|group_size)_([xyz])", kind):
            buffer[offset : offset + size] = geometry[hidden[1]]["xyz".index(hidden[2])].to_bytes(size, "little")
    return bytes(buffer)


def initial_scalars(code: CodeObject, arguments_address: int, group: Sequence[int], wave: int) -> dict[int, int]:
    """The scalar registers that the dispatcher fills in before a wave starts.

    A kernel that wants its arguments preloaded too begins with a prologue that loads them, for older firmware.
    """
    on_request = {
        "private_segment_buffer": [0, 0, 0, PER_LANE],
        "dispatch_ptr": [0, 0],
        "queue_ptr": [0, 0],
        "kernarg_segment_ptr": [arguments_address & 0xFFFFFFFF, arguments_address >> 32],
    }
    user = [word for name, words in on_request.items() if code.descriptor.get(f"user_sgpr_{name}") for word in words]
    registers = dict(enumerate(user))
    x, y, z = group
    if code.target.generation >= 12:  # RDNA 4 moved the ids into the trap handler's registers
        return registers | {TTMP + 7: z << 16 | y, TTMP + 8: wave << 25, TTMP + 9: x}
    system = {"workgroup_id_x": x, "workgroup_id_y": y, "workgroup_id_z": z, "private_segment_wavefront_offset": 0}
    enabled = [value for name, value in system.items() if code.descriptor.get(f"system_sgpr_{name}")]
    return registers | dict(enumerate(enabled, start=code.descriptor["user_sgpr_count"]))
