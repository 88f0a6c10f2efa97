"""Small Triton kernels in the simulator: planted faults beside their right twins, and the language's main features."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import halfwide as hw
from halfwide import hardware
from tests.amd.targets import TARGETS, simulate
from tools.simulator import Fault

pytestmark = pytest.mark.simulator


@pytest.fixture(params=TARGETS)
def target(request):
    with simulate(request.param):
        yield request.param


@triton.jit
def copy(x, out, count, MASK_LOAD: tl.constexpr, MASK_STORE: tl.constexpr):
    cells = tl.arange(0, 128)
    tl.store(
        out + cells, tl.load(x + cells, cells < count if MASK_LOAD else None), cells < count if MASK_STORE else None
    )


def test_a_missing_mask(target):
    x, storage = torch.randn(100), torch.zeros(128)
    copy[(1,)](x, storage[:100], 100, True, True)
    assert torch.equal(storage[:100], x)
    for masks in ((False, True), (True, False)):
        with pytest.raises(Fault, match="outside every tensor"):
            copy[(1,)](x, storage[:100], 100, *masks)
    assert not storage[100:].any()


@triton.jit
def reverse(exchange, out, SIZE: tl.constexpr, BARRIER: tl.constexpr):
    cells = tl.arange(0, SIZE)
    tl.store(exchange + cells, cells)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + cells, tl.load(exchange + SIZE - 1 - cells))


def reversed_range(size, barrier):
    exchange, out = torch.full((2, size), -1, dtype=torch.int32)
    reverse[(1,)](exchange, out, size, barrier, num_warps=4)
    return out.tolist()


def test_a_missing_barrier(target):
    assert reversed_range(256, barrier=True) == list(range(255, -1, -1))
    with pytest.raises(Fault, match="no barrier"):
        reversed_range(256, barrier=False)


def test_a_missing_barrier_that_only_narrow_waves_need():
    with simulate("gfx942"):
        assert reversed_range(64, barrier=False) == list(range(63, -1, -1))
    with simulate("gfx1100"), pytest.raises(Fault, match="no barrier"):
        reversed_range(64, barrier=False)


@pytest.mark.parametrize("name", TARGETS)
def test_a_gemm_without_the_barriers_that_triton_gave_it(name):
    with simulate(name) as gpu:
        assert (hw.mm(torch.ones(16, 256).half(), torch.ones(256, 64).half()) == 256).all()
        (launch,) = gpu.launches
        with pytest.raises(Fault, match=r"LDS .* no barrier"):
            gpu.execute(replace(launch, assembly=re.sub(r"\bs_barrier.*", "", launch.assembly)))


@triton.jit
def fetch_row(table, index, out, INDEX: tl.constexpr):
    columns = tl.arange(0, 64)
    tl.store(out + columns, tl.load(table + tl.load(index).to(INDEX) * 64 + columns))


def test_an_int32_overflow(target):
    table, out = torch.empty(2**25 + 1, 64, dtype=torch.uint8), torch.zeros(64, dtype=torch.uint8)
    table[-1] = torch.arange(64)
    last = torch.tensor([2**25], dtype=torch.int32)
    fetch_row[(1,)](table, last, out, tl.int64)
    assert out.tolist() == list(range(64))
    with pytest.raises(Fault, match="outside every tensor"):
        fetch_row[(1,)](table, last, out, tl.int32)


@triton.jit
def butterfly_sum(x, out, LANES: tl.constexpr, STEPS: tl.constexpr):
    shuffle: tl.constexpr = "ds_bpermute_b32 $0, $1, $2\ns_waitcnt lgkmcnt(0)"
    lane = tl.arange(0, LANES)
    total = tl.load(x + lane)
    for step in tl.static_range(STEPS):
        partner = (lane ^ (1 << step)) * 4
        total += tl.inline_asm_elementwise(shuffle, "=v,v,v", [partner, total], tl.int32, is_pure=False, pack=1)
    tl.store(out + lane, total)


def test_a_reduction_over_half_a_wave(target):
    lanes = hardware.from_target(target).wave_size

    def sums_of_ones(steps):
        out = torch.zeros(lanes, dtype=torch.int32)
        butterfly_sum[(1,)](torch.ones_like(out), out, lanes, steps, num_warps=1)
        return set(out.tolist())

    assert sums_of_ones(steps=lanes.bit_length() - 1) == {lanes}
    assert sums_of_ones(steps=5) == {32}  # written for 32 lanes, so half of the sum on CDNA


@triton.jit
def row_statistics(x, logsumexp, best, ordered, running, SIZE: tl.constexpr):
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    cells = row * SIZE + tl.arange(0, SIZE)
    values = tl.load(x + cells)
    top = tl.max(values)
    tl.store(logsumexp + row, top + tl.log(tl.sum(tl.exp(values - top))))
    tl.store(best + row, tl.argmax(values, 0))
    tl.store(ordered + cells, tl.sort(values))
    tl.store(running + cells, tl.cumsum((values > 0).to(tl.int32), 0))


def test_reductions_scans_and_sorting_across_waves(target):
    x = torch.randn(6, 256)
    logsumexp, ordered = torch.empty(6), torch.empty(6, 256)
    best, running = torch.zeros(6, dtype=torch.int64), torch.zeros(6, 256, dtype=torch.int64)
    row_statistics[(2, 3)](x, logsumexp, best, ordered, running, 256)
    torch.testing.assert_close(logsumexp, x.logsumexp(1))
    assert torch.equal(best, x.argmax(1))
    assert torch.equal(ordered, x.sort(1).values)
    assert torch.equal(running, (x > 0).cumsum(1))


@triton.jit
def scatter(keys, values, totals, largest, count, buckets):
    cells = tl.program_id(0) * 128 + tl.arange(0, 128)
    key = tl.load(keys + cells, cells < count)
    tl.atomic_add(totals + key % buckets, tl.load(values + cells, cells < count), cells < count)
    tl.atomic_max(largest + key % buckets, key, cells < count)


def test_atomics_and_64_bit_division(target):
    keys, values = torch.randint(2**45, (200,)), torch.randint(100, (200,)).float()
    totals, largest = torch.zeros(7), torch.zeros(7, dtype=torch.int64)
    scatter[(2,)](keys, values, totals, largest, 200, 7)
    assert torch.equal(totals, torch.zeros(7).index_add(0, keys % 7, values))
    assert torch.equal(largest, torch.zeros_like(largest).scatter_reduce(0, keys % 7, keys, "amax"))


@triton.jit
def scale_through_pointer(pointers, divisor):
    cells = tl.load(pointers).to(tl.pointer_type(tl.float32)) + tl.arange(0, 16)
    tl.store(cells, tl.div_rn(tl.load(cells), divisor))


@pytest.mark.parametrize("name", TARGETS)
def test_a_tensor_behind_a_pointer_must_be_declared(name):
    """The spare waves load these 16 elements too, which is a race but a harmless one."""
    x = torch.randn(16)
    pointers, quotient = torch.tensor([x.data_ptr()]), x / 3
    with simulate(name), pytest.raises(Fault, match="outside every tensor"):
        scale_through_pointer[(1,)](pointers, 3.0)
    with simulate(name, reachable=[x]):
        scale_through_pointer[(1,)](pointers, 3.0)
    assert torch.equal(x, quotient)


def test_a_binary_for_another_target_is_a_fault():
    with simulate("gfx90a") as gpu:
        reversed_range(256, barrier=True)
    with simulate("gfx1100") as other, pytest.raises(Fault, match=r"gfx90a.*gfx1100"):
        other.execute(gpu.launches[0])
