"""Running a workgroup: one wave at a time, each as far as its next barrier.

That is the most lopsided schedule that the hardware allows, so a missing barrier has its full effect.
"""

from collections.abc import Callable, Sequence

from tools.simulator.errors import Fault
from tools.simulator.instructions import Program
from tools.simulator.wave import Stop, Wave

MOST_STEPS = 2_000_000  # of one wave from barrier to barrier, and of barriers in a workgroup


def run_wave(program: Program, wave: Wave) -> Stop:
    steps, pc = program.steps, wave.pc
    try:
        for _ in range(MOST_STEPS):
            pc = wave.pc
            wave.pc = pc + 1
            if stop := steps[pc](wave):
                return stop
        raise Fault(f"no barrier or end after {MOST_STEPS} instructions")
    except Exception as error:
        error.add_note(f"in wave {wave.number}, at `{program.lines[pc]}`")
        raise


def _run_waves(program: Program, waves: Sequence[Wave]) -> list[str]:
    """Run the waves to their ends, in the order given, and return what might make the result a matter of luck."""
    memory, lds = waves[0].memory, waves[0].lds
    doubts: dict[object, str] = {}  # the first of each kind
    for _ in range(MOST_STEPS):
        # A barrier doesn't wait for waves that have ended.
        waves = [wave for wave in waves if run_wave(program, wave) is Stop.BARRIER]
        for log in (memory.log, lds.log):
            if race := log.end_interval():
                doubts.setdefault(log, race)
        if not waves:
            break
    else:
        raise Fault(f"no end after {MOST_STEPS} barriers")
    if lds.first_unwritten_read is not None:
        doubts[lds] = f"uninitialised LDS is read at {lds.first_unwritten_read:#x}"
    return list(doubts.values())


def run_workgroup(program: Program, start_waves: Callable[[int], list[Wave]]) -> None:
    """`start_waves` makes the workgroup's waves, given the byte that fills their LDS.

    A race or a read of uninitialised LDS is often harmless: where a tensor is smaller than the workgroup, Triton has
    the spare waves load it too, and drop what they load. So a workgroup in doubt runs again, with its waves in the
    opposite order and other junk in its LDS, and is at fault if it then stores something else.
    """
    waves = start_waves(0xFF)
    memory = waves[0].memory
    if doubts := _run_waves(program, waves):
        stored = memory.uncommitted()
        memory.roll_back()
        _run_waves(program, start_waves(0x00)[::-1])
        if memory.uncommitted() != stored:
            raise Fault("the result depends on luck: " + "; ".join(doubts))
    memory.commit()
