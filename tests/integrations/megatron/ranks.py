"""Running megatron-core on two gloo processes, with stand-ins for the few CUDA calls that it makes regardless."""

import contextlib
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist

from tests.support.ranks import run_on_two


class _StreamOrEvent:
    """The CPU does everything in order, so there is nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def _nothing(self, *args):
        return self

    record = record_event = wait_event = wait_stream = synchronize = _nothing


def _stand_in_for_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = _StreamOrEvent
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.random.get_rng_state = lambda device: torch.get_rng_state()
    sys.modules["megatron.core.tensor_parallel.random"]._set_cuda_rng_state = lambda *args, **kwargs: None
    all_to_all = dist.all_to_all_single

    def with_listed_sizes(*args, **kwargs):
        """Megatron turns split sizes into numbers while it copies them from the GPU, and so not here."""
        sizes = {name: value.tolist() for name, value in kwargs.items() if "sizes" in name and value is not None}
        return all_to_all(*args, **kwargs | sizes)

    dist.all_to_all_single = with_listed_sizes


def prepare():
    warnings.filterwarnings("ignore", module="megatron")  # about the GPU libraries that it does without
    torch.compiler.set_stance("force_eager")  # Megatron compiles its activations, which takes most of a minute
    import megatron.core  # noqa: F401  (its annotations name the real CUDA classes)

    _stand_in_for_cuda()


def selected_scenarios(session, fixture):
    """For each test that will run and takes this fixture, the entry of its module's SCENARIOS that it names."""
    tests = [(item.module, item.callspec.params["name"]) for item in session.items if fixture in item.fixturenames]
    assert len(tests) == len({name for _, name in tests}), "two modules have a scenario of the same name"
    return {name: module.SCENARIOS[name] for module, name in tests}


run_all = partial(run_on_two, prepare)
