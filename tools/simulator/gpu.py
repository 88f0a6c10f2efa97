"""Running a Triton launch: the parts of the runtime and of the dispatcher."""

import functools
import itertools
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from halfwide import hardware
from tests.support.stand_in import Driver, Launch, stand_in_gpu
from tools.simulator import code_object
from tools.simulator.assembly import Target
from tools.simulator.errors import Fault
from tools.simulator.memory import GlobalMemory, LocalMemory
from tools.simulator.wave import Wave
from tools.simulator.workgroup import run_workgroup


def _execute(launch: Launch, target: Target, reachable: Sequence[torch.Tensor]) -> None:
    code, lanes = code_object.load(launch.assembly), target.lanes
    if code.target != target:
        raise Fault(f"a binary for {code.target} was launched on {target}")
    arguments = list(code_object.runtime_arguments(launch.types, launch.arguments))
    packed = code_object.pack_arguments(code, arguments, launch.grid, launch.warps * lanes)
    buffer = torch.tensor(list(packed), dtype=torch.uint8)
    memory = GlobalMemory([buffer, *reachable, *(value for kind, value in arguments if kind.startswith("*"))])

    def start_waves(group: Sequence[int], lds_fill: int) -> list[Wave]:
        lds = LocalMemory(code.descriptor["group_segment_fixed_size"] + launch.shared_memory, lds_fill)
        scratch_size = code.descriptor["private_segment_fixed_size"]
        waves = [Wave(number, lanes, memory, lds, scratch_size) for number in range(launch.warps)]
        for wave in waves:
            wave.vectors[0, "u32"][:] = wave.number * lanes + np.arange(lanes)  # the thread's id
            for index, value in code_object.initial_scalars(code, buffer.data_ptr(), group, wave.number).items():
                wave.write_scalar(index, 1, value)
        return waves

    groups = list(itertools.product(*map(range, launch.grid)))
    random.Random(0).shuffle(groups)  # the hardware promises no order
    with np.errstate(all="ignore"):
        for group in groups:
            try:
                run_workgroup(code.program, functools.partial(start_waves, group))
            except Exception as error:
                error.add_note(f"in workgroup {group} of {launch.name}, on {target.name}")
                raise


def simulated_gpu(target: str, reachable: Sequence[torch.Tensor] = ()) -> AbstractContextManager[Driver]:
    """Like `stand_in_gpu`, but launches run. They may touch their arguments and, through pointers, `reachable`."""
    card = hardware.from_target(target)
    return stand_in_gpu(target, lambda launch: _execute(launch, Target(card.arch, card.wave_size), reachable))
