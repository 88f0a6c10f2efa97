"""Which route each grouped op takes."""

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import refuse_triton
from halfwide.testing.grouped.cases import ALIGNED, FEW, ODD, OPS, add_wgrad, dgrad, forward, verify, wgrad
from halfwide.testing.grouped.operands import make, run
from tests.support.checks import rand, runs_on
from tests.support.experts import check_operands

TARGETS = "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "sm_80", "sm_86", "sm_90", "sm_120"
BOTH = pytest.mark.parametrize("case", [forward(FEW, *ALIGNED), add_wgrad(FEW, *ALIGNED)], ids=OPS)


def on_meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


@BOTH
def test_the_cpu_takes_torch_without_a_warning(case):
    call = check_operands(case, make(case, "cpu"), "torch")
    assert "GPU" in call.refused["triton"]
    assert set(call.refused) == {"triton", "blas"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_every_gpu_plans_the_kernels_for_every_kind_of_call(target, dtype):
    if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
        pytest.skip(reason)
    calls = []
    with hw.options(target=target, strict=True):
        for tokens, n, k in [(8, 1536, 2048), (32768, 1536, 2048), (1000, 35, 67)]:
            x, grad = on_meta(tokens, k, dtype=dtype), on_meta(tokens, n, dtype=dtype)
            for sizes, form in [(on_meta(8, dtype=torch.int32), lambda t: t), ([tokens // 8] * 8, list)]:
                weight = form(on_meta(8, n, k, dtype=dtype))
                for wide in (dtype, torch.float32):
                    calls.append(hw.explain(hw.grouped_mm, x, weight, sizes, out_dtype=wide))
                    calls.append(hw.explain(hw.grouped_mm, grad, weight, sizes, out_dtype=wide, transposed=True))
                    out = form(on_meta(8, n, k, dtype=wide))
                    calls += [
                        hw.explain(hw.grouped_wgrad, grad, x, sizes, out=out, accumulate=a) for a in (True, False)
                    ]
    assert {(call.op, call.route) for call in calls} == {(op, "triton") for op in OPS}
    assert target == "sm_90" or {call.backend for call in calls} == {"portable"}


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "form", "route"),
    [
        (torch.bfloat16, torch.bfloat16, lambda stacked: stacked, "blas"),
        (torch.bfloat16, torch.bfloat16, list, "triton"),
        (torch.bfloat16, torch.float32, lambda stacked: stacked, "triton"),
        (torch.float16, torch.float16, lambda stacked: stacked, "triton"),
    ],
)
def test_sm_100_takes_the_vendor_where_that_is_one_kernel(dtype, out_dtype, form, route):
    x, grad, weight = (on_meta(*shape, dtype=dtype) for shape in ((4096, 256), (4096, 512), (8, 512, 256)))
    sizes = on_meta(8, dtype=torch.int32)
    with hw.options(target="sm_100", strict=True):
        assert hw.explain(hw.grouped_mm, x, form(weight), sizes, out_dtype=out_dtype).route == route
        assert hw.explain(hw.grouped_mm, grad, form(weight), sizes, out_dtype=out_dtype, transposed=True).route == route
        assert hw.explain(hw.grouped_wgrad, grad, x, sizes, out=form(weight.to(out_dtype))).route == "triton"


def test_batch_invariant_keeps_off_the_vendor():
    operands = on_meta(4096, 256, dtype=torch.bfloat16), on_meta(8, 512, 256, dtype=torch.bfloat16), [512] * 8
    with hw.options(target="sm_100", strict=True):
        call = hw.explain(hw.grouped_mm, *operands, batch_invariant=True)
    assert call.route == "triton"
    assert "can't keep batch_invariant" in call.refused["blas"]


@pytest.mark.parametrize("main_grad", [False, True])
def test_batch_invariant_gives_a_row_and_its_gradient_the_same_bits_alone(main_grad, expert_runner):
    device, route, _ = expert_runner
    x, weight, upstream = (rand(*shape, device=device) for shape in [(140, 264), (2, 40, 264), (140, 40)])
    weight.main_grad = torch.zeros_like(weight.requires_grad_(main_grad), dtype=torch.float32)
    settings = {"main_grad": True} if main_grad else {"out_dtype": torch.float32}

    def both_ways(rows, sizes):
        given = x[rows].requires_grad_()
        out = hw.grouped_mm(given, weight, sizes, batch_invariant=True, **settings)
        return out, *torch.autograd.grad(out, given, upstream[rows].to(out.dtype))

    if route == "blas":
        with pytest.raises(hw.RouteError, match="can't keep batch_invariant"):
            both_ways(slice(None), [5, 135])
        return
    with runs_on(route) as calls:
        together, alone = both_ways(slice(None), [5, 135]), both_ways(slice(77, 78), [0, 1])
    assert [call.problem.batch_invariant for call in calls] == [True] * 4
    assert all(torch.equal(batch[77:78], row) for batch, row in zip(together, alone, strict=True))


@pytest.mark.parametrize(
    ("target", "dtype", "tokens_each", "route"),
    [
        ("gfx906", torch.bfloat16, 512, "torch"),
        ("gfx906", torch.bfloat16, 8, "blas"),
        ("gfx906", torch.float16, 512, "blas"),
        ("gfx1010", torch.float16, 512, "torch"),
    ],
)
def test_large_experts_fall_back_past_a_generic_rocm_kernel(target, dtype, tokens_each, route):
    x, weight = on_meta(8 * tokens_each, 256, dtype=dtype), on_meta(8, 512, 256, dtype=dtype)
    with hw.options(target=target):
        assert hw.explain(hw.grouped_mm, x, weight, [tokens_each] * 8, out_dtype=torch.float32).route == route


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_an_unforced_weight_gradient_runs_on_the_kernels(accumulate, dtype, kernel_runner):
    case = wgrad(FEW, *ALIGNED, dtype=dtype, fp32=True, storage="reversed", accumulate=accumulate)
    with hw.options(strict=True):
        call = check_operands(case, make(case, kernel_runner.device), "triton")
    assert call.refused["torch"].startswith("not chosen")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", [forward, dgrad], ids=["forward", "dgrad"])
def test_an_unforced_grouped_mm_runs_on_the_kernels(op, dtype, kernel_runner):
    case = op(FEW, *ALIGNED, dtype=dtype, y=None)
    with hw.options(strict=True):
        check_operands(case, make(case, kernel_runner.device), "triton")


@BOTH
def test_a_gpu_without_the_kernels_warns_and_raises_under_strict(case):
    with hw.options(target="sm_75"):
        with pytest.warns(hw.FallbackWarning, match=f"{case.op_name} runs on .* because triton refused"):
            assert verify(case, "cpu").fault is None
        with hw.options(strict=True), pytest.raises(hw.RouteError, match="strict"):
            verify(case, "cpu")


@BOTH
def test_a_forced_route_that_refuses_raises(case):
    with hw.options(route="triton"), pytest.raises(hw.RouteError, match="GPU"):
        verify(case, "cpu")


@BOTH
def test_explain_gives_the_traces_record_and_writes_nothing(case, expert_runner):
    operands = make(case, expert_runner.device)._replace(sizes=list(case.sizes))
    before = [buffer.clone() for buffer in operands.buffers]
    explained = hw.explain(run, case, operands)
    torch.testing.assert_close(operands.buffers, before, rtol=0, atol=0, equal_nan=True)
    call = check_operands(case, operands, expert_runner.route)
    assert (explained.op, explained.route) == (call.op, call.route)
    assert str(explained).startswith(f"{case.op_name}: ")


def test_meta_tensors_give_a_shape():
    x, weight = on_meta(7, 16, dtype=torch.float16), on_meta(2, 16, 24, dtype=torch.float16)
    result = hw.grouped_mm(x, weight, [3, 4], transposed=True, out_dtype=torch.float32)
    assert (result.shape, result.dtype, result.is_meta) == ((7, 24), torch.float32, True)


def test_the_sm90_kernels_are_planned_for_aligned_operands_only():
    pytest.importorskip("triton")
    with hw.options(target="sm_90"):
        for op in (forward, add_wgrad):
            cases = op((300, 300), *ALIGNED), op((300, 300), *ODD), op((300, 300), *ALIGNED, x="shifted")
            kernels = [hw.explain(run, case, make(case, "cpu")).backend for case in cases]
            assert kernels == ["sm90", "portable", "portable"]


@pytest.mark.parametrize(
    ("case", "target", "reason"),
    [
        (forward(FEW, *ODD), "sm_90", "16-byte boundaries"),
        (add_wgrad(FEW, *ALIGNED, x="shifted"), "sm_90", "16-byte boundaries"),
        (forward(FEW, *ALIGNED, storage="separate", layouts=("rows", "padded")), "sm_90", "same strides"),
        (add_wgrad(FEW, *ALIGNED), "gfx942", "WGMMA"),
    ],
    ids=str,
)
def test_the_record_says_why_the_sm90_backend_does_not_run(case, target, reason):
    pytest.importorskip("triton")
    with hw.options(target=target):
        call = hw.explain(run, case, make(case, "cpu"))
    assert call.backend == "portable"
    assert reason in call.other_backends["sm90"]


def test_backward_follows_the_options_of_its_forward(kernel_runner):
    x, weight, bias = (rand(*s, device=kernel_runner.device).requires_grad_() for s in ((8, 16), (2, 8, 16), (2, 8)))
    with hw.options(route="torch"):
        result = hw.grouped_mm(x, weight, [3, 5], bias)
    with runs_on("torch") as calls:
        result.sum().backward()
    assert len(calls) == 3


def test_each_op_has_its_own_option(kernel_runner):
    x, weight = (rand(*shape, device=kernel_runner.device).requires_grad_() for shape in ((8, 16), (2, 8, 16)))
    with hw.options(route={"grouped_wgrad": "torch"}), hw.trace() as calls:
        hw.grouped_mm(x, weight, [3, 5]).sum().backward()
    assert {call.op: call.route for call in calls} == {"grouped_mm": "triton", "grouped_wgrad": "torch"}
