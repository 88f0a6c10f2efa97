"""Calls from several threads, and in other streams, give the bits that they give alone."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halfwide as hw
from halfwide.dispatch import plans
from tests.stress.workloads import FEATURES, seeded_step
from tests.support.checks import no_waiting, rand, runs_on

THREADS = 4
TOKENS = [304, 272, 16, 304, 16, 272]


def in_threads(work, device):
    """`work(number)` on each thread, all at once. On a GPU each has a stream of its own."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None

    def run(number):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            return work(number)

    synchronize()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            results = list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    synchronize()
    return results


def on_kernels(device):
    return hw.options(route="triton" if device == "cuda" else ())


def test_threads_share_plans_while_those_come_and_go(workload, device, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    inputs = [[rand(tokens, FEATURES, device=device) for tokens in TOKENS] for _ in range(THREADS)]
    steps, twins = ([seeded_step(workload, device, number) for number in range(THREADS)] for _ in range(2))
    with on_kernels(device), hw.trace() as calls:
        together = in_threads(lambda number: [steps[number](x) for x in inputs[number]], device)
        count = len(calls)
        alone = [[twin(x) for x in own] for twin, own in zip(twins, inputs, strict=True)]
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
    assert all(tensor.any() for tensor in alone[0][-1])
    assert len(calls) == 2 * count
    assert ({call.route for call in calls} == {"triton"}) == (device == "cuda")


@pytest.mark.parametrize("location", ["cached", "device"])
def test_threads_that_train_one_table_lose_no_update(location, device):
    if (location, device) == ("device", "cuda"):
        pytest.skip("only a cache orders the work of several streams")
    cache = hw.Cache(sets=1) if location == "cached" else None
    bags = hw.nn.EmbeddingBags([(200, 16)], hw.optim.SGD(1), locations=location, cache=cache, device=device)
    bags.table_weights()[0].zero_()
    batches, offsets = torch.randint(200, (THREADS, 10, 48)), torch.arange(0, 49, 4, device=device)
    on_device = batches.to(device)

    def train(number):
        for indices in on_device[number]:
            bags(indices, offsets).sum().backward()

    with runs_on("triton" if device == "cuda" else "torch"):
        in_threads(train, device)
    lookups = batches.flatten().bincount(minlength=200)
    assert torch.equal(bags.table_weights()[0].cpu(), -lookups[:, None].float().expand(-1, 16))


@pytest.mark.compiler
def test_no_thread_launches_a_kernel_that_another_is_still_loading():
    pytest.importorskip("triton")
    from halfwide.gemm.kernels.portable import matmul
    from tests.support.stand_in import stand_in_gpu

    x, loading, overlaps = rand(4, 64), [], []
    with stand_in_gpu("sm_80", lambda launch: overlaps.append(len(loading))) as gpu:
        stock_load = gpu.utils.load_binary

        def load_slowly(*arguments):
            loading.append(arguments)
            time.sleep(0.2)
            return stock_load(*loading.pop())

        hw.linear(x, x)  # now it is on disk, and the threads will all be done compiling long before it is loaded
        gpu.utils.load_binary = load_slowly
        del matmul.device_caches[gpu.device]
        plans.cache.clear()
        in_threads(lambda number: hw.linear(x, x), "cpu")
    assert overlaps == [0] * (1 + THREADS)


@pytest.mark.gpu
def test_a_step_stays_in_its_stream_and_never_waits(workload):
    step, twin = seeded_step(workload, "cuda"), seeded_step(workload, "cuda")
    fresh, x = rand(304, FEATURES, device="cuda"), rand(304, FEATURES, device="cuda")
    with on_kernels("cuda"), runs_on("triton"):
        wanted = [twin(fresh) for _ in range(2)]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), no_waiting():
            torch.cuda._sleep(200_000_000)  # a launch in any other stream would now run too early
            x.copy_(fresh)
            found = [step(x) for _ in range(2)]
        torch.cuda.synchronize()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
