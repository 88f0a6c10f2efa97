"""Every route against float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import halfwide as hw
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import CASES, Case
from halfwide.testing.judging import relative_error
from tests.support.checks import check_case, rand, runs_on

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, runner):
    if runner.route == "blas" and (case.precise or case.batch_invariant):
        with pytest.raises(hw.RouteError, match="can't keep"):
            cases.run(case, cases.make(case, runner.device))
    else:
        check_case(case, runner.device, runner.route)


@st.composite
def random_cases(draw):
    size, layout = st.integers(0, 90), st.sampled_from(["rows", "columns", "padded", "shifted", "strided"])
    out = draw(st.none() | layout)
    return Case(
        *(draw(size) for _ in range(3)),
        dtype=draw(st.sampled_from(HALVES)),
        out_dtype=draw(st.sampled_from([torch.float32, *HALVES])),
        a=draw(layout),
        b=draw(layout),
        out=out,
        bias=draw(st.sampled_from([None, torch.float32, *HALVES])),
        alpha=draw(st.sampled_from([1.0, -2.0])),
        beta=draw(st.sampled_from([0.0, 1.0, 0.5])) if out else 0.0,
    )


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(case=random_cases())
def test_random_case(case, runner):
    check_case(case, runner.device, runner.route)


@pytest.mark.parametrize("shape", [(48,), (2, 3, 48), (2, 0, 48), (1, 2, 1, 48)])
def test_linear_keeps_leading_dimensions(shape, runner):
    x, weight, bias = (rand(*size, device=runner.device) for size in (shape, (20, 48), (20,)))
    with runs_on(runner.route):
        result = hw.linear(x, weight, bias)
    assert result.shape == (*shape[:-1], 20)
    assert relative_error(result, x.double() @ weight.double().T + bias.double()) < 1e-6


def test_broadcast_operands_and_strided_bias(runner):
    a, b = rand(1, 32, device=runner.device).expand(70, 32), rand(32, 1, device=runner.device).expand(32, 24)
    bias = rand(48, device=runner.device)[::2]
    with runs_on(runner.route):
        result = hw.mm(a, b, bias=bias)
    assert relative_error(result, a.double() @ b.double() + bias.double()) < 1e-6


def test_one_plan_serves_new_tensors_and_new_scalars(runner):
    for alpha, beta in [(1, 1), (3.0, 0.5), (1.0, 0), (-1, 0.0)]:
        case = Case(40, 48, 64, out="padded", alpha=alpha, beta=beta)
        operands = cases.make(case, runner.device, seed=int(alpha) + 1)
        exact = cases.exact(case, operands)
        with runs_on(runner.route):
            assert relative_error(cases.run(case, operands), exact) < 1e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, in the interpreter
@pytest.mark.parametrize("precise", [False, True])
def test_non_finite_values_stay_in_their_row(precise, promising_runner):
    a, b = (rand(*shape, device=promising_runner.device).abs() + 1 for shape in ((40, 1100), (1100, 24)))
    a[1, 5], a[2, 1090] = torch.inf, torch.nan
    with runs_on(promising_runner.route):
        result = hw.mm(a, b, precise=precise)
    assert (result[1] == torch.inf).all()
    assert result[2].isnan().all()
    assert result[[0, *range(3, 40)]].isfinite().all()


def test_fp16_products_past_fp16s_range(runner):
    a = torch.full((2, 16), 60000.0, dtype=torch.float16, device=runner.device)
    with runs_on(runner.route):
        assert hw.linear(a, a)[0, 0].item() == pytest.approx(16 * 60000.0**2, rel=1e-6)


def test_rows_2_to_the_30_apart(promising_runner):
    device = promising_runner.device
    a = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((3, 64), (2**30, 1))
    out = torch.empty(2**31 + 64, dtype=torch.float32, device=device).as_strided((3, 32), (2**30, 1))
    a.copy_(rand(3, 64))
    b = rand(64, 32, device=device)
    with runs_on(promising_runner.route):
        hw.mm(a, b, out=out)
    assert relative_error(out, a.double() @ b.double()) < 1e-6


@pytest.mark.parametrize(("n", "k", "precise"), [(136, 200, False), (24, 2200, False), (300, 1100, True)])
def test_a_row_has_the_same_bits_in_any_batch(n, k, precise, promising_runner):
    x, weight, bias = (rand(*shape, device=promising_runner.device) for shape in ((150, k), (n, k), (n,)))

    def head(rows):
        return hw.logits(rows, weight, bias, scale=0.3, softcap=30.0, precise=precise, batch_invariant=True)

    with runs_on(promising_runner.route):
        whole = head(x)
        for start, stop in [(0, 1), (149, 150), (7, 23), (60, 100)]:
            assert torch.equal(head(x[start:stop]), whole[start:stop])


def test_precise_holds_at_k_131072(promising_runner):
    check_case(Case(16, 16, 131072, precise=True), promising_runner.device, promising_runner.route)


@pytest.mark.parametrize("dtype", HALVES)
def test_precise_holds_when_every_term_is_positive(dtype, promising_runner):
    x, weight = (rand(rows, 4096, dtype=dtype, device=promising_runner.device).abs() for rows in (70, 600))
    with runs_on(promising_runner.route):
        result = hw.linear(x, weight, precise=True)
    assert relative_error(result, x.double() @ weight.double().T) <= cases.FP32_ACCURACY


def test_writing_out_invalidates_a_saved_tensor(runner):
    out, factor = torch.ones(4, 8, device=runner.device), torch.ones((), device=runner.device, requires_grad=True)
    loss = (out * factor).sum()
    with runs_on(runner.route):
        hw.mm(rand(4, 16, device=runner.device), rand(16, 8, device=runner.device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("autocast_dtype", HALVES)
def test_autocast_narrows_fp32_operands_and_never_the_result(autocast_dtype, runner):
    x, weight = rand(9, 64, dtype=torch.float32, device=runner.device), rand(24, 64, device=runner.device)
    with runs_on(runner.route) as calls, torch.autocast(runner.device, autocast_dtype):
        from_wide = hw.linear(x, weight.float())
        from_bf16 = hw.linear(x, weight)
        narrow = hw.linear(x.bfloat16(), weight, out_dtype=torch.bfloat16)
    assert [call.problem.a.dtype for call in calls] == [autocast_dtype, torch.bfloat16, torch.bfloat16]
    assert (from_wide.dtype, from_bf16.dtype, narrow.dtype) == (torch.float32, torch.float32, torch.bfloat16)
    assert relative_error(from_wide, x.to(autocast_dtype).double() @ weight.to(autocast_dtype).double().T) < 1e-6
    assert relative_error(from_bf16, x.bfloat16().double() @ weight.double().T) < 1e-6


def test_inference_mode(runner):
    with torch.inference_mode(), runs_on(runner.route):
        a, out = torch.ones(4, 16, dtype=torch.float16, device=runner.device), torch.ones(4, 4, device=runner.device)
        assert (hw.mm(a, a.T, out=out, beta=1) == 17).all()
