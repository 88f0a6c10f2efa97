"""On every Triton, each embedding kernel compiles to about what it does on 3.6, under which it was tuned.

Its speed rests on layouts that Triton picks, and a wrong one still gives right results. It shows here, as more
registers, shuffles or LDS operations. `embedding/kernels/axes.py` is the first place to look.

After changing a kernel, run this under Triton 3.6, and copy the counts that it reports into RECORDED.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide.bench.embedding.workloads import WORKLOADS
from halfwide.dispatch.launcher import make_launcher
from halfwide.dispatch.toolchain import triton_release
from halfwide.testing.embedding import cases
from tests.support.bags import planned_as_large, planned_for_large_tables
from tests.support.checks import runs_on
from tests.support.costs import Costs, costs_of, load_bursts
from tests.support.kernels import launchable_kernels
from tests.support.stand_in import stand_in_gpu

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("stock_torch")]

LIMIT = 1.15
BAR = "registers", "shuffles", "lds"
# These take most of a step's time, so they are held to the other counts too.
HEAVY = "pool_bags", "dot_bags", "update_blocks", "update_hot_rows", "scatter_digits", "merge_tiles"
# The most that a newer Triton may reach where it misses the bar. docs/hardware.md has the assembly behind each.
EXCEPTIONS = {
    ("sm_90", "large", "repair_offsets"): {"registers": 59},
    ("gfx942", "large", "span_maxima"): {"registers": 14},
    ("gfx942", "large", "reduce_superblocks"): {"registers": 60, "shuffles": 14},
    ("gfx942", "narrow", "dot_bags"): {"lds": 18},
    ("gfx942", "lru", "flush_lines"): {"registers": 38},
    ("gfx1100", "large", "reduce_superblocks"): {"registers": 53},
    ("gfx1100", "narrow", "dot_bags"): {"registers": 92},
}


def train_on_workload(workload, weighted=False):
    types = {"dtype": workload.dtype, "out_dtype": workload.out_dtype}
    indices = torch.zeros(workload.lookups, dtype=torch.int64)
    offsets = torch.arange(0, workload.lookups + 1, workload.bag)
    sample_weights = torch.ones(workload.lookups, requires_grad=True) if weighted else None
    bags = hw.nn.EmbeddingBags(workload.tables, hw.optim.RowwiseAdagrad(), device="meta", **types)
    pooled = bags.to_empty(device="cpu")(indices, offsets, sample_weights)
    pooled.backward(torch.empty_like(pooled))


def train_on_case(**settings):
    """Small tables and a small batch, with the plans of large ones."""
    case = cases.BagCase(((4096, 128),) * 2, "rowwise_adagrad", dtype=torch.float16, **settings)
    with planned_as_large(), planned_for_large_tables():
        bags = cases.make_bags(case, "cpu")
        out = bags(*cases.make_batch(case, "cpu")[:2])
        out.backward(torch.empty_like(out))
        bags.flush()


_LARGE = replace(WORKLOADS["uniform fp16/bf16"], rows=2**18 + 1)  # just over 2 GiB, as real tables are
STEPS = {
    "large": partial(train_on_workload, _LARGE),
    "weighted": partial(train_on_workload, _LARGE, weighted=True),
    "narrow": partial(train_on_workload, replace(_LARGE, widths=(16,) * 32, rows=2**16), weighted=True),
    "mixed": partial(train_on_workload, replace(WORKLOADS["zipf mixed dims"], rows=2**18)),
    "small": partial(train_on_workload, WORKLOADS["small batch"]),
    "unpooled": partial(train_on_case, pooling="none"),
    "lru": partial(train_on_case, locations="cached", algorithm="lru"),
    "lfu": partial(train_on_case, locations="cached", algorithm="lfu"),
}
# For each of the kernel's binaries in the step: registers, shuffles, LDS operations, barriers, spills, global accesses.
RECORDED = {
    ("sm_90", "large", "span_maxima"): [Costs(17, 5, 4, 2, 0, 5)],
    ("sm_90", "large", "repair_offsets"): [Costs(51, 21, 17, 10, 0, 20)],
    ("sm_90", "large", "list_lookups"): [Costs(40, 9, 20, 11, 0, 57)],
    ("sm_90", "large", "count_digits"): [Costs(31, 4, 28, 4, 0, 47), Costs(32, 0, 24, 2, 0, 24)],
    ("sm_90", "large", "scan_counts"): [Costs(64, 32, 132, 3, 0, 7)],
    ("sm_90", "large", "scatter_digits"): [Costs(96, 10, 129, 6, 0, 67), Costs(102, 10, 129, 6, 0, 69)],
    ("sm_90", "large", "pool_bags"): [Costs(72, 68, 5, 1, 0, 30)],
    ("sm_90", "large", "update_blocks"): [Costs(80, 103, 0, 3, 0, 77)],
    ("sm_90", "large", "reduce_superblocks"): [Costs(32, 10, 22, 7, 0, 20)],
    ("sm_90", "large", "update_hot_rows"): [Costs(140, 40, 0, 0, 0, 50)],
    ("sm_90", "small", "sort_tiles"): [Costs(28, 78, 36, 17, 0, 3)],
    ("sm_90", "small", "merge_tiles"): [Costs(32, 11, 16, 11, 0, 48)],
    ("sm_90", "small", "pool_bags"): [Costs(86, 52, 18, 5, 0, 34)],
    ("sm_90", "small", "update_blocks"): [Costs(79, 35, 0, 3, 0, 56)],
    ("sm_90", "weighted", "dot_bags"): [Costs(64, 18, 0, 0, 0, 22)],
    ("sm_90", "unpooled", "copy_rows"): [Costs(45, 16, 0, 0, 0, 16)],
    ("sm_90", "lru", "flush_lines"): [Costs(57, 4, 14, 7, 0, 29), Costs(57, 4, 14, 7, 0, 37)],
    ("sm_90", "lru", "admit_rows"): [Costs(112, 153, 88, 9, 0, 75)],
    ("sm_90", "lru", "scan_regions"): [Costs(55, 17, 14, 5, 0, 19)],
    ("sm_90", "lru", "order_transfers"): [Costs(30, 0, 0, 0, 0, 18)],
    ("sm_90", "lru", "evict_rows"): [Costs(54, 0, 0, 1, 0, 30)],
    ("sm_90", "lru", "sweep_host"): [Costs(64, 0, 0, 0, 18, 34)],
    ("sm_90", "lru", "probe_rows"): [Costs(48, 58, 67, 32, 0, 20)],
    ("sm_90", "lru", "find_lines"): [Costs(48, 28, 38, 10, 0, 14), Costs(48, 24, 34, 7, 0, 14)],
    ("sm_90", "lfu", "admit_rows"): [Costs(120, 175, 88, 9, 0, 86)],
    ("sm_90", "lfu", "count_lookups"): [Costs(24, 0, 0, 0, 0, 7)],
    ("sm_90", "narrow", "dot_bags"): [Costs(96, 12, 20, 3, 0, 41)],
    ("gfx942", "large", "span_maxima"): [Costs(11, 10, 4, 2, 0, 5)],
    ("gfx942", "large", "repair_offsets"): [Costs(40, 37, 22, 10, 0, 20)],
    ("gfx942", "large", "list_lookups"): [Costs(29, 21, 16, 11, 0, 23)],
    ("gfx942", "large", "pool_bags"): [Costs(72, 72, 37, 0, 0, 25)],
    ("gfx942", "large", "update_blocks"): [Costs(113, 146, 74, 0, 0, 52)],
    ("gfx942", "large", "reduce_superblocks"): [Costs(44, 12, 14, 5, 0, 10)],
    ("gfx942", "large", "update_hot_rows"): [Costs(131, 60, 38, 0, 0, 32)],
    ("gfx942", "small", "sort_tiles"): [Costs(18, 110, 44, 9, 0, 3)],
    ("gfx942", "small", "merge_tiles"): [Costs(35, 23, 16, 11, 0, 46)],
    ("gfx942", "small", "pool_bags"): [Costs(88, 48, 37, 0, 0, 29)],
    ("gfx942", "small", "update_blocks"): [Costs(76, 86, 30, 0, 0, 39)],
    ("gfx942", "weighted", "dot_bags"): [Costs(57, 14, 2, 0, 0, 16)],
    ("gfx942", "unpooled", "copy_rows"): [Costs(43, 16, 16, 0, 0, 16)],
    ("gfx942", "lru", "flush_lines"): [Costs(32, 6, 4, 4, 0, 28), Costs(64, 6, 4, 4, 0, 36)],
    ("gfx942", "lru", "admit_rows"): [Costs(92, 176, 158, 0, 0, 69)],
    ("gfx942", "lru", "scan_regions"): [Costs(57, 24, 23, 5, 0, 19)],
    ("gfx942", "lru", "order_transfers"): [Costs(22, 0, 0, 0, 0, 16)],
    ("gfx942", "lru", "evict_rows"): [Costs(46, 0, 0, 1, 0, 28)],
    ("gfx942", "lru", "sweep_host"): [Costs(62, 0, 0, 0, 0, 32)],
    ("gfx942", "lru", "probe_rows"): [Costs(90, 158, 59, 32, 0, 28)],
    ("gfx942", "lru", "find_lines"): [Costs(85, 104, 25, 10, 0, 22), Costs(85, 96, 21, 7, 0, 22)],
    ("gfx942", "lfu", "admit_rows"): [Costs(94, 214, 160, 0, 0, 80)],
    ("gfx942", "lfu", "count_lookups"): [Costs(14, 0, 0, 0, 0, 7)],
    ("gfx942", "narrow", "dot_bags"): [Costs(96, 15, 13, 0, 0, 29)],
    ("gfx1100", "large", "span_maxima"): [Costs(9, 11, 4, 2, 0, 5)],
    ("gfx1100", "large", "repair_offsets"): [Costs(38, 39, 23, 10, 0, 20)],
    ("gfx1100", "large", "list_lookups"): [Costs(27, 21, 18, 11, 0, 23)],
    ("gfx1100", "large", "pool_bags"): [Costs(65, 52, 5, 0, 0, 25)],
    ("gfx1100", "large", "update_blocks"): [Costs(113, 138, 56, 0, 0, 67)],
    ("gfx1100", "large", "reduce_superblocks"): [Costs(45, 14, 21, 7, 0, 10)],
    ("gfx1100", "large", "update_hot_rows"): [Costs(142, 50, 22, 0, 0, 34)],
    ("gfx1100", "small", "sort_tiles"): [Costs(23, 100, 37, 17, 0, 3)],
    ("gfx1100", "small", "merge_tiles"): [Costs(31, 23, 16, 11, 0, 45)],
    ("gfx1100", "small", "pool_bags"): [Costs(88, 36, 21, 0, 0, 29)],
    ("gfx1100", "small", "update_blocks"): [Costs(58, 68, 10, 0, 0, 40)],
    ("gfx1100", "weighted", "dot_bags"): [Costs(49, 12, 2, 0, 0, 16)],
    ("gfx1100", "unpooled", "copy_rows"): [Costs(50, 16, 16, 0, 0, 16)],
    ("gfx1100", "lru", "flush_lines"): [Costs(36, 6, 8, 7, 0, 28), Costs(94, 6, 8, 7, 0, 36)],
    ("gfx1100", "lru", "admit_rows"): [Costs(91, 133, 154, 0, 0, 69)],
    ("gfx1100", "lru", "scan_regions"): [Costs(64, 23, 25, 5, 0, 19)],
    ("gfx1100", "lru", "order_transfers"): [Costs(19, 0, 0, 0, 0, 16)],
    ("gfx1100", "lru", "evict_rows"): [Costs(44, 0, 0, 1, 0, 28)],
    ("gfx1100", "lru", "sweep_host"): [Costs(62, 0, 0, 0, 0, 32)],
    ("gfx1100", "lru", "probe_rows"): [Costs(57, 100, 55, 32, 0, 19)],
    ("gfx1100", "lru", "find_lines"): [Costs(52, 41, 21, 10, 0, 14), Costs(51, 32, 17, 7, 0, 14)],
    ("gfx1100", "lfu", "admit_rows"): [Costs(95, 159, 156, 0, 0, 80)],
    ("gfx1100", "lfu", "count_lookups"): [Costs(9, 0, 0, 0, 0, 7)],
    ("gfx1100", "narrow", "dot_bags"): [Costs(68, 14, 21, 0, 0, 27)],
}


def compile_kernel(target, step, name):
    """A launch of each binary that one kernel has in a training step. The step's other kernels are not compiled."""

    def launcher_of(kernel, *arguments):
        return make_launcher(kernel, *arguments) if kernel.__name__ == name else lambda *arguments: None

    only_this_kernel = mock.patch("halfwide.embedding.launch.common.make_launcher", launcher_of)
    with stand_in_gpu(target) as gpu, only_this_kernel, runs_on("triton"):
        STEPS[step]()
    return list({launch.binary: launch for launch in gpu.launches}.values())


