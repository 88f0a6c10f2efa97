"""Batches of ever new sizes leave memory flat, and need few plans and kernels."""

import contextlib
import gc
import random
import sys
import time

import pytest
import torch

import halfwide as hw
from halfwide.dispatch import descriptors, plans
from halfwide.embedding import steps as table_steps
from halfwide.head import repeats
from tests.stress.workloads import FEATURES, seeded_step
from tests.support.checks import rand

STEPS, STEPS_ON_A_STAND_IN, STEPS_ON_THE_CPU = 10_000, 4_000, 1_500
MOST_TOKENS = 2_048
CACHE_SIZE = 128  # of plans and of descriptors, so that both are full by the end of the warm-up
MOST_PLANS = 36  # of the ops whose plans go by powers of two
MOST_COMPOSED_PLANS = 96  # for each of 12 powers: a layer's two passes, and their six grouped GEMMs
MOST_KERNELS = 24


@pytest.fixture(autouse=True)
def _small_caches(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", CACHE_SIZE)
    monkeypatch.setattr(repeats, "MAX_KNOWN", CACHE_SIZE)
    monkeypatch.setattr(table_steps, "MAX_RECORDED", 4)  # only a size that recurs is recorded, so these fill slowly
    monkeypatch.setattr(descriptors, "MAX_ENCODINGS", CACHE_SIZE)


def tensor_bytes(device):
    if device == "cuda":
        time.sleep(0.1)  # autograd's thread drops its last results after it has handed them over
        return torch.cuda.memory_allocated()
    tensors = (value for value in gc.get_objects() if type(value) is torch.Tensor and not value.is_sparse)
    # `torch.compile` keeps the tensors that it traced with. They hold no memory, and may have no size.
    return sum(tensor.nbytes for tensor in tensors if not torch._is_functional_tensor(tensor))


def token_counts(steps):
    """Small and large ones alike, for a warm-up and for the rest, which keeps meeting new ones."""
    draw = random.Random(0)
    counts = [round(MOST_TOKENS ** draw.random()) for _ in range(steps)]
    warm_up, rest = counts[: steps // 5], counts[steps // 5 :]
    assert len(set(rest) - set(warm_up)) > steps // 20
    return warm_up, rest


def long_run(workload, device, steps=STEPS):
    """Return how many of Python's memory blocks a step kept, on average."""
    step, x, held = seeded_step(workload, device), rand(MOST_TOKENS, FEATURES, device=device), []
    for part in token_counts(steps):
        for tokens in part:
            step(x[:tokens])
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4096 of the names that torch's C++ makes for its lookups
        held.append((tensor_bytes(device), sys.getallocatedblocks()))
    (early_bytes, early_blocks), (late_bytes, late_blocks) = held
    assert late_bytes == early_bytes
    assert len(plans.cache) <= CACHE_SIZE
    is_composed = any(plan.call.route == "composed" for plan in plans.cache.values())
    most_plans = MOST_COMPOSED_PLANS if is_composed else MOST_PLANS
    assert sum(plan.call.op != "mm" for plan in plans.cache.values()) <= most_plans
    return (late_blocks - early_blocks) / len(part)


@contextlib.contextmanager
def few_kernels():
    from triton import knobs

    loaded = []

    def note(module, function, name, files, kernel_hash):
        loaded.append(name)

    knobs.runtime.kernel_load_start_hook.add(note)
    try:
        yield
    finally:
        knobs.runtime.kernel_load_start_hook.remove(note)
    assert len(loaded) <= MOST_KERNELS, loaded


@pytest.mark.stress
def test_on_the_cpu(workload):
    assert long_run(workload, "cpu", STEPS_ON_THE_CPU) < 0.5  # any leak would keep a block for each step


@pytest.mark.stress
def test_compiled_for_an_h100(workload):
    """The kernels are compiled and launched, but nothing runs."""
    pytest.importorskip("triton")
    from tests.support.stand_in import stand_in_gpu

    with few_kernels(), stand_in_gpu("sm_90", lambda launch: gpu.launches.clear()) as gpu:
        assert long_run(workload, "cpu", STEPS_ON_A_STAND_IN) < 0.5
        assert {plan.call.route for plan in plans.cache.values()} == {"triton"}


@pytest.mark.gpu
def test_on_a_gpu(workload):
    with few_kernels(), hw.options(route="triton"):
        long_run(workload, "cuda")
        assert {plan.call.route for plan in plans.cache.values()} == {"triton"}


def test_a_step_leaves_no_tensor_to_the_garbage_collector(workload, device):
    step, x = seeded_step(workload, device), rand(40, FEATURES, device=device)
    step(x)
    gc.collect()
    gc.disable()
    try:
        before = tensor_bytes(device)
        step(x)
        assert tensor_bytes(device) == before
    finally:
        gc.enable()
