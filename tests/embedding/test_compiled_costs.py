"""On every Triton, the heavy embedding kernels compile to about what they do on 3.6, under which they were tuned.

Their speed rests on layouts that Triton picks, and a wrong one still gives right results. It shows here, as more
registers, shuffles or LDS operations. `embedding/kernels/axes.py` is the first place to look.

After changing a kernel, run this under Triton 3.6, and copy the counts that it reports into RECORDED.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide.bench.embedding.workloads import WORKLOADS
from halfwide.dispatch.launcher import make_launcher
from halfwide.dispatch.toolchain import triton_release
from tests.support.checks import runs_on
from tests.support.costs import Costs, costs_of, load_bursts
from tests.support.stand_in import stand_in_gpu

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("stock_torch")]

LIMIT = 1.15
_LARGE = replace(WORKLOADS["uniform fp16/bf16"], rows=2**18 + 1)  # just over 2 GiB, as real tables are
# A workload, and whether it has per-sample weights.
STEPS = {
    "large": (_LARGE, False),
    "weighted": (_LARGE, True),
    "mixed": (replace(WORKLOADS["zipf mixed dims"], rows=2**18), False),
    "small": (WORKLOADS["small batch"], False),
}
# Registers, shuffles, LDS operations, barriers, spills and global accesses.
RECORDED = {
    ("sm_90", "large", "pool_bags"): Costs(72, 68, 5, 1, 0, 30),
    ("sm_90", "large", "update_blocks"): Costs(80, 103, 0, 3, 0, 81),
    ("sm_90", "large", "update_hot_rows"): Costs(140, 40, 0, 0, 0, 50),
    ("sm_90", "large", "scatter_digits"): Costs(112, 10, 126, 5, 0, 52),
    ("sm_90", "weighted", "dot_bags"): Costs(64, 18, 0, 0, 0, 22),
    ("sm_90", "small", "pool_bags"): Costs(84, 52, 18, 5, 0, 34),
    ("sm_90", "small", "merge_tiles"): Costs(32, 11, 16, 11, 0, 48),
    ("sm_90", "small", "update_blocks"): Costs(79, 35, 0, 3, 0, 56),
    ("gfx942", "large", "pool_bags"): Costs(72, 72, 37, 0, 0, 25),
    ("gfx942", "large", "update_blocks"): Costs(113, 146, 74, 0, 0, 52),
    ("gfx942", "large", "update_hot_rows"): Costs(131, 60, 38, 0, 0, 32),
    ("gfx942", "weighted", "dot_bags"): Costs(57, 14, 2, 0, 0, 16),
    ("gfx942", "small", "pool_bags"): Costs(88, 48, 37, 0, 0, 29),
    ("gfx942", "small", "merge_tiles"): Costs(35, 23, 16, 11, 0, 46),
    ("gfx942", "small", "update_blocks"): Costs(76, 86, 30, 0, 0, 39),
    ("gfx1100", "large", "pool_bags"): Costs(65, 52, 5, 0, 0, 25),
    ("gfx1100", "large", "update_blocks"): Costs(113, 138, 56, 0, 0, 67),
    ("gfx1100", "large", "update_hot_rows"): Costs(142, 50, 22, 0, 0, 34),
    ("gfx1100", "weighted", "dot_bags"): Costs(49, 12, 2, 0, 0, 16),
    ("gfx1100", "small", "pool_bags"): Costs(88, 36, 21, 0, 0, 29),
    ("gfx1100", "small", "merge_tiles"): Costs(31, 23, 16, 11, 0, 45),
    ("gfx1100", "small", "update_blocks"): Costs(58, 68, 10, 0, 0, 40),
}


def compile_kernel(target, step, name):
    """The launch of one kernel in a training step. The step's other kernels are not compiled."""
    workload, weighted = STEPS[step]

    def launcher_of(kernel, *arguments):
        return make_launcher(kernel, *arguments) if kernel.__name__ == name else lambda *arguments: None

    types = {"dtype": workload.dtype, "out_dtype": workload.out_dtype}
    indices = torch.zeros(workload.lookups, dtype=torch.int64)
    offsets = torch.arange(0, workload.lookups + 1, workload.bag)
    sample_weights = torch.ones(workload.lookups, requires_grad=True) if weighted else None
    only_this_kernel = mock.patch("halfwide.embedding.launch.common.make_launcher", launcher_of)
    with stand_in_gpu(target) as gpu, only_this_kernel, runs_on("triton"):
        bags = hw.nn.EmbeddingBags(workload.tables, hw.optim.RowwiseAdagrad(), device="meta", **types)
        pooled = bags.to_empty(device="cpu")(indices, offsets, sample_weights)
        pooled.backward(torch.empty_like(pooled))
    return gpu.launches[-1]


def exceeding(costs, others):
    return [field for field in Costs._fields if getattr(costs, field) > LIMIT * getattr(others, field)]


@pytest.mark.parametrize(("target", "step", "kernel"), RECORDED)
def test_a_kernel_costs_about_what_it_does_on_triton_3_6(target, step, kernel):
    recorded = RECORDED[target, step, kernel]
    costs = costs_of(compile_kernel(target, step, kernel))
    assert not exceeding(costs, recorded), f"{costs}, against {recorded}"
    if triton_release() == (3, 6):
        assert not exceeding(recorded, costs), f"the record is too generous: {costs}"


def test_pooling_of_mixed_widths_issues_an_iteration_s_loads_before_it_uses_any():
    """Its tiles have 6 or 8 loads in a lane. ptxas is free to interleave them with their uses, which no count shows."""
    assert set(load_bursts(compile_kernel("sm_90", "mixed", "pool_bags"))) == {6, 8}


@pytest.mark.parametrize(("target", "hint"), [("sm_90", "evict_first"), ("gfx942", " nt"), ("gfx1100", " slc dlc")])
def test_the_update_streams_its_rows_and_nothing_else(target, hint):
    """A lane has two vectors of a row, which it loads and stores once. The gradient should stay in L2."""
    hinted = [line for line in compile_kernel(target, "large", "update_blocks").assembly.splitlines() if hint in line]
    assert sum("ld.global" in line or "global_load" in line for line in hinted) == 2
    assert sum("st.global" in line or "global_store" in line for line in hinted) == 2
