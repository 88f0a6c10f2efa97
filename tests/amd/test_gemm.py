"""What the GEMM kernels promise beyond a right result for each case."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl

from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.testing.judging import relative_error
from halfwide.tiling.operands import HALF_TYPES
from tests.amd.gemm_cases import cases_for, config_table, large_cases, large_table, planned
from tests.amd.targets import TARGETS, preferring, simulate, tensor_accesses
from tests.support.checks import check_case, moved, runs_on

pytestmark = pytest.mark.simulator


def form(config):
    """A tile, and whether it is chunked and split."""
    return replace(config, k_chunk=min(config.k_chunk, 1))


def is_ragged(case, tile):
    """A tile of one or two rows is never part empty."""
    return (case.m % tile.block_m or tile.block_m <= 2) and case.n % tile.block_n and case.k > tile.block_k


@pytest.mark.parametrize("target", TARGETS)
def test_no_tile_is_left_out_in_any_form(target):
    rows = {1, 2**14, *(rows for rows, _ in config_table(target))}
    sweep = itertools.product(rows, (8, 320, 50000), (64, 4096, 2**16), (False, True), HALF_TYPES)
    shipped = {form(planned(Case(m, n, k, dtype, precise=precise), target)) for m, n, k, precise, dtype in sweep}
    assert shipped >= {tile for _, tile in config_table(target)}
    simulated = {form(config) for case in cases_for(target) if is_ragged(case, config := planned(case, target))}
    simulated |= {tile for case, tile in large_cases(target) if is_ragged(case, tile)}
    assert not shipped - simulated


def check_operands(case, operands):
    exact = cases.exact(case, operands)
    with runs_on("triton"):
        result = cases.run(case, operands)
    assert relative_error(result, exact) <= cases.tolerance(case, "triton")


@pytest.mark.parametrize("target", TARGETS)
def test_storages_over_2_gib_get_another_binary(target):
    case = Case(40, 80, 272, out="rows", beta=1.0)
    small = cases.make(case, "cpu")
    a, b, out = (moved(matrix, matrix.stride(), 2**30) for matrix in (small.a, small.b, small.out))
    with simulate(target) as gpu:
        check_operands(case, small)
        check_operands(case, cases.Operands(a, b, None, out))
    usual, large = gpu.launches
    assert usual.binary != large.binary
    assert "buffer" in tensor_accesses(usual)
    assert tensor_accesses(large) == {"global"}
    assert torch.equal(out, small.out)


@pytest.mark.parametrize("target", TARGETS)
def test_operands_with_rows_2_to_the_30_apart(target):
    case = Case(3, 3, 272)
    a, b, _, _ = cases.make(case, "cpu")
    with simulate(target) as gpu:
        check_operands(case, cases.Operands(moved(a, (2**30, 1)), moved(b, (1, 2**30)), None, None))
    (launch,) = gpu.launches
    assert launch.arguments[launch.kernel.arg_names.index("INDEX")] == tl.int64


@pytest.mark.parametrize(("k", "last_kernel"), [(80, "matmul"), (2064, "reduce_splits")])
@pytest.mark.parametrize("target", TARGETS)
def test_an_output_with_rows_2_to_the_30_apart(target, k, last_kernel):
    case = Case(3, 48, k, torch.float16, torch.float16, out="rows", beta=1.0)
    operands = cases.make(case, "cpu")
    with simulate(target) as gpu:
        check_operands(case, operands._replace(out=moved(operands.out, (2**30, 1))))
    assert gpu.launches[-1].name == last_kernel


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_a_row_has_the_same_bits_in_every_batch(target, precise):
    sizes = [1, *(rows for rows, _ in config_table(target))]
    dtype, bias = (torch.float16, None) if precise else (torch.bfloat16, torch.bfloat16)
    case = Case(max(sizes), 48, 272, dtype, bias=bias, precise=precise, batch_invariant=True)
    operands = cases.make(case, "cpu")
    with simulate(target), runs_on("triton") as calls:
        # Batches that end together, so that a row's place in its tile changes too.
        *batches, whole = (cases.run(case, operands._replace(a=operands.a[-rows:])) for rows in sizes)
    assert len({call.config for call in calls}) > 1
    assert relative_error(whole, cases.exact(case, operands)) <= cases.tolerance(case, "triton")
    assert all(torch.equal(batch, whole[-len(batch) :]) for batch in batches)


@pytest.mark.parametrize(("target", "tile"), [(t, tile) for t in TARGETS for tile in large_table(t)], ids=str)
def test_a_large_tile_gives_a_row_the_bits_that_it_has_alone_even_from_storages_over_2_gib(target, tile):
    case = Case(tile.block_m - 5, tile.block_n - 16, 3 * tile.block_k + 16, torch.float16, batch_invariant=True)
    operands = cases.make(case, "cpu")
    a, b = (moved(matrix, matrix.stride(), 2**30) for matrix in (operands.a, operands.b))
    with simulate(target) as gpu, preferring(tile), runs_on("triton") as calls:
        whole = cases.run(case, operands._replace(a=a, b=b))
        alone = cases.run(case, operands._replace(a=operands.a[-1:]))
    assert calls[0].config == tile != calls[1].config
    assert "global" in tensor_accesses(gpu.launches[0])
    assert relative_error(whole, cases.exact(case, operands)) <= cases.tolerance(case, "triton")
    assert torch.equal(alone, whole[-1:])


@pytest.mark.parametrize("target", TARGETS)
def test_a_row_has_the_same_bits_whether_or_not_k_is_split(target, monkeypatch):
    case = Case(11, 48, 2064, torch.float16, batch_invariant=True)
    operands = cases.make(case, "cpu")
    with simulate(target), runs_on("triton") as calls:
        split = cases.run(case, operands)
        # Only a batch of thousands leaves no room for the partial sums, so take the room away.
        monkeypatch.setattr("halfwide.gemm.configs.MAX_PARTIAL_BYTES", 0)
        whole = cases.run(case, operands._replace(a=operands.a[:5]))
    assert [call.config.split_k for call in calls] == [True, False]
    assert torch.equal(whole, split[:5])


def test_nothing_leaks_between_wave_sizes():
    """From the second round on, plans and launchers come from their caches."""
    for target, lanes in [("gfx90a", 64), ("gfx1100", 32)] * 3:
        with simulate(target) as gpu:
            for case in (Case(48, 96, 64, bias=torch.bfloat16), Case(11, 48, 2064, torch.float16)):
                assert check_case(case, "cpu", "triton").config == planned(case, target)
        assert [launch.name for launch in gpu.launches] == ["matmul", "matmul", "reduce_splits"]
        for launch in gpu.launches:
            assert re.search(rf"\.amdgcn_target .*{target}.*\.wavefront_size:\s+{lanes}\n", launch.assembly, re.DOTALL)
