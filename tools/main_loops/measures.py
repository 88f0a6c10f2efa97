"""The measures of a main loop. Counts are for one wave and one trip."""

import math
import re
from collections import deque
from dataclasses import dataclass

from tools.main_loops.assembly import Instruction, main_loop, work_of

_WARM_UP_TRIPS = 3
_MEASURED_TRIPS = 3


@dataclass(frozen=True)
class Chip:
    lanes: int
    lds_rate: int  # bytes a clock, for a compute unit
    simds: int  # in a compute unit
    flop_rate: int  # 16-bit FLOP a clock, for a SIMD


CHIPS = {
    "gfx90a": Chip(lanes=64, lds_rate=128, simds=4, flop_rate=256),
    "gfx942": Chip(lanes=64, lds_rate=128, simds=4, flop_rate=512),
    "gfx950": Chip(lanes=64, lds_rate=256, simds=4, flop_rate=1024),
    "gfx1030": Chip(lanes=32, lds_rate=128, simds=2, flop_rate=128),
    "gfx1100": Chip(lanes=32, lds_rate=128, simds=2, flop_rate=256),
    "gfx1201": Chip(lanes=32, lds_rate=128, simds=2, flop_rate=512),
}


@dataclass(frozen=True)
class MainLoop:
    registers: int  # vector registers of the whole kernel
    multiplies: int  # matrix instructions, or without any, FMAs
    other_vector: int  # the remaining vector ALU instructions
    loads: int
    async_copies: int  # those of the loads that go straight to LDS
    streaming_loads: int  # those that ask not to be cached
    barriers: int
    cover: float  # the share of a trip's multiplies between the issue of the least covered load and its wait
    lds_percent: int  # a compute unit's LDS cycles over its matrix cycles, with no bank conflicts. Near 100, LDS binds.
    two_byte_lds: int  # LDS reads and writes of two bytes or fewer
    spills: int  # stores and reloads of spilled registers
    ping_pong: bool  # the loop has `s_setprio`, with which Triton makes a SIMD's two waves take turns


def cover(body: list[Instruction]) -> float:
    """NaN if the loop waits for no load. Loads return in order, so a wait for "at most n" ends all but the last n."""
    work = set(work_of(body))
    issued: deque[int] = deque()  # for each load in flight, how many multiplies came before it
    done, gaps = 0, []
    for trip in range(_WARM_UP_TRIPS + _MEASURED_TRIPS):
        for instruction in body:
            done += instruction in work
            if instruction.is_load:
                issued.append(done)
            elif (left := instruction.loads_left) is not None:
                while len(issued) > left:
                    gap = done - issued.popleft()
                    if trip >= _WARM_UP_TRIPS:
                        gaps.append(gap)
    return min(gaps) / len(work_of(body)) if gaps else math.nan


def lds_share(body: list[Instruction], chip: Chip) -> float:
    """An access takes at least a whole bank, of four bytes, for each lane."""
    lds_bytes = sum(max(each.width, 4) for each in body if each.is_lds_move or each.is_async_copy) * chip.lanes
    flops = sum(each.flops(chip.lanes) for each in work_of(body))
    return (lds_bytes / chip.lds_rate) / (flops / chip.flop_rate / chip.simds)


def measure(assembly: str, target: str) -> MainLoop:
    body = main_loop(assembly)
    multiplies = len(work_of(body))
    return MainLoop(
        registers=int(re.findall(r"\.vgpr_count:\s+(\d+)", assembly)[0]),
        multiplies=multiplies,
        other_vector=sum(each.is_a("v_") for each in body) - multiplies,
        loads=sum(each.is_load for each in body),
        async_copies=sum(each.is_async_copy for each in body),
        streaming_loads=sum(each.is_streaming for each in body),
        barriers=sum(each.is_barrier for each in body),
        cover=cover(body),
        lds_percent=round(100 * lds_share(body, CHIPS[target])),
        two_byte_lds=sum(each.is_lds_move and each.width <= 2 for each in body),
        spills=sum(each.is_spill for each in body),
        ping_pong=any(each.is_a("s_setprio") for each in body),
    )
