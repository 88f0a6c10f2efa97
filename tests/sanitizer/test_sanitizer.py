"""memcheck and racecheck find nothing in any kernel."""

import os
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

pytest.importorskip("triton")

from tests.sanitizer.workloads import WORKLOADS, planted_faults, run
from tests.support.kernels import full_name, launchable_kernels
from tests.support.stand_in import stand_in_gpu

TOOLS = "memcheck", "racecheck"


def sanitized(tool, workload, folder):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    names = "|".join(sorted({kernel.__name__ for kernel in (*launchable_kernels(), planted_faults)}))
    options = "--tool", tool, "--kernel-name", f"regex=^({names})$", "--target-processes", "application-only"
    command = "compute-sanitizer", *options, sys.executable, "-m", "tests.sanitizer.workloads", tool, workload
    # With torch's allocator, a stray access would land in a neighbour and go unseen. cuBLAS can fault under racecheck.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "HALFWIDE_AVOID": "blas"}
    if tool == "racecheck":  # it alters binaries, which must stay out of the real cache
        variables["TRITON_CACHE_DIR"] = str(folder / "kernels")
    with (folder / "report.txt").open("w") as report:  # a file, so that a run that hangs can be read
        subprocess.run(command, env=variables, stdout=report, stderr=subprocess.STDOUT)
    return (folder / "report.txt").read_text()


def is_clean(report):
    return bool(re.search(r"^finished$.*SUMMARY: 0 (errors|hazards)", report, re.MULTILINE | re.DOTALL))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_nothing_is_found(workload, tool, tmp_path):
    report = sanitized(tool, workload, tmp_path)
    assert is_clean(report), report


@pytest.mark.gpu
@pytest.mark.parametrize(("tool", "finding"), [("memcheck", "Invalid __global__ read"), ("racecheck", "Race reported")])
def test_a_planted_fault_is_found(tool, finding, tmp_path):
    report = sanitized(tool, planted_faults.__name__, tmp_path)
    assert finding in report
    assert not is_clean(report)


@pytest.mark.compiler
def test_the_planted_faults_compile():
    with stand_in_gpu("sm_90") as gpu:
        planted_faults[(1,)](torch.zeros(128, dtype=torch.int32))
    assert "st.volatile.shared" in gpu.launches[0].assembly


@pytest.mark.compiler
def test_on_hopper_the_workloads_launch_every_kernel():
    with stand_in_gpu("sm_90") as gpu, warnings.catch_warnings(action="ignore"):
        for workload in WORKLOADS:
            run(workload, "cpu")
    assert {full_name(launch.kernel) for launch in gpu.launches} == set(map(full_name, launchable_kernels()))
