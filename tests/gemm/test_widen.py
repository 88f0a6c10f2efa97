import threading

import pytest
import torch

import halfwide as hw
from halfwide.gemm import widen
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.testing.judging import relative_error
from tests.support.checks import TorchCalls, check_case, rand, runs_on
from tests.support.vendor import stand_in_vendor

MIB = 2**20


@pytest.mark.parametrize(
    "case",
    [Case(3300, 96, 10240, torch.float16, out="padded", beta=1.0), Case(3300, 96, 10240, torch.bfloat16)],
    ids=str,
)
def test_across_the_slice_boundary(case, device):
    with hw.options(target="gfx1030"):
        call = check_case(case, device, "widen")
    assert call.config.slice_rows == 3276  # the most that fit in 128 MiB


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
def test_slices_and_panels_together(out_dtype, device, monkeypatch):
    monkeypatch.setattr(widen, "BUFFER_ELEMENTS", 20 * 64)
    case = Case(70, 70, 64, out_dtype=out_dtype, out="padded", beta=0.5, bias=torch.float32)
    with hw.options(target="gfx1030"):
        call = check_case(case, device, "widen")
    assert (call.config.slice_rows, call.config.panel_columns) == (20, 20)


@pytest.mark.parametrize("rows", [8, 9])  # K is cut only while one slice holds every row
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
def test_a_very_long_k(out_dtype, rows, device, monkeypatch):
    monkeypatch.setattr(widen, "BUFFER_ELEMENTS", 8 * 4096)
    case = Case(rows, 20, 20000, out_dtype=out_dtype, out="padded", beta=0.5, bias=torch.float32)
    with hw.options(target="gfx1030", route="widen"):
        assert check_case(case, device, "widen").config.block_k == (4096 if rows == 8 else 20000)


def test_the_weight_is_widened_once(monkeypatch):
    monkeypatch.setattr(widen, "BUFFER_ELEMENTS", 20 * 64)
    x, weight = rand(70, 64), rand(90, 64)
    with hw.options(target="gfx1030"), runs_on("widen"), TorchCalls() as seen:
        hw.linear(x, weight)
    sources = [args[1] for func, args, _ in seen.calls if func is torch.ops.aten.copy_.default]
    storage = weight.untyped_storage().data_ptr()
    assert sum(t.numel() for t in sources if t.untyped_storage().data_ptr() == storage) == weight.numel()


@pytest.mark.parametrize(("target", "limit"), [("cpu", 4 * MIB), ("gfx1030", 128 * MIB)])
def test_a_heads_weight_is_never_cast_whole(target, limit):
    head = hw.nn.LMHead(1024, 40000, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")  # 156 MiB in FP32
    torch.nn.init.ones_(head.weight)
    with hw.options(target=target, route="widen"), runs_on("widen"), TorchCalls() as seen:
        loss = head(rand(2, 1024).requires_grad_()).sum()
        assert limit / 2 < seen.largest_fp32_bytes() <= limit
        loss.backward()
    assert seen.largest_fp32_bytes() <= 128 * MIB  # nor is its gradient


@pytest.fixture
def precision():
    """Sets torch's matmul precision for one test."""
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "case",
    [Case(256, 256, 4200, torch.float16), Case(1, 1030, 300, out="columns", beta=0.5), Case(3, 8, 0, out="rows")],
    ids=str,
)
def test_lowered_precision_costs_no_accuracy(case, device, precision):
    precision("medium")
    with hw.options(route="widen"), torch.autocast(device, torch.bfloat16):
        check_case(case, device, "widen")
    assert torch.get_float32_matmul_precision() == "medium"


def test_lowered_precision_holds_precise_when_every_term_is_positive(device, precision):
    x, weight = (rand(rows, 4096, dtype=torch.float16, device=device).abs() for rows in (70, 200))
    precision("medium")
    with hw.options(route="widen"), runs_on("widen"):
        result = hw.linear(x, weight, precise=True)
    assert relative_error(result, x.double() @ weight.double().T) <= cases.FP32_ACCURACY


@pytest.mark.parametrize(("before", "during"), [("medium", "highest"), ("high", "medium"), ("highest", "high")])
def test_another_threads_precision_stays(before, during, device, precision, monkeypatch):
    stock_addmm, seen = torch.addmm, []

    def meddle():
        seen.append(torch.get_float32_matmul_precision())
        precision(during)

    def addmm(*args, **kwargs):
        result = stock_addmm(*args, **kwargs)
        other = threading.Thread(target=meddle)
        other.start()
        other.join()
        return result

    monkeypatch.setattr(torch, "addmm", addmm)
    precision(before)
    with hw.options(route="widen"):
        check_case(Case(64, 64, 8200, torch.float16), device, "widen")
    assert (seen[0], torch.get_float32_matmul_precision()) == (before, during)


def fail_to_allocate(monkeypatch, after):
    stock_buffer, allowed = widen._buffer, iter(range(after))

    def buffer(*args):
        if next(allowed, None) is None:
            raise torch.OutOfMemoryError("no room")
        return stock_buffer(*args)

    monkeypatch.setattr(widen, "_buffer", buffer)


@pytest.mark.parametrize("route", [(), "widen"])
def test_blas_runs_when_the_buffers_cannot_be_allocated(route, monkeypatch):
    case = Case(100, 96, 64, out="padded", beta=1.0)
    with stand_in_vendor(), hw.options(target="gfx1030", route=route):
        with monkeypatch.context() as short_of_memory:
            fail_to_allocate(short_of_memory, after=1)
            with pytest.warns(hw.FallbackWarning, match="could not be allocated"):
                call = check_case(case, "cpu", "blas")
        assert "could not be allocated" in call.refused["widen"]
        check_case(case, "cpu", "widen")


@pytest.mark.parametrize(("strict", "error"), [(True, hw.RouteError), (False, torch.OutOfMemoryError)])
def test_failing_to_allocate_with_no_way_out_leaves_out_whole(strict, error, monkeypatch):
    case = Case(100, 96, 64, out="rows", beta=1.0, precise=not strict)
    operands = cases.make(case, "cpu")
    before = operands.out.clone()
    fail_to_allocate(monkeypatch, after=0)
    with stand_in_vendor(), hw.options(target="gfx1030", strict=strict), pytest.raises(error, match="allocated"):
        cases.run(case, operands)
    assert torch.equal(operands.out, before)
