"""What a compiled kernel costs, counted in its machine code: SASS for NVIDIA, and the assembly for AMD."""

import itertools
import re
import subprocess
from typing import NamedTuple

from triton import knobs
from triton.runtime.cache import get_cache_manager

from tests.support.stand_in import Launch


class Costs(NamedTuple):
    """The registers of a thread, and counts of instructions. One in a loop counts once."""

    registers: int
    shuffles: int  # exchanges between the lanes of a wave
    lds: int  # operations on shared memory; on AMD they include the shuffles that go through its hardware
    barriers: int
    spills: int  # instructions on NVIDIA, and registers on AMD
    accesses: int  # loads and stores of global memory; narrower ones are more


def _matching(pattern: str, opcodes: list[str]) -> int:
    return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)


def _cubin_of(launch: Launch) -> str | None:
    return get_cache_manager(launch.binary).get_file(f"{launch.name}.cubin")


def _disassemble(cubin: str) -> tuple[int, list[str]]:
    """The registers, and each instruction's opcode with its suffixes."""
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # An instruction is its address in a comment, perhaps a predicate, and then the opcode.
    opcodes = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", dump, re.MULTILINE)
    return int(re.search(r"REG:(\d+)", dump)[1]), opcodes


def _nvidia_costs(cubin: str) -> Costs:
    registers, opcodes = _disassemble(cubin)
    return Costs(
        registers=registers,
        shuffles=_matching("SHFL|REDUX", opcodes),
        lds=_matching("LDS|STS|ATOMS", opcodes),
        barriers=_matching(r"BAR\b", opcodes),
        spills=_matching("LDL|STL", opcodes),
        accesses=_matching(r"(LDG|STG)\b", opcodes),
    )


def _amd_costs(assembly: str) -> Costs:
    opcodes = re.findall(r"\b(?:[sv]|ds|global|buffer)_\w+", assembly.split(".Lfunc_end0")[0])
    return Costs(
        registers=int(re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]),
        shuffles=_matching(r"ds_b?permute|ds_swizzle|v_permlane|\w+_dpp$", opcodes),
        lds=_matching("ds_", opcodes),
        barriers=_matching("s_barrier(_signal)?$", opcodes),
        spills=int(re.search(r"\.vgpr_spill_count:\s+(\d+)", assembly)[1]),
        accesses=_matching("(global|buffer)_(load|store)", opcodes),
    )


def costs_of(launch: Launch) -> Costs:
    cubin = _cubin_of(launch)
    return _nvidia_costs(cubin) if cubin else _amd_costs(launch.assembly)


def load_bursts(launch: Launch) -> list[int]:
    """For NVIDIA: the length of each run of 16-byte loads that no FP16 conversion or FP32 sum interrupts."""
    _, opcodes = _disassemble(_cubin_of(launch))
    is_load = [opcode.startswith("LDG") for opcode in opcodes if re.match(r"LDG.*128|HADD2\.F32|FADD|FFMA", opcode)]
    return [len(list(run)) for loads, run in itertools.groupby(is_load) if loads]
