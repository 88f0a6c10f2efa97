"""Running megatron-core on two gloo processes, with stand-ins for the few CUDA calls that it makes regardless."""

import contextlib
import datetime
import os
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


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


def _worker(rank, scenarios, folder):
    warnings.filterwarnings("ignore", module="megatron")  # about the GPU libraries that it does without
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # Megatron compiles its activations, which takes most of a minute
    import megatron.core  # noqa: F401  (its annotations name the real CUDA classes)

    _stand_in_for_cuda()
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2, timeout=timeout)
    for name, scenario in scenarios.items():
        report = folder / f"{name}.{rank}"
        try:
            torch.manual_seed(0)
            scenario(folder / name)
        except BaseException:
            report.write_text(traceback.format_exc(), encoding="utf-8")
            raise
        report.touch()
    dist.barrier()
    dist.destroy_process_group()


def run_all(scenarios, folder):
    """Run `scenario(its folder)` for each name, and return a function that fails a name unless it passed.

    They share one pair of processes, since importing Megatron takes longer than all of them.
    """
    for name in scenarios:
        (folder / name).mkdir()
    crash = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
        try:
            mp.spawn(_worker, (scenarios, folder), nprocs=2)
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            crash = error

    def check(name):
        reports = [path.read_text(encoding="utf-8") for path in folder.glob(f"{name}.[01]")]
        if any(reports) or len(reports) < 2:
            pytest.fail("".join(reports) or f"the ranks stopped before {name} was done: {crash}", pytrace=False)

    return check
