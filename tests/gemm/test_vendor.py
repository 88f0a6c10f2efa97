"""Where the vendor's GEMM can't be trusted: its rounding, odd layouts, and torch's global switches."""

import itertools

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.gemm import blas, configs
from halfwide.gemm.launch.route import TRITON
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.testing.judging import relative_error
from halfwide.tiling import vendor
from tests.support.checks import TorchCalls, check_case, rand, runs_on
from tests.support.vendor import as_rocm_build, stand_in_vendor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check_one_rounding(case, device):
    operands = cases.make(case, device)
    exact = cases.exact(case, operands)
    assert relative_error(cases.run(case, operands), exact) <= 1.02 * relative_error(exact.to(case.out_dtype), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    "shape", [(512, 1023, 1023), (512, 1024, 1024), (200, 256, 8192), (1, 2560, 4104), (16, 1024, 8192), (64, 64, 9001)]
)
@pytest.mark.parametrize("added", ["bias", "beta"])
def test_the_default_route_rounds_once(added, shape, dtype):
    extra = {"bias": dtype} if added == "bias" else {"out": "rows", "beta": 1.0}
    check_one_rounding(Case(*shape, dtype, dtype, **extra), "cuda")


ROUNDED_TWICE = [
    Case(40, 63, 63, out_dtype=BF16, bias=BF16),
    Case(40, 64, 63, out_dtype=BF16, a="padded", b="rows"),
    Case(40, 64, 64, out_dtype=BF16, out="rows", beta=1.0),
    Case(40, 64, 64, out_dtype=BF16, out="padded", bias=BF16),
    Case(40, 64, 64, out_dtype=BF16, out="columns", bias=BF16),
]


@pytest.mark.parametrize("case", ROUNDED_TWICE, ids=str)
def test_what_the_vendor_may_round_twice_is_made_in_fp32_slices(case, monkeypatch):
    monkeypatch.setattr(blas, "STAGE_ELEMENTS", 16 * 64)
    with stand_in_vendor(), hw.options(target="sm_80"), runs_on("blas"), TorchCalls() as seen:
        check_one_rounding(case, "cpu")
    gemms = [(func, len(result)) for func, _, result in seen.calls if func.overloadpacket is torch.ops.aten.addmm]
    assert gemms[-3:] == [(torch.ops.aten.addmm.dtype_out, rows) for rows in (16, 16, 8)]


def test_an_aligned_bias_stays_in_the_vendors_kernel():
    x, weight, bias = (rand(*shape, device="meta") for shape in ((256, 64), (64, 64), (65,)))
    with hw.options(target="sm_90"):
        routes = [hw.explain(hw.linear, x, weight, own, out_dtype=BF16).route for own in (bias[:64], bias[1:])]
    assert routes == ["blas", "triton"]


@pytest.mark.parametrize("out_dtype", [FP32, BF16])
@pytest.mark.parametrize("shape", [(1, 24, 40), (24, 1, 40), (24, 40, 1), (1, 1, 40), (1, 24, 1)])
def test_every_layout_of_a_lone_row_or_column(shape, out_dtype, device):
    layouts = itertools.product(["rows", "columns"], ["columns", "padded"], [None, "columns", "strided"])
    routes = {"cuda": [("blas", None), ("widen", None)], "cpu": [("blas", "sm_90")]}[device]
    with stand_in_vendor():
        for (a, b, out), (route, target) in itertools.product(layouts, routes):
            with hw.options(route=route, target=target):
                check_case(Case(*shape, out_dtype=out_dtype, a=a, b=b, out=out, beta=float(bool(out))), device, route)


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [FP32, BF16])
@pytest.mark.parametrize(("a", "b"), [("rows", "padded"), ("columns", "padded"), ("rows", "columns")])
def test_one_row_into_a_transposed_out(a, b, out_dtype):
    with hw.options(route="blas"):
        check_case(Case(1, 2560, 4104, out_dtype=out_dtype, a=a, b=b, out="columns", beta=1.0), "cuda", "blas")


@pytest.mark.parametrize(("k", "b"), [(33, "columns"), (33, "padded"), (34, "strided")])
def test_torchs_16_bit_gemm_on_a_cpu_gets_no_gaps_and_an_even_k(k, b):
    with hw.options(route="blas"), TorchCalls() as seen:
        check_case(Case(20, 24, k, out_dtype=BF16, a="padded", b=b), "cpu", "blas")
    ((_, left, right),) = [args for func, args, _ in seen.calls if func is torch.ops.aten.addmm.out]
    assert (left.shape, left.stride()) == ((20, 34), (34, 1))
    assert right.is_contiguous() or right.t().is_contiguous()


@pytest.fixture
def sum_in_fp16():
    """Sets `allow_fp16_accumulation` for one test."""
    yield lambda allowed: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", allowed)
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.filterwarnings("ignore::halfwide.FallbackWarning")  # a CPU has no triton route
@pytest.mark.parametrize("out_dtype", [FP32, FP16])
def test_fp16_accumulation_may_be_switched_at_any_time(out_dtype, device, sum_in_fp16):
    case, ours = Case(136, 64, 512, FP16, out_dtype), "triton" if device == "cuda" else "widen"
    with stand_in_vendor(), hw.options(target="sm_80" if device == "cpu" else None):
        for allowed in (True, False, True):
            sum_in_fp16(allowed)
            call = check_case(case, device, ours if allowed else "blas")
        assert "allow_fp16_accumulation" in call.refused["blas"]
        check_case(Case(136, 64, 512, BF16), device, "blas")


def test_the_ck_backend_gets_no_gemm(monkeypatch):
    as_rocm_build(monkeypatch, "Ck")
    x = rand(512, 512, device="meta")
    with hw.options(target="gfx942", strict=True):
        call = hw.explain(hw.mm, x, x)
    assert call.route == "triton"
    assert "ck backend" in call.refused["blas"]
    assert vendor.refuse_switches(hardware.from_target("sm_90"), BF16) is None


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
@pytest.mark.parametrize(("k", "precise"), [(2**24 + 256, True), (2**24 - 256, True), (2**27 + 2048, False)])
def test_split_k_stays_within_the_grid(k, precise, target):
    problem = cases.problem(Case(1, 8, k, precise=precise), hardware.from_target(target), torch.device("meta"))
    most = max(configs.split_count(problem, config) for config in TRITON.alternatives(problem))
    assert most == (65535 if k < 2**24 else 1)


@pytest.mark.gpu
def test_precise_past_the_longest_split():
    k = 2**24 + 256
    x = torch.zeros(2, k, dtype=BF16, device="cuda")
    x[0, ::256], x[1, -1] = 1, 3
    with runs_on("triton"):
        assert hw.linear(x, x, precise=True).tolist() == [[k // 256, 0], [0, 9]]


def test_sizes_past_32_bits_go_to_a_route_that_can_count_them():
    weight = rand(1, 1, device="meta")
    with hw.options(target="gfx942"):
        tall = hw.explain(hw.linear, torch.empty(2**31, 1, dtype=BF16, device="meta"), weight)
        square = torch.empty(2**20, 8, dtype=BF16, device="meta")
        many_tiles = hw.explain(hw.linear, square, square, precise=True)
    assert (tall.route, many_tiles.route) == ("widen", "widen")
    assert "more tiles than one grid" in many_tiles.refused["triton"]
