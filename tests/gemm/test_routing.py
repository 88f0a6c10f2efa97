"""Which route each GPU takes, and what the caller is told."""

import threading
import warnings
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.cli.explain import explain_linear
from halfwide.dispatch import plans, toolchain
from halfwide.gemm.blas import probe_out_dtype
from halfwide.testing.gemm.cases import Case
from tests.support.checks import check_case, rand
from tests.support.vendor import as_rocm_build, stand_in_vendor

BF16, FP16 = torch.bfloat16, torch.float16
PROMPT, DECODE = (8192, 10240, 2560), (8, 151936, 4096)


@pytest.fixture(autouse=True)
def _triton_3_6(monkeypatch):
    monkeypatch.setattr(toolchain, "triton_version", lambda: "3.6.0")


def plan(target, shape, dtype=BF16, **arguments):
    with hw.options(target=target):
        return explain_linear(*shape, dtype, **arguments)


@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx950", "gfx1201", "sm_80", "sm_90", "sm_120"])
def test_gpus_with_matrix_cores(target):
    assert plan(target, PROMPT).route == "blas"
    assert plan(target, DECODE).route == "triton"
    assert plan(target, PROMPT, precise=True).route == "triton"
    assert plan(target, PROMPT, batch_invariant=True).route == "triton"


@pytest.mark.parametrize(
    ("target", "library", "dtype", "route"),
    [
        ("gfx1100", None, BF16, "triton"),
        ("gfx1151", None, FP16, "triton"),
        ("gfx1100", "Cublas", BF16, "triton"),
        ("gfx1100", "Cublaslt", BF16, "blas"),
        ("gfx1201", "Cublas", FP16, "triton"),
        ("gfx1201", "Cublaslt", FP16, "blas"),
        ("gfx90a", None, BF16, "triton"),
        ("gfx90a", None, FP16, "blas"),
        ("gfx90a", "Cublas", BF16, "blas"),
        ("gfx942", "Cublas", BF16, "blas"),
        ("gfx1010", None, FP16, "widen"),
        ("gfx1012", "Cublas", BF16, "widen"),
        ("gfx906", None, BF16, "widen"),
        ("gfx906", None, FP16, "blas"),
    ],
)
def test_no_prompt_lands_on_a_generic_rocm_kernel(target, library, dtype, route, monkeypatch):
    if library:
        as_rocm_build(monkeypatch, library)
    with hw.options(strict=True):
        call = plan(target, PROMPT, dtype)
    assert call.route == route
    assert route == "blas" or f"has no tuned {str(dtype)[6:]} -> float32 kernel for {target}" in call.why


@pytest.mark.parametrize(
    ("target", "dtype", "route"),
    [("gfx1100", BF16, "blas"), ("gfx90a", BF16, "blas"), ("gfx906", FP16, "blas"), ("gfx906", BF16, "widen")],
)
def test_a_16_bit_result_keeps_the_vendor_where_it_is_tuned(target, dtype, route):
    assert plan(target, PROMPT, dtype, out_dtype=dtype).route == route


def test_without_triton_only_large_gemms_are_widened_around_a_generic_kernel(monkeypatch):
    monkeypatch.setattr(toolchain, "triton_version", lambda: None)
    for target in ("gfx1100", "gfx1010"):
        routes = [plan(target, shape).route for shape in (PROMPT, DECODE, (8192, 63, 2560))]
        assert routes == ["widen", "blas", "blas"]


def test_gfx1250_gets_kernels_only_where_they_use_its_matrix_cores(monkeypatch):
    assert plan("gfx1250", PROMPT).route == plan("gfx1250", DECODE).route == "blas"
    assert "matrix cores" in plan("gfx1250", PROMPT, precise=True).refused["triton"]
    monkeypatch.setattr(toolchain, "triton_version", lambda: "3.8.0")
    assert plan("gfx1250", PROMPT, precise=True).route == "triton"


