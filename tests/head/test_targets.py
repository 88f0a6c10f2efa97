"""The head's kernels compile for every target, once, and run by default."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch import launcher
from halfwide.dispatch.toolchain import refuse_triton
from halfwide.head.configs import LARGE_WMMA_TILE
from halfwide.head.launch import portable, sm90
from halfwide.testing.head.cases import ALIGNED, ENTROPY, EVERY, ODD, SCHEDULED, logprobs, statistics
from halfwide.testing.head.operands import forward, make, run
from halfwide.tiling.configs import large_tiles
from tests.amd.targets import TARGETS, preferring
from tests.gemm.test_targets import INSTRUCTIONS
from tests.grouped.test_targets import NVIDIA, WIDE_LOAD
from tests.support.logprobs import fused_on
from tests.support.stand_in import stand_in_gpu
from tools.main_loops import spills_in_main_loop

pytestmark = pytest.mark.compiler

PLAIN = logprobs(600, 1030, 512, outputs=ENTROPY)
GEMMS = "logit_tiles", "gradient_gemm"
LOADED = statistics(600, 1030, 512, torch.float16, EVERY, scale=2.0, softcap=5.0, bias=torch.float32, rank=8)


def launches(target, *cases):
    """On the route that the target takes by default. Triton raises if a kernel needs too much shared memory."""
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)
    with stand_in_gpu(target, forced=False) as gpu, hw.options(route={"mm": "triton"}), fused_on("triton"):
        for case in cases:
            run(case, make(case, "cpu"))
    return [launch for launch in gpu.launches if ".head." in launch.kernel.__module__]


def spilling(found):
    """A GEMM may spill outside its main loop. No other kernel may at all."""
    spilled = [launch for launch in found if re.search(r"\.vgpr_spill_count:\s+[1-9]", launch.assembly)]
    return {launch.name for launch in spilled if launch.name not in GEMMS or spills_in_main_loop(launch.assembly)}


@pytest.mark.parametrize("target", [*TARGETS, *NVIDIA])
def test_gemms_use_matrix_instructions_and_wide_loads_and_nothing_spills(target):
    found = launches(target, PLAIN)
    gemms = [launch for launch in found if launch.name in GEMMS]
    assert len(gemms) == 4  # the logits twice, and two gradients
    for launch in gemms:
        assert re.search(INSTRUCTIONS[target], launch.assembly), launch.name
        assert re.search(WIDE_LOAD, launch.assembly), launch.name
    assert not spilling(found)


@pytest.mark.parametrize("target", [*TARGETS, "sm_90"])
def test_every_feature_at_once_fits_and_spills_nothing(target):
    assert not spilling(launches(target, replace(LOADED, frozen=("hidden", "weight", "a", "b"))))


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100"])
def test_the_largest_tile_has_room_for_every_statistic_and_a_cap(target):
    tile = [LARGE_WMMA_TILE, *large_tiles(hardware.from_target(target))][-1]
    with preferring(tile), hw.trace() as calls:
        assert not spilling(launches(target, replace(LOADED, rank=0, frozen=("hidden", "weight"))))
    assert {call.config for call in calls} == {tile}


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_batch_invariance_takes_one_tile_for_any_batch(target):
    weight = torch.empty(151936, 4096, dtype=torch.bfloat16, device="meta")

    def tile(tokens, **keywords):
        operands = weight.new_empty(tokens, 4096), weight, torch.empty(tokens, dtype=torch.int64, device="meta")
        with hw.options(target=target):
            return hw.explain(hw.logprobs, *operands, **keywords).config

    batches = 1, 100, 8192
    assert len({tile(tokens) for tokens in batches}) > 1
    assert len({tile(tokens, batch_invariant=True) for tokens in batches}) == 1


@pytest.mark.parametrize("target", NVIDIA)
def test_few_tokens_an_odd_width_and_saved_exponentials(target):
    """The simulator's tests do this for AMD."""
    found = launches(target, logprobs(3, 130, ODD, recompute=False, frozen=("hidden",), main_grad=True))
    assert re.search(INSTRUCTIONS[target], next(launch for launch in found if launch.name in GEMMS).assembly)


