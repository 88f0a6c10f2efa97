"""The grouped kernels compile for every target, once, and run by default."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import refuse_triton
from halfwide.testing.grouped.cases import ALIGNED, ODD, OPS, SPLIT_K, UNEVEN, add_wgrad, dgrad, forward, wgrad
from halfwide.testing.grouped.operands import make, run
from halfwide.tiling.configs import large_tiles, tiles_for
from tests.amd.targets import TARGETS, preferring
from tests.gemm.test_targets import INSTRUCTIONS
from tests.support.checks import rand, runs_on
from tests.support.stand_in import stand_in_gpu
from tools.main_loops import spills_in_main_loop

pytestmark = pytest.mark.compiler

NVIDIA = "sm_80", "sm_90", "sm_100", "sm_120"
WIDE_LOAD = r"(buffer|global)_load_(dwordx4|b128)|cp\.async\.cg|cp\.async\.bulk"
NARROW_LOAD = r"(buffer|global)_load_(ushort|u16|d16)|ld\.global\.b16"


def launches(target, *cases):
    """On the route that the target takes by default. Triton raises if a kernel needs too much shared memory."""
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)
    with stand_in_gpu(target, forced=False) as gpu, runs_on("triton"):
        for case in cases:
            run(case, make(case, "cpu"))
    assert len(gpu.launches) == len(cases)  # each call is one launch
    return gpu.launches


@pytest.mark.parametrize(
    "case",
    [
        forward((600, 600), 264, 264),
        dgrad((600, 600), 264, 264, dtype=torch.float16, storage="reversed"),
        add_wgrad((9,) * 10, 520, 520, storage="reversed"),
        wgrad((9,) * 10, 520, 520, dtype=torch.float16, fp32=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", [*TARGETS, *NVIDIA])
def test_main_loops_use_matrix_instructions_and_wide_loads_and_spill_nothing(target, case):
    (launch,) = launches(target, case)
    assert re.search(INSTRUCTIONS[target], launch.assembly)
    assert re.search(WIDE_LOAD, launch.assembly)
    assert not re.search(NARROW_LOAD, launch.assembly)
    assert target in NVIDIA or not spills_in_main_loop(launch.assembly)


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_the_largest_tile_spills_nothing_in_its_main_loop_with_separate_matrices(target):
    """Their addresses take two registers each."""
    sizes = 600, 600
    cases = [op(sizes, 520, k, storage="separate") for op, k in ((forward, 520), (dgrad, 512), (add_wgrad, 520))]
    with preferring(large_tiles(hardware.from_target(target))[-1]):
        found = launches(target, *cases)
    assert not any(spills_in_main_loop(launch.assembly) for launch in found)


@pytest.mark.parametrize("target", NVIDIA)
def test_small_ragged_and_precise_forms(target):
    """The simulator's tests do this for AMD."""
    mixed = forward((3, 2), *ODD, storage="separate", layouts=("rows", "columns"), bias=torch.bfloat16)
    for launch in launches(target, mixed, add_wgrad((3, 2), *ALIGNED, precise=True)):
        assert re.search(INSTRUCTIONS[target], launch.assembly)


@pytest.mark.parametrize("op", [forward, add_wgrad], ids=OPS)
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_other_tokens_and_sizes_compile_nothing_but_another_tile(target, op):
    """Triton specialises on an integer that is 1 or a multiple of 16, unless it is told not to."""
    case = op(UNEVEN, *ALIGNED, storage="reversed", given="list")
    batches = 1, 2, 16, 17, 48, 255, 256, 1000, 4096, 4097, 20000
    cases = [replace(case, sizes=(1, 0, tokens // 2, 0, (tokens - 1) // 2)) for tokens in batches]
    with runs_on("triton") as calls:
        binaries = {launch.binary for launch in launches(target, *cases)}
    assert len(binaries) == len({call.config for call in calls}) <= len(tiles_for(hardware.from_target(target))) + 1


def backends_of(launches):
    return [launch.kernel.__module__.rpartition(".")[2] for launch in launches]


@pytest.mark.parametrize(("forced", "backend"), [((), "sm90"), ("sm90", "sm90"), ("portable", "portable")], ids=str)
def test_a_forced_backend_runs_forward_and_backward(forced, backend):
    x, weight, bias = (rand(*shape).requires_grad_() for shape in ((8, 16), (2, 8, 16), (2, 8)))
    with stand_in_gpu("sm_90") as gpu, hw.trace() as calls:
        with hw.options(backend=forced):
            result = hw.grouped_mm(x, weight, [3, 5], bias)
        result.sum().backward()
    assert [(call.op, call.backend) for call in calls] == [(op, backend) for op in OPS for _ in range(2)]
    assert backends_of(gpu.launches) == [backend] * 4


@pytest.mark.parametrize("backend", ["sm90", "portable"])
def test_split_k_runs_around_either_backend(backend):
    with stand_in_gpu("sm_90") as gpu, hw.options(backend=backend):
        run(SPLIT_K[0], make(SPLIT_K[0], "cpu"))
    assert backends_of(gpu.launches) == ["split_k", backend, "split_k"]


@pytest.mark.parametrize("op", [forward, add_wgrad], ids=OPS)
def test_the_forced_sm90_backend_refuses_operands_that_tma_cannot_take(op):
    case = op(UNEVEN, *ODD)
    refusal = f"{case.op_name} is forced to the sm90 backend, which refuses .*: TMA needs .* 16-byte boundaries"
    with stand_in_gpu("sm_90") as gpu, hw.options(backend="sm90"), pytest.raises(hw.RouteError, match=refusal):
        run(case, make(case, "cpu"))
    assert not gpu.launches