@pytest.mark.parametrize("target", ["gfx1030", "gfx1031", "gfx1036"])
@pytest.mark.parametrize(
    ("shape", "arguments", "route", "why_not_widen"),
    [
        (PROMPT, {}, "widen", None),
        (PROMPT, {"out_dtype": BF16}, "widen", None),
        (PROMPT, {"dtype": FP16, "precise": True}, "widen", None),
        ((8192, 64, 2560), {}, "widen", None),
        ((8192, 63, 2560), {}, "blas", "below 64 output features"),
        (DECODE, {}, "triton", "bound by memory"),
        (PROMPT, {"dtype": FP16, "out_dtype": FP16}, "blas", "tuned FP16 to FP16"),
    ],
)
def test_rdna2(target, shape, arguments, route, why_not_widen):
    call = plan(target, shape, **arguments)
    assert call.route == route
    assert set(call.refused) == {"triton", "blas", "widen"} - {route}
    assert why_not_widen is None or why_not_widen in call.refused["widen"]


@pytest.mark.parametrize(
    ("version", "reason"), [(None, "not installed"), ("3.5.1", "too old"), ("3.9.0", "compiles nothing for gfx1030")]
)
def test_rdna2_decode_does_not_widen_without_triton(version, reason, monkeypatch):
    monkeypatch.setattr(toolchain, "triton_version", lambda: version)
    call = plan("gfx1030", DECODE)
    assert call.route == "blas"
    assert reason in call.refused["triton"]


@pytest.mark.parametrize(("version", "kernel"), [("3.9.0", "sm90"), ("3.10.0", "portable")])
def test_a_triton_with_unknown_gluon_gets_the_portable_kernel(version, kernel, monkeypatch):
    monkeypatch.setattr(toolchain, "triton_version", lambda: version)
    assert plan("sm_90", PROMPT, precise=True).config.backend == kernel


def test_old_and_unknown_gpus():
    assert plan("sm_75", DECODE, FP16).route == "blas"
    assert "needs sm_80" in plan("sm_75", DECODE).refused["blas"]
    assert plan("gfx1400", DECODE).route == plan("sm_150", DECODE).route == "blas"
    assert plan("gfx1400", DECODE, precise=True).route == "widen"


def test_hopper_takes_odd_vocabularies_and_epilogues():
    assert plan("sm_90", (4096, 50257, 768)).route == "triton"
    assert plan("sm_90", PROMPT, bias=True).route == "triton"
    assert plan("sm_90", PROMPT, bias=True, out_dtype=BF16).route == "blas"


@pytest.mark.parametrize(
    ("tokens", "on_h100", "on_h200"),
    [(1, "portable 16x64x256", "portable 16x64x128"), (48, "sm90 64x", "portable 64x64x128"), (128, "sm90", None)],
)
def test_an_h200_has_its_own_choices_for_a_head(tokens, on_h100, on_h200, monkeypatch):
    shape = tokens, 128256, 8192
    assert str(plan("sm_90", shape).config).startswith(on_h100)
    h200 = replace(hardware.from_target("sm_90"), name="NVIDIA H200")
    monkeypatch.setattr(hardware, "to_plan_for", lambda device, target: h200)
    call = plan("sm_90", shape)
    assert str(call.config).startswith(on_h200) if on_h200 else call.route == "blas"


def test_the_vendor_never_gets_rows_2_to_the_30_apart():
    x = torch.empty_strided((3, 64), (2**30, 1), dtype=BF16, device="meta")
    with hw.options(target="sm_90"):
        call = hw.explain(hw.linear, x, rand(32, 64, device="meta"))
    assert call.route == "triton"
    assert "apart" in call.refused["blas"]


def test_widen_can_be_forced_on_and_off():
    with hw.options(route={"mm": "widen"}):
        assert plan("sm_90", PROMPT).route == "widen"
    with hw.options(avoid={"mm": "widen"}, strict=True):
        call = plan("gfx1030", PROMPT)
    assert call.route == "blas"
    assert "avoided" in call.refused["widen"]


def test_refusals_raise_when_nothing_else_may_run():
    with hw.options(route="blas"), pytest.raises(hw.RouteError, match=r"forced to the blas route.*can't keep precise"):
        plan("sm_90", PROMPT, precise=True)
    with hw.options(avoid="widen"), pytest.raises(hw.RouteError, match=r"(?s)no route.*avoided.*triton: Triton kern"):
        hw.mm(rand(2, 8), rand(8, 2))