@pytest.mark.parametrize("target", ["sm_90"])
def test_each_launcher_needs_one_binary(target, monkeypatch):
    """A launcher keeps the binary of its first launch, so every block and chunk must be as aligned as the first."""
    binaries = []

    def make_launcher(*arguments):
        launch, own = launcher.make_launcher(*arguments), set()
        binaries.append(own)
        return lambda *leading: (launch(*leading), own.add(gpu.launches[-1].binary))

    monkeypatch.setattr(launcher, "_prepare_direct", lambda *unused: None)
    for module in (portable, sm90):
        monkeypatch.setattr(module, "make_launcher", make_launcher)
    _, _, _, keeps_some, early, _ = SCHEDULED
    hidden, weight = torch.zeros(73, 16).bfloat16(), torch.zeros(1100, 16).bfloat16()
    with stand_in_gpu(target) as gpu, fused_on("triton") as calls:
        for case in (keeps_some, early):
            run(case, make(case, "cpu"))
        hw.sample(hidden[1:], weight, seed=1, max_scratch=100_000)
        hw.sample(hidden[:70], weight, seed=2**40, position=16, top_k=1, max_scratch=100_000)
        hw.top_logprobs(hidden, weight, 1, max_scratch=100_000)
    assert {call.backend for call in calls} == {"sm90"}
    assert {len(own) for own in binaries} == {0, 1}


def backends_of_gemms(case):
    """On an H100, in the order of their launches: the logits twice, dgrad and wgrad."""
    return [launch.kernel.__module__.rpartition(".")[-1] for launch in launches("sm_90", case) if launch.name in GEMMS]


@pytest.mark.parametrize("forced", [(), "sm90"])
def test_an_aligned_weight_takes_the_sm90_kernels(forced):
    with hw.options(backend=forced):
        assert backends_of_gemms(PLAIN) == ["sm90"] * 4


def test_a_gradient_gemm_takes_its_backend_from_its_own_operands():
    """wgrad never reads the weight."""
    assert backends_of_gemms(replace(PLAIN, weight="shifted")) == ["portable"] * 3 + ["sm90"]


def test_the_forced_portable_backend_runs_every_kernel_of_both_passes():
    case = replace(PLAIN, bias=torch.float32, rank=8)
    with stand_in_gpu("sm_90") as gpu, fused_on("triton") as calls:
        with hw.options(backend="portable"):
            logprob = forward(case, make(case, "cpu"))["logprob"]
        logprob.sum().backward()
    assert {call.backend for call in calls} == {"portable"}
    assert [launch.name for launch in gpu.launches].count("gradient_gemm") == 5  # hidden, weight, bias and two factors
    assert {launch.kernel.__module__.rpartition(".")[-1] for launch in gpu.launches} == {
        "portable",
        "packing",
        "per_token",
    }


@pytest.mark.parametrize(
    ("target", "case", "reason"),
    [
        ("sm_90", logprobs(9, 130, ODD), "TMA needs a weight"),
        ("sm_90", logprobs(9, 130, ALIGNED, weight="columns"), "TMA needs a weight"),
        ("gfx942", logprobs(9, 130, ALIGNED), "WGMMA, which gfx942 lacks"),
    ],
    ids=str,
)
def test_the_forced_sm90_backend_says_why_it_refuses(target, case, reason):
    with stand_in_gpu(target) as gpu, hw.options(backend="sm90"), pytest.raises(hw.RouteError, match=reason):
        run(case, make(case, "cpu"))
    assert not gpu.launches


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_other_tokens_and_numbers_compile_nothing_new(target):
    """Triton specialises on an integer that is 1 or a multiple of 16, unless it is told not to."""
    case = logprobs(1, 130, 64, scale=2.0, recompute=False)
    for batches in ((2, 1, 16, 17, 32), (33, 48, 64), (100, 65, 128, 129, 1000, 4096, 4097)):
        first, *others = (replace(case, tokens=n, scale=1 + n / 8, temperature=1 / n) for n in batches)
        compiled = {launch.binary for launch in launches(target, first)}
        assert {launch.binary for launch in launches(target, *others)} == compiled
