"""Moving data between the lanes of a wave, which is where the wave's size shows. A row is 16 lanes, a bank four."""

import re
from collections.abc import Callable

import numpy as np

from tools.simulator.assembly import Instruction
from tools.simulator.errors import Unsupported
from tools.simulator.instructions.registry import decodes
from tools.simulator.operands import reader, scalar_reader, scalar_writer, writer
from tools.simulator.wave import Step, Wave

Array = np.ndarray
NOWHERE = -1  # the source of a lane that has none

# From a lane and the control's argument to the lane that it reads.
_DPP_CONTROLS: dict[str, Callable[..., Array]] = {
    "quad_perm": lambda lane, *order: lane & ~3 | np.array(order)[lane & 3],
    "row_shl": lambda lane, n: np.where(lane % 16 + n < 16, lane + n, NOWHERE),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n, lane - n, NOWHERE),
    "row_ror": lambda lane, n: lane & ~15 | (lane - n) % 16,
    "row_mirror": lambda lane: lane ^ 15,
    "row_half_mirror": lambda lane: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_bcast": lambda lane, n: np.where(lane > n, {15: (lane & ~15) - 1, 31: 31}[n], NOWHERE),
    "wave_shl": lambda lane, n: np.where(lane + n < len(lane), lane + n, NOWHERE),
    "wave_shr": lambda lane, n: np.where(lane >= n, lane - n, NOWHERE),
}


def _fetch(values: Array, source: Array, active: Array, from_inactive: bool = False) -> tuple[Array, Array]:
    """Each lane's value from its source lane, and which lanes had one to read. The others get zero."""
    found = (source != NOWHERE) & (active[source] | from_inactive)
    return np.where(found, values[source], values.dtype.type(0)), found


def decode_dpp(instruction: Instruction) -> Callable[[Array, Array], tuple[Array, Array]]:
    """Data-parallel primitives: a function that shuffles an instruction's first source, and says which lanes write."""
    lane = np.arange(instruction.target.lanes)
    (control,) = _DPP_CONTROLS.keys() & instruction.modifiers.keys()
    source = _DPP_CONTROLS[control](lane, *instruction.integers(control, []))
    rows, banks = (int(instruction.text(mask, "0xf"), 0) for mask in ("row_mask", "bank_mask"))
    enabled = (rows >> lane // 16) & (banks >> lane // 4 % 4) & 1 == 1
    writes_zero, from_inactive = instruction.flag("bound_ctrl"), bool(instruction.integer("fi"))

    def shuffle(values: Array, active: Array) -> tuple[Array, Array]:
        fetched, found = _fetch(values, source, active, from_inactive)
        return fetched, active & enabled & (found | writes_zero)

    return shuffle


@decodes("v_readlane_b32")
def read_lane(instruction: Instruction) -> Step:
    destination, source, lane = instruction.operands
    write, read, which = (
        scalar_writer(destination),
        reader(source, "b32", instruction.target.lanes),
        scalar_reader(lane),
    )
    return lambda wave: write(wave, int(read(wave)[which(wave) % wave.lanes]))


@decodes("v_readfirstlane_b32")
def read_first_lane(instruction: Instruction) -> Step:
    destination, source = instruction.operands
    write, read = scalar_writer(destination), reader(source, "b32", instruction.target.lanes)
    return lambda wave: write(wave, int(read(wave)[wave.active.argmax()]))


@decodes("v_writelane_b32")
def write_lane(instruction: Instruction) -> Step:
    destination, source, lane = instruction.operands
    write, read, which = (
        writer(destination, "b32"),
        reader(source, "b32", instruction.target.lanes),
        scalar_reader(lane),
    )
    return lambda wave: write(wave, read(wave), np.arange(wave.lanes) == which(wave) % wave.lanes)


@decodes("v_permlane(x?)16_b32")
def permute_rows(instruction: Instruction, crosses: str) -> Step:
    """RDNA: 16 nibbles say which lane each lane reads, in its own row or, with x, in the other."""
    destination, source, low, high = instruction.operands
    lane = np.arange(instruction.target.lanes)
    write, read = writer(destination, "b32"), reader(source, "b32", len(lane))
    read_low, read_high = scalar_reader(low), scalar_reader(high)
    from_inactive, writes_zero = map(bool, instruction.integers("op_sel", [0, 0]))
    row = lane & ~15 ^ (16 if crosses else 0)

    def step(wave: Wave) -> None:
        nibbles = np.where(lane % 16 < 8, read_low(wave), read_high(wave)) >> lane % 8 * 4 & 15
        values, found = _fetch(read(wave), row | nibbles, wave.active, from_inactive)
        write(wave, values, wave.active & (found | writes_zero))

    return step


@decodes("v_permlane(16|32)_swap_b32(?:_e32|_e64)?")
def swap_rows(instruction: Instruction, width: str) -> Step:
    """CDNA 4: the first register's odd rows, or its upper half, trade places with the second's even or lower ones."""
    lane = np.arange(instruction.target.lanes)
    partner, upper = lane ^ int(width), lane & int(width) != 0
    read_a, read_b = (reader(operand, "b32", len(lane)) for operand in instruction.operands)
    write_a, write_b = (writer(operand, "b32") for operand in instruction.operands)

    def step(wave: Wave) -> None:
        if not wave.active.all():
            raise Unsupported("a swap of rows while some lanes are off")
        a, b = read_a(wave)[partner], read_b(wave)[partner]
        write_a(wave, b, upper)
        write_b(wave, a, ~upper)

    return step


def _swizzle_sources(lane: Array, mode: str, *arguments: str) -> Array:
    if mode == "BITMASK_PERM":  # a letter for each of the five low bits of the lane: 0, 1, preserve or invert

        def bits(letters: str) -> int:
            return int("".join(str(int(letter in letters)) for letter in arguments[0]), 2)

        return (lane & (32 | bits("pi")) | bits("1")) ^ bits("i")
    modes: dict[str, Callable[..., Array]] = {
        "QUAD_PERM": _DPP_CONTROLS["quad_perm"],
        "SWAP": lambda lane, size: lane ^ size,
        "REVERSE": lambda lane, size: lane ^ size - 1,
        "BROADCAST": lambda lane, size, which: lane & -size | which,
    }
    return modes[mode](lane, *map(int, arguments))


@decodes("ds_swizzle_b32")
def swizzle(instruction: Instruction) -> Step:
    """This and the two permutes use the LDS's crossbar, but none of its memory."""
    destination, data = instruction.operands
    _, mode, *arguments = re.findall(r"\w+", instruction.text("offset", ""))
    source = _swizzle_sources(np.arange(instruction.target.lanes), mode, *arguments)
    write, read = writer(destination, "b32"), reader(data, "b32", len(source))
    return lambda wave: write(wave, _fetch(read(wave), source, wave.active)[0], wave.active)


@decodes("ds_(b?)permute_b32")
def permute(instruction: Instruction, backward: str) -> Step:
    """Each lane names another by four times its number, and pushes to it or, backward, pulls from it."""
    destination, address, data = instruction.operands
    read_address, read = (reader(operand, "u32", instruction.target.lanes) for operand in (address, data))
    write, offset = writer(destination, "b32"), instruction.integer("offset")

    def step(wave: Wave) -> None:
        other = (read_address(wave).astype(np.int64) + offset) // 4 % wave.lanes
        if backward:
            values, _ = _fetch(read(wave), other, wave.active)
        else:
            values = np.zeros(wave.lanes, np.uint32)
            values[other[wave.active]] = read(wave)[wave.active]
        write(wave, values, wave.active)

    return step
