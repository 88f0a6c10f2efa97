"""torch's global switches, the vendor's odd layouts, and the grid's limits."""

import contextlib
import itertools

import pytest
import torch

import halfwide as hw
from tests.support.checks import rand, runs_on
from tests.support.experts import plain_grouped_mm
from tests.support.grouped_linear import assert_exact, integers
from tests.support.vendor import stand_in_vendor


def by_columns(matrix):
    """Even a lone row keeps the strides of a transposed column."""
    rows, columns = matrix.shape[-2:]
    return matrix.new_empty(*matrix.shape[:-2], columns, rows).mT.copy_(matrix)


@contextlib.contextmanager
def switched(backend, name, value):
    old = getattr(backend.matmul, name)
    setattr(backend.matmul, name, value)
    try:
        yield
    finally:
        setattr(backend.matmul, name, old)


def padded(matrix):
    return matrix.new_empty(*matrix.shape[:-1], matrix.shape[-1] + 8)[..., :-8].copy_(matrix)


@pytest.mark.parametrize("sizes", [[1], [1, 0, 1, 3]], ids=str)
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_experts_of_one_row_in_any_layout(expert_device, sizes, out_dtype):
    tokens, shape = sum(sizes), (len(sizes), 16, 24)
    x, grad, weight = (integers(*own, device=expert_device) for own in ((tokens, 24), (tokens, 16), shape))
    exact = plain_grouped_mm(x.double(), weight.double(), sizes)
    pairs = zip(grad.double().split(sizes), x.double().split(sizes), strict=True)
    wgrad = torch.stack([own.T @ rows for own, rows in pairs])
    for rows, matrices in itertools.product((by_columns, padded), repeat=2):
        out, main_grad = (
            rows(torch.ones_like(grad, dtype=out_dtype)),
            matrices(torch.ones_like(weight, dtype=out_dtype)),
        )
        assert_exact(hw.grouped_mm(rows(x), matrices(weight), sizes, out=out), exact)
        assert_exact(hw.grouped_wgrad(rows(grad), rows(x), sizes, out=main_grad), wgrad + 1)


@pytest.mark.parametrize("layout", [torch.clone, by_columns])
@pytest.mark.parametrize("width", [64, 63])
@pytest.mark.parametrize("biased", [False, True])
def test_a_16_bit_result_is_rounded_once(expert_device, biased, width, layout):
    sizes = [29, 35]
    x, weight = (integers(*own, device=expert_device) * 7 + 1 for own in ((64, width), (2, width, width)))
    bias = integers(2, width, device=expert_device) * 3 + 1 if biased else None
    exact = plain_grouped_mm(x.double(), weight.double(), sizes, None if bias is None else bias.double())
    assert not torch.equal(exact.bfloat16().double(), exact)
    assert torch.equal(hw.grouped_mm(layout(x), weight, sizes, bias), exact.bfloat16())


def test_fp16_accumulation_takes_the_vendor_out_whenever_it_is_set(device):
    x, weight = rand(8, 16, dtype=torch.float16, device=device), rand(2, 8, 16, dtype=torch.float16, device=device)
    with stand_in_vendor(), hw.options(route="blas", target="gfx942" if device == "cpu" else None):
        with runs_on("blas"):
            hw.grouped_mm(x, weight, [3, 5])
        switch = "allow_fp16_accumulation"
        with switched(torch.backends.cuda, switch, True), pytest.raises(hw.RouteError, match=switch):
            hw.grouped_mm(x, weight, [3, 5])


def test_a_lowered_matmul_precision_does_not_reach_the_torch_route(device):
    x, weight = (rand(*shape, dtype=torch.float16, device=device) for shape in ((64, 64), (1, 64, 64)))
    backend = torch.backends.mkldnn if device == "cpu" else torch.backends.cuda
    lowered = switched(backend, "fp32_precision", "bf16" if device == "cpu" else "tf32")
    with lowered, hw.options(route="torch"), runs_on("torch"):
        out = hw.grouped_mm(x, weight, [64], out_dtype=torch.float32)
        main_grad = hw.grouped_wgrad(x, x, [64], out=torch.zeros(1, 64, 64, device=device))
    for got, want in ((out, x.double() @ weight[0].double().T), (main_grad[0], x.double().T @ x.double())):
        assert (got - want).norm() < 1e-6 * want.norm()


@pytest.mark.parametrize(("target", "width"), [("gfx942", 2**24), ("sm_80", 2**30)])
def test_more_tiles_than_a_grid_holds_go_to_another_route(target, width):
    def route(width):
        x, weight = (torch.empty(shape, dtype=torch.half, device="meta") for shape in ((4096, 8), (4096, width, 8)))
        with hw.options(target=target):
            return hw.explain(hw.grouped_mm, x, weight, [1] * 4096)

    assert route(4096).route == "triton"
    assert "more tiles than one grid can hold" in route(width).refused["triton"]
