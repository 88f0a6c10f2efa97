"""What a compiled kernel costs, counted in its machine code: SASS for NVIDIA, and the assembly for AMD."""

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


def _nvidia_costs(cubin: str) -> Costs:
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # An instruction is its address in a comment, perhaps a predicate, and then the opcode.
    opcodes = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z]\w*)", dump, re.MULTILINE)
    return Costs(
        registers=int(re.search(r"REG:(\d+)", dump)[1]),
        shuffles=_matching("SHFL|REDUX", opcodes),
        lds=_matching("LDS|STS|ATOMS", opcodes),
        barriers=_matching("BAR$", opcodes),
        spills=_matching("LDL|STL", opcodes),
        accesses=_matching("(LDG|STG)$", opcodes),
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
    cubin = get_cache_manager(launch.binary).get_file(f"{launch.name}.cubin")
    return _nvidia_costs(cubin) if cubin else _amd_costs(launch.assembly)
