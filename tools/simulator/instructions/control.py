"""Branches, barriers and the end of the program."""

from collections.abc import Callable

from tools.simulator.assembly import VCC, Instruction
from tools.simulator.errors import Fault, Unsupported
from tools.simulator.instructions.registry import decodes
from tools.simulator.wave import Step, Stop, Wave

_CONDITIONS: dict[str | None, Callable[[Wave], object]] = {
    None: lambda wave: True,
    "scc0": lambda wave: not wave.scc,
    "scc1": lambda wave: wave.scc,
    "vccz": lambda wave: not wave.read_scalar(VCC, wave.lanes // 32),  # with 32 lanes, vcc_hi is just a register
    "vccnz": lambda wave: wave.read_scalar(VCC, wave.lanes // 32),
    "execz": lambda wave: not wave.active.any(),
    "execnz": lambda wave: wave.active.any(),
}


@decodes(r"s_branch|s_cbranch_(\w+)")
def branch(instruction: Instruction, condition: str | None) -> Step:
    (label,) = instruction.operands
    if label.kind != "label":
        raise Unsupported("a branch to anything but a label")
    taken = _CONDITIONS[condition]

    def step(wave: Wave) -> None:
        if taken(wave):
            wave.pc = label.index

    return step


@decodes("s_barrier|s_barrier_wait")
def barrier(instruction: Instruction) -> Step:
    if any(operand.value != -1 for operand in instruction.operands):
        raise Unsupported("a barrier other than the workgroup's")

    def step(wave: Wave) -> Stop:
        # Triton's control flow is the same in every lane, so the compiler has moved this into a divergent branch.
        if wave.active.any() and not wave.active.all():
            raise Fault("a barrier that only some of a wave's lanes reach")
        return Stop.BARRIER

    return step


@decodes("s_endpgm")
def end(instruction: Instruction) -> Step:
    return lambda wave: Stop.END
