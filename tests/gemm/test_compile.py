"""`torch.compile(fullgraph=True)`, and the other tools that trace operators."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from halfwide.dispatch.options import active
from halfwide.gemm.problem import Request
from tests.support.checks import rand, runs_on

pytestmark = pytest.mark.usefixtures("stock_torch")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("function", [hw.linear, lambda *args: hw.logits(*args, scale=0.5, softcap=30.0)])
def test_linear_with_bias_matches_eager_both_ways(function, dtype, device):
    inputs = [rand(*shape, dtype=dtype, device=device).requires_grad_() for shape in ((2, 32, 64), (64, 64), (64,))]
    upstream = torch.randn(2, 32, 64, device=device)
    with hw.trace() as eager_calls:
        eager = function(*inputs)
        eager_grads = torch.autograd.grad(eager, inputs, upstream)
    with hw.trace() as calls:
        compiled = torch.compile(function, fullgraph=True)(*inputs)
        grads = torch.autograd.grad(compiled, inputs, upstream)
    assert torch.equal(compiled, eager)
    for got, want in zip(grads, eager_grads, strict=True):
        torch.testing.assert_close(got, want, rtol=torch.finfo(dtype).eps, atol=8 * torch.finfo(dtype).eps)
    assert [call.route for call in calls] == [call.route for call in eager_calls]


def test_accumulating_into_out_survives_compilation(device):
    a, b, buffer = rand(8, 16, device=device), rand(16, 8, device=device), torch.ones(8, 12, device=device)

    @torch.compile(fullgraph=True)
    def accumulate(a, b, buffer):
        hw.mm(a, b, out=buffer[:, :8], beta=1.0)

    accumulate(a, b, buffer)
    accumulate(a, b, buffer)
    torch.testing.assert_close(buffer[:, :8], 1 + 2 * hw.mm(a, b))
    assert (buffer[:, 8:] == 1).all()


def test_one_graph_serves_every_batch_size():
    counter, weight = CompileCounterWithBackend("aot_eager"), rand(24, 16)
    head = torch.compile(
        lambda x, scale: hw.logits(x, weight, scale=scale, softcap=9.0), backend=counter, fullgraph=True, dynamic=True
    )
    head(rand(2, 4, 16), 0.5)
    compiled = counter.frame_count
    for tokens in (3, 5, 70):
        x = rand(2, tokens, 16)
        assert torch.equal(head(x, 0.5), hw.logits(x, weight, scale=0.5, softcap=9.0))
    assert counter.frame_count == compiled


def test_a_dynamic_graph_trains_through_several_calls():
    def model(x, weight):
        for _ in range(2):
            x = hw.mm(x, weight).to(x.dtype)
            x = checkpoint(hw.linear, x, weight, use_reentrant=False).to(x.dtype)
        return x

    operands = rand(5, 16).requires_grad_(), rand(16, 16).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    found, wanted = (torch.autograd.grad(run(*operands).sum(), operands) for run in (compiled, model))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_options_reach_a_function_that_is_already_compiled():
    layer = torch.compile(hw.nn.convert(torch.nn.Linear(16, 8).bfloat16()), backend="aot_eager", fullgraph=True)
    with runs_on("widen"):
        layer(rand(4, 16))
    with hw.options(route="blas"), runs_on("blas"):
        layer(rand(4, 16))


def test_autocast_inside_a_graph():
    def head(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return hw.logits(x, weight)

    x, weight = torch.randn(4, 16), torch.randn(8, 16)
    assert torch.equal(torch.compile(head, backend="aot_eager", fullgraph=True)(x, weight), head(x, weight))


def test_tracing_sees_the_operator():
    graph = make_fx(lambda a, b: hw.mm(a, b))(rand(4, 8), rand(8, 4)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.ops.halfwide.mm.default]


def test_an_exported_head_runs(device):
    head, x = hw.nn.LMHead(16, 24, device=device, dtype=torch.bfloat16), rand(4, 16, device=device)
    assert torch.equal(torch.export.export(head, (x,)).module()(x), head(x))


def test_meta_tensors_give_a_shape():
    result = hw.linear(rand(3, 5, 8, device="meta"), rand(7, 8, device="meta"))
    assert (result.shape, result.dtype, result.is_meta) == ((3, 5, 7), torch.float32, True)


def test_operators_declare_what_they_do():
    a, b, request = rand(4, 8), rand(8, 6), Request(torch.float32, options=active.key)
    torch.library.opcheck(torch.ops.halfwide.mm, (a, b, rand(6), *request))
    torch.library.opcheck(torch.ops.halfwide.mm_out, (a, b, None, torch.ones(4, 6), *request._replace(beta=1.0)))
    torch.library.opcheck(torch.ops.halfwide.mm_rescaled, (a.float(), b.half(), *request))
