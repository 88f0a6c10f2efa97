"""Every kernel, through the public API, on every target, against float64."""

import pytest

pytest.importorskip("triton")

from tests.amd import bag_cases, cache_cases, expert_cases, gemm_cases, jagged_cases, layer_cases, logprob_cases
from tests.amd.targets import TARGETS, simulate
from tests.support.kernels import full_name, launchable_kernels

pytestmark = pytest.mark.simulator

# A new op joins with a module here, beside its package. Its `checks_for(target)` names functions that call the op and
# judge the result.
FAMILIES = {
    gemm_cases: "gemm",
    bag_cases: "embedding",
    cache_cases: "embedding",
    expert_cases: "grouped",
    logprob_cases: "head",
    layer_cases: "moe",
    jagged_cases: "jagged",
}

# Written in Gluon or PTX, or run only beside such a kernel.
NVIDIA_ONLY = {
    f"halfwide.{op}.kernels.{name}"
    for op, name in [
        ("gemm", "sm90"),
        ("head", "sm90"),
        ("head", "stream_k"),
        ("grouped", "sm90"),
        ("moe", "sm90"),
        ("embedding", "radix"),
    ]
}


def checks_for(target):
    return {name: check for family in FAMILIES for name, check in family.checks_for(target).items()}


@pytest.mark.parametrize(
    ("target", "check"),
    [
        pytest.param(target, check, id=f"{target} {name}")
        for target in TARGETS
        for name, check in checks_for(target).items()
    ],
)
def test_the_result_is_right(target, check):
    with simulate(target):
        check()


@pytest.mark.parametrize("target", ["gfx942"])
def test_no_kernel_is_left_out(target):
    missing = {full_name(kernel) for kernel in launchable_kernels() if kernel.__module__ not in NVIDIA_ONLY}
    assert "halfwide.gemm.kernels.portable.matmul" in missing
    assert "halfwide.embedding.kernels.update.update_blocks" in missing
    assert "halfwide.grouped.kernels.portable.grouped_wgrad" in missing
    assert "halfwide.head.kernels.portable.logit_tiles" in missing
    assert "halfwide.moe.kernels.portable.moe_matmul" in missing
    for family, package in FAMILIES.items():
        for check in family.checks_for(target).values():
            if not any(name.startswith(f"halfwide.{package}") for name in missing):
                break  # the first few checks launch most kernels
            with simulate(target) as gpu:
                check()
            missing -= {full_name(launch.kernel) for launch in gpu.launches}
    assert not missing
