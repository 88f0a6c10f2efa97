"""Decoding: each line of assembly becomes, once, a function that applies it to a wave.

There is a module for each family. An arithmetic instruction is a row in `scalar` or `arithmetic`; anything else is a
function under `@decodes`. The whole kernel is decoded before it runs, so an unknown instruction fails even on a path
that no test takes.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tools.simulator.assembly import Target, parse_instruction, split_lines
from tools.simulator.errors import Unsupported
from tools.simulator.instructions import control, cross_lane, lds, matrix, packed, scalar, vector, vector_memory
from tools.simulator.instructions.registry import find_decoder
from tools.simulator.wave import Step, Wave

FAMILIES = control, cross_lane, lds, matrix, packed, scalar, vector, vector_memory  # importing one registers it

# These order and pace things. Here every instruction completes at once, and there is no cache.
_TIMING = re.compile(
    r"(s_(nop|sleep|clause|delay_alu|setprio|waitcnt\w*|wait_\w+|inst_prefetch|set_inst_prefetch_distance|dcache_\w+)"
    r"|v_nop|buffer_(gl[01]_inv|inv|invl2|wbl2|wbinvl1\w*)|global_(inv|wb|wbinv))( .*)?"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)"
    r"|s_barrier_signal -1"  # RDNA 4 splits a barrier in two, and a wave stops at the second half
)


class Program(NamedTuple):
    lines: list[str]
    steps: list[Step]


def _dual(line: str, target: Target) -> Step:
    """RDNA 3 and 4 issue two instructions as one. Both read before either writes."""
    halves = line.replace("v_dual_", "v_").split(" :: ")
    first, second = (_decode(half, target, {}) for half in halves)
    key = 4 * parse_instruction(halves[0], target, {}).operands[0].index, "b32"

    def step(wave: Wave) -> None:
        register = wave.vectors[key]
        before = register.copy()
        first(wave)
        after, register[:] = register.copy(), before
        second(wave)
        register[:] = after

    return step


def _decode(line: str, target: Target, labels: Mapping[str, int]) -> Step:
    if _TIMING.fullmatch(line):
        return lambda wave: None
    if " :: " in line:
        return _dual(line, target)
    instruction = parse_instruction(line, target, labels)
    decoder, groups = find_decoder(instruction.opcode)
    try:
        step = decoder(instruction, *groups)
    except (KeyError, ValueError) as error:  # a name that is in no table, or the wrong number of operands
        raise Unsupported(f"this form of {instruction.opcode}") from error
    if instruction.modifiers:
        raise Unsupported(f"modifier {', '.join(instruction.modifiers)}")
    return step


def decode_program(text: str, target: Target) -> Program:
    lines, labels = split_lines(text)
    steps = {}
    for line in dict.fromkeys(lines):
        try:
            steps[line] = _decode(line, target, labels)
        except Unsupported as error:
            error.add_note(f"in `{line}`, for {target.name}")
            raise
    return Program(lines, [steps[line] for line in lines])
