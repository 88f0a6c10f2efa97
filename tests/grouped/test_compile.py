"""The grouped ops under `torch.compile(fullgraph=True)`, and the other tools that trace operators."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import halfwide as hw
from halfwide.grouped.ops import COMPILES_LISTS
from tests.support.checks import rand, runs_on

pytestmark = pytest.mark.usefixtures("stock_torch")

SIZES, TOKENS, OUT, IN = [9, 0, 20], 34, 24, 40


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operands(device, dtype=torch.bfloat16):
    shapes = (TOKENS, IN), (len(SIZES), OUT, IN), (len(SIZES), OUT), (TOKENS, OUT)
    return [rand(*shape, dtype=dtype, device=device) for shape in shapes]


@pytest.mark.parametrize(
    ("listed", "dtype", "out_dtype", "backend"),
    [
        (False, torch.bfloat16, None, "inductor"),
        (True, torch.bfloat16, torch.float32, "aot_eager"),
        (False, torch.float16, torch.float32, "aot_eager"),
    ],
    ids=str,
)
def test_grouped_mm_matches_eager_both_ways(listed, dtype, out_dtype, backend, device):
    x, weight, bias, upstream = operands(device, dtype)
    sizes = SIZES if listed else torch.tensor(SIZES, device=device)
    if listed:
        weight, bias = ([member.clone() for member in stacked] for stacked in (weight, bias))
    leaves = [leaf.requires_grad_() for leaf in ([x, *weight, *bias] if listed else [x, weight, bias])]

    def step(function):
        with hw.trace() as calls:
            result = function(x, weight, sizes, bias, out_dtype=out_dtype)
            grads = torch.autograd.grad(result, leaves, upstream.to(result.dtype))
        return [result, *grads], sorted((call.op, call.route) for call in calls)

    want, eager_calls = step(hw.grouped_mm)
    got, calls = step(torch.compile(hw.grouped_mm, fullgraph=True, backend=backend))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert calls == eager_calls


@pytest.mark.parametrize("form", ["stacked", "separate", "views made inside", "views passed in"])
@torch.compiler.config.patch(force_disable_caches=True)  # the cache's key ignores which inputs share a storage
def test_accumulating_survives_compilation(form, device):
    """Inductor deletes a call whose mutation is not declared."""
    x, _, _, grad = operands(device)
    sizes, buffer = torch.tensor(SIZES, device=device), torch.ones(len(SIZES) + 1, OUT, IN, device=device)
    views = [buffer[3], buffer[2], buffer[1]]
    out = {"stacked": buffer[1:], "separate": [view.clone() for view in views]}.get(form, views)

    @torch.compile(fullgraph=COMPILES_LISTS or form == "stacked")
    def accumulate(grad, x, sizes, out):
        hw.grouped_wgrad(grad, x, sizes, out=[out[3], out[2], out[1]] if form == "views made inside" else out)

    wanted = torch.ones_like(buffer[1:])
    for _ in range(2):
        accumulate(grad, x, sizes, buffer if form == "views made inside" else out)
        hw.grouped_wgrad(grad, x, sizes, out=wanted)
    assert torch.equal(torch.stack(list(out)), wanted)
    assert (buffer[0] == 1).all()


def test_grouped_mm_into_out_survives_compilation(device):
    x, weight, bias, out = operands(device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def into(out):
        hw.grouped_mm(x, weight, SIZES, bias, out=out)

    into(out)
    assert torch.equal(out, hw.grouped_mm(x, weight, SIZES, bias))


@pytest.mark.parametrize("form", [torch.tensor, list])
def test_one_graph_serves_every_batch_and_all_sizes(form):
    counter, weight = CompileCounterWithBackend("aot_eager"), rand(3, OUT, IN)

    def step(x, sizes, main_grad):
        y = hw.grouped_mm(x, weight, sizes)
        return y, hw.grouped_wgrad(y, x, sizes, out=main_grad)

    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for sizes in ([9, 7, 20], [2, 3, 4], [50, 2, 70], [0, 5, 6], [8, 0, 1]):
        x = rand(sum(sizes) + 2, IN)
        got, want = (function(x, form(sizes), torch.ones(3, OUT, IN)) for function in (compiled, step))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert counter.frame_count == 1


def test_a_compiled_call_still_checks_listed_sizes():
    x, weight, _, _ = operands("cpu")
    compiled = torch.compile(lambda sizes: hw.grouped_mm(x, weight, sizes), backend="aot_eager", dynamic=True)
    compiled([9, 5, 20])
    with pytest.raises(ValueError, match="sizes"):
        compiled([9, 6, 20])


def test_options_reach_a_function_that_is_already_compiled():
    x, weight, _, _ = operands("cpu")
    compiled = torch.compile(lambda x: hw.grouped_mm(x, weight, SIZES), backend="aot_eager", fullgraph=True)
    with runs_on("torch"):
        compiled(x)
    with hw.options(route="blas"), runs_on("blas"):
        compiled(x)


@pytest.mark.parametrize("listed", [False, True])
def test_operators_declare_what_they_do(listed):
    def calls(x, weight, bias, y, sizes, main_grad):
        hw.grouped_mm(x, weight, sizes, bias, out=y)
        hw.grouped_wgrad(y, x, sizes, out=main_grad)
        return hw.grouped_mm(y, weight, sizes, transposed=True, out_dtype=torch.float32)

    checked = []

    class Checking(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "halfwide":
                torch.library.opcheck(target, args, kwargs)
                checked.append(target.name())
            return super().call_function(target, args, kwargs)

    x, weight, bias, y = operands("cpu")
    form = (lambda stacked: [member.clone() for member in stacked]) if listed else torch.clone
    inputs = x, form(weight), bias, y, SIZES if listed else torch.tensor(SIZES), form(weight.float())
    Checking(make_fx(calls)(*inputs)).run(*inputs)
    assert checked == ["halfwide::grouped_mm_out", "halfwide::grouped_wgrad", "halfwide::grouped_mm"]
