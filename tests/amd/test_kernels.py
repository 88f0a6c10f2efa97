"""Every kernel, through the public API, on every target, against float64."""

import importlib
import itertools
import re
from pathlib import Path

import pytest

pytest.importorskip("triton")

import triton

import halfwide as hw
from tests.amd import bag_cases, cache_cases, expert_cases, gemm_cases, logprob_cases
from tests.amd.targets import TARGETS, simulate

pytestmark = pytest.mark.simulator

# A new op joins with a module here. Its `checks_for(target)` names functions that call the op and judge the result.
FAMILIES = gemm_cases, bag_cases, cache_cases, expert_cases, logprob_cases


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


def triton_functions():
    """Those of common.py are only called, and those in Gluon or PTX are for NVIDIA alone."""
    package = Path(hw.__file__).parent
    for path in sorted(package.glob("*/kernels/*.py")):
        if path.name == "common.py" or re.search(r"@gluon\.jit|\bld\.shared\.", path.read_text(encoding="utf-8")):
            continue
        module = importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
        yield from (
            value
            for value in vars(module).values()
            if isinstance(value, triton.JITFunction) and value.__module__ == module.__name__
        )


def launchable_kernels():
    """Triton functions with public names that no other one calls."""
    functions = list(triton_functions())
    called = [function.fn.__globals__.get(name) for function in functions for name in function.fn.__code__.co_names]
    return [f for f in functions if f.__name__[0] != "_" and not any(f is callee for callee in called)]


def full_name(kernel):
    return f"{kernel.__module__}.{kernel.__name__}"


def test_no_kernel_is_left_out():
    missing = {full_name(kernel) for kernel in launchable_kernels()}
    assert "halfwide.gemm.kernels.portable.matmul" in missing
    assert "halfwide.embedding.kernels.update.update_windows" in missing
    assert "halfwide.grouped.kernels.portable.grouped_wgrad" in missing
    assert "halfwide.head.kernels.portable.logit_tiles" in missing
    # The families take turns, since the first few checks of each launch all its kernels.
    turns = itertools.zip_longest(*(family.checks_for("gfx942").values() for family in FAMILIES))
    for check in filter(None, itertools.chain.from_iterable(turns)):
        with simulate("gfx942") as gpu:
            check()
        missing -= {full_name(launch.kernel) for launch in gpu.launches}
        if not missing:
            break
    assert not missing
