"""Finding out whether `torch._grouped_mm` may be called. On some ROCm builds it ends the process."""

import functools

import torch

from halfwide import _compat
from halfwide.bench.progress import log
from halfwide.testing.isolation import Died, Worker


def _rehearse(device: torch.device) -> None:
    """Each form that the suites use. One that torch refuses does no harm, and they deal with that themselves."""
    rows = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
    weight = rows.new_ones(2, 64, 64)
    ends = torch.tensor([32, 64], dtype=torch.int32, device=device)
    for a, b in ((rows, weight.transpose(1, 2)), (rows, weight), (rows.t(), rows)):
        try:
            result = _compat.grouped_mm(a, b, ends)
        except torch.AcceleratorError:
            raise  # the device is lost
        except (RuntimeError, TypeError):
            continue
        result.cpu()  # a fault on the device shows only now


@functools.cache
def is_fatal(device: torch.device) -> bool:
    """Whether it must not be called. On ROCm it is first tried in a process of its own."""
    if not torch.version.hip:
        return False
    try:
        with Worker() as worker:
            worker.call(_rehearse, device)
    except Died as death:
        log.warning("No torch._grouped_mm here: a process that tried it %s", death.how)
        return True
    return False
