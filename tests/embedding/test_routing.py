"""Which route each embedding op takes, and what the trace says of the other."""

import os
import subprocess
import sys

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import check_bag_case, counting_bags, look_up, rows

OPS = "embedding_forward", "embedding_sample_grad", "embedding_update"
WEIGHTED = BagCase(((20, 36), (7, 36)), weighted=True, steps=1)
FP8 = BagCase(((20, 36),), dtype=torch.float8_e4m3fn, weighted=True)


def test_the_cpu_takes_torch_without_a_warning():
    for call in check_bag_case(WEIGHTED, "cpu", "torch"):
        assert "GPU" in call.refused["triton"]


def test_a_gpu_takes_the_kernels(kernel_runner):
    for call in check_bag_case(WEIGHTED, kernel_runner.device, "triton"):
        assert call.refused["torch"].startswith("not chosen")


def test_fp8_tables_fall_back_to_torch_and_say_why(kernel_runner):
    with pytest.warns(hw.FallbackWarning, match="float8_e4m3fn") as caught:
        calls = check_bag_case(FP8, kernel_runner.device, "torch")
    assert len({str(warning.message) for warning in caught}) == len(caught) <= len(OPS)
    assert all("not torch.float8_e4m3fn" in call.refused["triton"] for call in calls)


@pytest.mark.parametrize("options", [{"strict": True}, {"route": "triton"}], ids=str)
def test_fp8_tables_raise_where_falling_back_is_forbidden(options, kernel_runner):
    with hw.options(**options), pytest.raises(hw.RouteError, match="float8_e4m3fn"):
        cases.verify(FP8, kernel_runner.device)


@pytest.mark.parametrize("avoided", OPS)
def test_one_op_can_leave_the_kernels_while_the_others_stay(avoided, kernel_runner):
    """So each route must read what the other's forward pass wrote."""
    case = BagCase(((9, 36), (0, 36), (5, 36)), pooling="mean", weighted=True, faulty=True, repeats=(40,), steps=1)
    with hw.options(avoid={avoided: "triton"}):
        verdict = cases.verify(case, kernel_runner.device)
    assert verdict.fault is None
    assert {call.op: call.route for call in verdict.calls} == dict.fromkeys(OPS, "triton") | {avoided: "torch"}


def test_the_backward_pass_follows_its_forward_pass_s_options(kernel_runner):
    bags = counting_bags(kernel_runner.device)
    with hw.options(route="torch"):
        output = look_up(bags, [1], [0, 1])
    with hw.trace() as calls:
        output.sum().backward()
    assert [(call.op, call.route) for call in calls] == [("embedding_update", "torch")]
    assert rows(bags) == [1, 1, 3, 4, 5]


def test_halfwide_avoid_switches_the_kernels_off(device):
    program = (
        "import halfwide as hw\n"
        "from halfwide.testing.embedding.cases import BagCase, verify\n"
        f"with hw.options(target={'gfx942' if device == 'cpu' else None!r}, strict=True):\n"
        f"    verdict = verify(BagCase(((20, 36),), weighted=True), {device!r})\n"
        "assert verdict.fault is None\n"
        "assert {call.route for call in verdict.calls} == {'torch'}\n"
        "print(*sorted({call.op for call in verdict.calls}))"
    )
    # With the interpreter on, the kernels would take CPU tensors.
    environ = os.environ | {"HALFWIDE_AVOID": "triton", "TRITON_INTERPRET": str(int(device == "cpu"))}
    result = subprocess.run([sys.executable, "-c", program], env=environ, stdout=subprocess.PIPE, text=True, check=True)
    assert tuple(result.stdout.split()) == OPS


@pytest.mark.parametrize(("dtype", "route"), [(torch.bfloat16, "triton"), (torch.float8_e4m3fnuz, "torch")], ids=str)
def test_explain_plans_for_a_gpu_that_is_not_here(dtype, route):
    pytest.importorskip("triton")
    bags = hw.nn.EmbeddingBags([(10**9, 160)], dtype=dtype, device="meta")
    indices, offsets = (torch.empty(size, dtype=torch.int64, device="meta") for size in (4000, 101))
    with hw.options(target="gfx1201"):
        call = hw.explain(bags, indices, offsets)
    assert (call.op, call.route) == ("embedding_forward", route)