def exceeding(costs, others, fields):
    return [field for field in fields if getattr(costs, field) > LIMIT * getattr(others, field)]


@pytest.mark.parametrize(("target", "step", "kernel"), RECORDED)
def test_a_kernel_costs_about_what_it_does_on_triton_3_6(target, step, kernel):
    fields = Costs._fields if kernel in HEAVY else BAR
    allowed = {} if triton_release() == (3, 6) else EXCEPTIONS.get((target, step, kernel), {})
    for launch, recorded in zip(compile_kernel(target, step, kernel), RECORDED[target, step, kernel], strict=True):
        costs = costs_of(launch)
        over = [field for field in exceeding(costs, recorded, fields) if getattr(costs, field) > allowed.get(field, 0)]
        assert not over, f"{costs}, against {recorded}"
        if triton_release() == (3, 6):
            assert not exceeding(recorded, costs, fields), f"the record is too generous: {costs}"


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx1100"])
def test_no_kernel_is_left_out(target):
    kernels = [kernel for kernel in launchable_kernels() if kernel.__module__.startswith("halfwide.embedding.")]
    wanted = {kernel.__name__ for kernel in kernels if target == "sm_90" or not kernel.__module__.endswith(".radix")}
    assert {kernel for own_target, _, kernel in RECORDED if own_target == target} == wanted


def test_pooling_of_mixed_widths_issues_an_iteration_s_loads_before_it_uses_any():
    """Its tiles have 6 or 8 loads in a lane. ptxas is free to interleave them with their uses, which no count shows."""
    assert set(load_bursts(compile_kernel("sm_90", "mixed", "pool_bags")[-1])) == {6, 8}


@pytest.mark.parametrize(("target", "hint"), [("sm_90", "evict_first"), ("gfx942", " nt"), ("gfx1100", " slc dlc")])
def test_the_update_streams_its_rows_and_nothing_else(target, hint):
    """A lane has two vectors of a row, which it loads and stores once. The gradient should stay in L2."""
    (launch,) = compile_kernel(target, "large", "update_blocks")
    hinted = [line for line in launch.assembly.splitlines() if hint in line]
    assert sum("ld.global" in line or "global_load" in line for line in hinted) == 2
    assert sum("st.global" in line or "global_store" in line for line in hinted) == 2
