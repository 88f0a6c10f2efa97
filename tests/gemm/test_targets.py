"""Every kernel compiles for every target, with the tiles that the target really gets."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import driver

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import probe_triton, refuse_triton
from halfwide.gemm import configs
from halfwide.gemm.launch import route
from halfwide.gemm.problem import Request
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.tiling import configs as tiles
from tests.amd.gemm_cases import large_table
from tests.amd.targets import TARGETS, preferring
from tests.support.checks import check_case, runs_on
from tests.support.stand_in import Driver, stand_in_gpu
from tools.main_loops import spills_in_main_loop

pytestmark = pytest.mark.compiler

# The instruction that does the multiplying, without what changes from tile to tile: Hopper's N, and its operands.
INSTRUCTIONS = {
    "gfx908": r"v_mfma_f32_16x16x\w+",
    "gfx90a": r"v_mfma_f32_16x16x\w+",
    "gfx942": r"v_mfma_f32_16x16x\w+",
    "gfx950": r"v_mfma_f32_16x16x\w+",
    "gfx1030": r"v_(?:dot2c|fma)",
    "gfx1100": r"v_wmma_f32_16x16x16\w+",
    "gfx1201": r"v_wmma_f32_16x16x16\w+",
    "sm_80": r"mma\.sync\.aligned\.m16n8k16",
    "sm_86": r"mma\.sync\.aligned\.m16n8k16",
    "sm_90": r"wgmma\.mma_async",
    "sm_100": r"tcgen05\.mma",
    "sm_120": r"mma\.sync\.aligned\.m16n8k16",
}


def compile_case(case, target):
    """Triton itself raises if the kernel needs more shared memory than the target has."""
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)
    with stand_in_gpu(target) as gpu, runs_on("triton"):
        cases.run(case, cases.make(case, "cpu"))
    return gpu.launches


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_every_tile_uses_one_matrix_instruction_and_wide_loads(target, precise):
    dtype, used = torch.float16 if precise else torch.bfloat16, set()
    for most_rows, _ in tiles.tiles_for(hardware.from_target(target)):
        (launch,) = compile_case(Case(min(most_rows, 1024), 8192, 1280, dtype, precise=precise), target)
        assert re.search(INSTRUCTIONS[target], launch.assembly)
        used |= set(re.findall(INSTRUCTIONS[target], launch.assembly))
        assert re.search(r"(buffer|global)_load_(dwordx4|b128)|cp\.async\.cg|cp\.async\.bulk", launch.assembly)
        assert target.startswith("sm_") or not spills_in_main_loop(launch.assembly)
    assert len(used) == 1 or target == "gfx1030"  # its epilogue has multiply-adds too


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_split_ragged_and_transposed_forms(target):
    split = Case(3, 40, 5000, bias=torch.bfloat16, out_dtype=torch.bfloat16, out="padded", beta=1.0)
    assert [launch.name for launch in compile_case(split, target)] == ["matmul", "reduce_splits"]
    for case in (Case(67, 65, 33, bias=torch.bfloat16, softcap=30.0), Case(136, 144, 104, a="columns", b="rows")):
        assert [launch.name for launch in compile_case(case, target)] == ["matmul"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layouts", [{"b": "rows"}, {"a": "columns", "b": "rows", "out": "rows", "beta": 1.0}])
def test_amd_main_loops_spill_nothing_in_backward_layouts(layouts, target):
    case = Case(1024, 1024, 512, torch.float16, **layouts)
    launches = compile_case(case, target)
    for tile in large_table(target):
        with preferring(tile):
            launches += compile_case(case, target)
    assert not any(spills_in_main_loop(launch.assembly) for launch in launches)


def planned_tile(target, m, n, k=4096, **details):
    problem = cases.problem(Case(m, n, k, **details), hardware.from_target(target), torch.device("meta"))
    tile = route.TRITON.configure(problem)
    return tile.block_m, tile.block_n


@pytest.mark.parametrize(
    ("m", "n", "details", "tile"),
    [
        (8192, 8192, {}, (256, 256)),
        (256, 151936, {}, (256, 256)),
        (128, 151936, {}, (128, 128)),  # half of a taller tile would be padding
        (2048, 4096, {}, (256, 128)),  # 128 of the widest would leave most of 304 compute units idle
        (1024, 4096, {}, (128, 128)),
        (8192, 8192, {"a": "columns"}, (256, 128)),
        (8192, 8192, {"k": 4097}, (128, 128)),
        (8192, 8192, {"b": "rows"}, (256, 256)),
        (8192, 8192, {"b": "rows", "k": 4104}, (256, 128)),
        (8192, 8191, {"b": "rows"}, (128, 128)),
        (8192, 8192, {"precise": True}, (128, 128)),
    ],
    ids=str,
)
def test_gfx942_takes_a_large_tile_only_where_it_fills_the_card_and_has_the_registers(m, n, details, tile):
    assert planned_tile("gfx942", m, n, **details) == tile


@pytest.mark.parametrize(
    ("target", "released"),
    [
        ("gfx90a", [(256, 128, 64, 8, 2)]),
        ("gfx942", [(256, 128, 64, 8, 2), (256, 256, 64, 8, 2)]),
        ("gfx950", [(256, 128, 64, 8, 3)]),
        ("gfx1100", [(16, 64, 64, 4, 1), (64, 64, 64, 4, 1), (128, 128, 32, 8, 1), (128, 128, 32, 8, 2)]),
        ("gfx1201", [(16, 64, 64, 4, 1), (64, 64, 64, 4, 1), (128, 128, 64, 8, 1), (128, 128, 32, 8, 2)]),
    ],
    ids=str,
)
def test_a_tuning_table_may_still_name_a_tile_that_is_no_default(target, released):
    assert {tiles.portable(*tile) for tile in released} <= set(tiles.tiles_to_try(hardware.from_target(target)))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_80"])
@pytest.mark.parametrize(
    "case", [Case(8, 8200, 1032), Case(8, 40, 5000), Case(136, 200, 72, a="columns", b="rows")], ids=str
)
def test_multiples_of_8_load_no_single_elements(case, target):
    assembly = compile_case(case, target)[0].assembly
    assert re.search(r"(buffer|global)_load_(dwordx4|b128)|cp\.async\.cg", assembly)
    assert not re.search(r"(buffer|global)_load_(ushort|u16|d16)|ld\.global\.b16", assembly)


@pytest.mark.parametrize("tile", configs.SM90_TILES, ids=str)
def test_sm90_tiles_fit_and_release_their_stages_safely(tile):
    a, b, _, _ = cases.make(Case(256, 512, 2048), "cpu")
    request = Request(torch.float32)
    with stand_in_gpu("sm_90") as gpu:
        problem = hw.explain(hw.mm, a, b).problem
        route.TRITON.build(replace(problem, device=a.device), tile)(a, b, None, None, request)
    # One thread releases a stage for all the warps, so they must meet between their last read and its signal.
    waits = re.findall(r"wgmma\.wait_group(.*?)mbarrier\.arrive", gpu.launches[0].assembly, re.DOTALL)
    assert waits
    assert all(re.search(r"bar(rier)?\.sync", between) for between in waits)


@pytest.mark.parametrize("target", ["gfx942", "gfx1030", "gfx1100", "sm_80"])
def test_every_tile_that_tuning_tries_compiles_to_the_same_instruction(target):
    compile_case(Case(1, 16, 16), target)
    a, b, _, _ = cases.make(Case(256, 256, 256), "cpu")
    with stand_in_gpu(target) as gpu:
        problem = replace(hw.explain(hw.mm, a, b).problem, device=a.device)
        for tile in tiles.tiles_to_try(problem.hardware):
            route.TRITON.build(problem, tile)(a, b, None, None, Request(torch.float32))
    used = [set(re.findall(INSTRUCTIONS[target], launch.assembly)) for launch in gpu.launches]
    assert used[0]
    assert all(instructions == used[0] for instructions in used)


def test_a_target_that_triton_cannot_compile_for_is_refused_and_the_op_still_works(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("unsupported target")

    monkeypatch.setattr("triton.compile", fail)
    monkeypatch.setattr(driver, "_active", Driver(hardware.from_target("gfx1100"), None))
    with hw.options(target="gfx1100"), pytest.warns(hw.FallbackWarning, match="can't build a kernel for gfx1100"):
        call = check_case(Case(4, 16, 512, precise=True), "cpu", "widen")
    assert "unsupported target" in call.refused["triton"]


def test_rdna2_is_refused_exactly_where_triton_cannot_compile_for_it():
    card = hardware.from_target("gfx1030")
    with stand_in_gpu("gfx1030"):
        assert bool(refuse_triton(card, torch.device("cpu"))) == bool(probe_triton(card, "cpu"))


def test_a_card_with_only_48_kib_gets_a_tile_that_fits(monkeypatch):
    card = replace(hardware.from_target("sm_87"), shared_memory=48 * 1024)
    monkeypatch.setattr(hardware, "from_target", lambda target: card)
    with stand_in_gpu("sm_87"), runs_on("triton") as calls:
        cases.run(case := Case(300, 512, 256), cases.make(case, "cpu"))
    assert calls[0].config == tiles.SAFE_TILE


def test_hoppers_kernel_compiles_with_a_masking_bias():
    (launch,) = compile_case(Case(256, 4096, 256, bias=torch.bfloat16, softcap=30.0), "sm_90")
    assert "cp.async.bulk" in launch.assembly
    assert re.search(r"0xFF80|0fFF800000", launch.assembly)  # -inf, in BF16 or FP32
