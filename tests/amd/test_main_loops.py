"""The default kernels' main loops, at the shapes of real models, as the installed Triton compiles them.

`python -m tools.main_loops` prints the same measures, and `tools/main_loops/measures.py` defines them.
"""

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import refuse_triton, triton_release
from tests.support.stand_in import stand_in_gpu
from tools.main_loops import measure
from tools.main_loops.workloads import argument, compile_workload, role_of

pytestmark = pytest.mark.compiler

ROLES = {
    "gemm": ["forward"],
    "logprobs": ["forward", "dlogits", "dgrad", "wgrad"],
    "logprobs_large": ["forward", "dlogits", "dgrad", "wgrad"],
    "qwen3": ["forward", "dgrad", "wgrad"],
    "deepseek": ["forward", "dgrad", "wgrad"],
    "qwen3_layer": ["up", "down", "dact", "dx", "wgrad"],
    "gpt_oss_layer": ["up", "down", "dact", "dx", "wgrad"],
}
# DeepSeek's experts get the same tiles as Qwen3's, and so are compiled only where registers are scarce.
# So is gpt-oss's layer, whose weights lie the other way.
LARGE = ["gemm", "logprobs", "qwen3", "qwen3_layer"]


def skip_if_refused(target):
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)


def loops_of(workload, target):
    """Each kernel's role and main loop. None may spill there."""
    skip_if_refused(target)
    loops = [(role_of(launch), measure(launch.assembly, target)) for launch in compile_workload(workload, target)]
    assert {role for role, _ in loops} == set(ROLES.get(workload, ["forward"]))
    assert not [role for role, loop in loops if loop.spills]
    return loops


@pytest.mark.parametrize("workload", LARGE)
def test_gfx90a(workload):
    for role, loop in loops_of(workload, "gfx90a"):
        assert loop.lds_percent <= 69, role
        assert loop.cover >= 0.5, role


@pytest.mark.parametrize("workload", [*LARGE, "deepseek", "logprobs_large", "gpt_oss_layer"])
def test_gfx942(workload):
    for role, loop in loops_of(workload, "gfx942"):
        assert loop.lds_percent <= (69 if role == "wgrad" else 50), role
        assert loop.cover >= 0.5, role
        assert loop.ping_pong, role


@pytest.mark.parametrize("workload", [*LARGE, "deepseek", "gpt_oss_layer"])
def test_gfx950(workload):
    for role, loop in loops_of(workload, "gfx950"):
        assert loop.lds_percent <= 50, role
        assert loop.cover >= 0.9, role
        if triton_release() >= (3, 8):
            assert loop.async_copies == loop.loads, role


@pytest.mark.parametrize("workload", LARGE)
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_rdna3_and_rdna4(target, workload):
    """Before 3.8, `true_after_barrier` takes more barriers, and an operand whose K is not dense is read by elements."""
    is_recent = triton_release() >= (3, 8)
    for role, loop in loops_of(workload, target):
        assert loop.cover >= 0.9, role
        assert loop.barriers <= (2 if is_recent else 4), role
        if is_recent or role in ("forward", "dlogits", "up", "down"):
            assert loop.two_byte_lds == 0, role


def test_rdna2_multiplies_fp16_in_pairs_and_does_little_else():
    ((_, loop),) = loops_of("gemm_fp16", "gfx1030")
    threads = 256
    assert loop.multiplies * 2 * threads == 128 * 128 * 16
    assert loop.other_vector <= loop.multiplies // 16
    assert loop.cover >= 0.9


@pytest.mark.parametrize("rows", [1, 2, 4, 8])
@pytest.mark.parametrize(("dtype", "products_each"), [(torch.bfloat16, 1), (torch.float16, 2)], ids=str)
def test_rdna2_multiplies_no_padding_at_decode(dtype, products_each, rows):
    skip_if_refused("gfx1030")
    with stand_in_gpu("gfx1030") as gpu:
        hw.logits(torch.empty(rows, 4096, dtype=dtype), torch.empty(151936, 4096, dtype=dtype))
    (launch,) = gpu.launches
    loop = measure(launch.assembly, "gfx1030")
    products = loop.multiplies * products_each * launch.warps * 32
    assert products == rows * argument(launch, "BLOCK_N") * argument(launch, "BLOCK_K")
    assert not loop.spills


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_decode_prefetches_and_streams_the_weight_alone(target):
    """The weight's block takes four loads a lane, and the row's takes one."""
    ((_, loop),) = loops_of("decode", target)
    assert loop.cover >= 0.5
    if hardware.from_target(target).family == "cdna" or triton_release() >= (3, 8):
        assert (loop.streaming_loads, loop.loads) == (4, 5)


@pytest.mark.parametrize(("tokens", "is_streamed"), [(8, True), (100, False)])
def test_a_head_and_experts_stream_only_a_weight_that_they_read_once(tokens, is_streamed):
    x, weight = torch.empty(tokens, 1024).bfloat16(), torch.empty(2, 512, 1024).bfloat16()
    with stand_in_gpu("gfx942") as gpu:
        hw.logprobs(x, weight[0], torch.zeros(tokens, dtype=torch.int64))
        hw.grouped_mm(x, weight, [tokens // 2] * 2)
    gemms = [launch for launch in gpu.launches if launch.name in ("logit_tiles", "grouped_matmul")]
    assert [measure(launch.assembly, "gfx942").streaming_loads > 0 for launch in gemms] == [is_streamed] * 2