@pytest.fixture
def build_without_out_dtype(monkeypatch):
    def mm(*args, **kwargs):
        raise RuntimeError("gemm input type at::BFloat16 and output type float is not supported for ROCm")

    monkeypatch.setattr(torch, "mm", mm)
    probe_out_dtype.cache_clear()
    yield
    probe_out_dtype.cache_clear()


@pytest.mark.usefixtures("build_without_out_dtype")
def test_a_build_without_out_dtype_warns_once_or_raises_under_strict():
    with hw.options(target="gfx942"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            calls = [check_case(Case(rows, 32, 64), "cpu", "widen") for rows in (100, 200)]
        assert [warning.category for warning in caught] == [hw.FallbackWarning]
        assert "out_dtype" in str(caught[0].message)
        assert "out_dtype" in calls[1].refused["blas"]
        with hw.options(strict=True), pytest.raises(hw.RouteError, match="strict is set"):
            check_case(Case(100, 32, 64), "cpu", "widen")


@pytest.mark.gpu
@pytest.mark.usefixtures("build_without_out_dtype")
def test_a_gpu_build_without_out_dtype_takes_our_kernel():
    with pytest.warns(hw.FallbackWarning, match="not supported for ROCm.*upgrade torch"):
        check_case(Case(200, 256, 64), "cuda", "triton")


def test_a_kernels_error_is_not_caught_to_try_another_route(monkeypatch):
    def addmm(*args, **kwargs):
        raise RuntimeError("launch failed")

    with stand_in_vendor(), hw.options(target="gfx1030"):
        monkeypatch.setattr(torch, "addmm", addmm)
        with pytest.raises(RuntimeError, match="launch failed"):
            hw.mm(rand(100, 8), rand(8, 100))


def test_explain_gives_the_traces_record_and_runs_nothing(device):
    a, b, out = rand(4, 8, device=device), rand(8, 6, device=device), torch.zeros(4, 6, device=device)
    with hw.trace() as calls:
        explained = hw.explain(hw.mm, a, b, out=out)
        assert calls == []
        assert (out == 0).all()
        hw.mm(a, b, out=out)
    assert calls == [explained]
    assert all(text in str(explained) for text in ("4 x 6 x 8", explained.why, *explained.refused.values()))


def test_explain_takes_a_module_and_a_target_with_real_tensors():
    with hw.options(target="gfx942:sramecc+:xnack-"):
        call = hw.explain(hw.nn.LMHead(64, 20000, dtype=BF16), rand(1, 2, 64))
    assert (call.route, call.problem.hardware.wave_size) == ("triton", 64)


def test_traces_nest_and_see_other_threads():
    a = rand(4, 4)
    with hw.trace() as outer:
        with hw.trace() as inner:
            worker = threading.Thread(target=hw.mm, args=(a, a))
            worker.start()
            worker.join()
        hw.mm(a, a)
    hw.mm(a, a)
    assert (len(outer), len(inner)) == (2, 1)


def test_plans_are_reused_and_bounded(monkeypatch, capsys):
    monkeypatch.setattr(plans, "MAX_PLANS", 5)
    with hw.options(log=True):
        for rows in (1, 1, 2, 1, 2):
            hw.mm(rand(rows, 8), rand(8, 8))
    assert capsys.readouterr().err.count("halfwide mm:") == 2
    for rows in range(20):
        hw.mm(rand(rows, 8), rand(8, 8))
    assert len(plans.cache) == 5


def test_batch_size_never_changes_how_k_is_summed():
    for target in ("sm_90", "sm_80", "gfx942", "gfx1100"):
        for n, k in [(151936, 4096), (320, 10240), (64, 131072), (2560, 6144)]:
            for precise in (False, True):
                calls = [plan(target, (m, n, k), batch_invariant=True, precise=precise) for m in (1, 33, 500, 10**5)]
                assert len({call.config.k_chunk for call in calls}) == 1
