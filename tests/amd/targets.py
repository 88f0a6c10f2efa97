"""The targets that are simulated: one for each instruction set."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from unittest import mock

import pytest
import torch

from halfwide import hardware
from halfwide.dispatch import plans
from halfwide.dispatch.toolchain import refuse_triton
from halfwide.tiling import configs
from tests.support.stand_in import Driver, Launch
from tools.simulator import simulated_gpu

TARGETS = "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"


@contextlib.contextmanager
def simulate(target: str, reachable: Sequence[torch.Tensor] = ()) -> Iterator[Driver]:
    """`simulated_gpu`, for a test. The one target that a supported Triton may refuse is skipped, with the reason."""
    with simulated_gpu(target, reachable) as gpu:
        if target == "gfx1030" and (reason := refuse_triton(hardware.from_target(target), torch.device("cpu"))):
            pytest.skip(reason)
        yield gpu


@contextlib.contextmanager
def preferring(tile: configs.Config) -> Iterator[None]:
    """A problem that may have this large tile gets it, though it fills no card. One that did would take hours."""
    only_this = mock.patch.object(configs, "large_tiles", return_value=[tile])
    with only_this, mock.patch.object(configs, "_GAIN_PER_DOUBLING", 4), mock.patch.dict(plans.cache, clear=True):
        yield


def tensor_accesses(launch: Launch) -> set[str]:
    """The kinds of instruction that reach tensors. A buffer access without an offset per lane is a spill."""
    return set(re.findall(r"(global(?=_load|_store)|buffer(?=_(?:load|store).* offen))", launch.assembly))
