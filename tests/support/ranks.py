"""Process groups for a dependency that is slow to import: two gloo processes, or this process alone."""

import contextlib
import datetime
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextlib.contextmanager
def joined(folder, rank=0, ranks=1, backend="gloo"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "GLOO_SOCKET_IFNAME", LOOPBACK)
        patch.setitem(os.environ, "NCCL_SOCKET_IFNAME", LOOPBACK)
        # When one rank raises, the other waits in a collective for this long.
        timeout = datetime.timedelta(seconds=60)
        store = (folder / "store").as_uri()
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks, timeout=timeout)
        yield
        dist.destroy_process_group()


def _worker(rank, prepare, scenarios, folder):
    torch.set_num_threads(1)
    prepare()
    with joined(folder, rank, 2):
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


def run_on_two(prepare, scenarios, folder):
    """Run `scenario(its folder)` for each name, and return a function that fails a name unless it passed.

    They share one pair of processes, since importing the dependency takes longer than most of them. Each process
    first calls `prepare`.
    """
    for name in scenarios:
        (folder / name).mkdir()
    crash = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
        patch.setitem(os.environ, "PYTHONHASHSEED", "0")  # TorchRec tags its messages with the hash of a string
        try:
            mp.spawn(_worker, (prepare, scenarios, folder), nprocs=2)
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            crash = error

    def check(name):
        reports = [path.read_text(encoding="utf-8") for path in folder.glob(f"{name}.[01]")]
        if any(reports) or len(reports) < 2:
            pytest.fail("".join(reports) or f"the ranks stopped before {name} was done: {crash}", pytrace=False)

    return check
